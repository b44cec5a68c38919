"""Takes in the present exports of the item and user tables, and gives each day its versions."""

import logging
from dataclasses import dataclass, field, replace
from datetime import date

from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.lake.records import Records, TableCopy
from ctxunits.pipelines.planning.daily_files import add_daily_files
from ctxunits.pipelines.planning.exports import KeptTable, add_export, read_kept_tables
from ctxunits.pipelines.planning.lost_copies import lost_paths, mended
from ctxunits.pipelines.planning.planner import BuildRequest, Plan
from ctxunits.pipelines.planning.source_index import SourceIndex
from ctxunits.pipelines.planning.table_days import TableDays
from ctxunits.pipelines.quality.day import DayMetrics

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tables:
    snapshots: dict[date, tuple[TableCopy, ...]] = field(default_factory=dict)
    """The versions that each stale day takes."""
    ages: dict[str, dict[date, float]] = field(default_factory=dict)
    """By source and day: the days since the table's newest export or version."""
    kept: dict[str, KeptTable] | None = None
    """What the lake is to keep of each table from now on, if that has changed."""

    def with_ages(self, measured: DayMetrics) -> DayMetrics:
        """Returns the day's metrics with `table_age`."""
        day = measured.day
        found = {name: {"": by_day[day]} for name, by_day in self.ages.items() if day in by_day}
        metrics = measured.metrics | ({"table_age": found} if found else {})
        return replace(measured, metrics=metrics)


def choose_tables(
    work: Workspace, index: SourceIndex, records: Records, plan: Plan, request: BuildRequest
) -> Tables:
    """Returns what each stale day takes from the tables. Nothing names the files that it writes."""
    stored = read_kept_tables(work.lake)
    kept, tables = dict(stored), dict[str, TableDays]()
    for name in work.config.sources_of("items", "users"):
        kept[name] = _take_in(work, index, name, stored.get(name), request.same_meaning)
        tables[name] = TableDays(work.lake, index, kept[name])

    def snapshots_of(day: date) -> tuple[TableCopy, ...]:
        record = records.committed.get(day)
        record = None if record and record.inputs.conflicts(index.meaning) else record
        if record:
            taken = (one for one in record.snapshots if one.source in tables)
            sound = tuple(mended(one, kept[one.source].snapshot, work.contents) for one in taken)
            record = record.model_copy(update={"snapshots": sound})
        rebuild = request.rebuild and day in plan.asked
        return tuple(s for table in tables.values() for s in table.choose(day, record, rebuild))

    return Tables(
        {day: snapshots_of(day) for day in plan.make},
        {name: table.ages(list(plan.make)) for name, table in tables.items()},
        kept if kept != stored else None,
    )


def _take_in(
    work: Workspace, index: SourceIndex, name: str, kept: KeptTable | None, same_meaning: bool
) -> KeptTable:
    """Returns what the lake is to keep of a table, given those of its files that were read."""
    if kept and (lost := lost_paths([kept.snapshot], work.contents)):
        _log.warning("%s is lost or damaged; it held versions of %s", min(lost), name)
        kept = kept.without(lost)
    facts = (facts for _, facts in sorted(index.facts.items()) if facts.source == name)
    copies = {index.scans[one.key].file: one.snapshot for one in facts}
    is_daily = not copies or any(file.day for file in copies)
    if kept and is_daily != (kept.daily_files is not None):
        if not copies:
            return kept
        kept = None
    add = add_daily_files if is_daily else add_export
    lake, config, map_tasks = work.lake, work.config, work.engine.map
    return add(lake, config, name, copies, kept, same_meaning=same_meaning, map_tasks=map_tasks)
