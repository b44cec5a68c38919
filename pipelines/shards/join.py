"""Merges the timelines of a base and its layers, without moving a row until it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numba import njit

from ctxunits.pipelines.shards.columns import NEVER, Stack, plain
from ctxunits.pipelines.shards.runs import Array, Runs, first_at_least, offsets_of, rows_of
from ctxunits.pipelines.shards.shared_vectors import is_shared, joined_vectors
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.schemas.features import MISSING_ID

_ALL_UNITS = 2**62
_LEFT_OUT = -1


@dataclass(frozen=True)
class Joined:
    """Timelines whose units lie in several pairs of tables."""

    parts: Sequence[Timelines]
    order: Array | None
    """Each unit's row among the parts' units laid end to end. None if they are read as they lie."""
    breaks: Array
    """Places at which a timeline begins, even if the unit before is of the same user."""
    arranged: Mapping[str, Array] = field(default_factory=dict)
    """Columns of the units that are at hand in this order already."""

    @classmethod
    def of(cls, sources: "Timelines | Joined | Sequence[Timelines | Joined]") -> "Joined":
        """Lays timelines end to end. No history reaches from one source into another."""
        listed = [sources] if isinstance(sources, Timelines | Joined) else sources
        if len(listed) == 1 and isinstance(listed[0], Joined):
            return listed[0]
        parts: list[Timelines] = []
        orders, breaks, stored, taken, is_merged = [], [np.empty(0, np.int64)], 0, 0, False
        for source in listed:
            if isinstance(source, Timelines):
                source = Joined([source], None, np.zeros(1, np.int64))
            size = sum(len(part.units) for part in source.parts)
            parts += source.parts
            orders.append((source.order, stored, size))
            breaks.append(source.breaks[source.breaks < len(source)] + taken)
            stored, taken = stored + size, taken + len(source)
            is_merged |= source.order is not None
        if not is_merged:
            return cls(parts, None, np.concatenate(breaks))
        rows = [start + (np.arange(size) if own is None else own) for own, start, size in orders]
        return cls(parts, np.concatenate(rows), np.concatenate(breaks))

    def __len__(self) -> int:
        return int(self.unit_offsets[-1]) if self.order is None else len(self.order)

    @cached_property
    def unit_offsets(self) -> Array:
        """Where each part's units begin, among those that `order` numbers."""
        return offsets_of(np.array([len(part.units) for part in self.parts], np.int64))

    @cached_property
    def units(self) -> Stack:
        return Stack([part.units for part in self.parts], self.order, self.arranged)

    @cached_property
    def items(self) -> Stack:
        runs = None if self.order is None else _item_runs(self.parts, self.order)
        return Stack([part.items for part in self.parts], runs)

    def take(self, units: Array) -> "Joined":
        """Only the units at these ascending places."""
        order = units if self.order is None else self.order[units]
        return Joined(self.parts, order, np.searchsorted(units, self.breaks))

    def timelines(self) -> Timelines:
        """The same as one pair of tables, which copies every column."""
        if self.order is None and len(self.parts) == 1:
            return self.parts[0]
        order = np.arange(len(self)) if self.order is None else self.order
        stored = np.sort(order)
        cuts = np.searchsorted(stored, self.unit_offsets)
        parts = [
            take_units(part, stored[cuts[number] : cuts[number + 1]] - self.unit_offsets[number])
            for number, part in enumerate(self.parts)
        ]
        together = Timelines(_concat([p.units for p in parts]), _concat([p.items for p in parts]))
        return take_units(together, np.searchsorted(stored, order))


def take_units(timelines: Timelines, units: Array) -> Timelines:
    """The units at these places, with their rows."""
    runs = _item_runs([timelines], units)
    return Timelines(
        timelines.units.take(units), timelines.items.take(rows_of(runs.starts, runs.lengths))
    )


