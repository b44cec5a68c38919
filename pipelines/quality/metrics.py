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
| masked_positives                | action                |                                      |
| delay                           | action                | n, for less than 2**n seconds        |
| present, missing                | feature               | for `present`, a bin of the value    |
| lowest, highest                 | feature or `position` |                                      |
| adopted                         |                       |                                      |
| user_units                      |                       | the id of one of the heaviest users  |
"""

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.days import day_start
from ctxunits.pipelines.stages.grouping import Ints, Mask, ints
from ctxunits.pipelines.stages.nesting import lengths_of, whole, without_adopted
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import HOUR, SECOND
from ctxunits.schemas.tables import ACTION, ADOPTED, FEATURE, MASKED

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


def measure(units: pa.Table, config: Config) -> pa.Table:
    """Returns the `METRICS` of these units, which hold all of a user's on any of their days."""
    own = without_adopted(units)
    entries = [*_Bucket(own, config).entries()] if len(own) else []
    if len(own) < len(units):
        days = pc.value_counts(units["day"].filter(units[ADOPTED].is_valid()))
        texts = (pa.repeat(text, len(days)) for text in ("adopted", "", ""))
        columns = [days.field("values"), *texts, days.field("counts").cast(pa.float64())]
        entries.append(pa.table(columns, METRICS))
    return pa.concat_tables([METRICS.empty_table(), *entries]).combine_chunks()


def _flags(array: pa.Array) -> Mask:
    return np.asarray(array.fill_null(False) if array.null_count else array)


def _valid_rows(array: pa.Array) -> Ints:
    return np.asarray(pc.indices_nonzero(array.is_valid())).view(np.int64)


def _octaves(values: NDArray[Any]) -> Ints:
    """Bins of numbers by sign and power of two, which need no range to be agreed beforehand."""
    with np.errstate(over="ignore"):
        bits = values.astype(np.float32).view(np.uint32)
    return (bits >> _FLOAT32_EXPONENT_SHIFT).astype(np.int64)


def octave_start(octave: int) -> float:
    """Returns the number nearest to zero in one of those bins."""
    return float(np.uint32(octave << _FLOAT32_EXPONENT_SHIFT).view(np.float32)) + 0.0


