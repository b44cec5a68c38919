"""Brings a store up to date with the lake, by the days that have changed since it was last loaded.

An entry holds its user's tail: the units that a request from a few days back on can need. So a
night, which also matures the days before it, reads only those days. A change further back, a longer
history or a forgotten user loads everything again. Each step can be done twice.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from functools import partial, reduce
from typing import NamedTuple, cast

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.history_store import retention
from ctxunits.pipelines.history_store.entries import (
    ITEMS,
    STATE,
    WAITING,
    Encoding,
    Entries,
    Entry,
    batched,
    hash_in,
    user_key,
)
from ctxunits.pipelines.history_store.folding import Folder, encoded_features
from ctxunits.pipelines.history_store.key_values import KeyValues
from ctxunits.pipelines.history_store.retention import fitted_units
from ctxunits.pipelines.history_store.routing import Router, owners_by_request
from ctxunits.pipelines.history_store.state import Plan, State, oldest_needed, place_of, plan_load
from ctxunits.pipelines.history_store.table_rows import ItemRows
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import ForgottenUsers
from ctxunits.pipelines.lake.units_table import read_units, widen_fields
from ctxunits.pipelines.online.history_arrays import HistoryArrays
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.online.user_timeline import encode_histories
from ctxunits.pipelines.planning.fingerprints import fingerprint
from ctxunits.pipelines.shards.runs import offsets_of, rows_of
from ctxunits.pipelines.stages.days import day_of, day_start
from ctxunits.pipelines.stages.grouping import Ints, ints, run_starts
from ctxunits.pipelines.stages.interleaving import tails
from ctxunits.pipelines.stages.links import FORGOTTEN_USER, NO_LINKS
from ctxunits.pipelines.stages.nesting import lengths_of, table_schema, without_adopted
from ctxunits.pipelines.stages.rows import hash_range
from ctxunits.schemas.config import Config

MOST_ITEMS = 200_000
"""How many shown items an entry keeps. Past that, a user's oldest units go."""

_BUCKET_BYTES = 2**27
"""How much of the lake's units is in memory at once."""
_USERS_AT_ONCE = 128


class Loaded(NamedTuple):
    days: list[date]
    """The days whose units were read."""
    users: int
    """How many users and devices had their entries written."""


def load(store: KeyValues, address: str, config: Config) -> Loaded:
    """Loads what the store lacks of a lake. It waits for any other load of the same store."""
    entries = Entries(store)
    with store.loading() as check_lock, ExitStack() as at_end:
        forgotten = ForgottenUsers.load(Lake(address)).user_hashes
        if forgotten:  # Each time, since the load that erased them may have been cut off.
            at_end.callback(store.purge)
        state = State.of(entries.one(STATE))
        is_erasing = state.forgotten != fingerprint(sorted(forgotten))
        if is_erasing and state.lake == place_of(address):  # At once, even if the load then fails.
            erase = partial(retention.without_users, forgotten=forgotten)
            entries.update(map(user_key, forgotten), erase)
        lake = LakeView(address, config)
        if (plan := plan_load(state, lake, forgotten, config, store.name)) is None:
            return Loaded([], 0)
        return _Load(entries, lake, config, plan, forgotten, check_lock).run()


