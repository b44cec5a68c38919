"""The as-of join of item and user tables, for a build and for a request alike."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numba
import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.runs import rows_of
from ctxunits.pipelines.stages.grouping import Ints, group_offsets, ints, order_by
from ctxunits.pipelines.stages.units import Units
from ctxunits.pipelines.stages.versions import ALWAYS, Timing, usable_versions
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.tables import FEATURE

_NEVER = ALWAYS - 1
"""A time at which no version is available."""
_FEW_LOST, _SHARE_LOST = 5, 0.25
"""A true history may start late for fewer ids than this, or for this share of those that change."""
_PARTS = {"user_id": ("units",), "item_id": ("items", "candidates")}


class IndexedTable:
    """An item or user table, indexed by id so that the cost of a join does not grow with it."""

    def __init__(
        self, config: Config, source: str, rows: pl.DataFrame, static: Sequence[str] = ()
    ) -> None:
        self.source, self.key = source, config.sources[source].table_key
        self.versions = usable_versions(rows, self.key, config, static).rechunk()
        """The id, the features, and when each version became `available`."""
        self._features = self.versions.drop(self.key, "available").to_dict()
        hashes = hash_ids(self.versions[self.key].to_arrow())
        size = 1 << len(hashes).bit_length()
        slots = hashes & (size - 1)
        order = order_by(slots, hashes)
        available = ints(self.versions["available"])
        self._index = group_offsets(slots, size), *map(ints, (hashes[order], available[order]))
        self._rows = order.astype(np.uint32)

    def join(self, rows: Mapping[str, pl.Series], times: Ints) -> dict[str, pl.Series]:
        """Returns the features that the rows lack, from the latest version at each row's time."""
        lacking = [name for name in self._features if name not in rows or rows[name].has_nulls()]
        if not lacking or self.versions.is_empty():
            return {}
        first, stop = self._find(rows[self.key], times)
        versions = pl.Series(pa.array(self._rows.take(stop - 1, mode="clip"), mask=first == stop))
        # Not `gather`, which plans a query: that takes 25 times as long on a request's rows.
        joined = {name: self._features[name][versions] for name in lacking}
        return {
            name: rows[name].zip_with(rows[name].is_not_null(), values) if name in rows else values
            for name, values in joined.items()
        }

    def versions_of(self, ids: pl.Series) -> pl.DataFrame:
        """Returns all the `versions` of these ids."""
        first, stop = self._find(ids, np.full(len(ids), -ALWAYS))
        return self.versions[self._rows[rows_of(first, stop - first)]]

    def has(self, ids: pl.Series) -> pl.Series:
        return pl.Series(self._find(ids, np.zeros(len(ids), np.int64))[0] >= 0)

    def too_late_for(self, rows: pl.DataFrame, times: Ints, exported: int) -> Iterator[str]:
        """Yields the features that a row lacks because its id's first version is newer.

        So it is too if the table, `exported` after the row, lacks the id: it may have been deleted.
        """
        first, stop = self._find(rows[self.key], times)
        early = np.flatnonzero((first >= 0) & (first == stop) & (times != _NEVER))
        has_id = rows[self.key].is_not_null().to_numpy()
        gone = np.flatnonzero((first < 0) & has_id & (times != _NEVER) & (times < exported))
        for name in (name for name in self._features if name.startswith(FEATURE)):
            is_lost = self._features[name].is_not_null().gather(self._rows[first[early]])
            is_lost = is_lost.extend_constant(True, len(gone))
            if name in rows.columns:
                is_lost &= rows[name].is_null().gather(np.concatenate([early, gone]))
            if is_lost.any():
                yield name.removeprefix(FEATURE)

    def has_lost_versions(self, ids: pl.Series, times: Ints) -> bool:
        """Whether many of the ids that changed after these times have no version from before."""
        (first, stop), keys = self._find(ids, times), self._index[1]
        is_known = (first >= 0) & (times != _NEVER) & (stop < len(keys))
        first, stop = first[is_known], stop[is_known]
        lost, changed = (
            np.count_nonzero(np.bincount(first[which]))
            for which in (first == stop, keys[stop] == keys[first])
        )
        return bool(lost >= _FEW_LOST and lost > _SHARE_LOST * changed)

    def _find(self, ids: pl.Series, times: Ints) -> tuple[Ints, Ints]:
        hashes = ints(hash_ids(ids.to_arrow()))
        found: tuple[Ints, Ints] = _find_versions(*self._index, hashes, ints(times))
        return found


@dataclass(frozen=True)
class Lookup:
    """The versions of one table that the units of some days, or of all, use."""

    source: str
    days: Sequence[date] | None
    read: Callable[[str, pl.Series], pl.DataFrame]
    """The table's canonical rows in which this column has one of these ids."""
    static: Sequence[str] = ()
    """The features whose values also reach the time before they were available."""
    timing: Timing = "export"
    exported: int | None = None
    """When the newest export was made. With none, the timing is not checked against the units."""


