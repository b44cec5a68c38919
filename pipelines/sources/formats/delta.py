"""Reads a Delta table at one version, through its log, since its files hold deleted rows too."""

import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.files import Listed, SourceFile, cannot_read, modified_time
from ctxunits.pipelines.sources.formats.base import (
    FormatReader,
    Pick,
    Record,
    records_of,
)
from ctxunits.pipelines.sources.layout import Layout

_COMMIT = re.compile(r"(.*)/_delta_log/(\d{20})\.json")


class Reader(FormatReader):
    title, log_folder, is_scanned_by_spark = "Delta", "_delta_log", True

    def read(self, file: SourceFile, layout: Layout, values: int) -> Iterator[RawBatch]:
        return _read(file, layout.columns_among, values)

    def sample(self, file: SourceFile) -> Iterator[Record]:
        return records_of(_read(file, list, 2**20))

    def tables_among(self, files: dict[str, Listed]) -> dict[str, Listed]:
        commits = {found[1]: found for found in map(_COMMIT.fullmatch, sorted(files)) if found}
        tables = {}
        for table, newest in commits.items():
            size = sum(one.size for name, one in files.items() if name.startswith(f"{table}/"))
            # A table that was made anew cannot share the size and time of its newest commit.
            identity = f"{files[newest[0]].size} {files[newest[0]].version}"
            tables[table] = Listed(size, str(int(newest[2])), "delta", identity)
        return tables

    def written_at(self, file: SourceFile) -> int:
        return modified_time(f"{file.path}/_delta_log/{int(file.version):020}.json")

    def open_in_spark(self, session: Any, file: SourceFile) -> Any:
        return session.read.format("delta").option("versionAsOf", file.version).load(file.path)


def _read(file: SourceFile, pick: Pick, values: int) -> Iterator[RawBatch]:
    from deltalake.exceptions import DeltaError

    try:
        table = pl.scan_delta(file.path, version=int(file.version))
        header = tuple(table.collect_schema())
        table = table.select(pl.selectors.by_name(pick(list(header))))
        yield RawBatch(pl.DataFrame(schema=table.collect_schema()), header=header)
        for frame in table.collect_batches(chunk_size=max(1, values // 32)):
            yield RawBatch(frame.rechunk(), header=header)
    except (DeltaError, OSError, pl.exceptions.PolarsError) as error:
        raise cannot_read(file.path, error) from error
