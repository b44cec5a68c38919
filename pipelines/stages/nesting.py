"""Between flat frames and the units table, whose rows hold their items as lists."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.stages.grouping import Ints, ints
from ctxunits.pipelines.stages.units import Units
from ctxunits.pipelines.stages.vectors import SHARED, shared_columns, to_lists, to_shared
from ctxunits.schemas.config import Config
from ctxunits.schemas.features import Feature
from ctxunits.schemas.tables import ADOPTED, units_schema

LISTS = ("items", "candidates")


def logged_features(config: Config) -> list[Feature]:
    features = config.features.to_schema(config.action_names).features
    return [feature for feature in features if feature.name in config.features.declared]


def table_schema(config: Config) -> pa.Schema:
    actions = config.action_names, config.followed_actions
    return units_schema(logged_features(config), *actions, config.has_links)


def without_adopted(units: pa.Table) -> pa.Table:
    """Returns the units but for users' copies of their devices', which count where they began."""
    return units.filter(units[ADOPTED].is_null()) if ADOPTED in units.column_names else units


def memory_schema(config: Config) -> pa.Schema:
    """Returns the table's schema as a build holds it, with the tables' vectors `SHARED`."""
    return pa.schema(_retyped(table_schema(config), dict.fromkeys(shared_columns(config), SHARED)))


def stored_schema(schema: pa.Schema) -> pa.Schema:
    """Returns the schema with a list of numbers for each `SHARED` vector, as files have it."""
    return pa.schema(_retyped(schema, dict.fromkeys(shared_in(schema), pa.list_(pa.float32()))))


def shared_in(schema: pa.Schema) -> set[str]:
    """Returns the names of the `SHARED` columns, those within lists too."""
    members = (m for field in schema if field.name in LISTS for m in field.type.value_type)
    return {field.name for field in (*schema, *members) if field.type == SHARED}


def _retyped(fields: Iterable[pa.Field], types: Mapping[str, pa.DataType]) -> list[pa.Field]:
    return [
        field.with_type(pa.list_(pa.struct(_retyped(field.type.value_type, types))))
        if types and field.name in LISTS
        else field.with_type(types.get(field.name, field.type))
        for field in fields
    ]


def shared_arrays(units: pa.Table) -> Iterator[tuple[pa.DictionaryArray, Ints]]:
    """Yields each `SHARED` column of units in one chunk, and where each unit's rows end in it."""
    for field in units.schema:
        if field.type == SHARED:
            yield whole(units[field.name]), np.arange(1, len(units) + 1)
        for member in field.type.value_type if field.name in LISTS else ():
            if member.type == SHARED:
                lists = whole(units[field.name])
                yield lists.flatten().field(member.name), lengths_of(lists).cumsum()


def nest(units: Units, config: Config, schema: pa.Schema | None = None) -> pa.Table:
    """Returns the units in this schema, or the table's. A column that no source gave is null."""
    schema = schema or table_schema(config)
    columns = {}
    for field in schema:
        if field.name in LISTS:
            rows, members = getattr(units, field.name), field.type.value_type
            present = {m.name: _to_arrow(rows[m.name]) for m in members if m.name in rows.columns}
            offsets = np.concatenate([[0], ints(units.units[field.name]).cumsum()])
            columns[field.name] = _lists(offsets, present, len(rows), field.type)
        elif field.name in units.units.columns:
            columns[field.name] = _to_arrow(units.units[field.name])
    return pa.table(_fitted(columns, len(units.units), schema), schema=schema)


def conform(stored: pa.Table, schema: pa.Schema) -> pa.Table:
    """Fits to this schema units that were written with other columns, or read in part."""
    if stored.schema == schema:
        return stored
    columns = {name: whole(stored[name]) for name in stored.column_names}
    for name in set(LISTS) & set(schema.names):
        if (lists := columns.get(name)) is None:
            columns[name] = _lists(
                np.zeros(len(stored) + 1, np.int32), {}, 0, schema.field(name).type
            )
            continue
        rows, offsets = lists.flatten(), lists.offsets.to_numpy()
        members = dict(zip(rows.type.names, rows.flatten(), strict=True))
        columns[name] = _lists(offsets - offsets[0], members, len(rows), schema.field(name).type)
    return pa.table(_fitted(columns, len(stored), schema), schema=schema)


def whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def lengths_of(lists: pa.Array | pa.ChunkedArray) -> Ints:
    """Returns each list's length. A null list is empty."""
    if lists.type == SHARED:
        lengths = pc.binary_length(lists.dictionary).take(lists.indices)
        return np.asarray(lengths.fill_null(0), np.int64) // 4
    lengths = pc.list_value_length(lists)
    return np.asarray(lengths.fill_null(0) if lengths.null_count else lengths, np.int64)


def _to_arrow(column: pl.Series) -> pa.Array:
    """Vectors that are bytes stay views, where Polars would by default copy them to each row."""
    if column.dtype == pl.Binary:
        return to_shared(column.to_arrow(compat_level=pl.CompatLevel.newest()))
    return column.to_arrow()


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if (values.type == SHARED) == (kind == SHARED):
        return values.cast(kind)
    if kind == SHARED:
        return to_shared(values)
    return to_lists(values).cast(kind)


def _lists(
    offsets: np.typing.ArrayLike, members: dict[str, pa.Array], rows: int, kind: pa.ListType
) -> pa.ListArray:
    fields = list(kind.value_type)
    values = pa.StructArray.from_arrays(_fitted(members, rows, fields), fields=fields)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, kind)


def _fitted(columns: dict[str, pa.Array], rows: int, fields: list[pa.Field]) -> list[pa.Array]:
    return [
        _cast(columns[field.name], field.type)
        if field.name in columns
        else pa.nulls(rows, field.type)
        for field in fields
    ]
