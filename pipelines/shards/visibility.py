"""What was known of a history at its target's time: later items are absent, later actions unset."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import njit

from ctxunits.pipelines.shards.columns import NEVER, Stack
from ctxunits.pipelines.shards.history import Histories, UnitArrays
from ctxunits.pipelines.shards.runs import (
    AHEAD,
    Array,
    Runs,
    allocate,
    copy_runs,
    offsets_of,
    prefetch,
)
from ctxunits.schemas.batch import UNKNOWN_POSITION


class Selection(NamedTuple):
    """The rows that make a batch, and the columns that depend on the examples' times."""

    units: Runs
    items: Runs
    example_offsets: Array
    item_offsets: Array
    ages: Array
    feedback: Array
    candidates: Array
    """Where the candidates are among the batch's items."""
    candidate_rows: Array


class ItemArrays:
    """The columns of those units' rows. Shown rows come first, so a history is one run."""

    def __init__(self, columns: Stack, units: UnitArrays, actions: Sequence[str]) -> None:
        self.order: Array | None = None
        """Each row's place in `columns`; None if no row has moved."""
        self.columns = columns
        self.shown_offsets = offsets_of(units.rows)
        self.candidate_offsets = np.full(len(units.rows) + 1, self.shown_offsets[-1])
        candidates = self.columns.numbers("candidate", np.bool_)
        if candidates.any():
            self.order = np.argsort(candidates, kind="stable")
            self.columns = columns.take(self.order)
            before = offsets_of(candidates)[self.shown_offsets]
            self.shown_offsets -= before
            self.candidate_offsets = self.shown_offsets[-1] + before

        self.times = self.columns.numbers("time", np.int64)
        self.positions = self.columns.numbers("position", np.int16, UNKNOWN_POSITION)
        self.closed = self.columns.numbers("closed", np.int16)
        self.action_times = allocate(len(actions) * len(self.times), np.int64).reshape(
            len(actions), len(self.times)
        )
        for times, action in zip(self.action_times, actions, strict=True):
            self.columns.numbers(f"action.{action}", np.int64, NEVER, out=times)
        self.feedback, self.stamps, self._settled = _summarise(
            units.firsts, self.shown_offsets, self.times, self.action_times
        )

    @cached_property
    def ids(self) -> Array:
        return self.columns.hashes("item_id")

    def sizes(self, histories: Histories, times: Array) -> tuple[Array, Array]:
        """How many units and how many items each history shows at its time."""
        return self._count(histories, times)[:2]

    def select(
        self, histories: Histories, targets: Array, times: Array, offsets: Array, rows: Array
    ) -> Selection:
        """Lays out each history and then its target, whose candidates are a range of `rows`."""
        units, items, unsettled = self._count(histories, times)
        example_offsets = offsets_of(units + 1, np.int32)
        unit_count, item_count = int(example_offsets[-1]), int(items.sum()) + len(rows)
        unit_runs = np.empty((3, len(histories.starts) + len(targets)), np.int64)
        item_runs = np.empty((3, len(histories.starts)), np.int64)
        singles = allocate(2 * (len(rows) + unsettled), np.int64).reshape(2, len(rows) + unsettled)
        singles[0, : len(rows)] = rows
        single_feedback = np.zeros(len(rows) + unsettled, np.int16)
        item_offsets, ages = allocate(unit_count + 1, np.int32), allocate(unit_count, np.float32)
        used = _lay_out(
            histories,
            (targets, times, offsets),
            (self.shown_offsets, self.stamps, self._settled, self.times, self.action_times),
            (unit_runs, item_runs, singles, single_feedback, item_offsets, ages),
        )
        item_rows = Runs(item_count, *item_runs, *singles)
        feedback = copy_runs(self.feedback, item_rows)
        feedback[singles[1]] = single_feedback
        return Selection(
            Runs(unit_count, *(part[:used] for part in unit_runs)),
            item_rows,
            example_offsets,
            item_offsets,
            ages,
            feedback,
            candidates=singles[1, : len(rows)],
            candidate_rows=rows,
        )

    def _count(self, histories: Histories, times: Array) -> tuple[Array, Array, int]:
        counts: tuple[Array, Array, int]
        counts = _count(histories, times, self.shown_offsets, self._settled, self.times)
        return counts


