"""Puts each day's new units before the quality gate, and commits those that pass."""

import logging
import uuid
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import date

import polars as pl
import pyarrow as pa

from ctxunits.jobs.steps.plan import Plan
from ctxunits.jobs.steps.units import Bucket, Made
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.lake.exports import write_kept_tables
from ctxunits.pipelines.lake.records import DayRecord, stamp_baseline
from ctxunits.pipelines.lake.staleness import Staleness
from ctxunits.pipelines.lake.units_table import ALL_HASHES, UnitsFile, read_units
from ctxunits.pipelines.quality.baseline import choose_baseline
from ctxunits.pipelines.quality.day import summarize
from ctxunits.pipelines.quality.gate import Gate
from ctxunits.pipelines.quality.metrics import METRICS
from ctxunits.pipelines.quality.verdict import Verdict
from ctxunits.pipelines.stages.ledger import ENTRIES
from ctxunits.pipelines.stages.nesting import table_schema
from ctxunits.schemas.tables import LEDGER

_log = logging.getLogger(__name__)


def commit_units(work: Workspace, plan: Plan, made: Made) -> list[date]:
    """Returns the days that were judged. A stopped day keeps the version that it had.

    The table is committed before the records are written. If the job dies in between, the two
    disagree, which makes those days stale.
    """
    published = set(map(date.fromisoformat, work.lake.store.published_days()))
    staleness = Staleness(plan.survey, work.records, {})
    for day in (published & work.records.stopped.keys()) - plan.stale.keys():
        # No build can mend it any more, so it would fail every one.
        if staleness.is_frozen(day) and staleness.expired_logs(day):
            work.records.serve(work.records.served[day])
    judged = _judge_days(work, plan, made, published)
    _commit(work, plan, judged, made.buckets, published)
    if made.tables.kept is not None:
        work.confirm_lock()
        write_kept_tables(work.lake, made.tables.kept)
    for bucket in made.buckets:
        work.held.update(bucket.held)
    return list(judged)


def _commit(
    work: Workspace,
    plan: Plan,
    judged: dict[date, DayRecord],
    buckets: list[Bucket],
    published: set[date],
) -> None:
    if not judged:
        return
    present, served, meaning = work.table.files(), work.records.served, plan.survey.meaning
    # What a day held under another meaning cannot stay beside the others, whatever replaces it.
    obsolete = {
        day for day in judged.keys() & served.keys() if served[day].inputs.conflicts(meaning)
    }
    passed = {
        day
        for day, record in judged.items()
        if _may_replace(record, None if day in obsolete else served.get(day))
    }
    # Nor can units that the gate has now stopped stay as history, unless they are being served.
    obsolete |= {
        day
        for day in judged.keys() & served.keys() - passed - published
        if judged[day].version == served[day].version
    }
    changed: dict[date, list[UnitsFile]] = {day: [] for day in obsolete}
    changed |= {
        day: _files(buckets, day)
        for day in passed
        if set(judged[day].units) != {file.path for file in present.get(day, ())}
    }

    work.confirm_lock()
    emptied = (day for day in obsolete if day not in passed or not judged[day].targets)
    for served_day in work.lake.store.pointers(map(str, emptied)):
        work.lake.store.unpublish(served_day)
    work.table.replace_days(changed, table_schema(work.config))
    for day, record in judged.items():
        if day in passed:
            work.records.serve(record)
            continue
        _log.warning("%s is stopped: %s", day, record.verdict.cause)
        work.records.rewrite(record.model_copy(update={"units": (), "counts": ()}), stopped=True)
        if day in obsolete:
            work.records.withdraw(day)
    unused = (file for day in judged if not changed.get(day) for file in _files(buckets, day))
    work.lake.remove(file.path for file in unused)


def _may_replace(record: DayRecord, served: DayRecord | None) -> bool:
    """A day of events alone feeds history, unless it had targets before and has lost them."""
    return record.verdict.feeds_history and bool(record.targets or not served or not served.targets)


def _judge_days(
    work: Workspace, plan: Plan, made: Made, published: set[date]
) -> dict[date, DayRecord]:
    """Judges the new days, and those whose baseline has changed, which need no logs.

    They go in order of date, since each verdict bears on the baselines after it.
    """
    built, present = _record_days(work, plan, made) if plan.stale else {}, work.table.files()
    so_far = replace(
        work.records, served=dict(work.records.served), stopped=dict(work.records.stopped)
    )
    staleness, judged = Staleness(plan.survey, so_far, {}), {}
    for day in sorted(plan.needed):
        if day in built:
            record, files = built[day], _files(made.buckets, day)
        elif staleness.verdict(day, is_published=day in published):
            record, files = work.records.served[day], present.get(day, [])
        else:
            continue
        judged[day] = so_far.served[day] = _judge(work, plan, record, so_far.latest, files)
        so_far.stopped.pop(day, None)
    return judged


