"""Reads a Parquet file as batches of raw columns, in the types that Polars has."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from polars.exceptions import PanicException, PolarsError

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.files import SourceFile, open_in_parts
from ctxunits.pipelines.sources.formats.base import (
    FormatReader,
    Pick,
    Record,
    records_of,
    require_distinct,
)
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.pipelines.sources.remote_files import Range
from ctxunits.pipelines.sources.values import to_hex

_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_VIEWS = (pa.ListViewType, pa.LargeListViewType)
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Reader(FormatReader):
    title, suffixes = "Parquet", (".parquet", ".parq", ".pq")

    def read(self, file: SourceFile, layout: Layout, values: int) -> Iterator[RawBatch]:
        return read_parquet(file.path, layout.columns_among, values)

    def sample(self, file: SourceFile) -> Iterator[Record]:
        return records_of(read_parquet(file.path, list, 2**20))


def read_parquet(path: str, pick: Pick, values: int) -> Iterator[RawBatch]:
    with open_in_parts(path) as (stream, fetch):
        # A file that was compressed whole cannot be read from its footer.
        source = stream if stream.seekable() else pa.BufferReader(stream.read())
        # `pre_buffer` would hold all that was read until the file is closed.
        parquet = pq.ParquetFile(
            source, coerce_int96_timestamp_unit="us", buffer_size=2**20, pre_buffer=False
        )
        schema, stored = _schema_for_polars(parquet), parquet.schema_arrow
        header, columns = tuple(schema.names), pick(schema.names)
        require_distinct(path, columns)
        # Some writers leave the footer's own count at 0.
        total = sum(parquet.metadata.row_group(at).num_rows for at in range(parquet.num_row_groups))
        if total == 0 or not columns:
            empty = pa.Table.from_batches([], schema).select(columns)
            yield RawBatch(_to_frame(empty, schema), header=header)
            return
        rows, done = max(1, values * total // max(_values_in(parquet, columns), 1)), 0
        is_plain = schema == stored and _is_flat(schema) and total == parquet.metadata.num_rows
        if isinstance(stream, pa.OSFile) and is_plain:
            for frame in _read_by_polars(path, columns, rows, total):
                done += frame.height
                yield RawBatch(frame, header=header)
        if done < total:
            for batch in _read_by_arrow(parquet, columns, rows, fetch):
                if done < len(batch):
                    yield RawBatch(_to_frame(batch.slice(done), schema), header=header)
                done = max(0, done - len(batch))


def _read_by_polars(path: str, columns: list[str], rows: int, total: int) -> Iterator[pl.DataFrame]:
    """Yields as much of the file as Polars accepts. Arrow, more lenient, judges the rest.

    Polars decodes twice as fast, and a slice at a time it holds less.
    """
    with suppress(PolarsError, PanicException):
        table = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        table = table.select(pl.selectors.by_name(columns))
        yield from (table.slice(at, rows).collect().rechunk() for at in range(0, total, rows))


def _read_by_arrow(
    parquet: pq.ParquetFile,
    columns: list[str],
    rows: int,
    fetch: Callable[[list[Range]], None] | None,
) -> Iterator[pa.RecordBatch]:
    """Yields the batches. Before each, the wanted columns of its row groups are fetched together.

    A caller that only looks at the first batch does not pay for all of a large group.
    """
    groups = _column_chunks(parquet, columns)
    ends = list(accumulate(parquet.metadata.row_group(at).num_rows for at in range(len(groups))))
    batches = parquet.iter_batches(rows, columns=columns, use_threads=False)
    done, fetched = 0, 0
    while True:
        needed = bisect_left(ends, done + rows) + 1 if done else bisect_right(ends, rows)
        if fetch and needed > fetched:
            fetch([_range_of(chunk) for chunks in groups[fetched:needed] for chunk in chunks])
            fetched = needed
        if (batch := next(batches, None)) is None:
            return
        done += len(batch)
        if any(_has_view(field.type) for field in batch.schema):
            batch = pa.record_batch([*map(_without_views, batch.columns)], batch.schema.names)
        yield batch


def _has_view(kind: pa.DataType) -> bool:
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return isinstance(kind, _VIEWS) or any(map(_has_view, inner))


def _without_views(array: pa.Array) -> pa.Array:
    """Turns list views into lists. Polars lacks them, and Arrow's own cast drops an offset."""
    if not _has_view(array.type):
        return array
    if pa.types.is_struct(array.type):
        members = [*map(_without_views, array.flatten())]
        return pa.StructArray.from_arrays(members, array.type.names, mask=array.is_null())
    if pa.types.is_map(array.type):
        items = _without_views(array.items)
        return pa.MapArray.from_arrays(array.offsets, array.keys, items, mask=array.is_null())
    offsets = np.append(0, pc.list_value_length(array).fill_null(0).to_numpy().cumsum())
    values = _without_views(array.flatten())
    return pa.LargeListArray.from_arrays(offsets, values, mask=array.is_null())