@njit(cache=True, nogil=True)
def _summarise(
    firsts: Array, offsets: Array, times: Array, action_times: Array
) -> tuple[Array, Array, Array]:
    """Each row's final feedback, and two times of each unit.

    They are the stamp of its first item, and the time after which nothing changes in it or in any
    earlier unit of its timeline.
    """
    feedback = np.zeros(len(times), np.int16)
    latest = times.copy()
    for action in range(len(action_times)):
        for row in range(len(times)):
            time = action_times[action, row]
            feedback[row] |= (time != NEVER) << action
            latest[row] = max(latest[row], time if time != NEVER else -NEVER)
    stamps, settled = np.empty_like(firsts), np.empty_like(firsts)
    last = -NEVER
    for unit in range(len(firsts)):
        if firsts[unit] == unit:
            last = -NEVER
        stamp = NEVER
        for row in range(np.uint64(offsets[unit]), np.uint64(offsets[unit + 1])):
            stamp, last = min(stamp, times[row]), max(last, latest[row])
        stamps[unit], settled[unit] = stamp, last
    return feedback, stamps, settled


@njit(inline="always")
def _settled_until(settled: Array, start: int, stop: int, time: int) -> int:
    while stop > start and settled[stop - 1] >= time:
        stop -= 1
    return stop


@njit(cache=True, nogil=True)
def _count(
    histories: Histories, times: Array, offsets: Array, settled: Array, row_times: Array
) -> tuple[Array, Array, int]:
    units, items = np.zeros_like(times), np.zeros_like(times)
    unsettled = 0
    for example in range(len(times)):
        for run in range(histories.offsets[example], histories.offsets[example + 1]):
            coming = min(run + AHEAD, len(histories.starts) - 1)
            prefetch(offsets, histories.starts[coming])
            prefetch(offsets, histories.stops[coming])
            prefetch(settled, histories.stops[coming] - 1)
            start, stop = histories.starts[run], histories.stops[run]
            calm = _settled_until(settled, start, stop, times[example])
            known = 0
            for row in range(offsets[calm], offsets[stop]):
                known += row_times[row] < times[example]
            units[example] += stop - start
            items[example] += offsets[calm] - offsets[start] + known
            unsettled += known
    return units, items, unsettled


@njit(cache=True, nogil=True)
def _lay_out(
    histories: Histories,
    examples: tuple[Array, ...],
    stored: tuple[Array, ...],
    outputs: tuple[Array, ...],
) -> int:
    """Fills a batch's layout. Settled units are one run, and only the newest go row by row.

    Those rows follow the candidates in `singles`. Returns the number of runs of units.
    """
    targets, times, candidate_offsets = examples
    offsets, stamps, settled, row_times, action_times = stored
    unit_runs, item_runs, singles, single_feedback, item_offsets, ages = outputs
    used = unit_at = item_at = 0
    single = np.int64(candidate_offsets[-1])
    for example in range(len(targets)):
        time, stop = times[example], -1
        coming = targets[min(example + AHEAD, len(targets) - 1)]
        prefetch(stamps, coming - 1)
        prefetch(stamps, coming - 8)
        for run in range(histories.offsets[example], histories.offsets[example + 1]):
            start, stop = histories.starts[run], histories.stops[run]
            _set_run(unit_runs, used, start, stop - start, unit_at)
            used += 1
            # Unsigned places spare the check for negative indexes, so that LLVM vectorises.
            source, to, shift = np.uint64(start), np.uint64(unit_at), item_at - offsets[start]
            for step in range(np.uint64(stop - start)):
                ages[to + step] = (time - stamps[source + step]) * 0.001
                item_offsets[to + step] = offsets[source + step] + shift

            calm = _settled_until(settled, start, stop, time)
            _set_run(item_runs, run, offsets[start], offsets[calm] - offsets[start], item_at)
            item_at += offsets[calm] - offsets[start]
            for unit in range(calm, stop):
                item_offsets[unit_at + unit - start] = item_at
                for row in range(offsets[unit], offsets[unit + 1]):
                    if row_times[row] < time:
                        singles[0, single], singles[1, single] = row, item_at
                        for action in range(len(action_times)):
                            single_feedback[single] |= (action_times[action, row] < time) << action
                        single += 1
                        item_at += 1
            unit_at += stop - start

        if stop == targets[example]:
            unit_runs[1, used - 1] += 1
        else:
            _set_run(unit_runs, used, targets[example], 1, unit_at)
            used += 1
        ages[unit_at], item_offsets[unit_at] = 0, item_at
        unit_at += 1
        for candidate in range(candidate_offsets[example], candidate_offsets[example + 1]):
            singles[1, candidate] = item_at
            item_at += 1
    item_offsets[unit_at] = item_at
    return used


@njit(inline="always")
def _set_run(runs: Array, run: int, start: int, length: int, place: int) -> None:
    runs[0, run], runs[1, run], runs[2, run] = start, length, place
