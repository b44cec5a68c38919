"""The Delta table of units. Tasks write its Parquet files, and the days' records name them.

Its log follows the records, so that any Delta reader sees the same units.
"""

import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable, Schema
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction

from ctxunits.pipelines.lake.files import Lake, row_groups_within
from ctxunits.pipelines.lake.log_copy import LogCopy
from ctxunits.pipelines.lake.names import DELTA_LOG, LOG, UNITS
from ctxunits.pipelines.stages.grouping import Ints, run_starts
from ctxunits.pipelines.stages.nesting import (
    conform,
    lengths_of,
    shared_arrays,
    shared_in,
    stored_schema,
)
from ctxunits.schemas.errors import CtxunitsError, DamagedFile, InputError
from ctxunits.schemas.tables import AGAIN, FORMAT_VERSION, MADE, MASKED

ALL_HASHES = (-(2**63), 2**63 - 1)

_VERSION_PROPERTY = "ctxunits.formatVersion"
_FOR_TARGETS = (
    "candidates.",
    *(f"items.list.element.{name}" for name in ("delay", MASKED, AGAIN, MADE)),
)
_VARIED = ("user_hash", "request_id", "item_id")
_ROW_GROUP_UNITS = 8_192
"""At most, unless the hashes cluster. A group has a fixed cost of about a thousand units."""
_VECTOR_BYTES = 2**25
"""The most bytes of shared vectors that are copied to their rows at once, which is in one file."""


@dataclass(frozen=True)
class UnitsFile:
    path: str
    day: date
    size: int = 0
    units: int = 0
    hashes: tuple[int, int] = ALL_HASHES
    """Its least and greatest `user_hash`."""

    def overlaps(self, hashes: tuple[int, int]) -> bool:
        return self.hashes[0] <= hashes[1] and hashes[0] <= self.hashes[1]


