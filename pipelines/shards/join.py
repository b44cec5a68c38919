"""Merges the timelines of a base and its layers, without moving a row until it is read."""

from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Joined:
    """Timelines whose units lie in several pairs of tables."""

    parts: Sequence[Timelines]
    order: Array | None
    """Each unit's row among the parts' units laid end to end. None if they are read as they lie."""
    breaks: Array
    """Places at which a timeline begins, even if the unit before is of the same user."""

    @classmethod
    def of(cls, sources: "Timelines | Joined | Sequence[Timelines | Joined]") -> Self:
        """Lays timelines end to end. No history reaches from one source into another."""
        parts: list[Timelines] = []
        orders, breaks, stored, taken, is_merged = [], [np.empty(0, np.int64)], 0, 0, False
        for source in [sources] if isinstance(sources, Timelines | Joined) else sources:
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
        return Stack([part.units for part in self.parts], self.order)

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


def join(
    parts: Sequence[Timelines],
    wanted: Sequence[Array | bool],
    until: Sequence[int],
    rules: ExampleRules | None = None,
    window: int = 0,
) -> Joined:
    """The timelines of the users who have a wanted unit, in order of the user's hash.

    Each part holds other days than the rest, and the oldest comes first. Its units count if their
    time is before its `until`. With `rules`, units too old for the wanted ones' histories are left
    out, unless they became known within `window` of one.
    """
    most = rules.max_units if rules and not rules.domain_caps else _ALL_UNITS
    whole = Joined.of(parts)
    users, offsets = whole.units.hashes("user_id"), whole.unit_offsets
    known, times = (whole.units.numbers(name, np.int64) for name in ("known", "time"))
    flags = np.empty(len(users), np.bool_)
    for number, of_part in enumerate(wanted):
        flags[offsets[number] : offsets[number + 1]] = of_part
    opens = np.ones(len(users), np.bool_)
    np.not_equal(users[1:], users[:-1], out=opens[1:])
    opens[whole.breaks] = True
    starts = np.flatnonzero(opens)
    by_user = np.argsort(users[starts], kind="stable")
    limits = np.repeat(np.array(until, np.int64), np.diff(np.searchsorted(starts, offsets)))
    runs = (starts[by_user], np.append(starts[1:], len(users))[by_user], limits[by_user])
    order, ties = _merge(runs, offsets, users, known, times, flags, most, window)
    for start, stop in ties.tolist():
        order[start:stop] = _break_tie(whole, order[start:stop])
    return Joined(parts, order, np.zeros(1, np.int64))


def _break_tie(whole: Joined, tied: Array) -> list[int]:
    """Orders units of several days that became known together, as the rules of history do."""

    def key(unit: int) -> tuple[Any, ...]:
        number = int(np.searchsorted(whole.unit_offsets, unit, "right")) - 1
        units, items = whole.parts[number].units, whole.parts[number].items
        row = unit - int(whole.unit_offsets[number])
        first = int(units["rows"][:row].to_numpy().sum())
        rows = items.slice(first, units["rows"][row].as_py())
        shown = rows["item_id"].to_numpy()[~Stack([rows]).numbers("candidate", np.bool_)]
        domain, request, time = (units[n][row].as_py() for n in ("domain", "request_id", "time"))
        return domain, request is not None, request, min(shown), time

    return sorted(tied.tolist(), key=key)


def _item_runs(parts: Sequence[Timelines], order: Array) -> Runs:
    offsets = offsets_of(Stack([part.units for part in parts]).numbers("rows", np.int64))
    return Runs.end_to_end(*_coalesce(order, offsets))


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
def _coalesce(order: Array, offsets: Array) -> tuple[Array, Array]:
    """The starts and lengths of the units' rows, with neighbours as one run."""
    starts, lengths = np.empty(len(order) + 1, np.int64), np.zeros(len(order) + 1, np.int64)
    run, last, first = 0, -2, 0
    for unit in order:
        is_new = unit != last + 1
        run += is_new
        first = offsets[unit] if is_new else first
        starts[run], lengths[run], last = first, offsets[unit + 1] - first, unit
    return starts[1 : run + 1], lengths[1 : run + 1]


@njit(cache=True, nogil=True)
def _merge(
    runs: tuple[Array, Array, Array],
    part_offsets: Array,
    users: Array,
    known: Array,
    times: Array,
    wanted: Array,
    most: int,
    window: int,
) -> tuple[Array, Array]:
    """The order, and the ranges of it in which units of different parts are tied.

    A run is one user's units in one part. The runs come by user, and then by part.
    """
    starts, stops, limits = runs
    order, moments = np.empty(len(users), np.int64), np.empty(len(users), np.int64)
    ties = [(0, 0)]
    run = end = 0
    while run < len(starts):
        user, begin, earliest, overlaps = users[starts[run]], end, NEVER, False
        while run < len(starts) and users[starts[run]] == user:
            middle = end
            for unit in range(starts[run], stops[run]):
                if times[unit] < limits[run] and (user != MISSING_ID or wanted[unit]):
                    order[end], moments[end] = unit, known[unit]
                    earliest = min(earliest, times[unit] if wanted[unit] else NEVER)
                    end += 1
            run += 1
            # Rarely, a unit becomes known after its day's midnight and after a later day's unit.
            first = middle
            if user != MISSING_ID and middle < end:
                while first > begin and moments[first - 1] >= moments[middle]:
                    first -= 1
            if first < middle:
                overlaps = True
                merged = first + np.argsort(moments[first:end], kind="mergesort")
                order[first:end], moments[first:end] = order[merged], moments[merged]
        if earliest == NEVER:
            end = begin
            continue
        if user == MISSING_ID:
            continue

        oldest = first_at_least(moments, begin, end, earliest) - most
        if oldest > begin:
            oldest = first_at_least(moments, begin, end, min(moments[oldest], earliest - window))
            end -= oldest - begin
            for place in range(begin, end):
                order[place] = order[place + oldest - begin]
                moments[place] = moments[place + oldest - begin]
        first = begin
        while overlaps and first < end:
            stop = first + 1
            while stop < end and moments[stop] == moments[first]:
                stop += 1
            if stop - first > 1:
                part = np.searchsorted(part_offsets, order[first], side="right")
                if order[stop - 1] >= part_offsets[part]:
                    ties.append((first, stop))
            first = stop
    return order[:end], np.array(ties)[1:]
