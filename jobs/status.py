"""`status`: the state of each day, and why."""

import logging
from dataclasses import dataclass
from datetime import date, datetime
from itertools import pairwise
from typing import Literal

from ctxunits.jobs.steps.read_logs import Logs
from ctxunits.jobs.steps.workspace import open_workspace
from ctxunits.pipelines.lake.records import DayRecord, Records
from ctxunits.pipelines.planning.planner import BuildRequest, Plan, plan_build
from ctxunits.pipelines.planning.states import DayState
from ctxunits.pipelines.sources.listing import find_exposures
from ctxunits.pipelines.stages.days import days_between, milliseconds
from ctxunits.schemas.config import Config

State = Literal["missing", "stopped", "immature", "stale", "published", "frozen"]

_log = logging.getLogger(__name__)

_WAITING = "wait for their windows to close"
_LONGEST_GAP = 31
"""Days with no rows are listed, unless so many follow each other that the next must be a stray."""


@dataclass(frozen=True)
class DayStatus:
    day: date
    state: State
    why: str
    requests: int
    """How many of its requests are published."""


def status(config: Config, as_of: datetime | None = None) -> list[DayStatus]:
    """Returns every day from the first to the last that has rows or units. Nothing is written."""
    return status_and_records(config, as_of)[0]


def status_and_records(config: Config, as_of: datetime | None) -> tuple[list[DayStatus], Records]:
    request = BuildRequest(milliseconds(as_of, config))
    with open_workspace(config, writing=False) as work:
        logs = Logs.open(work, request.as_of)
        states = logs.observe(work.contents, request, quickly=True)
    if not states:
        find_exposures(config)  # A path that matches nothing is the likeliest cause.
    if why := logs.index.why_never_complete():
        _log.warning("%s", why)
    plan, records = plan_build(states, request, config), work.contents.records.committed
    for earlier, later in pairwise(list(states)):
        between = days_between(earlier, later) if (later - earlier).days <= _LONGEST_GAP else ()
        states |= {day: DayState(day) for day in between[1:-1]}
    days = [
        DayStatus(
            day,
            *_describe(state, plan, records.get(day), config),
            state.targets * state.is_published,
        )
        for day, state in sorted(states.items())
    ]
    return days, work.contents.records


def _describe(
    state: DayState, plan: Plan, record: DayRecord | None, config: Config
) -> tuple[State, str]:
    day, keys = state.day, ", ".join(state.old_meaning)
    stale = plan.make.get(day) or plan.blocked.get(day)
    if day in plan.lost:
        return "stale", f"{plan.lost[day]}; its logs are gone, so only --allow-loss can replace it"
    if state.damaged_record:
        return "stale", state.damaged_record
    if state.stopped and not state.is_kept:
        notes = [state.stopped, "the earlier version is served" * state.is_published]
        return "stopped", "; ".join(
            filter(None, [*notes, stale and f"worth building again: {stale}"])
        )
    if record is None:
        return "missing", stale or "the logs have no row of it"
    if day in plan.must_rebuild:
        return "stale", f"{keys} changed its meaning; it needs --rebuild"
    if not state.is_published:
        idle = "its units serve as history, but it is not published"
        return "missing", stale or (idle if state.targets else "it has no request")
    if why := stale or plan.pack.get(day) or plan.judge.get(day):
        return "stale", why
    if state.is_frozen:
        change = f"{keys} changed" if keys else state.expired or state.changed
        return "frozen", f"kept as it is, though {change}" if change else "past lake.freeze_after"
    trained = (action or config.action_names[0] for action in config.training.actions)
    if masked := {action: count for action in trained if (count := record.masked(action))}:
        gaps = ", ".join(sorted({gap.action for gap in record.inputs.gaps}))
        cause = f"are masked, and the logs of {gaps} have a gap" if gaps else _WAITING
        return "immature", f"{sum(masked.values()):,} labels of {', '.join(masked)} {cause}"
    verdict = record.verdict
    if verdict.outcome == "overridden":
        return "published", f"overridden ({verdict.override}): {verdict.cause}"
    return "published", verdict.cause
