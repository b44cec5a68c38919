"""`build`: from logs to published days."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import date, datetime
from typing import Any, Literal

from ctxunits.jobs.engines import Engine
from ctxunits.jobs.report import write_missing_pages
from ctxunits.jobs.steps.judge import commit_units
from ctxunits.jobs.steps.pack import pack_days, publish_days
from ctxunits.jobs.steps.plan import (
    Plan,
    Request,
    milliseconds,
    plan_build,
    preview_build,
    require_rows,
)
from ctxunits.jobs.steps.units import make_units
from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.lake.records import count_rejected, discard_pages
from ctxunits.pipelines.lake.staleness import Staleness, history_days
from ctxunits.pipelines.shards.manifest import Pointer
from ctxunits.pipelines.stages.days import describe_days
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import QualityError

Step = Literal["units", "pack", "publish"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildResult:
    built: dict[date, str]
    """The days whose units were made, each with the reason."""
    published: list[date]
    unchanged: list[date]
    """The days that were asked for, and were up to date."""
    stopped: dict[date, str]
    """The days that the gate holds back, each with the cause."""
    staged: list[dict[str, Any]] = field(default_factory=list)
    """The packed days that wait for `publish`, as plain JSON."""
    rejected: dict[str, int] = field(default_factory=dict)
    """The rows that were set aside on the days that were built, by reason."""
    warnings: dict[date, list[str]] = field(default_factory=dict)
    """What the gate found on the days that it judged and did not stop."""

    @property
    def remarks(self) -> str:
        """One line on the rejected rows and the warnings, or nothing if there are none."""
        parts = []
        if self.rejected:
            reasons = sorted(self.rejected.items(), key=lambda entry: -entry[1])
            listed = ", ".join(f"{rows:,} {reason}" for reason, rows in reasons)
            parts.append(f"rejected rows: {sum(self.rejected.values()):,} ({listed})")
        if self.warnings:
            count, last = sum(map(len, self.warnings.values())), max(self.warnings)
            first = " ".join(self.warnings[last][0].split())
            parts.append(f"warnings: {count:,} (on {last}, {first})")
        return "; ".join([*parts, "see `ctxunits report`"]) if parts else ""


class StoppedDays(QualityError):
    """The other days were built, as `result` tells."""

    def __init__(self, result: BuildResult) -> None:
        (day, cause), *others = result.stopped.items()
        also = f"; also stopped: {describe_days(day for day, _ in others)}" if others else ""
        super().__init__(f"{day} was stopped: {cause}{also}")
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)


def build(
    config: Config,
    days: Iterable[date] | None = None,
    *,
    engine: str | Engine = "local",
    master: str | None = None,
    as_of: datetime | None = None,
    buckets: int | None = None,
    override: str | None = None,
    rebuild: bool = False,
    refresh: bool = False,
    same_meaning: bool = False,
    until: Step = "publish",
    dry_run: bool = False,
) -> BuildResult:
    """Builds and publishes these days, or all that have rows, and does nothing that is up to date.

    Published days before them that have gone stale are published anew, and with `refresh` so are
    those after them. Rows after `as_of` are ignored. `override` is a reason to publish despite the
    gate. `rebuild` builds the days even if they are frozen or up to date. `same_meaning` vouches
    for a source's changed mapping. `until` stops after an earlier step, for a scheduler that shows
    each one.
    """
    asked = None if days is None else frozenset(days)
    request = Request(asked, milliseconds(as_of, config), override, rebuild, refresh, same_meaning)
    with open_workspace(config, engine, master, buckets, writing=not dry_run) as work:
        if dry_run:
            return _preview(work, preview_build(work, request))

        plan = plan_build(work, request)
        require_rows(plan)
        _report("building the units of", plan.stale)
        judged = commit_units(work, plan, make_units(work, plan))

        outdated = _outdated(work, plan) if until != "units" else []
        _report("packing", outdated)
        pointers = pack_days(work, outdated)
        published = _publish(work, pointers if until == "publish" else [])
        staged = pointers if until == "pack" else []
        result = _result(work, plan, judged, outdated, published, staged)
    if result.stopped:
        raise StoppedDays(result)
    return result


def publish(config: Config, staged: Iterable[dict[str, Any]]) -> list[date]:
    """Publishes what `build(..., until="pack")` left in its result's `staged`."""
    with open_workspace(config) as work:
        return _publish(work, [Pointer(**pointer) for pointer in staged])


def _publish(work: Workspace, pointers: list[Pointer]) -> list[date]:
    discard_pages(work.lake, (pointer.day for pointer in pointers))
    published = publish_days(work, pointers)
    write_missing_pages(work.config, work.records)
    return published


def _outdated(work: Workspace, plan: Plan) -> list[date]:
    staleness = Staleness(plan.survey, work.records, work.table.files())
    pointers = work.lake.store.pointers(day.isoformat() for day in plan.wanted)

    def is_forced(day: date) -> bool:
        return plan.request.rebuild and day in plan.stale

    return [
        day
        for day in plan.wanted
        if staleness.examples(day, None if is_forced(day) else pointers.get(day.isoformat()))
    ]


def _preview(work: Workspace, plan: Plan) -> BuildResult:
    """The most that a build would do: units that come out the same are not published again."""
    outdated = set(_outdated(work, plan))
    frozen = Staleness(plan.survey, work.records, {}).is_frozen
    for day in plan.wanted:
        reach = [day] if frozen(day) else history_days(work.config, day)
        may_have_targets = day in plan.stale or work.records.latest[day].targets
        if may_have_targets and any(other in plan.stale for other in reach):
            outdated.add(day)
    stopped = {day: why for day, why in _stopped(work, plan, ()).items() if day not in plan.stale}
    outdated -= stopped.keys()
    unchanged = [day for day in plan.asked if day not in outdated and day not in stopped]
    return BuildResult(plan.stale, sorted(outdated), unchanged, stopped)


def _result(
    work: Workspace,
    plan: Plan,
    judged: list[date],
    packed: list[date],
    published: list[date],
    staged: list[Pointer],
) -> BuildResult:
    stopped = _stopped(work, plan, {*judged, *packed})
    done = {*published, *stopped, *(date.fromisoformat(pointer.day) for pointer in staged)}
    unchanged = [d for d in plan.asked if d not in done and work.records.served[d].targets]
    rejected = count_rejected(work.records.of_days(plan.stale).values())
    warnings = {
        day: [finding.message for finding in verdict.findings]
        for day, record in work.records.of_days(judged).items()
        if (verdict := record.verdict).outcome in ("warned", "overridden")
    }
    return BuildResult(
        plan.stale, published, unchanged, stopped, list(map(asdict, staged)), rejected, warnings
    )


def _stopped(work: Workspace, plan: Plan, judged: Iterable[date]) -> dict[date, str]:
    """A day with no request is at fault only if it was asked for, or if no day has one.

    A published day that was not asked for counts only in a build that has just judged it.
    """
    told = {*plan.asked, *judged}
    records = work.records.of_days(day for day in plan.wanted if day in told).values()
    must_have_requests = plan.request.days is not None or not any(r.targets for r in records)
    return {
        record.day: record.verdict.cause or "it has no request to make an example of"
        for record in records
        if record.day in work.records.stopped or (must_have_requests and not record.targets)
    }


def _report(doing: str, days: Iterable[date]) -> None:
    if described := describe_days(days):
        _log.info("%s %s", doing, described)
