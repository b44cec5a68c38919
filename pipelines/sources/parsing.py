"""Reads a file of any format as batches of raw columns, in bounded memory."""

from collections.abc import Generator, Iterator

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.delimited import read_delimited
from ctxunits.pipelines.sources.files import SourceFile, open_file
from ctxunits.pipelines.sources.headers import Pick, require_distinct
from ctxunits.pipelines.sources.json_lines import read_json_lines
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.schemas.errors import InputError

BATCH_VALUES = 2**22
"""About how many values a batch holds: enough that the fixed cost of mapping one is lost in it."""

_TEXTS = (pa.string(), pa.large_string(), pa.string_view())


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
        schema, total = parquet.schema_arrow, parquet.metadata.num_rows
        columns = pick(schema.names)
        require_distinct(path, columns)
        # Spark's old timestamps are instants, though their type names no zone.
        instants = [leaf.path for leaf in parquet.schema if leaf.physical_type == "INT96"]
        rows = max(1, values * total // max(_values_in(parquet, columns), 1))
        if total == 0 or not columns:
            frames = iter([_to_frame(pa.Table.from_batches([], schema).select(columns))])
        elif isinstance(stream, pa.OSFile) and not instants and _is_plain(schema):
            # Polars decodes twice as fast as Arrow, and a slice at a time it holds less.
            table = pl.scan_parquet(path, glob=False, hive_partitioning=False)
            table = table.select(pl.selectors.by_name(columns))
            frames = (table.slice(at, rows).collect().rechunk() for at in range(0, total, rows))
        else:
            frames = map(_to_frame, parquet.iter_batches(rows, columns=columns, use_threads=False))
        for frame in frames:
            zoned = [frame[name].dt.replace_time_zone("UTC") for name in instants if name in frame]
            yield RawBatch(
                frame.with_columns(zoned) if zoned else frame, header=tuple(schema.names)
            )


def _values_in(parquet: pq.ParquetFile, columns: list[str]) -> int:
    """How many values these columns hold. A long text counts as several."""
    prefixes = tuple(f"{name}." for name in columns)
    read = [at for at, leaf in enumerate(parquet.schema) if f"{leaf.path}.".startswith(prefixes)]
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    chunks = (group.column(at) for group in groups for at in read)
    return sum(max(chunk.num_values, chunk.total_uncompressed_size // 32) for chunk in chunks)


def _is_plain(schema: pa.Schema) -> bool:
    """Whether Polars' own reader gives what Arrow's does. It must know even the unread columns."""
    return len(set(schema.names)) == len(schema) and all(
        (pa.types.is_primitive(field.type) or field.type in _TEXTS) and _for_polars(field) == field
        for field in schema
    )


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
            yield RawBatch(frame.rechunk(), header=header)
    except (DeltaError, OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"{file.path}: cannot be read: {str(error).splitlines()[0]}") from error