@dataclass(frozen=True)
class Part:
    """The units of some days, by user and then by `known`, as `join` takes them."""

    timelines: Timelines
    users: Array
    """The hash of the user of each run of units."""
    lengths: Array
    """The units in each run."""
    known: Array
    times: Array
    until: int = NEVER
    """Units count if their time is before this."""
    wanted: Array | bool = False
    """The units for whose sake a user's timeline is joined."""
    rows: Array | None = None
    """Each unit's row in `timelines`, if like units share one."""

    @classmethod
    def of(cls, timelines: Timelines, until: int = NEVER, wanted: Array | bool = False) -> Self:
        units = Stack([timelines.units])
        known, times = (units.numbers(name, np.int64) for name in ("known", "time"))
        return cls(timelines, *runs_of(units.hashes("user_id")), known, times, until, wanted)


def runs_of(values: Array) -> tuple[Array, Array]:
    """The value and the length of each run of equal values."""
    opens = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=opens[1:])
    starts = np.flatnonzero(opens)
    return values[starts], np.diff(starts, append=len(values))


def join(parts: Sequence[Part], rules: ExampleRules | None = None, window: int = 0) -> Joined:
    """The timelines of the users who have a wanted unit, in order of the user's hash.

    Each part holds other days than the rest, and the oldest comes first. With `rules`, units too
    old for the wanted ones' histories are left out, unless they became known within `window`.
    """
    whole = Joined.of([part.timelines for part in parts])
    users, offsets = np.concatenate([part.users for part in parts]), whole.unit_offsets
    known = np.concatenate([part.known for part in parts])
    rows, earliest, at = np.empty(len(known), np.int64), [], 0
    for part, first in zip(parts, offsets, strict=False):
        own = rows[at : at + len(part.known)]
        np.add(np.arange(len(own)) if part.rows is None else part.rows, first, out=own)
        is_late = part.times >= part.until
        np.copyto(own, _LEFT_OUT, where=is_late)
        earliest.append(np.full(len(part.users), NEVER))
        if part.wanted is not False and len(own):
            times = np.where(part.wanted & ~is_late, part.times, NEVER)
            earliest[-1] = np.minimum.reduceat(times, offsets_of(part.lengths)[:-1])
            # A unit with no user is in no history.
            own[(times == NEVER) & np.repeat(part.users == MISSING_ID, part.lengths)] = _LEFT_OUT
        at += len(own)
    bounds = offsets_of(np.concatenate([part.lengths for part in parts]))
    runs = (np.argsort(users, kind="stable"), users, bounds, np.concatenate(earliest))
    most = rules.max_units if rules and not rules.domain_caps else _ALL_UNITS
    order, known, users, ties = _merge(runs, rows, known, offsets, most, window)
    for start, stop in ties.tolist():
        order[start:stop] = _break_tie(whole, order[start:stop])
    return Joined(whole.parts, order, np.zeros(1, np.int64), {"known": known, "user_id": users})


def _break_tie(whole: Joined, tied: Array) -> list[int]:
    """Orders units of several days that became known together, as the rules of history do."""

    def key(unit: int) -> tuple[Any, ...]:
        number = int(np.searchsorted(whole.unit_offsets, unit, "right")) - 1
        units, items = whole.parts[number].units, whole.parts[number].items
        row = unit - int(whole.unit_offsets[number])
        first = int(units["rows"][:row].to_numpy().sum())
        rows = items.slice(first, units["rows"][row].as_py())
        is_shown = ~Stack([rows]).numbers("candidate", np.bool_)
        shown, times = (rows[name].to_numpy()[is_shown] for name in ("item_id", "time"))
        domain, request, time = (units[n][row].as_py() for n in ("domain", "request_id", "time"))
        return min(0, times.min() - time), domain, request is not None, request, min(shown), time

    return sorted(tied.tolist(), key=key)


def _item_runs(parts: Sequence[Timelines], order: Array) -> Runs:
    offsets = offsets_of(Stack([part.units for part in parts]).numbers("rows", np.int64))
    is_first = np.zeros(len(offsets), np.bool_)
    is_first[offsets_of(np.array([len(part.units) for part in parts], np.int64))] = True
    return Runs.end_to_end(*_coalesce(order, offsets, is_first))