def in_order(tables: Iterable[IndexedTable], config: Config) -> list[IndexedTable]:
    """Returns the tables in the order of their sources, in which they are joined."""
    names = list(config.sources)
    return sorted(tables, key=lambda table: names.index(table.source))


def join_tables(units: Units, lookups: Sequence[Lookup], config: Config) -> Units:
    """Reads the versions that these units need of each table, and joins them in that order.

    It refuses a table whose rows count from their own times, if the units show that they cannot.
    """
    refusals = dict[str, str]()
    for lookup in lookups:
        key = config.sources[lookup.source].table_key
        ids = pl.concat([getattr(units, part)[key] for part in _PARTS[key]]).unique()
        versions = lookup.read(key, ids)
        table = IndexedTable(config, lookup.source, versions, lookup.static)
        if refusal := _refuse_timing(units, lookup, table, versions, config):
            refusals[lookup.source] = refusal
        units = join_table(units, table, lookup.days)
    if refusals:
        raise ConfigError("\n".join(refusals.values()))
    return units


def join_table(units: Units, table: IndexedTable, days: Sequence[date] | None = None) -> Units:
    """Fills in a table's features as of each unit's time, on these days or on all.

    A value that is there already wins: the log's own, or an earlier table's.
    """
    joined = {
        part: pl.DataFrame(rows.to_dict() | table.join(rows.to_dict(), times))
        for part, rows, times in _keyed_rows(units, table.key, days)
    }
    return replace(units, **joined)


def _keyed_rows(
    units: Units, key: str, days: Sequence[date] | None
) -> Iterator[tuple[str, pl.DataFrame, Ints]]:
    """Yields each frame of the units that has this id, with the time of each row's unit."""
    times = ints(units.units["time"])
    if days is not None:
        times = np.where(units.units["day"].is_in(list(days)).to_numpy(), times, _NEVER)
    for part in _PARTS[key]:
        if len(rows := getattr(units, part)):
            yield part, rows, times if part == "units" else times.repeat(ints(units.units[part]))


def _refuse_timing(
    units: Units, lookup: Lookup, table: IndexedTable, versions: pl.DataFrame, config: Config
) -> str:
    """Returns why the table would tell these units their future by what it lacks, or nothing."""
    name, source = lookup.source, config.sources[lookup.source]
    is_undecided = lookup.timing == "unsure" and source.static is None
    is_guessed = lookup.timing == "own" and "available_time" not in source.columns
    if lookup.exported is None or not (is_undecided or is_guessed):
        return ""
    if lookup.static:
        table = IndexedTable(config, name, versions)
    # With no times nothing reaches back, so an id that is gone looks like any other.
    exported = lookup.exported if is_undecided and "time" in source.columns else ALWAYS
    lacking = {
        feature
        for _, rows, times in _keyed_rows(units, table.key, lookup.days)
        if is_undecided or table.has_lost_versions(rows[table.key], times)
        for feature in table.too_late_for(rows, times, exported)
    } - {*lookup.static}
    ask = _ask_for_static if is_undecided else _ask_if_history
    return ask(config, name, lacking) if lacking else ""


def _ask_if_history(config: Config, name: str, features: set[str]) -> str:
    return (
        f"{config.file}: sources.{name}.columns: the table repeats ids as a history does, but many "
        "have no version as old as the logs that name them, so these would be missing just where "
        f"a row was updated later: {', '.join(sorted(features))}. If it does hold every version, "
        "map its time as `available_time` too. If its rows are overwritten, leave out the stale "
        "ones or do not map `time`, and list under `static` the features that never change."
    )


def _ask_for_static(config: Config, name: str, features: set[str]) -> str:
    history = (
        " If the table does hold every version, map its time as `available_time` too."
        if "time" in config.sources[name].columns
        else ""
    )
    return (
        f"{config.file}: sources.{name}.static: the table is newer than some of the logs, and "
        f"cannot say what these were then: {', '.join(sorted(features))}. List under `static` "
        "the features that never change, which then reach earlier days, or write `static: []`. "
        f"The others count from each export on, and are missing before the first.{history}"
    )


@numba.njit(cache=True, nogil=True)
def _find_versions(
    offsets: Ints, keys: Ints, available: Ints, ids: Ints, times: Ints
) -> tuple[Ints, Ints]:
    """Returns where each id's versions start, or -1, and where those available at its time stop.

    `offsets` cuts the versions by their key's low bits. Each part is in order of key and time.
    """
    first, stop = np.full(len(ids), -1), np.full(len(ids), -1)
    for row, key in enumerate(ids):
        slot = key & (len(offsets) - 2)
        low, end = offsets[slot], offsets[slot + 1]
        while low < end and keys[low] < key:
            low += 1
        if low < end and keys[low] == key:
            first[row] = low
            while low < end:
                middle = (low + end) >> 1
                if keys[middle] == key and available[middle] <= times[row]:
                    low = middle + 1
                else:
                    end = middle
            stop[row] = low
    return first, stop
