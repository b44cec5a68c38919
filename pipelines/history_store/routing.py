"""Takes events to the entries of their users, devices and requests.

A row goes to the entry of the user or the device that it names. One that may belong with another's
list also goes to the entry of its request id, which knows who made that request. An entry that
changes then tells those who draw on it: a request its owners, and a device its users.

So no step depends on which row came first, and each can be done twice.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import polars as pl

from ctxunits.pipelines.history_store.entries import Entries, Entry, request_key, user_key
from ctxunits.pipelines.history_store.retention import (
    MOST_LINKED,
    MOST_ROWS,
    RECEIVED,
    ids_in,
    newest_keys,
    screened,
    stamp_of,
    with_more_rows,
)
from ctxunits.pipelines.history_store.table_rows import add_item_rows
from ctxunits.pipelines.stages.days import reach_back
from ctxunits.pipelines.stages.links import FORGOTTEN_USER, as_links
from ctxunits.pipelines.stages.rows import links_in, stack
from ctxunits.pipelines.stages.units import feature_columns
from ctxunits.pipelines.stages.versions import TIMES
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import BY_DEVICE, Reason

MOST_IDS = 20_000
"""How many users, devices and requests one call may name."""
MOST_AHEAD = 30 * DAY
"""How long after both the clock and the lake's end a row may be stamped.

A later one would never leave the store, and as the newest would push out those of the present.
"""

Times = dict[str, dict[str, int]]
"""For some keys, other keys with a time each."""


class Routed(NamedTuple):
    users: list[str]
    """The keys of those whose encoded histories are now out of date."""
    set_aside: Counter[str]


class _Log(NamedTuple):
    """One source's rows, with what decides where each goes."""

    name: str
    role: str
    rows: pl.DataFrame
    users: list[str | None]
    requests: list[str | None]
    times: list[int]


