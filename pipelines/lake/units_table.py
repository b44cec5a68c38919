"""The Delta table of units. Tasks write its Parquet files, and one commit makes them count."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable, Schema
from deltalake.exceptions import CommitFailedError, TableNotFoundError
from deltalake.transaction import AddAction

from ctxunits.pipelines.lake.files import Lake, row_groups_within
from ctxunits.pipelines.stages.nesting import conform
from ctxunits.schemas.errors import CtxunitsError
from ctxunits.schemas.tables import FORMAT_VERSION

FOLDER = "units"
ALL_HASHES = (-(2**63), 2**63 - 1)

_VERSION_PROPERTY = "ctxunits.formatVersion"
_ROW_GROUP_UNITS = 8_192
"""Small enough that a bucket reads little more than its own share of a day's file."""


@dataclass(frozen=True)
class UnitsFile:
    path: str
    day: date
    size: int
    units: int
    hashes: tuple[int, int]
    """Its least and greatest `user_hash`."""

    def overlaps(self, hashes: tuple[int, int]) -> bool:
        return self.hashes[0] <= hashes[1] and hashes[0] <= self.hashes[1]


def write_units(lake: Lake, day: date, units: pa.Table) -> UnitsFile:
    """Writes some of one day's units, which are in order of `user_hash`."""
    stored = units.drop_columns("day")
    leaves = dict(_leaves(stored.schema))
    times = [path for path, kind in leaves.items() if kind == pa.int64() and path != "user_hash"]
    path, size = lake.write_parquet(
        f"{FOLDER}/day={day}",
        stored,
        row_group_size=_ROW_GROUP_UNITS,
        write_statistics=["user_hash"],
        use_dictionary=[path for path in leaves if path not in (*times, "request_id")],
        column_encoding=dict.fromkeys(times, "DELTA_BINARY_PACKED"),
    )
    bounds = pc.min_max(units["user_hash"])
    return UnitsFile(path, day, size, len(units), (bounds["min"].as_py(), bounds["max"].as_py()))


def read_units(
    lake: Lake, files: Iterable[UnitsFile], schema: pa.Schema, hashes: tuple[int, int] = ALL_HASHES
) -> pa.Table:
    """The units in these files whose `user_hash` lies in a range."""
    tables = []
    for file in (file for file in files if file.overlaps(hashes)):
        with lake.open_parquet(file.path) as parquet:
            wanted = row_groups_within(parquet, "user_hash", hashes)
            names = [name for name in parquet.schema_arrow.names if name in schema.names]
            units = parquet.read_row_groups(wanted, names, use_threads=False)
        units = units.add_column(0, "day", pa.repeat(pa.scalar(file.day), len(units)))
        tables.append(conform(within(units, hashes), schema))
    return pa.concat_tables(tables) if tables else schema.empty_table()


def within(units: pa.Table, hashes: tuple[int, int]) -> pa.Table:
    keys = units["user_hash"].to_numpy()
    inside = np.flatnonzero((hashes[0] <= keys) & (keys <= hashes[1]))
    if len(inside) and inside[-1] - inside[0] + 1 == len(inside):
        return units.slice(inside[0], len(inside))
    return units.take(inside)


class UnitsTable:
    """The table as of its latest version. It comes into being with its first commit."""

    def __init__(self, lake: Lake) -> None:
        self._lake = lake
        self._table: DeltaTable | None = None
        try:
            if not lake.is_local or lake.find(f"{FOLDER}/_delta_log"):
                self._table = DeltaTable(lake.url(FOLDER))
        except TableNotFoundError:
            return
        if self._table is not None:
            lake.require_version(
                FOLDER, self._table.metadata().configuration.get(_VERSION_PROPERTY)
            )

    @property
    def version(self) -> int:
        return -1 if self._table is None else self._table.version()

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([] if self._table is None else self._table.schema().to_arrow())

    def files(self) -> dict[date, list[UnitsFile]]:
        by_day: dict[date, list[UnitsFile]] = {}
        if self._table is None:
            return by_day
        actions = pa.table(self._table.get_add_actions(flatten=True))
        wanted = ("path", "size_bytes", "num_records", "partition.day")
        names = [n for n in actions.column_names if n in wanted or n.endswith(".user_hash")]
        for added in actions.select(names).sort_by("path").to_pylist():
            least, most = added.get("min.user_hash"), added.get("max.user_hash")
            file = UnitsFile(
                f"{FOLDER}/{unquote(added['path'])}",
                added["partition.day"],
                added["size_bytes"],
                added["num_records"],
                ALL_HASHES if least is None or most is None else (least, most),
            )
            by_day.setdefault(file.day, []).append(file)
        return by_day

    def replace_days(self, files: Mapping[date, Sequence[UnitsFile]], schema: pa.Schema) -> None:
        """One commit, after which these days hold exactly these files."""
        if not files:
            return
        if self._table is None:
            self._table = DeltaTable.create(
                self._lake.url(FOLDER),
                schema,
                partition_by=["day"],
                description="Context units, written by ctxunits",
                configuration={_VERSION_PROPERTY: str(FORMAT_VERSION)},
                raise_if_key_not_exists=False,
            )
        added = [_add_action(day, file) for day in files for file in files[day]]
        try:
            self._table.create_write_transaction(
                [*added],
                "overwrite",
                Schema.from_arrow(pa.schema(_widen(self.schema, schema))),
                partition_by=["day"],
                partition_filters=[("day", "in", [day.isoformat() for day in files])],
            )
        except CommitFailedError as error:
            raise CtxunitsError(
                f"{self._lake.url(FOLDER)}: another writer changed the table; run again: {error}"
            ) from error
        self._table = DeltaTable(self._lake.url(FOLDER))

    def vacuum(self, hours: int, *, dry_run: bool = False) -> list[str]:
        """Removes the files that left the table that long ago, or never entered it."""
        if self._table is None:
            return []
        removed = self._table.vacuum(hours, dry_run, enforce_retention_duration=False, full=True)
        return [f"{FOLDER}/{unquote(path)}" for path in removed]


def _add_action(day: date, file: UnitsFile) -> AddAction:
    # delta-rs would accept a file outside the days being replaced, and so double its rows.
    assert file.day == day
    statistics = {
        "numRecords": file.units,
        "minValues": {"user_hash": file.hashes[0]},
        "maxValues": {"user_hash": file.hashes[1]},
    }
    path, now = file.path.removeprefix(f"{FOLDER}/"), round(time.time() * 1000)
    return AddAction(path, file.size, {"day": day.isoformat()}, now, True, json.dumps(statistics))


def _widen(old: Iterable[pa.Field], new: Iterable[pa.Field]) -> list[pa.Field]:
    """The old fields, then those that are new. A column stays when its feature is removed."""
    fields = {field.name: field for field in old}
    for field in new:
        if field.name in fields and _is_records(field.type):
            members = _widen(fields[field.name].type.value_type, field.type.value_type)
            field = field.with_type(pa.list_(pa.struct(members)))
        fields[field.name] = field
    return list(fields.values())


def _is_records(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) and pa.types.is_struct(kind.value_type))


def _leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterable[tuple[str, pa.DataType]]:
    """Each Parquet column's path and type."""
    for field in fields:
        path = prefix + field.name
        if _is_records(field.type):
            yield from _leaves(field.type.value_type, f"{path}.list.element.")
        elif pa.types.is_list(field.type):
            yield f"{path}.list.element", field.type.value_type
        else:
            yield path, field.type
