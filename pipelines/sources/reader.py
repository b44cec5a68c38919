"""The reader of one source, which both engines and serving share."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from ctxunits.pipelines.sources.batches import ROW_NUMBER, Mapped, RawBatch
from ctxunits.pipelines.sources.entries import Entries
from ctxunits.pipelines.sources.files import SourceFile
from ctxunits.pipelines.sources.formats import BATCH_VALUES, parse_file
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.pipelines.sources.mapping import map_batch
from ctxunits.schemas.config import Config


class SourceReader:
    """Turns a source's files, or batches scanned from them, into canonical rows.

    It can be pickled, and used from several threads.
    """

    def __init__(self, config: Config, name: str) -> None:
        self.config, self.name = config, name
        self.layout = Layout.of(config, name)

    def read(self, file: SourceFile, batch_values: int = BATCH_VALUES) -> Iterator[Mapped]:
        """Yields a file's rows, a batch at a time."""
        if self.layout.source.is_anonymous:
            batches = self.numbered(file, batch_values)
        else:
            batches = parse_file(file, self.layout, batch_values)
        for batch in batches:
            yield self.map(batch, file.path)

    def numbered(self, file: SourceFile, batch_values: int = BATCH_VALUES) -> Iterator[RawBatch]:
        """Yields a file's raw rows, each with its `ROW_NUMBER`."""
        rows = 0
        for batch in parse_file(file, self.layout, batch_values):
            numbers = pl.int_range(rows, rows := rows + batch.frame.height).alias(ROW_NUMBER)
            yield replace(batch, frame=batch.frame.with_columns(numbers))

    def map(self, batch: pl.DataFrame | RawBatch, file: str, traced: bool = False) -> Mapped:
        """Maps raw columns from one file, whose path gives their partitions and day.

        The rows that are `traced` keep the `ROW_NUMBER` of the raw row that they came from.
        """
        raw = RawBatch(batch) if isinstance(batch, pl.DataFrame) else batch
        return map_batch(self.config, self.name, Entries(self.layout, raw, file), traced)