class Router:
    def __init__(self, entries: Entries, config: Config) -> None:
        self._entries, self._config = entries, config

    def add(self, rows: Mapping[str, pl.DataFrame], lake_until: int) -> Routed:
        """Stores canonical rows, by source."""
        config, set_aside, now = self._config, Counter[str](), time.time_ns() // 10**6
        latest = max(now, lake_until) + MOST_AHEAD
        rows = {name: _up_to(latest, own, set_aside) for name, own in rows.items()}
        rows = {name: self._prepared(name, own, now) for name, own in rows.items() if len(own)}
        items = {name: rows.pop(name) for name in config.sources_of("items") if name in rows}
        logs = [self._log(name, own) for name, own in rows.items()]
        ids = sum(len({i for log in logs for i in getattr(log, k)}) for k in ("users", "requests"))
        if ids > MOST_IDS:
            cause = f"they name {ids:,} users and requests"
            raise InputError(f"events: {cause}, which is over the limit of {MOST_IDS:,}")
        if items:
            add_item_rows(self._entries, items, config)

        told: Times = defaultdict(dict)
        users, forgotten = self._to_users(logs, told, set_aside)
        self._to_requests(logs, forgotten, told, set_aside)
        if config.has_links:
            self._to_devices(logs, forgotten, told)
        return Routed(list(dict.fromkeys([*users, *self._tell(told)])), set_aside)

    def add_owners(self, owners: Times) -> None:
        """Notes who made some requests of the lake, and when."""
        told: Times = defaultdict(dict)
        self._entries.update(owners, lambda key, one: _owned(key, one, owners[key], told))
        self._tell(told)

    def _prepared(self, name: str, rows: pl.DataFrame, now: int) -> pl.DataFrame:
        source = self._config.sources[name]
        if source.role == "candidates":
            # A history has no candidates. They only give their unit its time and context.
            rows = rows.drop(feature_columns(self._config, rows, "item"))
            rows = rows.unique(pl.selectors.exclude("item_id"), maintain_order=True)
            rows = rows.with_columns(item_id=pl.lit("candidate"))
        stated = next((name for name in TIMES if name in rows.columns), "time")
        if "time" not in rows.columns:
            rows = rows.with_columns(time=pl.lit(None, pl.Int64))
        if not rows[stated].has_nulls():
            return rows
        received = pl.when(pl.col(stated).is_null()).then(pl.lit(now, pl.Int64))
        return rows.with_columns(received.alias(RECEIVED))

    def _log(self, name: str, rows: pl.DataFrame) -> _Log:
        role = self._config.sources[name].role
        if BY_DEVICE in rows.columns and role in ("exposures", "candidates"):
            # A row that takes its time from its request takes its user from there too.
            is_open = pl.col(BY_DEVICE).fill_null(False) & pl.col("time").is_null()
            rows = rows.with_columns(pl.when(~is_open).then("user_id"))
        users, requests = (ids_in(rows, key).to_list() for key in ("user_id", "request_id"))
        is_plain = not {RECEIVED, "available_time"} & {*rows.columns}
        times = rows["time"] if is_plain else rows.select(stamp_of(rows)).to_series()
        return _Log(name, role, rows, users, requests, times.to_list())

    def _to_users(
        self, logs: list[_Log], told: Times, set_aside: Counter[str]
    ) -> tuple[list[str], set[str]]:
        """Returns the keys of the users and devices that got rows, and the forgotten users' ids."""
        places: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number, log in enumerate(logs):
            for row, user in enumerate(log.users):
                if user is not None:
                    places[user][number].append(row)
        ids, forgotten = {user_key(user): user for user in places}, set()

        def add(key: str, entry: Entry) -> Entry:
            own = places[user := ids[key]]
            if entry.is_forgotten and not entry.has_links:
                forgotten.add(user)
                return entry
            if entry.is_forgotten and entry.links.sort("time")["user_id"][-1] == FORGOTTEN_USER:
                forgotten.add(user)  # A device on which nobody else has logged in since.
            rows = {logs[number].name: logs[number].rows[at] for number, at in own.items()}
            entry = screened(replace(with_more_rows(entry, rows, self._config), user_id=user))
            times = [logs[number].times[row] for number, at in own.items() for row in at]
            self._tell_users(key, entry, min(times), max(times), told)
            return entry

        self._entries.update(ids, add)
        set_aside += Counter(
            {Reason.FORGOTTEN.value: sum(len(at) for u in forgotten for at in places[u].values())}
        )
        return [key for key, user in ids.items() if user not in forgotten], forgotten

    def _to_requests(
        self, logs: list[_Log], forgotten: set[str], told: Times, set_aside: Counter[str]
    ) -> None:
        owners: Times = defaultdict(dict)
        places: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        is_completed = bool(self._config.sources_of("requests"))
        for number, log in enumerate(logs):
            for row, (user, request) in enumerate(zip(log.users, log.requests, strict=True)):
                may_be_placed = request is not None and (is_completed or log.role == "actions")
                if user is None and not may_be_placed:
                    set_aside[Reason.NO_USER.value] += 1
                if request is None:
                    continue
                if user is not None and log.role in ("exposures", "requests"):
                    owners[request][user] = max(log.times[row], owners[request].get(user, 0))
                is_loose = user is None or log.role in ("actions", "requests")
                if may_be_placed and is_loose and user not in forgotten:
                    places[request][number].append(row)
        ids = {request_key(request): request for request in (*owners, *places)}

        def add(key: str, entry: Entry) -> Entry:
            made = owners[request := ids[key]]
            if made and not entry.owners and made.keys() <= forgotten:
                entry = replace(entry, is_forgotten=True)
            elif made.keys() - forgotten and entry.is_forgotten:
                entry = replace(entry, is_forgotten=False)
            entry = _owned(key, entry, {user_key(u): when for u, when in made.items()}, told)
            rows, newest = {}, 0
            for number, at in places[request].items():
                log = logs[number]
                if log.role == "actions":  # One of an owner's own has reached that owner.
                    at = [r for r in at if not _is_owner(log.users[r], entry)]
                if at:
                    rows[log.name] = log.rows[at]
                    newest = max(newest, *(log.times[row] for row in at))
            for owner in entry.owners if rows else ():
                told[owner][key] = max(newest, told[owner].get(key, 0))
            return screened(with_more_rows(entry, rows, self._config) if rows else entry)

        self._entries.update(ids, add)

    def _to_devices(self, logs: list[_Log], forgotten: set[str], told: Times) -> None:
        stated = [as_links(links_in(log.rows)) for log in logs]
        if not any(map(len, stated)):
            return
        links = stack(stated).with_columns(
            pl.col("user_id").replace(list(forgotten), [FORGOTTEN_USER] * len(forgotten))
        )
        by_device = links.partition_by("device", as_dict=True)
        new = {user_key(cast(int, device)): own for (device,), own in by_device.items()}

        def add(key: str, entry: Entry) -> Entry:
            both = pl.concat([entry.new_links, new[key]]).unique().sort("time", "user_id")
            kept = pl.concat([both.head(1), both.slice(1).tail(MOST_ROWS)])  # The first is a login.
            entry = screened(entry.with_links(entry.lake_links, kept))
            times = new[key]["time"].to_list()
            self._tell_users(key, entry, min(times), max(times), told)
            return entry

        self._entries.update(new, add)

    def _tell_users(self, key: str, device: Entry, first: int, last: int, told: Times) -> None:
        """Notes the users on whom a change to a device's rows between these times may bear."""
        if not device.has_links:
            return
        links = device.links.sort("time", "user_id")
        start = links["time"].search_sorted(first - reach_back(self._config)) - 1
        users = links["user_id"].slice(max(start, 0)).unique(maintain_order=True).tail(MOST_LINKED)
        for user in {user_key(user) for user in users if user != FORGOTTEN_USER} - {key}:
            told[user][key] = max(last, told[user].get(key, 0))

    def _tell(self, told: Times) -> list[str]:
        """Outdates these entries, each with the keys that it is to draw on. Returns their keys."""
        further: Times = defaultdict(dict)

        def link(key: str, entry: Entry, news: Times) -> Entry:
            if entry.is_forgotten and not entry.has_links:
                return entry
            if times := [when for other, when in news[key].items() if other.startswith("r:")]:
                self._tell_users(key, entry, min(times), max(times), further)
            return replace(entry.outdated(), linked=newest_keys(entry.linked, news[key]))

        self._entries.update(told, lambda key, entry: link(key, entry, told))
        self._entries.update(list(further), lambda key, entry: link(key, entry, further))
        return [*told, *further]


def _up_to(latest: int, rows: pl.DataFrame, set_aside: Counter[str]) -> pl.DataFrame:
    """Returns the rows that are stamped no later than this, and counts the others."""
    for name in (name for name in TIMES if name in rows.columns):
        if cast(int, rows[name].max() or 0) > latest:
            is_stray = (rows[name] > latest).fill_null(False)
            set_aside[Reason.STRAY_TIME.value] += int(is_stray.sum())
            rows = rows.filter(~is_stray)
    return rows


def _owned(key: str, request: Entry, owners: Mapping[str, int], told: Times) -> Entry:
    """Returns the request's entry with these owners too. If it has rows, all owners are told."""
    merged = newest_keys(request.owners, owners)
    if owners and request.sources:
        for owner in merged:
            told[owner][key] = max(merged.values())
    return request if merged == request.owners else replace(request, owners=merged)


def _is_owner(user: str | None, request: Entry) -> bool:
    return user is not None and user_key(user) in request.owners


def owners_by_request(units: Iterable[tuple[str, int, int]]) -> Times:
    """Returns for `add_owners` some units' request ids, with their users' hashes and times."""
    owners: Times = defaultdict(dict)
    for request, user, when in units:
        owners[request_key(request)][user_key(user)] = when
    return owners
