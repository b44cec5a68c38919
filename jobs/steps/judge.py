"""Puts each day before the quality gate, and decides whether it takes the place of the old one."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date

from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.lake.records import DayRecord, Records, stamp_baseline
from ctxunits.pipelines.lake.units_table import ALL_HASHES, read_units
from ctxunits.pipelines.planning.observe import has_new_baseline
from ctxunits.pipelines.planning.planner import BuildRequest, Plan, may_be_judged_again
from ctxunits.pipelines.planning.replacement import decide
from ctxunits.pipelines.planning.states import States
from ctxunits.pipelines.quality.baseline import choose_baseline
from ctxunits.pipelines.quality.gate import Gate
from ctxunits.pipelines.quality.verdict import Verdict
from ctxunits.pipelines.stages.nesting import table_schema
from ctxunits.schemas.errors import QualityError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Judged:
    records: Records
    """What the lake's records are to become."""
    days: list[date]
    may_go: set[date]
    """The days that were asked to give up their examples, if need be."""
    before: Records
    """What the records were."""


def judge_days(
    work: Workspace,
    records: Records,
    made: Mapping[date, DayRecord],
    states: States,
    plan: Plan,
    request: BuildRequest,
) -> Judged:
    """Judges the days that were made, and those whose baseline has changed. It writes nothing.

    They go in order of date, since each verdict bears on the baselines after it.
    """
    days, may_go, asked, before = list[date](), set[date](), set(plan.asked), records
    for day in plan.needed:
        old, state = records.committed.get(day), states[day]
        is_open = old is not None and may_be_judged_again(state) and not state.damaged_units
        record = made.get(day)
        if old and is_open and not record and (day in plan.judge or days):
            record = old if has_new_baseline(old, records, work.config) else None
        if record is None:
            continue
        record = _judge(work, record, records, request.override if day in asked else None)
        decision = decide(old, record, state, request, is_asked=day in asked)
        days.append(day)
        if decision.fate == "refuse":
            raise QualityError(
                f"{day} was stopped: {decision.record.verdict.cause}; nothing was changed, since "
                "it cannot keep its old meaning beside the new. Add --override or --allow-loss"
            )
        if decision.fate == "commit":
            records = records.committing(decision.record)
        else:
            _log.warning("%s is stopped: %s", day, decision.record.verdict.cause)
            records = records.stopping(decision.record)
        if decision.fate == "withdraw":
            records = records.withdrawing(day)
        if decision.may_lose:
            may_go.add(day)
    return Judged(records, days, may_go, before)


def _judge(work: Workspace, record: DayRecord, records: Records, override: str | None) -> DayRecord:
    """Returns the record with its verdict. An override stands until another check blocks."""
    schema, old = table_schema(work.config), records.committed.get(record.day)
    baseline = choose_baseline(record.day, records.latest, work.config.quality)
    verdict = Gate(work.config).judge(
        record.metrics,
        baseline,
        override,
        lambda most: read_units(work.lake, record.units, schema, (ALL_HASHES[0], most)),
    )
    if verdict.stopped and old and _blocks(verdict) <= _blocks(old.verdict):
        verdict = replace(verdict, override=verdict.override or old.verdict.override)
    stamps = stamp_baseline(baseline, records.latest)
    return record.model_copy(update={"baseline": stamps, "judged": verdict.to_json()})


def _blocks(verdict: Verdict) -> set[str]:
    return {finding.check for finding in verdict.findings if finding.severity == "block"}
