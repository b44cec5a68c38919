"""Item counts on their way from each bucket to a day's files, and from there to packing.

No task takes more than one range of the items, unless all the counts are few.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import partial

import pyarrow as pa

from ctxunits.jobs.engines.base import choose_buckets
from ctxunits.jobs.steps.parts import MemoryBudget, by_day
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.features import counts_schema
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.item_counts import (
    ByItem,
    describe_counts,
    item_ranges,
    paths_of,
    sum_counts,
    write_by_item,
)
from ctxunits.pipelines.lake.records import DayRecord
from ctxunits.pipelines.packing.statistics import (
    ASKED_FROM,
    AllCounts,
    Answers,
    answer,
    ask,
    release_counts,
)
from ctxunits.pipelines.packing.tasks import Sources
from ctxunits.pipelines.stages.rows import hash_range

_FEW_FILES = 2
_SUMMED_AT_ONCE = 64
"""Buckets whose counts a task adds up. More take several rounds, or each task would open all."""
_FEW_ROWS = 2**22
"""The most rows of counts that a process holds whole."""


def keep_counts(budget: MemoryBudget, counts: pa.Table) -> list[tuple[date, ByItem]]:
    """Returns a part for each day of one bucket's counts, in memory if there is room."""
    is_held = budget.holds(counts)
    return [
        (day, ByItem(part, len(part)) if is_held else write_by_item(budget.lake, day, part))
        for day, part in by_day(counts.sort_by("day"))
        if day
    ]


def store_counts(work: Workspace, parts: Iterable[tuple[date, ByItem]]) -> dict[date, list[ByItem]]:
    """Adds up the buckets' counts, which repeat the popular items, and returns each day's files."""
    # Each day has runs, and no item is in two files of a run.
    runs: dict[date, list[list[ByItem]]] = defaultdict(list)
    for day, part in parts:
        runs[day].append([part])
    stored = {day: [part for (part,) in own] for day, own in runs.items()}
    if all(len(own) == len(paths_of(own)) <= _FEW_FILES for own in stored.values()):
        return stored
    while runs:
        summed = _sum_runs(work, runs)
        stored |= {day: own[0] for day, own in summed.items()}
        runs = {day: own for day, own in summed.items() if len(own) > 1}
    return stored


def _sum_runs(
    work: Workspace, runs: dict[date, list[list[ByItem]]]
) -> dict[date, list[list[ByItem]]]:
    """Makes one run of every `_SUMMED_AT_ONCE`, and removes the files that it read."""
    groups = [
        (day, [part for run in own[start : start + _SUMMED_AT_ONCE] for part in run])
        for day, own in runs.items()
        for start in range(0, len(own), _SUMMED_AT_ONCE)
    ]
    jobs = [
        [(day, parts, items) for items in item_ranges(sum(part.rows for part in parts))]
        for day, parts in groups
    ]
    task = partial(sum_counts, work.lake, counts_schema(work.config.action_names))
    sums = iter(work.engine.map(task, [job for own in jobs for job in own]))
    summed = defaultdict(list)
    for (day, parts), own in zip(groups, jobs, strict=True):
        summed[day].append([next(sums) for _ in own])
        work.lake.remove(paths_of(parts))
    return summed


@contextmanager
def item_statistics(
    work: Workspace, sources: Sources, counted: Sequence[DayRecord]
) -> Iterator[AllCounts | Answers]:
    """Gives the statistics that the targets of `sources` need, from the counts of these days."""
    lake, config = work.lake, work.config
    describe = partial(describe_counts, lake)
    paths = tuple(path for record in counted for path in record.counts)
    paths = paths if config.features.derived.item_statistics else ()
    unstated = (path for record in counted if not record.count_rows for path in record.counts)
    rows = sum(record.count_rows for record in counted)
    rows += sum(part.rows for part in lake.read_each(unstated, describe).values())
    written: list[str] = []
    try:
        if not paths or rows <= _FEW_ROWS:
            yield AllCounts(config, paths)
            return
        memory = sum(record.memory for record in counted if record.day in sources.days)
        askers = work.buckets or choose_buckets(2 * memory, work.engine)
        questions = work.engine.map(partial(_ask, sources, askers), range(askers))
        written += paths_of(questions)
        task = partial(answer, lake, config, work.engine.map(describe, paths), questions)
        ranges = item_ranges(max(rows, sum(part.rows for part in questions)))
        answers = work.engine.map(task, ranges)
        written += answers
        yield Answers(config, tuple(answers), askers)
    finally:
        release_counts()
        lake.remove(written)
        lake.remove_empty_folders(written)


def _ask(sources: Sources, askers: int, asker: int) -> ByItem:
    lake, hashes = Lake(sources.config.output), hash_range(asker, askers)
    units = (sources.units(lake, hashes, day, ASKED_FROM) for day in sources.days)
    return ask(lake, sources.config, asker, pa.concat_tables(units))
