"""Exact counts over a bucket of units, from which a day's checks and report are made.

Buckets combine by adding, or by `min` and `max` for `lowest` and `highest`. Nothing sums
fractions, so a day's metrics are the same to the bit however its units were divided.

| metric                          | subject               | key                                  |
| ------------------------------- | --------------------- | ------------------------------------ |
| units                           | domain                |                                      |
| requests, shown, acted          | domain                | the hour of the day                  |
| targets, target_items           | domain                |                                      |
| anonymous, position_gaps        | domain                |                                      |
| list_length                     | domain                | shown items                          |
| shown_at, acted_at              | domain                | position, or 0 if unknown            |
| positives, masked               | action                |                                      |
| delay                           | action                | n, for less than 2**n seconds        |
| present, missing                | feature               | for `present`, a bin of the value    |
| lowest, highest                 | feature or `position` |                                      |
| user_units                      |                       | the id of one of the heaviest users  |
"""

from collections.abc import Iterator
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.days import day_start
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import HOUR, SECOND
from ctxunits.schemas.tables import ACTION, FEATURE, MASKED

METRICS = pa.schema(
    [
        ("day", pa.date32()),
        ("metric", pa.string()),
        ("subject", pa.string()),
        ("key", pa.string()),
        ("value", pa.float64()),
    ]
)
HEAVIEST_USERS = 10
LAST_POSITION = 100
"""Later positions, and longer lists, are counted with this one."""

_HASH_BINS = 32
_FLOAT32_EXPONENT_SHIFT = 23

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_] | np.bool_
Entry = tuple[date, str, str, str, float]


def measure(units: pa.Table, config: Config) -> pa.Table:
    """The `METRICS` of these units, which hold all of a user's units on any of their days."""
    entries = list(_Bucket(units, config).entries()) if len(units) else []
    columns = zip(*entries, strict=True) if entries else [[]] * len(METRICS)
    return pa.table(dict(zip(METRICS.names, columns, strict=True)), METRICS)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _flags(array: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.fill_null(array, False))


def _lengths(lists: pa.Array) -> Ints:
    return np.asarray(pc.fill_null(pc.list_value_length(lists), 0), np.int64)


def _octaves(values: NDArray[Any]) -> Ints:
    """Bins of numbers by sign and power of two, which need no range to be agreed beforehand."""
    with np.errstate(over="ignore"):
        bits = values.astype(np.float32).view(np.uint32)
    return (bits >> _FLOAT32_EXPONENT_SHIFT).astype(np.int64)


