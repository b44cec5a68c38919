"""Reads a table of Spark's catalog by its name."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.files import SourceFile
from ctxunits.pipelines.sources.formats.base import FormatReader
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.schemas.errors import InputError


class Reader(FormatReader):
    title, is_scanned_by_spark = "catalog", True

    def read(self, file: SourceFile, layout: Layout, values: int) -> Iterator[RawBatch]:
        raise InputError(f"{file.path}: a catalog table is read only with --engine spark")

    def written_at(self, file: SourceFile) -> int:
        return int(time.time() * 1000)

    def open_in_spark(self, session: Any, files: Sequence[SourceFile]) -> Any:
        return session.table(files[0].path)
