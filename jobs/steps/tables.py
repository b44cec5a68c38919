"""Takes in the present exports of the item and user tables, and gives each day its versions."""

from dataclasses import dataclass, field, replace
from datetime import date

from ctxunits.jobs.steps.plan import Plan
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.lake.exports import KeptTable, add_export, read_kept_tables
from ctxunits.pipelines.lake.records import Snapshot
from ctxunits.pipelines.lake.table_days import DailyTable, ExportedTable, ages
from ctxunits.pipelines.quality.day import DayMetrics


@dataclass(frozen=True)
class Tables:
    snapshots: dict[date, tuple[Snapshot, ...]] = field(default_factory=dict)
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


def choose_tables(work: Workspace, plan: Plan) -> Tables:
    """Returns what each stale day takes from the tables. Nothing names the files that it writes."""
    config, lake, survey, request = work.config, work.lake, plan.survey, plan.request
    stored = read_kept_tables(lake)
    kept, tables = dict(stored), dict[str, ExportedTable | DailyTable]()
    for name in config.sources_of("items", "users"):
        facts = (facts for _, facts in sorted(survey.facts.items()) if facts.source == name)
        copies = {survey.scans[one.key].file: one.snapshot for one in facts}
        if not copies or any(file.day for file in copies):
            tables[name] = DailyTable(lake, config, name, copies)
            kept.pop(name, None)
            continue
        kept[name] = add_export(
            lake,
            config,
            name,
            copies,
            stored.get(name),
            same_meaning=request.same_meaning,
            map_tasks=work.engine.map,
        )
        tables[name] = ExportedTable(lake, config, kept[name].snapshot)

    def snapshots_of(day: date) -> tuple[Snapshot, ...]:
        record = work.records.served.get(day)
        record = None if record and record.inputs.conflicts(survey.meaning) else record
        rebuild = request.rebuild and day in plan.asked
        return tuple(s for table in tables.values() for s in table.choose(day, record, rebuild))

    return Tables(
        {day: snapshots_of(day) for day in plan.stale},
        {name: ages(table, name, list(plan.stale)) for name, table in tables.items()},
        kept if kept != stored else None,
    )