def _column_chunks(parquet: pq.ParquetFile, columns: list[str]) -> list[list[Any]]:
    """Returns what the footer says of these columns' leaves, for each row group."""
    prefixes = tuple(f"{name}." for name in columns)
    read = [at for at, leaf in enumerate(parquet.schema) if f"{leaf.path}.".startswith(prefixes)]
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    return [[group.column(at) for at in read] for group in groups]


def _range_of(chunk: Any) -> Range:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _values_in(parquet: pq.ParquetFile, columns: list[str]) -> int:
    """Counts the values that these columns hold. A long text counts as several."""
    chunks = (chunk for group in _column_chunks(parquet, columns) for chunk in group)
    return sum(max(chunk.num_values, chunk.total_uncompressed_size // 32) for chunk in chunks)


def _is_flat(schema: pa.Schema) -> bool:
    """Whether all columns, even unread ones, have types that Polars reads as Arrow does."""
    return len(set(schema.names)) == len(schema) and all(
        pa.types.is_primitive(field.type) or field.type in _TEXTS for field in schema
    )


def _to_frame(batch: pa.RecordBatch | pa.Table, whole: pa.Schema) -> pl.DataFrame:
    """Converts a batch, with each UUID as its usual text so that it joins with text files."""
    schema = pa.schema(map(whole.field, batch.schema.names))
    frame = pl.DataFrame(batch if schema == batch.schema else batch.cast(schema))
    uuids = [to_hex(frame[field.name]) for field in batch.schema if field.type == pa.uuid()]
    return frame.with_columns(uuids) if uuids else frame


def _schema_for_polars(parquet: pq.ParquetFile) -> pa.Schema:
    """Returns the file's schema, without the types that Polars lacks and zones such as +05:30."""
    physical = (leaf.physical_type for leaf in parquet.schema)

    def of_leaf(kind: pa.DataType) -> pa.DataType:
        # Spark's old timestamps are instants, though their type names no zone.
        is_instant = next(physical) == "INT96"
        if pa.types.is_timestamp(kind) and (is_instant or "/" not in (kind.tz or "/")):
            return pa.timestamp(kind.unit, "UTC")
        return pa.decimal128(38, min(kind.scale, 18)) if pa.types.is_decimal256(kind) else kind

    return pa.schema([with_leaves(field, of_leaf) for field in parquet.schema_arrow])


def with_leaves(field: pa.Field, convert: Callable[[pa.DataType], pa.DataType]) -> pa.Field:
    """Returns the field with each leaf's type converted, in the order that Parquet stores them."""
    kind = field.type.storage_type if isinstance(field.type, pa.BaseExtensionType) else field.type
    inner = [with_leaves(kind.field(at), convert) for at in range(kind.num_fields)]
    if pa.types.is_struct(kind):
        kind = pa.struct(inner)
    elif pa.types.is_map(kind):
        kind = pa.map_(*inner[0].type, keys_sorted=kind.keys_sorted)
    elif isinstance(kind, _VIEWS) or (isinstance(kind, _LISTS) and inner[0] != kind.value_field):
        kind = pa.large_list(inner[0])
    elif not inner:
        kind = convert(kind)
    return field.with_type(kind)