def _record_days(work: Workspace, plan: Plan, made: Made) -> dict[date, DayRecord]:
    """The records of the days whose units were just made, as yet with no verdict."""
    survey, buckets, present = plan.survey, made.buckets, work.table.files()
    metrics = pa.concat_tables([METRICS.empty_table(), *(bucket.metrics for bucket in buckets)])
    ledger = _whole_ledger(plan, buckets)
    dated = ledger.select(LEDGER.names).to_arrow().cast(LEDGER)
    records, coverage = {}, survey.coverage
    for day in sorted(plan.stale):
        near, files = survey.files_near(day), _files(buckets, day)
        measured = made.tables.with_ages(summarize(day, survey.as_of, metrics, dated))
        measured.metrics.update(survey.log_metrics(day, coverage))
        served = work.records.served.get(day)
        is_same = (
            served is not None
            and set(served.units) == {file.path for file in present.get(day, ())}
            and sum(f.units for f in files) == sum(f.units for f in present.get(day, ()))
            and not any(day in bucket.changed for bucket in buckets)
        )
        rejected = (path for key in (day, None) for path in made.rejected.get(key, ()))
        records[day] = DayRecord(
            day=day,
            as_of=survey.as_of,
            inputs=survey.inputs(day, coverage),
            baseline={},
            version=served.version if served and is_same else uuid.uuid4().hex,
            memory=sum(bucket.memory.get(day, 0) for bucket in buckets),
            units=served.units if served and is_same else tuple(file.path for file in files),
            counts=tuple(made.counts.get(day, ())),
            rejected=(*rejected, *(path for facts in near for path in facts.rejected)),
            snapshots=made.tables.snapshots[day],
            undated=_undated(ledger, [facts.path for facts in near]),
            measured=measured.to_json(),
            judged={},
        )
    return records


def _judge(
    work: Workspace,
    plan: Plan,
    record: DayRecord,
    latest: dict[date, DayRecord],
    files: list[UnitsFile],
) -> DayRecord:
    """The record with its verdict. An override stands until some other check blocks the day."""
    schema, day, request = table_schema(work.config), record.day, plan.request
    baseline = choose_baseline(day, latest, work.config.quality)
    verdict = Gate(work.config).judge(
        record.metrics,
        baseline,
        request.override if request.days is None or day in request.days else None,
        lambda most: read_units(work.lake, files, schema, (ALL_HASHES[0], most)),
    )
    served = work.records.served.get(day)
    if verdict.stopped and served and _blocks(verdict) <= _blocks(served.verdict):
        verdict = replace(verdict, override=verdict.override or served.verdict.override)
    stamps = stamp_baseline(baseline, latest)
    return record.model_copy(update={"baseline": stamps, "judged": verdict.to_json()})


def _blocks(verdict: Verdict) -> set[str]:
    return {finding.check for finding in verdict.findings if finding.severity == "block"}


def _files(buckets: list[Bucket], day: date) -> list[UnitsFile]:
    return [bucket.units[day] for bucket in buckets if day in bucket.units]


def _whole_ledger(plan: Plan, buckets: list[Bucket]) -> pl.DataFrame:
    """The tasks' entries, and those of the rows that went no further than the reader."""
    of_reader = [
        (day, facts.path, facts.source, entry, rows)
        for facts in plan.survey.facts.values()
        for day, entry, rows in facts.counted
    ]
    counted = pl.DataFrame(of_reader, ENTRIES, orient="row")
    return pl.concat([counted, *(bucket.ledger for bucket in buckets)])


def _undated(ledger: pl.DataFrame, paths: list[str]) -> dict[str, dict[str, int]]:
    entries: dict[str, Counter[str]] = defaultdict(Counter)
    undated = ledger.filter(pl.col("day").is_null() & pl.col("file").is_in(paths))
    for source, entry, rows in undated.select("source", "entry", "rows").sort(pl.all()).iter_rows():
        entries[source][entry] += rows
    return {source: dict(counts) for source, counts in entries.items()}
