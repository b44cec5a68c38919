"""Reads a file of any format as batches of raw columns, in bounded memory."""

from collections.abc import Generator, Iterator

import polars as pl

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.delimited import read_delimited
from ctxunits.pipelines.sources.files import SourceFile
from ctxunits.pipelines.sources.headers import Pick
from ctxunits.pipelines.sources.json_lines import read_json_lines
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.pipelines.sources.parquet import read_parquet
from ctxunits.schemas.errors import InputError

BATCH_VALUES = 2**22
"""About how many values a batch holds: enough that the fixed cost of mapping one is lost in it."""


def parse_file(
    file: SourceFile, layout: Layout, values: int = BATCH_VALUES
) -> Generator[RawBatch, None, None]:
    """The columns that the layout reads. A file in which no line can be read is an error."""
    rows, first_bad = 0, None
    for batch in _batches(file, layout, values):
        rows += batch.frame.height
        first_bad = first_bad or next((detail for _, detail in batch.bad_lines), None)
        yield batch
    if first_bad and not rows:
        raise InputError(f"{file.path}: no row can be read; the first is {first_bad!r}")


def _batches(file: SourceFile, layout: Layout, values: int) -> Iterator[RawBatch]:
    pick = layout.columns_among
    if file.format == "csv":
        return read_delimited(file.path, layout.source.csv, pick, layout.limits.line_length)
    if file.format == "jsonl":
        return read_json_lines(file.path, layout, block_size=2 * values)
    if file.format == "parquet":
        return read_parquet(file.path, pick, values)
    if file.format == "delta":
        return read_delta(file, pick, values)
    raise InputError(f"{file.path}: a catalog table is read only with --engine spark")


def read_delta(file: SourceFile, pick: Pick, values: int) -> Iterator[RawBatch]:
    from deltalake.exceptions import DeltaError

    try:
        table = pl.scan_delta(file.path, version=int(file.version))
        header = tuple(table.collect_schema())
        table = table.select(pl.selectors.by_name(pick(list(header))))
        yield RawBatch(pl.DataFrame(schema=table.collect_schema()), header=header)
        for frame in table.collect_batches(chunk_size=max(1, values // 32)):
            yield RawBatch(frame.rechunk(), header=header)
    except (DeltaError, OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"{file.path}: cannot be read: {str(error).splitlines()[0]}") from error