class _Bucket:
    def __init__(self, units: pa.Table, config: Config) -> None:
        self.units, self.config = units, config
        days = pc.dictionary_encode(whole(units["day"]))
        domains = pc.dictionary_encode(whole(units["domain"]))
        self.days, self.domains = days.dictionary, domains.dictionary
        self.day = np.asarray(days.indices, np.int64)
        self.cell = self.day * len(self.domains) + np.asarray(domains.indices)
        """Each unit's day and domain, as one number."""
        self.request = ~_flags(whole(units["event"]))
        items = whole(units["items"])
        self.items, self.lengths = items.flatten(), lengths_of(items)
        self.owner = np.repeat(np.arange(len(units)), self.lengths)
        """Each item's unit."""

    def entries(self) -> Iterator[pa.Table]:
        yield from self._lists()
        yield from self._positions()
        yield from self._actions()
        yield from self._features()
        yield self._heaviest_users()

    def _entries(
        self, day: Ints, metric: str, subject: str | pa.Array, key: str | pa.Array, value: Any
    ) -> pa.Table:
        texts = [
            pa.repeat(t, len(day)) if isinstance(t, str) else t for t in (metric, subject, key)
        ]
        return pa.table([self.days.take(day), *texts, pa.array(value, pa.float64())], METRICS)

    def _by_domain(
        self, metric: str, cell: Ints, key: Ints | None = None, weight: NDArray[Any] | None = None
    ) -> pa.Table:
        groups, keys, values = _tally(cell, key, weight)
        day, domain = np.divmod(groups, len(self.domains))
        return self._entries(day, metric, self.domains.take(domain), keys, values)

    def _by_day(self, metric: str, subject: str, day: Ints, key: Ints | None = None) -> pa.Table:
        days, keys, values = _tally(day, key)
        return self._entries(days, metric, subject, keys, values)

    def _extremes(self, subject: str, day: Ints, values: NDArray[Any]) -> Iterator[pa.Table]:
        found = _bounds(ints(day), values.astype(np.float64), len(self.days))
        for metric, extremes in zip(("lowest", "highest"), found, strict=True):
            days = np.flatnonzero(np.isfinite(extremes))
            yield self._entries(days, metric, subject, "", extremes[days])

    def _lists(self) -> Iterator[pa.Table]:
        cell, request, lengths = self.cell, self.request, self.lengths
        starts = np.array([day_start(day, self.config.timezone) for day in self.days.to_pylist()])
        hour = (np.asarray(self.units["time"]) - starts[self.day]) // HOUR
        target = _flags(whole(self.units["target"]))
        pool = lengths_of(whole(self.units["candidates"]))
        acted = self.owner[self._acted(self.config.action_names[0])]
        yield self._by_domain("units", cell)
        yield self._by_domain("requests", cell, hour, request)
        yield self._by_domain("shown", cell, hour, lengths * request)
        yield self._by_domain("acted", cell[acted], hour[acted])
        yield self._by_domain("targets", cell, None, target)
        yield self._by_domain("target_items", cell, None, np.where(pool, pool, lengths) * target)
        yield self._by_domain("anonymous", cell[np.asarray(self.units["user_id"].is_null())])
        yield self._by_domain("list_length", cell, lengths.clip(0, LAST_POSITION), request)

    def _positions(self) -> Iterator[pa.Table]:
        cell, owner, lengths = self.cell, self.owner, self.lengths
        logged = self.items.field("position")
        placed, position = np.asarray(logged.is_valid()), np.asarray(logged.fill_null(0))
        slot, acted = position.clip(0, LAST_POSITION), self._acted(self.config.action_names[0])
        yield self._by_domain("shown_at", np.where(self.request, cell, -1).repeat(lengths), slot)
        yield self._by_domain("acted_at", cell[owner[acted]], slot[acted])

        # Items stand by position, so gaps lie between neighbours and extremes at the ends.
        ends = np.cumsum(lengths)
        gap = placed[1:] & (np.diff(position) != 1)
        gap[ends[:-1] - 1] = False
        yield self._by_domain("position_gaps", cell[np.unique(owner[1:][gap])])
        starts = ends - lengths
        counts = np.add.reduceat(placed, starts, dtype=np.int32)
        edges = np.concatenate([starts[counts > 0], (starts + counts - 1)[counts > 0]])
        yield from self._extremes("position", self.day[owner[edges]], position[edges])

    def _acted(self, action: str) -> Ints:
        """Marks the items of requests on which the action was taken."""
        rows = _valid_rows(self.items.field(ACTION + action))
        return rows[self.request[self.owner[rows]]]

    def _actions(self) -> Iterator[pa.Table]:
        shown_at = np.asarray(self.items.field("time"))
        for action in self.config.actions:
            rows = self._acted(action)
            known = np.asarray(self.items.field(ACTION + action).take(rows), np.int64)
            seconds, day = (known - shown_at[rows]).clip(0) // SECOND, self.day[self.owner[rows]]
            is_masked = _flags(self.items.field(MASKED + action))
            masked = self.owner[is_masked]
            yield self._by_day("positives", action, day)
            yield self._by_day("masked_positives", action, day[is_masked[rows]])
            yield self._by_day("delay", action, day, np.frexp(seconds)[1].astype(np.int64))
            yield self._by_day("masked", action, self.day[masked[self.request[masked]]])

    def _features(self) -> Iterator[pa.Table]:
        """Measures the features of requests.

        An event has no context, and often no item features.
        """
        features, candidates = self.config.features, whole(self.units["candidates"])
        day = np.where(self.request, self.day, -1)
        for name in (*features.context, *features.user):
            yield from self._feature(name, whole(self.units[FEATURE + name]), day)
        lists = [(self.items, self.lengths), (candidates.flatten(), lengths_of(candidates))]
        for rows, lengths in lists:
            of_rows = day.repeat(lengths)
            for name in features.item:
                if len(rows) and FEATURE + name in rows.type.names:
                    yield from self._feature(name, rows.field(FEATURE + name), of_rows)

    def _feature(self, name: str, values: pa.Array, day: Ints) -> Iterator[pa.Table]:
        match self.config.features.declared[name].kind:
            case "numeric":
                numbers = values.to_numpy(zero_copy_only=False)
                present, bins = np.isfinite(numbers), _octaves(numbers)
                yield from self._extremes(name, day, numbers)
            case "categorical" | "text":
                present, bins = np.asarray(values.is_valid()), hash_ids(values) & (_HASH_BINS - 1)
            case _:
                lengths = lengths_of(values)
                present, bins = lengths > 0, _octaves(lengths)
        yield self._by_day(
            "present", name, day if present.all() else np.where(present, day, -1), bins
        )
        yield self._by_day("missing", name, day[~present])

    def _heaviest_users(self) -> pa.Table:
        users = pc.dictionary_encode(whole(self.units["user_id"]))
        known = np.asarray(users.is_valid())
        user = np.asarray(users.indices.drop_null(), np.int64)
        pairs, counts = np.unique(user * len(self.days) + self.day[known], return_counts=True)
        user, day = np.divmod(pairs, len(self.days))
        # Ties go by id, so that the same users are named whatever the buckets.
        by_id = np.asarray(pc.rank(users.dictionary))[user]
        order = np.lexsort((by_id, -counts, day))
        place = np.arange(len(order)) - np.searchsorted(day[order], day[order])
        top = order[place < HEAVIEST_USERS]
        return self._entries(
            day[top], "user_units", "", users.dictionary.take(user[top]), counts[top]
        )


def _tally(
    group: Ints, key: Ints | None, weight: NDArray[Any] | None = None
) -> tuple[Ints, str | pa.Array, Ints]:
    """Returns the groups and keys that have any weight, and their totals.

    Group -1 is not counted.
    """
    keys, weights = (ints(np.empty(0) if given is None else given) for given in (key, weight))
    totals = np.zeros((group.max(initial=0) + 1, keys.max(initial=0) + 1), np.int64)
    _add_up(totals, ints(group), keys, weights)
    groups, found = totals.nonzero()
    return groups, "" if key is None else pa.array(found).cast(pa.string()), totals[groups, found]


@numba.njit(cache=True, nogil=True)
def _add_up(totals: Ints, groups: Ints, keys: Ints, weights: Ints) -> None:
    for row, group in enumerate(groups):
        if group >= 0:
            totals[group, keys[row] if len(keys) else 0] += weights[row] if len(weights) else 1


@numba.njit(cache=True, nogil=True)
def _bounds(groups: Ints, values: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Returns the least and the greatest finite value of each group."""
    found = np.full((2, count), np.inf)
    found[1] = -np.inf
    for row, group in enumerate(groups):
        value = values[row]
        if group >= 0 and np.isfinite(value):
            found[0, group], found[1, group] = (
                min(found[0, group], value),
                max(found[1, group], value),
            )
    return found