def file_shares(units: pa.Table) -> list[pa.Table]:
    """Cuts units into the shares that are written together. With no shared vectors that is one."""
    sizes = np.zeros(len(units), np.int64)
    for vectors, ends in shared_arrays(units):
        sizes += np.append(0, 4 * lengths_of(vectors).cumsum())[ends]
    starts = np.flatnonzero(run_starts(sizes // _VECTOR_BYTES)).tolist()
    return [units.slice(start, stop - start) for start, stop in pairwise([*starts, len(units)])]


def write_units(lake: Lake, day: date, units: pa.Table) -> UnitsFile:
    """Writes some of one day's units, which are in order of `user_hash`."""
    stored = conform(units, stored_schema(units.schema)).drop_columns("day")
    keys = units["user_hash"].to_numpy()
    leaves = dict(_leaves(stored.schema))
    times = [path for path, kind in leaves.items() if kind == pa.int64() and path != "user_hash"]
    # A file has too few repeats of these to pay for a dictionary.
    varied = [p for p, kind in leaves.items() if kind == pa.float64() or p.endswith(_VARIED)]
    path, size = lake.write_parquet(
        f"{UNITS}/day={day}",
        *(stored.slice(start, stop - start) for start, stop in pairwise(_row_groups(keys))),
        write_statistics=["user_hash"],
        use_dictionary=[path for path in leaves if path not in (*times, *varied)],
        column_encoding=dict.fromkeys(times, "DELTA_BINARY_PACKED"),
        write_batch_size=2**16,
        store_schema=False,
    )
    return UnitsFile(path, day, size, len(units), (int(keys.min()), int(keys.max())))


def _row_groups(keys: Ints) -> list[int]:
    """Their offsets. They end where buckets do, so a later task reads no other's units."""
    first, last = int(keys[0]), int(keys[-1])
    groups = len(keys) / _ROW_GROUP_UNITS
    if groups <= 1 or first == last:
        return [0, len(keys)]
    shift = max(0, math.floor(math.log2((last - first) / groups)))
    return [*np.flatnonzero(run_starts(keys >> shift)).tolist(), len(keys)]


def most_readers(units: float) -> int:
    """How many equal ranges of the hash a day of this size can be read in, with none read twice."""
    return 1 << max(0, math.ceil(math.log2(max(units, 1) / _ROW_GROUP_UNITS)))


def read_units(
    lake: Lake,
    files: Iterable[UnitsFile],
    schema: pa.Schema,
    hashes: tuple[int, int] = ALL_HASHES,
    *,
    as_history: bool = False,
) -> pa.Table:
    """The units in these files whose `user_hash` lies in a range.

    `as_history` leaves out what only a target uses: its candidates, masks and delays.
    """
    tables, allowed = [], _VECTOR_BYTES
    apart = 0  # The bytes of the dictionaries that have been read since they were last made one.
    for file in (file for file in files if file.overlaps(hashes)):
        for units in _read_file(lake, file, schema, hashes, _FOR_TARGETS if as_history else ()):
            tables.append(units)
            apart += _shared_bytes(units)
            if apart > allowed:
                tables = [pa.concat_tables(tables).combine_chunks()]
                apart, allowed = 0, max(allowed, _shared_bytes(tables[0]), tables[0].nbytes // 2)
    return pa.concat_tables(tables) if tables else schema.empty_table()


def _read_file(
    lake: Lake, file: UnitsFile, schema: pa.Schema, hashes: tuple[int, int], unread: tuple[str, ...]
) -> Iterator[pa.Table]:
    """Yields the units at once, or a row group at a time if their vectors are to be shared."""
    columns = {_column_of(path) for path, _ in _leaves(schema)}
    with lake.open_parquet(file.path) as parquet:
        paths = (leaf.path for leaf in parquet.schema if not leaf.path.startswith(unread))
        wanted = [path for path in paths if _column_of(path) in columns]
        groups = row_groups_within(parquet, "user_hash", hashes)
        for some in [[group] for group in groups] if shared_in(schema) else [groups]:
            units = parquet.read_row_groups(some, wanted, use_threads=False)
            units = units.add_column(0, "day", pa.repeat(pa.scalar(file.day), len(units)))
            yield conform(within(units, hashes), schema)


def _column_of(leaf: str) -> tuple[str, ...]:
    """The column of a Parquet path, with its member if it is a list of records."""
    return tuple(leaf.split(".")[:4:3])


def _shared_bytes(units: pa.Table) -> int:
    return sum(vectors.dictionary.nbytes for vectors, _ in shared_arrays(units))


def memory_of(part: pa.Table, units: pa.Table) -> int:
    """Returns the bytes that a slice of the units takes, with its share of their shared vectors."""
    return int(part.nbytes) - _shared_bytes(part) * (len(units) - len(part)) // len(units)


def within(units: pa.Table, hashes: tuple[int, int]) -> pa.Table:
    """Files are in order of `user_hash`, so this is a slice of each, and copies nothing."""
    keys = units["user_hash"].to_numpy()
    inside = (hashes[0] <= keys) & (keys <= hashes[1])
    if inside.all():
        return units
    runs = np.flatnonzero(np.diff(inside, prepend=False, append=False)).reshape(-1, 2)
    if not len(runs) or 16 * len(runs) > len(units):  # Another tool may have rewritten the files.
        return units.filter(inside)
    return pa.concat_tables(units.slice(start, stop - start) for start, stop in runs)


class UnitsTable:
    """The table as of its latest version. It comes into being with its first commit."""

    def __init__(self, lake: Lake, exists: bool) -> None:
        self._lake = lake
        self._table: DeltaTable | None = None
        self.files: Mapping[date, list[UnitsFile]] = {}
        self._copy = None if lake.is_local else LogCopy(lake)
        self._address = self._copy.table if self._copy else lake.url(UNITS)
        if exists:
            if self._copy:
                self._copy.fetch()
            self._open()

    def _open(self) -> None:
        try:
            self._table = DeltaTable(self._address)
            self.files = _list_files(self._table)
        except (DeltaError, OSError, ValueError, LookupError) as error:
            raise self._explain(error) from error
        version = self._table.metadata().configuration.get(_VERSION_PROPERTY)
        if version not in [str(known) for known in range(1, FORMAT_VERSION + 1)]:
            raise InputError(
                f"{self._lake.url(UNITS)}: format version {version}, but this release reads up "
                f"to {FORMAT_VERSION}"
            )

    def _explain(self, error: Exception) -> InputError:
        """Names the commit that is not whole, if there is one."""
        for path in filter(DELTA_LOG.fullmatch, sorted(self._lake.find(LOG), reverse=True)):
            try:
                for line in path.endswith(".json") * self._lake.store.read(path).strip().split(
                    b"\n"
                ):
                    json.loads(line)
            except ValueError as cause:
                return DamagedFile(self._lake.store.lake, path, f"damaged: {cause}")
        commits = sorted(path for path in self._lake.find(LOG) if path.endswith(".json"))
        if commits and isinstance(error, DeltaError):
            return DamagedFile(
                self._lake.store.lake, commits[0], f"its log is not whole: {error}"[:200]
            )
        return InputError(
            f"{self._lake.url(LOG)}: cannot be read: {' '.join(str(error).split())[:200]}; if it "
            "is damaged, remove that folder, and `ctxunits build` writes it again"
        )

    @property
    def version(self) -> int:
        return -1 if self._table is None else self._table.version()

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([] if self._table is None else self._table.schema().to_arrow())

    def replace_days(self, files: Mapping[date, Sequence[UnitsFile]], schema: pa.Schema) -> None:
        """Makes one commit, after which these days hold exactly these files."""
        if not files:
            return
        if self._table is None:
            self._table = DeltaTable.create(
                self._address,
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
                Schema.from_arrow(pa.schema(widen_fields(self.schema, schema))),
                partition_by=["day"],
                partition_filters=[("day", "in", [day.isoformat() for day in files])],
            )
            if self._copy:
                self._copy.store()
        except CommitFailedError as error:
            raise CtxunitsError(
                f"{self._lake.url(UNITS)}: another writer changed the table; run again: {error}"
            ) from error
        self._open()

    def expired_files(self, hours: int) -> list[str]:
        """Lists the files in its folder that left the table that long ago, or never entered it."""
        if self._table is None:
            return []
        if self._copy:
            self._copy.imitate_data_files()
        found = self._table.vacuum(hours, dry_run=True, enforce_retention_duration=False, full=True)
        return [f"{UNITS}/{unquote(path)}" for path in found]


def _list_files(table: DeltaTable) -> dict[date, list[UnitsFile]]:
    by_day: dict[date, list[UnitsFile]] = {}
    actions = pa.table(table.get_add_actions(flatten=True))
    wanted = ("path", "size_bytes", "num_records", "partition.day")
    names = [n for n in actions.column_names if n in wanted or n.endswith(".user_hash")]
    for added in actions.select(names).sort_by("path").to_pylist():
        least, most = added.get("min.user_hash"), added.get("max.user_hash")
        file = UnitsFile(
            f"{UNITS}/{unquote(added['path'])}",
            added["partition.day"],
            added["size_bytes"],
            added["num_records"] or 0,
            ALL_HASHES if least is None or most is None else (least, most),
        )
        by_day.setdefault(file.day, []).append(file)
    return by_day


def describe_file(lake: Lake, file: UnitsFile, size: int) -> UnitsFile:
    """Returns the file with all that the table states of it, from the file itself."""
    with lake.open_parquet(file.path) as parquet:
        keys = parquet.read(["user_hash"], use_threads=False)[0].to_numpy()
    return UnitsFile(file.path, file.day, size, len(keys), (int(keys.min()), int(keys.max())))


def _add_action(day: date, file: UnitsFile) -> AddAction:
    # delta-rs would accept a file outside the days being replaced, and so double its rows.
    assert file.day == day
    statistics = {
        "numRecords": file.units,
        "minValues": {"user_hash": file.hashes[0]},
        "maxValues": {"user_hash": file.hashes[1]},
    }
    path, now = file.path.removeprefix(f"{UNITS}/"), round(time.time() * 1000)
    return AddAction(path, file.size, {"day": day.isoformat()}, now, True, json.dumps(statistics))


def widen_fields(old: Iterable[pa.Field], new: Iterable[pa.Field]) -> list[pa.Field]:
    """The old fields, then those that are new. A column stays when its feature is removed.

    Delta's names ignore case, so a name that changes only its case takes the old one's place.
    """
    fields = {field.name.lower(): field for field in old}
    for field in new:
        if (name := field.name.lower()) in fields and _is_records(field.type):
            members = widen_fields(fields[name].type.value_type, field.type.value_type)
            field = field.with_type(pa.list_(pa.struct(members)))
        fields[name] = field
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
