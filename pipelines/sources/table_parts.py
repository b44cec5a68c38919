"""What the readers of Delta and Iceberg tables share."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import polars as pl
import pyarrow as pa
import xxhash

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.files import SourceFile
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.schemas.errors import InputError

IS_PART = "part"
"""The identity of every part. Its version already names its data files."""


class NeedsSpark(InputError):
    """A table uses a feature that only Spark's own reader has."""


def part_of(
    table: SourceFile, label: str, stamps: Iterable[str], size: int, rows: object
) -> SourceFile:
    """Returns a part of a table, whose version follows from `stamps` alone."""
    version = xxhash.xxh3_64_hexdigest("\n".join(sorted(stamps)).encode())
    path = f"{table.path}#{label}" if label else table.path
    return replace(table, path=path, size=size, version=version, identity=IS_PART, rows=rows)


def is_divisible(table: SourceFile, layout: Layout) -> bool:
    """An export of items or users is compared as a whole, and a table of one day is small."""
    return not layout.source.is_table and table.day is None


def time_column(layout: Layout, types: Mapping[str, pa.DataType]) -> str | None:
    """Returns a column that the time is read from, and by which files can be told apart."""
    kinds = pa.types
    texts = (kinds.is_string, kinds.is_large_string)
    ordered = (kinds.is_timestamp, kinds.is_date, kinds.is_integer, *texts)
    names = [name for name, kind in types.items() if any(is_one(kind) for is_one in ordered)]
    return next(iter(layout.columns_of("columns.time", names)), None)


def raw_batches(
    batches: Iterable[pa.RecordBatch], header: tuple[str, ...], values: int
) -> Iterator[RawBatch]:
    """Joins a library's small batches, each of which would cost as much to map as a large one."""
    held: list[pl.DataFrame] = []
    rows = 0
    for batch in batches:
        held.append(pl.DataFrame(batch))
        if (rows := rows + len(batch)) >= values // 32:
            yield RawBatch(pl.concat(held, rechunk=True), header=header)
            held, rows = [], 0
    if held:
        yield RawBatch(pl.concat(held, rechunk=True), header=header)
