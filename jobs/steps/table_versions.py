"""Takes in the present exports of the item and user tables, and gives each day its versions."""

from dataclasses import dataclass, field, replace
from datetime import date

from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.lake.records import Records, TableCopy
from ctxunits.pipelines.planning.exports import KeptTable, add_export, read_kept_tables
from ctxunits.pipelines.planning.planner import BuildRequest, Plan
from ctxunits.pipelines.planning.source_index import SourceIndex
from ctxunits.pipelines.planning.table_days import DailyTable, ExportedTable, ages
from ctxunits.pipelines.quality.day import DayMetrics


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
    config, lake, contents = work.config, work.lake, work.contents

    def is_sound(copy: TableCopy) -> bool:
        return all(path in contents.files and path not in contents.damage for path in copy.paths)

    stored = read_kept_tables(lake)
    kept = {name: table for name, table in stored.items() if is_sound(table.snapshot)}
    tables = dict[str, ExportedTable | DailyTable]()
    for name in config.sources_of("items", "users"):
        facts = (facts for _, facts in sorted(index.facts.items()) if facts.source == name)
        copies = {index.scans[one.key].file: one.snapshot for one in facts}
        if not copies or any(file.day for file in copies):
            tables[name] = DailyTable(lake, config, name, copies)
            kept.pop(name, None)
            continue
        kept[name] = add_export(
            lake,
            config,
            name,
            copies,
            kept.get(name),
            same_meaning=request.same_meaning,
            map_tasks=work.engine.map,
        )
        tables[name] = ExportedTable(lake, config, kept[name].snapshot)

    def snapshots_of(day: date) -> tuple[TableCopy, ...]:
        record = records.committed.get(day)
        record = None if record and record.inputs.conflicts(index.meaning) else record
        if record:
            record = record.model_copy(
                update={"snapshots": tuple(filter(is_sound, record.snapshots))}
            )
        rebuild = request.rebuild and day in plan.asked
        return tuple(s for table in tables.values() for s in table.choose(day, record, rebuild))

    return Tables(
        {day: snapshots_of(day) for day in plan.make},
        {name: ages(table, name, list(plan.make)) for name, table in tables.items()},
        kept if kept != stored else None,
    )
