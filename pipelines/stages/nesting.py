"""Between flat frames and the units table, whose rows hold their items as lists."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.stages.grouping import Ints, ints
from ctxunits.pipelines.stages.units import Units
from ctxunits.schemas.config import Config
from ctxunits.schemas.features import Feature
from ctxunits.schemas.tables import units_schema

LISTS = ("items", "candidates")


def logged_features(config: Config) -> list[Feature]:
    features = config.features.to_schema(config.action_names).features
    return [feature for feature in features if feature.name in config.features.declared]


def table_schema(config: Config) -> pa.Schema:
    return units_schema(logged_features(config), config.action_names, config.followed_actions)


def nest(units: Units, config: Config) -> pa.Table:
    """The units in the schema of the table. A column that no source gave is null."""
    schema = table_schema(config)
    columns = {}
    for field in schema:
        if field.name in LISTS:
            rows, members = getattr(units, field.name), field.type.value_type
            present = {m.name: rows[m.name].to_arrow() for m in members if m.name in rows.columns}
            offsets = np.concatenate([[0], ints(units.units[field.name]).cumsum()])
            columns[field.name] = _lists(offsets, present, len(rows), field.type)
        elif field.name in units.units.columns:
            columns[field.name] = units.units[field.name].to_arrow()
    return pa.table(_fitted(columns, len(units.units), schema), schema=schema)


def conform(stored: pa.Table, schema: pa.Schema) -> pa.Table:
    """Units that were written with other features or actions, or read in part, in this schema."""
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
    """A null list is empty."""
    lengths = pc.list_value_length(lists)
    return np.asarray(lengths.fill_null(0) if lengths.null_count else lengths, np.int64)


def _lists(
    offsets: np.typing.ArrayLike, members: dict[str, pa.Array], rows: int, kind: pa.ListType
) -> pa.ListArray:
    fields = list(kind.value_type)
    values = pa.StructArray.from_arrays(_fitted(members, rows, fields), fields=fields)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, kind)


def _fitted(columns: dict[str, pa.Array], rows: int, fields: list[pa.Field]) -> list[pa.Array]:
    return [
        columns[field.name].cast(field.type)
        if field.name in columns
        else pa.nulls(rows, field.type)
        for field in fields
    ]