class _Bucket:
    def __init__(self, units: pa.Table, config: Config) -> None:
        self.units, self.config = units, config
        days = pc.dictionary_encode(_whole(units["day"]))
        domains = pc.dictionary_encode(_whole(units["domain"]))
        self.days: list[date] = days.dictionary.to_pylist()
        self.domains: list[str] = domains.dictionary.to_pylist()
        self.day = np.asarray(days.indices, np.int64)
        self.cell = self.day * len(self.domains) + np.asarray(domains.indices)
        """Each unit's day and domain, as one number."""
        self.request = ~_flags(_whole(units["event"]))
        items = _whole(units["items"])
        self.items, self.lengths = items.flatten(), _lengths(items)
        self.owner = np.repeat(np.arange(len(units)), self.lengths)
        """Each item's unit."""

    def entries(self) -> Iterator[Entry]:
        yield from self._lists()
        yield from self._actions()
        yield from self._features()
        yield from self._heaviest_users()

    def _by_domain(
        self, metric: str, cell: Ints, key: Ints | None = None, weight: NDArray[Any] | None = None
    ) -> Iterator[Entry]:
        for group, name, value in _tally(cell, key, weight):
            day, domain = divmod(group, len(self.domains))
            yield self.days[day], metric, self.domains[domain], name, value

    def _by_day(
        self, metric: str, subject: str, day: Ints, key: Ints | None = None
    ) -> Iterator[Entry]:
        for group, name, value in _tally(day, key):
            yield self.days[group], metric, subject, name, value

    def _extremes(self, subject: str, day: Ints, values: NDArray[Any]) -> Iterator[Entry]:
        for metric, pick, start in ("lowest", np.fmin, np.inf), ("highest", np.fmax, -np.inf):
            found = np.full(len(self.days), start)
            pick.at(found, day, values.astype(np.float64, copy=False))
            for index in np.flatnonzero(np.isfinite(found)):
                yield self.days[index], metric, subject, "", float(found[index])

    def _lists(self) -> Iterator[Entry]:
        cell, request, lengths, owner = self.cell, self.request, self.lengths, self.owner
        starts = np.array([day_start(day, self.config.timezone) for day in self.days])
        hour = (np.asarray(self.units["time"]) - starts[self.day]) // HOUR
        target = _flags(_whole(self.units["target"]))
        pool = _lengths(_whole(self.units["candidates"]))
        yield from self._by_domain("units", cell)
        yield from self._by_domain("requests", cell, hour, request)
        yield from self._by_domain("shown", cell, hour, lengths * request)
        yield from self._by_domain("targets", cell, None, target)
        yield from self._by_domain(
            "target_items", cell, None, np.where(pool, pool, lengths) * target
        )
        yield from self._by_domain("anonymous", cell[np.asarray(self.units["user_id"].is_null())])
        yield from self._by_domain("list_length", cell, lengths.clip(0, LAST_POSITION), request)

        logged = self.items.field("position")
        placed = np.asarray(logged.is_valid())
        position = np.asarray(pc.fill_null(logged, 0))
        slot = position.clip(0, LAST_POSITION)
        main = self.items.field(ACTION + self.config.action_names[0])
        acted = np.flatnonzero(np.asarray(main.is_valid()))
        acted = acted[request[owner[acted]]]
        yield from self._by_domain("shown_at", cell[owner], slot, request[owner])
        yield from self._by_domain("acted_at", cell[owner[acted]], slot[acted])
        yield from self._by_domain("acted", cell[owner[acted]], hour[owner[acted]])

        # Items stand by position, so gaps lie between neighbours and extremes at the ends.
        gap = placed[1:] & (owner[1:] == owner[:-1]) & (np.diff(position) != 1)
        yield from self._by_domain("position_gaps", cell[np.unique(owner[1:][gap])])
        ends = np.cumsum(lengths)
        edges = np.concatenate([ends - lengths, ends - 1]) if placed.all() else placed
        yield from self._extremes("position", self.day[owner[edges]], position[edges])

    def _actions(self) -> Iterator[Entry]:
        shown_at = np.asarray(self.items.field("time"))
        for action in self.config.actions:
            known = self.items.field(ACTION + action)
            rows = np.flatnonzero(np.asarray(known.is_valid()))
            rows = rows[self.request[self.owner[rows]]]
            seconds = (np.asarray(known.take(rows)) - shown_at[rows]).clip(0) // SECOND
            day = self.day[self.owner[rows]]
            masked = self.owner[_flags(self.items.field(MASKED + action))]
            yield from self._by_day("positives", action, day)
            yield from self._by_day("delay", action, day, np.frexp(seconds)[1].astype(np.int64))
            yield from self._by_day("masked", action, self.day[masked[self.request[masked]]])

    def _features(self) -> Iterator[Entry]:
        """Of requests: an event has no context, and often none of an item's features."""
        features, candidates = self.config.features, _whole(self.units["candidates"])
        for name in (*features.context, *features.user):
            values = _whole(self.units[FEATURE + name])
            yield from self._feature(name, values, self.day, self.request)
        lists: list[tuple[pa.Array, Ints, Flags]] = [
            (self.items, self.day[self.owner], self.request[self.owner]),
            (candidates.flatten(), np.repeat(self.day, _lengths(candidates)), np.True_),
        ]
        for rows, day, counted in lists:
            for name in features.item:
                if len(rows) and FEATURE + name in rows.type.names:
                    yield from self._feature(name, rows.field(FEATURE + name), day, counted)

    def _feature(self, name: str, values: pa.Array, day: Ints, counted: Flags) -> Iterator[Entry]:
        match self.config.features.declared[name].kind:
            case "numeric":
                numbers = values.to_numpy(zero_copy_only=False)
                present, bins = np.isfinite(numbers), _octaves(numbers)
                yield from self._extremes(name, day, np.where(present & counted, numbers, np.nan))
            case "categorical" | "text":
                present, bins = np.asarray(values.is_valid()), hash_ids(values) & (_HASH_BINS - 1)
            case _:
                lengths = _lengths(values)
                present, bins = lengths > 0, _octaves(lengths)
        for group, key, value in _tally(day, bins, present & counted):
            yield self.days[group], "present", name, key, value
        yield from self._by_day("missing", name, day[~present & counted])

    def _heaviest_users(self) -> Iterator[Entry]:
        users = pc.dictionary_encode(_whole(self.units["user_id"]))
        known = np.asarray(users.is_valid())
        user = np.asarray(users.indices.drop_null(), np.int64)
        pairs, counts = np.unique(user * len(self.days) + self.day[known], return_counts=True)
        user, day = np.divmod(pairs, len(self.days))
        # Ties go by id, so that the same users are named whatever the buckets.
        by_id = np.asarray(pc.rank(users.dictionary))[user]
        order = np.lexsort((by_id, -counts, day))
        place = np.arange(len(order)) - np.searchsorted(day[order], day[order])
        top = order[place < HEAVIEST_USERS]
        for row, name in zip(top, users.dictionary.take(user[top]).to_pylist(), strict=True):
            yield self.days[day[row]], "user_units", "", name, float(counts[row])


def _tally(
    group: Ints, key: Ints | None, weight: NDArray[Any] | None = None
) -> Iterator[tuple[int, str, float]]:
    """The total weight of each group and key that has any. Both are small and not negative."""
    width = 1 if key is None else int(key.max(initial=0)) + 1
    totals = np.bincount(group if key is None else group * width + key, weight)
    for cell in np.flatnonzero(totals).tolist():
        yield cell // width, "" if key is None else str(cell % width), float(totals[cell])
