"""A block's timelines to and from its Parquet members. `docs/shard-format.md` has the layout."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctxunits.pipelines.shards.catalog import build_catalog
from ctxunits.pipelines.shards.columns import Stack, is_scalar, plain, vectors
from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.derived import ITEM_STATISTICS
from ctxunits.schemas.features import Feature, FeatureSchema

UNITS, ITEMS, CATALOG = "units.parquet", "items.parquet", "catalog.parquet"
HISTORY_PREFIX = "history."
"""Of the members of a block's copy for later days."""

_OF_TARGETS = ("day", "closed", "delay", f"feature.{ITEM_STATISTICS}")

_UNIT_TYPES = {
    "user_id": pa.string(),
    "request_id": pa.string(),
    "domain": pa.string(),
    "time": pa.int64(),
    "known": pa.int64(),
    "day": pa.date32(),
    "event": pa.bool_(),
    "rows": pa.int32(),
}
_ITEM_TYPES = {
    "position": pa.int16(),
    "candidate": pa.bool_(),
    "closed": pa.int16(),
    "delay": pa.float32(),
}
DELTAS = "DELTA_BINARY_PACKED"
_BYTE_PLANES = "BYTE_STREAM_SPLIT"


def encode_block(block: Timelines, schema: FeatureSchema) -> dict[str, bytes]:
    unit_features = [feature for feature in schema.features if feature.scope != "item"]
    units = _fixed(block.units, _UNIT_TYPES) | _features(block.units, unit_features)
    units["known"] = pc.subtract(units["known"], units["time"])

    stored = [f for f in schema.of("item") if f"feature.{f.name}" in block.items.schema.names]
    entries, rows, held = build_catalog(block.items, stored)
    distinct = block.items.select(["item_id", *_column_names(held)]).take(rows)
    catalog = _fixed(distinct, {"item_id": pa.string()}) | _features(distinct, held)

    times = block.items["time"].cast(pa.int64())
    items = {"entry": entries, "time": pc.subtract(times, _unit_times(block.units))}
    for name in _later_times(block.items):
        items[name] = pc.subtract(block.items[name].cast(pa.int64()), times)
    items |= _fixed(block.items, _ITEM_TYPES)
    items |= _features(block.items, [feature for feature in stored if feature not in held])

    planes = dict.fromkeys(["entry", *_later_times(block.items)], _BYTE_PLANES)
    return {
        UNITS: to_parquet(pa.table(units), {"time": DELTAS, "request_id": "DELTA_BYTE_ARRAY"}),
        ITEMS: to_parquet(pa.table(items), planes),
        CATALOG: to_parquet(pa.table(catalog), {"item_id": "DELTA_BYTE_ARRAY"}),
    }


def as_history(block: Timelines) -> Timelines:
    """The block without the columns that only targets use."""
    tables = (block.units, block.items)
    return Timelines(
        *(t.select([n for n in t.column_names if n not in _OF_TARGETS]) for t in tables)
    )


def decode_block(members: Mapping[str, pa.Buffer], *, history_only: bool = False) -> Timelines:
    """A block's timelines, in which the catalog's columns are dictionaries over it.

    `history_only` leaves out what `as_history` does.
    """
    members = {name.removeprefix(HISTORY_PREFIX): data for name, data in members.items()}
    without = _OF_TARGETS if history_only else ()
    stored = from_parquet(members[UNITS], ["user_id", "domain"], without)
    units = _columns(stored)
    units["known"] = pc.add(units["known"], units["time"])

    items = _columns(from_parquet(members[ITEMS], without=without))
    items["time"] = pc.add(items["time"], _unit_times(stored))
    for name in _later_times(pa.table(items)):
        items[name] = pc.add(items[name], items["time"])
    entries = items.pop("entry")
    for name, values in _columns(from_parquet(members[CATALOG], without=without)).items():
        items[name] = pa.DictionaryArray.from_arrays(entries, values, safe=False)
    return Timelines(pa.table(units), pa.table(items))