class _Load:
    def __init__(
        self,
        entries: Entries,
        lake: LakeView,
        config: Config,
        plan: Plan,
        forgotten: frozenset[int],
        check_lock: Callable[[], None],
    ) -> None:
        self._entries, self._lake, self._config, self._plan = entries, lake, config, plan
        self._forgotten, self._check_lock = forgotten, check_lock
        self._is_whole, self._oldest = plan.first == date.min, oldest_needed(plan.after, config)
        self._start = WAITING
        """The units from this time on are replaced."""
        if plan.first is not None:
            self._start = 0 if self._is_whole else day_start(plan.first, config.timezone)
        first = day_of(max(self._oldest, 0), config.timezone)
        self._days = [day for day in lake.records if day >= max(plan.first or date.max, first)]
        self._features = encoded_features(config)
        since = max(retention.linked_since(lake.until, config), self._start)
        recent = lake.links.filter(pl.col("time") >= since, pl.col("user_id") != FORGOTTEN_USER)
        self._devices: dict[str, dict[str, int]] = defaultdict(dict)
        """For each user, the devices that were linked to them lately."""
        for device, time, user in recent.select("device", "time", "user_id").rows():
            self._devices[user_key(user)][user_key(device)] = time
        self._waiting_devices: set[str] = set()
        """The keys of the linked devices whose events have yet to be screened."""

    def run(self) -> Loaded:
        entries, store = self._entries, self._entries.store
        self._write_state(self._plan.during)
        if self._is_whole:
            keys = {*store.keys(-WAITING, WAITING), *map(user_key, self._forgotten)}
        else:
            expired = retention.answerable_since(self._lake.until, self._config)
            ranges = (-expired, -1), (1, self._oldest), (self._start, WAITING)
            keys = {key for ranks in ranges for key in store.keys(*ranks)}
        linked = self._lake.links.filter(pl.col("time") >= self._start)["device"]
        named = (hash_in(key) for key in (*keys, *self._devices) if key.startswith("u:"))
        users = self._load_units(np.union1d(np.fromiter(named, np.int64), ints(linked)))
        # Others draw on these, so they keep their rows until all have the units of those rows.
        shared = [*(key for key in keys if key.startswith("r:")), *self._waiting_devices, ITEMS]
        self._update(shared, self._screened)
        self._write_state(self._plan.after)

        folder = Folder(entries, self._config, self._lake)
        items = ItemRows(entries.one(ITEMS), self._config)
        for key in (key for key in store.keys(WAITING, WAITING) if key.startswith("u:")):
            if (entry := entries.one(key)).user_id is not None:
                folder.fold(entry.user_id, entry, items)
        return Loaded(self._days, users)

    def _write_state(self, state: State) -> None:
        self._update([STATE], lambda _, old: replace(old, notes=state.model_dump(mode="json")))

    def _update(self, keys: Iterable[str], change: Callable[[str, Entry], Entry]) -> None:
        for some in batched(keys):
            self._check_lock()
            self._entries.update(some, change)

    def _screened(self, key: str, entry: Entry) -> Entry:
        """Returns the entry without the events that the lake has, and without forgotten users."""
        if self._plan.first is not None:
            earlier = self._plan.during.tables_until
            entry = retention.caught_up(entry, self._lake, earlier, self._config)
        if key.startswith("r:") and not entry.owners:
            entry = replace(entry, is_forgotten=False)
        return retention.without_users(key, entry, self._forgotten)

    def _load_units(self, revisited: Ints) -> int:
        """Writes the users of the days that are read, and those others, a bucket at a time."""
        records = [self._lake.records[day] for day in self._days]
        files, schema = [file for record in records for file in record.units], self._schema()
        buckets, written = 1 + sum(record.memory for record in records) // _BUCKET_BYTES, 0
        router = Router(self._entries, self._config)
        for bounds in (hash_range(bucket, buckets) for bucket in range(buckets)):
            units = read_units(self._lake.files, files, schema, bounds)
            units = units.filter(units["user_id"].is_valid()).sort_by("user_hash")
            hashes = units["user_hash"].to_numpy()
            others = revisited[(bounds[0] <= revisited) & (revisited <= bounds[1])]
            users = np.union1d(hashes, others)
            for some in batched(map(user_key, users.tolist()), _USERS_AT_ONCE):
                self._check_lock()
                self._entries.update_together(some, partial(self._with_units, units, hashes))
            router.add_owners(owners_by_request(self._answerable(units)))
            written += len(users)
        return written

    def _schema(self) -> pa.Schema:
        """Returns the config's columns, and those days' others, which another model may read."""
        found = [table_schema(self._config)]
        for record in (self._lake.records[day] for day in self._days):
            for file in record.units[:1]:
                with self._lake.files.open_parquet(file.path) as parquet:
                    found.append(parquet.schema_arrow)
        return _widened([*found, found[0]])

    def _answerable(self, units: pa.Table) -> Iterable[tuple[str, int, int]]:
        """Returns the request id, user and time of each list that an event may still answer."""
        since = retention.answerable_since(self._lake.until, self._config)
        lists = without_adopted(units).select(["request_id", "user_hash", "time"])
        return pl.DataFrame(lists).drop_nulls().filter(pl.col("time") >= since).sort("time").rows()

    def _with_units(self, new: pa.Table, hashes: Ints, old: dict[str, Entry]) -> dict[str, Entry]:
        """Returns these entries with their users' new units in place of those of the same days."""
        wanted = np.array([hash_in(key) for key in old], np.int64)
        starts = hashes.searchsorted(wanted)
        parts = [new.take(rows_of(starts, hashes.searchsorted(wanted, "right") - starts))]
        if not self._is_whole:
            parts += filter(None, (entry.units for entry in old.values()))
        schema = _widened([*{part.schema for part in parts[1:]}, new.schema])
        units = pa.concat_tables(fitted_units(part, schema) for part in parts).combine_chunks()
        times, is_new = units["time"].to_numpy(), np.arange(len(units)) < len(parts[0])
        units = units.filter((is_new | (times < self._start)) & (times >= self._oldest))

        found = {
            user_key(own["user_hash"][0].as_py()): (own, history)
            for own, history in (self._by_user(units) if len(units) else ())
        }
        by_device = self._lake.links_of(pl.Series(wanted)).partition_by("device", as_dict=True)
        links = {user_key(cast(int, device)): own for (device,), own in by_device.items()}
        return {
            key: self._renewed(key, entry, links.get(key, NO_LINKS), *found.get(key, ()))
            for key, entry in old.items()
        }

    def _renewed(
        self,
        key: str,
        entry: Entry,
        links: pl.DataFrame,
        units: pa.Table | None = None,
        history: HistoryArrays | None = None,
    ) -> Entry:
        """Returns the entry with this of the lake. It is left unfolded if events bear on it."""
        times = (
            [time for time in links["time"].tail(1) if time >= self._oldest] if len(links) else []
        )
        if units is not None:
            entry = replace(entry, user_id=units["user_id"][0].as_py())
            times.append(pc.max(units["time"]).as_py())
        if len(links) or entry.has_links:
            entry = entry.with_links(links, entry.new_links)
        linked = retention.newest_keys(entry.linked, self._devices.get(key, {}))
        entry = replace(entry.with_units(units), newest=max(times, default=0), linked=linked)
        if entry.has_links and entry.is_waiting:
            self._waiting_devices.add(key)
            return retention.without_users(key, entry, self._forgotten)
        entry = self._screened(key, entry)
        if history is None or entry.is_waiting or entry.is_forgotten:
            return entry
        return entry.with_history(history, Encoding(self._features))

    def _by_user(self, units: pa.Table) -> Iterable[tuple[pa.Table, HistoryArrays]]:
        """Returns each user's tail, and the same encoded. All are encoded together."""
        state, config = self._plan.after, self._config
        units = tails(units, state.reach.applied(config), state.since)
        starts = np.flatnonzero(run_starts(ints(units["user_hash"].to_numpy())))
        sizes, items = np.diff(starts, append=len(units)), offsets_of(lengths_of(units["items"]))
        units = units.filter(items[starts + sizes].repeat(sizes) - items[:-1] <= MOST_ITEMS)
        if not len(units):
            return ()
        starts = np.flatnonzero(run_starts(ints(units["user_hash"].to_numpy())))
        bounds = np.append(starts, len(units))
        histories = HistoryArrays.of(encode_histories(units, config), config).split(bounds)
        return zip(map(units.slice, starts, np.diff(bounds)), histories, strict=True)


def _widened(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Returns all their columns but the candidates, each as the last to have it types it."""
    fields = reduce(widen_fields, schemas[1:], list(schemas[0]))
    return pa.schema(field for field in fields if field.name != "candidates")