def _concat(tables: list[pa.Table]) -> pa.Table:
    """Each block chooses which columns to code, so all but vectors are decoded first."""
    in_all = set.intersection(*(set(table.column_names) for table in tables))
    shared = sorted({f.name for t in tables for f in t.schema if is_shared(f.type)} & in_all)
    others = (table.drop_columns(shared) for table in tables)
    decoded = (pa.table([*map(plain, table.columns)], table.column_names) for table in others)
    whole = pa.concat_tables(decoded, promote_options="permissive").combine_chunks()
    for name in shared:
        chunks = [chunk for table in tables for chunk in table[name].chunks]
        whole = whole.append_column(name, joined_vectors(chunks))
    return whole


@njit(cache=True, nogil=True)
def _coalesce(order: Array, offsets: Array, is_first: Array) -> tuple[Array, Array]:
    """The starts and lengths of the units' rows, with neighbours in one part as one run."""
    starts, lengths = np.empty(len(order) + 1, np.int64), np.empty(len(order) + 1, np.int64)
    run, last, first = 0, -2, 0
    for unit in order:
        if offsets[unit] < offsets[unit + 1]:
            is_new = (unit != last + 1) | is_first[unit]
            run += is_new
            first = offsets[unit] if is_new else first
            starts[run], lengths[run], last = first, offsets[unit + 1] - first, unit
    return starts[1 : run + 1], lengths[1 : run + 1]


@njit(cache=True, nogil=True)
def _merge(
    runs: tuple[Array, Array, Array, Array],
    rows: Array,
    known: Array,
    part_offsets: Array,
    most: int,
    window: int,
) -> tuple[Array, Array, Array, Array]:
    """The joined units' rows, `known` and users, and the ranges in which several parts are tied.

    A run is one user's units in one part. `runs` has their order, by user and then by part, and
    then their users, their offsets, and the time of each one's earliest wanted unit.
    """
    by_user, users, bounds, earliest = runs
    order, moments, owners = np.empty_like(rows), np.empty_like(rows), np.empty_like(rows)
    ties = [(0, 0)]
    stop = end = 0
    while stop < len(by_user):
        start, user, begin, since = stop, users[by_user[stop]], end, NEVER
        while stop < len(by_user) and users[by_user[stop]] == user:
            since = min(since, earliest[by_user[stop]])
            stop += 1
        overlaps = False
        for run in by_user[start : stop if since != NEVER else start]:
            if user == MISSING_ID and earliest[run] == NEVER:
                continue
            middle = end
            for unit in range(np.uint64(bounds[run]), np.uint64(bounds[run + 1])):
                order[np.uint64(end)], moments[np.uint64(end)] = rows[unit], known[unit]
                end += rows[unit] != _LEFT_OUT
            # Rarely, a unit becomes known after its day's midnight and after a later day's unit.
            if begin < middle < end and moments[middle - 1] >= moments[middle]:
                overlaps = True
        if overlaps and user != MISSING_ID:
            merged = begin + np.argsort(moments[begin:end], kind="mergesort")
            order[begin:end], moments[begin:end] = order[merged], moments[merged]

        oldest = first_at_least(moments, begin, end, since) - most
        if oldest > begin and user != MISSING_ID:
            oldest = first_at_least(moments, begin, end, min(moments[oldest], since - window))
            end -= oldest - begin
            for place in range(np.uint64(begin), np.uint64(end)):
                order[place] = order[place + np.uint64(oldest - begin)]
                moments[place] = moments[place + np.uint64(oldest - begin)]
        owners[begin:end] = user
        while overlaps and user != MISSING_ID and begin < end:
            after = first_at_least(moments, begin, end, moments[begin] + 1)
            if after - begin > 1:
                part = np.searchsorted(part_offsets, order[begin], side="right")
                if order[after - 1] >= part_offsets[part]:
                    ties.append((begin, after))
            begin = after
    return order[:end], moments[:end], owners[:end], np.array(ties)[1:]
