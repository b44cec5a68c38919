"""What serving reads from a lake: timelines, item and user tables, and item statistics."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from datetime import date
from functools import lru_cache, partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.features import ItemCounts, counts_reach, counts_schema
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.links import StoredLinks
from ctxunits.pipelines.lake.records import DayRecord, Records, TableCopy
from ctxunits.pipelines.lake.table_copies import read_copy
from ctxunits.pipelines.lake.units_table import read_units
from ctxunits.pipelines.online.user_timeline import Timeline
from ctxunits.pipelines.planning.exports import read_kept_tables
from ctxunits.pipelines.planning.file_facts import read_inventory
from ctxunits.pipelines.planning.fingerprints import fingerprint, meaning
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.runs import rows_of
from ctxunits.pipelines.stages.adoption import loans_of
from ctxunits.pipelines.stages.days import day_end, day_of, day_start, reach_back, timeline_reach
from ctxunits.pipelines.stages.grouping import ints
from ctxunits.pipelines.stages.links import first_links
from ctxunits.pipelines.stages.lookups import IndexedTable
from ctxunits.pipelines.stages.nesting import table_schema
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY
from ctxunits.schemas.errors import InputError

CACHE_BYTES = 2**29
"""The most bytes of units kept in memory. Encoded for a request, they take as much again."""
_TIMELINE_BYTES = 10_000  # Arrow's and Python's objects around even an empty one
_SILENCE = 2 * DAY  # A log that stops this long before the lake's last day is taken to have ended.


class LakeView:
    """A lake as it was when this was made. Several threads may use it at once.

    A `time` is that of the request, in milliseconds. By default it is after the lake's last day.
    """

    def __init__(self, address: str | os.PathLike[str], config: Config) -> None:
        self.files, self._config = Lake(os.fspath(address)), config
        records = Records.load(self.files)
        self.records = dict(sorted(records.committed.items()))
        if not self.records:
            raise InputError(f"{address}: no day is built; run `ctxunits build` first")
        self._last = max(self.records)
        last = self.records[self._last]
        if changed := last.inputs.conflicts(meaning(config)):
            raise InputError(f"{address}: its {changed[0]} is not what the model was trained with")

        # A log that has never had a row has its watermark before all times, and holds nothing up.
        reached = (mark for mark in last.inputs.watermarks.values() if mark > 0)
        end = min(last.as_of, day_end(self._last, config.timezone), *reached, *self._ends_of_logs())
        # Rows just before the end may belong with later ones: a click that beat its exposure, or
        # the candidates of a list that had not been shown yet.
        self.until: int = end - max(config.matching.early_action, config.units.max_pause)
        """A request's `history` needs the user's rows from this time on, and no older ones."""

        self._built_until = min(last.as_of, day_end(self._last, config.timezone) - 1)
        kept = read_kept_tables(self.files)
        self._newest = [table.snapshot for table in kept.values()]
        self._newest += [snapshot for snapshot in last.snapshots if snapshot.source not in kept]

        self._exported = {
            table.source: max(export.time for export in table.exports)
            for table in self._newest
            if table.exports
        }
        """When the newest export of each table that has exports was made."""
        days = [record.version for record in self.records.values()]
        self.version = fingerprint(days, self.until, [table.paths for table in self._newest])
        """Changes whenever the units, the tables or `until` do."""

        self.links = StoredLinks(self.files, records.links() * config.has_links).all()
        """Each device's changes of user, in order of device."""
        self._devices = ints(self.links["device"])

        self._timelines: OrderedDict[tuple[str, date], Timeline] = OrderedDict()
        self._cached_bytes, self._lock = 0, threading.Lock()
        # Caches of bound methods would keep a replaced view, tables and all, until a collection.
        self._counts = lru_cache(4)(partial(_read_counts, self.files, self.records, config))
        self._table = lru_cache(4 * len(config.sources))(partial(_read_table, self.files, config))
        self.counts()
        self.tables()

    def until_of(self, source: str) -> int:
        """Returns `until`, or the time of the source's newest export if that is earlier."""
        return min(self.until, self._exported.get(source, self.until))

    def counts(self, time: int | None = None) -> ItemCounts:
        return self._counts(self._day(time))

    def tables(self, time: int | None = None) -> list[IndexedTable]:
        """Returns the tables as a built day took them, or after the last day the newest."""
        day = self._day(time)
        record = self.records[min(built for built in self.records if built >= day)]
        snapshots = self._newest if time is None or time > self._built_until else record.snapshots
        return [self._table(s) for s in snapshots if s.source in self._config.sources and s.paths]

    def timeline(self, user_id: str | int, time: int | None = None) -> Timeline:
        return self.timelines([user_id], time)[str(user_id)]

    def timelines(
        self, user_ids: Iterable[str | int], time: int | None = None
    ) -> dict[str, Timeline]:
        """Returns these users' timelines, read in one pass. The last used stay in memory."""
        day, wanted = self._day(time), set(map(str, user_ids))
        with self._lock:
            cached = (user for user in wanted if (user, day) in self._timelines)
            found = {user: self._timelines[user, day] for user in cached}
        if missing := sorted(wanted - found.keys()):
            found |= self._read_timelines(missing, day)
        with self._lock:
            for user, timeline in found.items():
                if (user, day) not in self._timelines:
                    self._timelines[user, day] = timeline
                    self._cached_bytes += _size(timeline)
                self._timelines.move_to_end((user, day))
            while self._cached_bytes > CACHE_BYTES:
                self._cached_bytes -= _size(self._timelines.popitem(last=False)[1])
        return found

    def links_of(self, devices: pl.Series) -> pl.DataFrame:
        first = self._devices.searchsorted(ints(devices))
        counts = self._devices.searchsorted(ints(devices), "right") - first
        return self.links[rows_of(first, counts)]

    def device_units(self, logins: Mapping[str, int], time: int | None) -> list[pa.Table]:
        """Returns the own units of each of these devices whose login is recent."""
        since = self._recent_since(self._day(time))
        recent = (device for device, login in logins.items() if login >= since)
        return [timeline.units for timeline in self.timelines(recent, time).values()]

    def _recent_since(self, last: date) -> int:
        """Returns the earliest login whose device's lists a request's newer rows can answer."""
        return day_start(last, self._config.timezone) - _SILENCE - reach_back(self._config)

    def _ends_of_logs(self) -> list[int]:
        """Returns the newest time in each log in use: a few clicks past midnight make no day."""
        newest: dict[str, int] = {}
        for facts in read_inventory(self.files).values():
            source = self._config.sources.get(facts.source)
            if source and not source.is_table and facts.newest_kept is not None:
                newest[facts.source] = max(facts.newest_kept, newest.get(facts.source, 0))
        in_use = day_start(self._last, self._config.timezone) - _SILENCE
        return [time for time in newest.values() if time >= in_use]

    def _day(self, time: int | None) -> date:
        """Returns the last day that a request needs."""
        return self._last if time is None else min(self._last, day_of(time, self._config.timezone))

    def _read_timelines(self, user_ids: list[str], last: date) -> dict[str, Timeline]:
        config, ids = self._config, pa.array(user_ids, pa.string())
        schema, hashes = table_schema(config), hash_ids(ids)
        reach = timeline_reach(config) + config.units.max_span
        held = pl.DataFrame({"user_hash": hashes, "user": np.arange(len(ids))})
        links: dict[tuple[str], pl.DataFrame] = {}
        if config.has_links:
            theirs = self.links.filter(pl.col("user_id").is_in(user_ids))
            theirs = theirs.select("device", of="user_id").unique()
            linked = self.links_of(theirs["device"].unique())
            links = linked.join(theirs, "device").partition_by(
                "of", as_dict=True, include_key=False
            )
            loans = loans_of(first_links(linked)).filter(
                pl.col("login") >= self._recent_since(last)
            )
            lent = loans.join(held, "user_hash").select(user_hash="device", user="user")
            held, reach = pl.concat([held, lent]), max(reach, _SILENCE + 2 * reach_back(config))
        keys = held["user_hash"].to_numpy()
        bounds = int(keys.min()), int(keys.max())
        parts = [schema.empty_table()]
        records = _within(self.records, last, reach, config)
        for file in (file for record in records for file in record.units):
            units = read_units(self.files, [file], schema, bounds)
            parts.append(units.filter(pc.is_in(units["user_hash"], pa.array(keys))))
        units = pa.concat_tables(parts).combine_chunks()
        found = pl.DataFrame(units.select(["user_hash"])).with_row_index("row")
        found = found.join(held, "user_hash").sort("user", "row")
        cuts = np.searchsorted(ints(found["user"]), np.arange(1, len(ids)))
        return {
            user: Timeline(config, user, units.take(own), links.get((user,)))
            for user, own in zip(user_ids, np.split(ints(found["row"]), cuts), strict=True)
        }


def _within(
    records: Mapping[date, DayRecord], last: date, reach: int, config: Config
) -> list[DayRecord]:
    first = day_of(day_start(last, config.timezone) - reach, config.timezone)
    return [record for day, record in records.items() if first <= day <= last]


def _read_counts(
    files: Lake, records: Mapping[date, DayRecord], config: Config, last: date
) -> ItemCounts:
    counted = _within(records, last, counts_reach(config), config)
    paths = (path for record in counted for path in record.counts)
    return ItemCounts.of(files.read_parquet(paths, counts_schema(config.action_names)), config)


def _read_table(files: Lake, config: Config, snapshot: TableCopy) -> IndexedTable:
    rows = read_copy(files, snapshot, config.sources[snapshot.source].table_key)
    return IndexedTable(config, snapshot.source, rows, snapshot.static)


def _size(timeline: Timeline) -> int:
    return int(timeline.units.get_total_buffer_size()) + _TIMELINE_BYTES
