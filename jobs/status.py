"""`status`: the state of each day, and why."""

from dataclasses import dataclass
from datetime import date, datetime
from itertools import pairwise
from typing import Literal

from ctxunits.jobs.steps.plan import Request, milliseconds, survey_logs
from ctxunits.jobs.steps.workspace import open_workspace
from ctxunits.pipelines.lake.records import Records
from ctxunits.pipelines.lake.staleness import Staleness, history_days
from ctxunits.pipelines.shards.manifest import Pointer
from ctxunits.pipelines.stages.days import days_between, describe_days
from ctxunits.schemas.config import Config

State = Literal["missing", "stopped", "immature", "stale", "published", "frozen"]

_LONGEST_GAP = 31
"""Days with no rows are listed, unless so many follow each other that the next must be a stray."""


@dataclass(frozen=True)
class DayStatus:
    day: date
    state: State
    why: str
    requests: int
    """How many of its requests are being served."""


def status(config: Config, as_of: datetime | None = None) -> list[DayStatus]:
    """Every day from the first to the last that has rows or units. Nothing is written."""
    with open_workspace(config, writing=False) as work:
        survey = survey_logs(work, Request(None, milliseconds(as_of, config)))
        staleness = Staleness(survey, work.records, work.table.files())
        records, pointers = work.records, work.lake.store.pointers()
    known = sorted(staleness.days | records.stopped.keys())
    stale = {day: why for day in known if (why := staleness.units(day))}
    days = {*known}
    for earlier, later in pairwise(known):
        days.update(days_between(earlier, later) if (later - earlier).days <= _LONGEST_GAP else ())

    statuses = []
    for day in sorted(days):
        pointer = pointers.get(day.isoformat())
        state, why = _state(config, day, records, staleness, stale, pointer)
        requests = records.served[day].targets if pointer and day in records.served else 0
        statuses.append(DayStatus(day, state, why, requests))
    return statuses


def _state(
    config: Config,
    day: date,
    records: Records,
    staleness: Staleness,
    stale: dict[date, str],
    pointer: Pointer | None,
) -> tuple[State, str]:
    if stopped := records.stopped.get(day):
        notes = [
            stopped.verdict.cause,
            *(["the earlier version is served"] if pointer else []),
            *([f"worth building again: {stale[day]}"] if day in stale else []),
        ]
        return "stopped", "; ".join(notes)
    record = records.served.get(day)
    if record is None:
        return "missing", stale.get(day, "the logs have no row of it")
    if keys := staleness.changed_meaning(day):
        return "stale", f"{', '.join(keys)} changed its meaning; it needs --rebuild"
    if pointer is None:
        idle = "its units serve as history, but it is not published"
        return "missing", stale.get(day) or (idle if record.targets else "it has no request")
    if why := stale.get(day) or staleness.examples(day, pointer):
        return "stale", why
    if staleness.is_frozen(day):
        change = staleness.changed_inputs(record)
        return "frozen", f"kept as it is, though {change}" if change else "past lake.freeze_after"
    if behind := [earlier for earlier in history_days(config, day) if earlier in stale]:
        return "stale", f"its history may change with {describe_days(behind)}"
    if why := staleness.verdict(day, is_published=True):
        return "stale", why
    trained = (action or config.action_names[0] for action in config.training.actions)
    if waiting := sum(record.masked(action) for action in trained):
        return "immature", f"{waiting:,} labels wait for their windows to close"
    verdict = record.verdict
    if verdict.outcome == "overridden":
        return "published", f"overridden ({verdict.override}): {verdict.cause}"
    return "published", verdict.cause