def to_parquet(table: pa.Table, encodings: Mapping[str, str]) -> bytes:
    """The table as a Parquet file. Columns not in `encodings` get a dictionary."""
    encodings = dict(encodings)
    dictionaries = []
    for field in table.schema:
        if pa.types.is_struct(field.type):
            encodings |= {f"{field.name}.{part.name}": _BYTE_PLANES for part in field.type}
        elif pa.types.is_fixed_size_list(field.type):
            encodings[f"{field.name}.list.element"] = _BYTE_PLANES
        elif field.name not in encodings:
            is_list = pa.types.is_list(field.type)
            dictionaries.append(f"{field.name}.list.element" if is_list else field.name)
    # A column declared free of nulls has no validity to write or read.
    fields = [field.with_nullable(table[field.name].null_count > 0) for field in table.schema]
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.table(table.columns, schema=pa.schema(fields)),
        sink,
        row_group_size=max(len(table), 1),
        compression="zstd",
        compression_level=1,
        use_dictionary=dictionaries,
        column_encoding=encodings,
        write_statistics=False,
        write_batch_size=16_384,
        data_page_size=1 << 22,
        max_rows_per_page=1 << 20,
    )
    data: bytes = sink.getvalue().to_pybytes()
    return data


def from_parquet(
    data: pa.Buffer, dictionaries: Collection[str] = (), without: Collection[str] = ()
) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(data), read_dictionary=dictionaries, pre_buffer=False)
    if not without:
        return file.read(use_threads=False)
    leaves = (n for n, path in enumerate(file.reader.column_paths) if path[0] not in without)
    return file.reader.read_all(list(leaves), use_threads=False)


def _fixed(table: pa.Table, types: Mapping[str, pa.DataType]) -> dict[str, pa.ChunkedArray]:
    names = table.schema.names
    return {name: plain(table[name]).cast(types[name]) for name in types if name in names}


def _features(table: pa.Table, features: list[Feature]) -> dict[str, pa.Array]:
    columns = {}
    for feature in features:
        name = f"feature.{feature.name}"
        if name not in table.schema.names:
            continue
        column = plain(table[name])
        if is_scalar(feature):
            columns[name] = column.cast(pa.float32() if feature.kind == "numeric" else pa.int64())
        elif feature.kind in ("ids", "text"):
            columns[name] = column.cast(pa.list_(pa.int64()))
            if feature.weighted:
                weights = f"weights.{feature.name}"
                columns[weights] = plain(table[weights]).cast(pa.list_(pa.float32()))
        elif feature.kind == "vector":
            columns[name] = _fixed_lists(vectors(column, feature.width))
        else:
            parts = [_narrow(part) for part in vectors(column, feature.width).T]
            columns[name] = pa.StructArray.from_arrays(
                [pa.array(part) for part in parts],
                fields=[
                    pa.field(str(place), pa.from_numpy_dtype(part.dtype), nullable=False)
                    for place, part in enumerate(parts)
                ],
            )
    return columns


def _columns(table: pa.Table) -> dict[str, pa.Array]:
    columns = {}
    for name in table.schema.names:
        column = (
            table[name].chunk(0) if table[name].num_chunks == 1 else table[name].combine_chunks()
        )
        if pa.types.is_struct(column.type):
            parts = [part.to_numpy() for part in column.flatten()]
            column = _fixed_lists(np.stack(parts, axis=1, dtype=np.float32))
        columns[name] = column
    return columns


def _narrow(numbers: Array) -> Array:
    """The numbers as int32 if they are all whole, since counts compress far better so."""
    whole = np.all(np.abs(numbers) < 2**31) and np.array_equal(numbers, np.rint(numbers))
    return numbers.astype(np.int32 if whole else np.float32)


def _fixed_lists(matrix: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def _column_names(features: list[Feature]) -> list[str]:
    weights = [f"weights.{feature.name}" for feature in features if feature.weighted]
    return [f"feature.{feature.name}" for feature in features] + weights


def _later_times(items: pa.Table) -> list[str]:
    return [name for name in items.schema.names if name.startswith(("action.", "known."))]


def _unit_times(units: pa.Table) -> pa.Array:
    """Each item row's unit's time."""
    columns = Stack([units])
    return pa.array(np.repeat(columns.numbers("time", np.int64), columns.numbers("rows", np.int64)))
