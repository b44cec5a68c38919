"""What was known of a history at its target's time: later items are absent, later actions unset."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numba import njit

from ctxunits.pipelines.shards.columns import NEVER, Array, Runs, Stack, offsets_of
from ctxunits.pipelines.shards.history import Histories, UnitArrays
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
    """The rows of those units. Shown rows come first, so that a history is one run of rows."""

    def __init__(
        self, tables: Sequence[pa.Table], units: UnitArrays, actions: Sequence[str]
    ) -> None:
        self.order: Array | None = None
        """Each row's place in the tables; None if no row has moved."""
        self.columns = Stack(tables)
        self.shown_offsets = offsets_of(units.rows)
        self.candidate_offsets = np.full(len(units.rows) + 1, self.shown_offsets[-1])
        candidates = self.columns.numbers("candidate", np.bool_)
        if candidates.any():
            self.order = np.argsort(candidates, kind="stable")
            self.columns = Stack(tables, self.order)
            before = offsets_of(candidates)[self.shown_offsets]
            self.shown_offsets -= before
            self.candidate_offsets = self.shown_offsets[-1] + before

        self.ids = self.columns.hashes("item_id")
        self.times = self.columns.numbers("time", np.int64)
        self.positions = self.columns.numbers("position", np.int16, UNKNOWN_POSITION)
        self.closed = self.columns.numbers("closed", np.int16)
        self.action_times = np.empty((len(actions), len(self.times)), np.int64)
        for times, action in zip(self.action_times, actions, strict=True):
            times[:] = self.columns.numbers(f"action.{action}", np.int64, NEVER)
        self.feedback, self.stamps, self._settled, self.widest = _summarise(
            units.firsts, self.shown_offsets, self.times, self.action_times
        )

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
        unit_runs = np.empty((2, len(histories.starts) + len(targets)), np.int64)
        item_runs = np.empty((2, len(histories.starts) + unsettled + len(rows)), np.int64)
        item_offsets = np.empty(unit_count + 1, np.int32)
        ages = np.empty(unit_count, np.float32)
        feedback = np.empty(item_count, np.int16)
        candidates = np.empty_like(rows)
        _lay_out(
            histories,
            (targets, times, offsets, rows),
            (self.shown_offsets, self.stamps, self._settled),
            (self.times, self.action_times, self.feedback),
            (unit_runs, item_runs, item_offsets, ages, feedback, candidates),
        )
        return Selection(
            Runs(unit_runs[0], unit_runs[1], unit_count),
            Runs(item_runs[0], item_runs[1], item_count),
            example_offsets,
            item_offsets,
            ages,
            feedback,
            candidates,
            rows,
        )

    def _count(self, histories: Histories, times: Array) -> tuple[Array, Array, int]:
        counts: tuple[Array, Array, int]
        counts = _count(histories, times, self.shown_offsets, self._settled, self.times)
        return counts


@njit(cache=True, nogil=True)
def _summarise(
    firsts: Array, offsets: Array, times: Array, action_times: Array
) -> tuple[Array, Array, Array, Array]:
    """Each row's final feedback, and three things of each unit.

    They are the stamp of its first item, the time after which nothing changes in it or in any
    earlier unit of its timeline, and the most items in any of those.
    """
    feedback = np.zeros(len(times), np.int16)
    latest = times.copy()
    for action in range(len(action_times)):
        for row in range(len(times)):
            time = action_times[action, row]
            feedback[row] |= (time != NEVER) << action
            latest[row] = max(latest[row], time if time != NEVER else -NEVER)
    stamps, settled = np.empty_like(firsts), np.empty_like(firsts)
    widest = np.empty(len(firsts), np.int32)
    last, most = -NEVER, 0
    for unit in range(len(firsts)):
        if firsts[unit] == unit:
            last, most = -NEVER, 0
        stamp = NEVER
        for row in range(np.uint64(offsets[unit]), np.uint64(offsets[unit + 1])):
            stamp, last = min(stamp, times[row]), max(last, latest[row])
        most = max(most, offsets[unit + 1] - offsets[unit])
        stamps[unit], settled[unit], widest[unit] = stamp, last, most
    return feedback, stamps, settled, widest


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
    units: tuple[Array, ...],
    items: tuple[Array, ...],
    outputs: tuple[Array, ...],
) -> None:
    """Settled units are copied whole. Only the newest few are looked at row by row."""
    targets, times, candidate_offsets, candidate_rows = examples
    offsets, stamps, settled = units
    row_times, action_times, final_feedback = items
    unit_runs, item_runs, item_offsets, ages, feedback, candidates = outputs
    unit_run = item_run = unit_at = item_at = 0
    for example in range(len(targets)):
        time = times[example]
        for run in range(histories.offsets[example], histories.offsets[example + 1]):
            start, stop = histories.starts[run], histories.stops[run]
            unit_runs[0, unit_run], unit_runs[1, unit_run] = start, stop - start
            unit_run += 1
            source, to, shift = np.uint64(start), np.uint64(unit_at), item_at - offsets[start]
            for step in range(np.uint64(stop - start)):
                ages[to + step] = (time - stamps[source + step]) * 0.001
                item_offsets[to + step] = offsets[source + step] + shift

            calm = _settled_until(settled, start, stop, time)
            length = offsets[calm] - offsets[start]
            item_runs[0, item_run], item_runs[1, item_run] = offsets[start], length
            item_run += 1
            source, to = np.uint64(offsets[start]), np.uint64(item_at)
            for step in range(np.uint64(length)):
                feedback[to + step] = final_feedback[source + step]
            item_at += length

            for unit in range(calm, stop):
                item_offsets[unit_at + unit - start] = item_at
                for row in range(offsets[unit], offsets[unit + 1]):
                    if row_times[row] < time:
                        item_runs[0, item_run], item_runs[1, item_run] = row, 1
                        bits = 0
                        for action in range(len(action_times)):
                            bits |= (action_times[action, row] < time) << action
                        feedback[item_at] = bits
                        item_run += 1
                        item_at += 1
            unit_at += stop - start

        unit_runs[0, unit_run], unit_runs[1, unit_run] = targets[example], 1
        ages[unit_at], item_offsets[unit_at] = 0, item_at
        unit_run += 1
        unit_at += 1
        for candidate in range(candidate_offsets[example], candidate_offsets[example + 1]):
            item_runs[0, item_run], item_runs[1, item_run] = candidate_rows[candidate], 1
            feedback[item_at], candidates[candidate] = 0, item_at
            item_run += 1
            item_at += 1
    item_offsets[unit_at] = item_at
