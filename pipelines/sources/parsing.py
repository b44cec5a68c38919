"""Reads a file of any format as batches of raw columns, in bounded memory."""

from collections.abc import Generator, Iterator

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.delimited import Pick, read_delimited, require_distinct
from ctxunits.pipelines.sources.files import SourceFile, open_file
from ctxunits.pipelines.sources.json_lines import read_json_lines
from ctxunits.pipelines.sources.layout import Layout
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


def read_parquet(path: str, pick: Pick, values: int) -> Iterator[RawBatch]:
    with open_file(path) as stream:
        # A file that was compressed whole cannot be read from its footer.
        source = stream if stream.seekable() else pa.BufferReader(stream.read())
        parquet = pq.ParquetFile(source, coerce_int96_timestamp_unit="us", buffer_size=2**20)
        header = tuple(parquet.schema_arrow.names)
        columns = pick(list(header))
        require_distinct(path, columns)
        stored, metadata = 0, parquet.metadata
        if metadata.num_rows == 0 or not columns:
            yield RawBatch(
                _to_frame(parquet.schema_arrow.empty_table().select(columns)), header=header
            )
            return
        leaves = [parquet.schema.column(index) for index in range(metadata.num_columns)]
        prefixes = tuple(f"{name}." for name in columns)
        read = [index for index, leaf in enumerate(leaves) if f"{leaf.path}.".startswith(prefixes)]
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            chunks = map(group.column, read)
            stored += sum(max(c.num_values, c.total_uncompressed_size // 32) for c in chunks)
        # Spark's old timestamps are instants, though their type names no zone.
        instants = [x.path for x in leaves if x.physical_type == "INT96" and x.path in columns]
        rows = max(1, values * metadata.num_rows // max(stored, 1))
        for batch in parquet.iter_batches(rows, columns=columns, use_threads=False):
            frame = _to_frame(batch)
            if instants:
                frame = frame.with_columns(pl.col(instants).dt.replace_time_zone("UTC"))
            yield RawBatch(frame, header=header)


def _to_frame(batch: pa.RecordBatch | pa.Table) -> pl.DataFrame:
    """With a UUID as its usual text, so that it joins with the same id in a text file."""
    schema = pa.schema(map(_for_polars, batch.schema))
    frame = pl.DataFrame(batch if schema == batch.schema else batch.cast(schema))
    for name in (field.name for field in batch.schema if field.type == pa.uuid()):
        digits = pl.selectors.by_name(name).as_expr().bin.encode("hex")
        frame = frame.with_columns(digits.str.replace("(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-"))
    return frame


def _for_polars(field: pa.Field) -> pa.Field:
    """Polars lacks some of Arrow's types, and knows no zone such as +05:30."""
    kind = field.type
    if isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    elif pa.types.is_timestamp(kind) and kind.tz and "/" not in kind.tz:
        kind = pa.timestamp(kind.unit, "UTC")
    elif pa.types.is_decimal256(kind):
        kind = pa.decimal128(38, min(kind.scale, 18))
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_for_polars, kind))
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        listed = pa.list_ if pa.types.is_list(kind) else pa.large_list
        kind = listed(_for_polars(kind.value_field))
    return field.with_type(kind)


def read_delta(file: SourceFile, pick: Pick, values: int) -> Iterator[RawBatch]:
    from deltalake.exceptions import DeltaError

    try:
        table = pl.scan_delta(file.path, version=int(file.version))
        header = tuple(table.collect_schema())
        table = table.select(pl.selectors.by_name(pick(list(header))))
        yield RawBatch(pl.DataFrame(schema=table.collect_schema()), header=header)
        for frame in table.collect_batches(chunk_size=max(1, values // 32)):
            yield RawBatch(frame, header=header)
    except (DeltaError, OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"{file.path}: cannot be read: {str(error).splitlines()[0]}") from error
