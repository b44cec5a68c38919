"""What a build tells its caller."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from ctxunits.jobs.steps.judge import Judged
from ctxunits.jobs.steps.pack import Packed
from ctxunits.pipelines.lake.records import count_rejected
from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.planning.planner import (
    NOT_BUILT,
    BuildRequest,
    Plan,
    stopped_days,
    waiting_days,
)
from ctxunits.pipelines.planning.states import States
from ctxunits.pipelines.stages.days import describe_days
from ctxunits.schemas.errors import InputError, QualityError


@dataclass(frozen=True)
class BuildResult:
    built: dict[date, str]
    """The days whose units were made, each with the reason."""
    published: list[date]
    unchanged: list[date]
    """The days that were asked for, and were up to date."""
    stopped: dict[date, str]
    """The days that are held back, each with the cause."""
    staged: list[dict[str, Any]] = field(default_factory=list)
    """The packed days that wait for `publish`, as plain JSON."""
    rejected: dict[str, int] = field(default_factory=dict)
    """The rows that were set aside on the days that were built, by reason."""
    warnings: dict[date, list[str]] = field(default_factory=dict)
    """What the gate found on the days that it judged and did not stop."""
    withdrawn: list[date] = field(default_factory=list)
    """The days that were published before, and are no more."""
    unusable: list[date] = field(default_factory=list)
    """Those of the stopped days that wait for a file to come, or to be mended."""
    waiting: dict[date, str] = field(default_factory=dict)
    """The days whose logs are not complete, each with what it lacks. A named one is `stopped`."""
    new_warnings: dict[date, list[str]] = field(default_factory=dict)
    """Those of the warnings that the day's earlier version did not have."""
    lacking_columns: list[date] = field(default_factory=list)
    """Those of the unusable days whose file lacks a mapped column."""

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


class UnusableFile(StoppedDays, InputError):
    """A day was stopped by a log that cannot be read, or by units that cannot be made again."""

    exit_code = InputError.exit_code


def preview(plan: Plan, states: States, request: BuildRequest) -> BuildResult:
    """Returns the most that a build would do."""
    stopped = stopped_days(states, plan, request, ())
    stopped = {day: why for day, why in stopped.items() if day not in plan.make}
    waiting = waiting_days(states, plan)
    unchanged = [day for day in plan.asked if day not in plan.pack | stopped | waiting]
    return BuildResult(plan.make, list(plan.pack), unchanged, stopped, waiting=waiting)


def result_of(
    plan: Plan,
    states: States,
    request: BuildRequest,
    judged: Judged,
    packed: Packed,
    unreadable: Iterable[FileFacts],
) -> BuildResult:
    """Returns what a build did, but for publishing. `states` are those after the gate."""
    stopped = dict(
        sorted((stopped_days(states, plan, request, judged.days) | packed.faults).items())
    )
    waiting = waiting_days(states, plan)
    done = {*stopped, *waiting, *(date.fromisoformat(pointer.day) for pointer in packed.pointers)}
    latest, before = judged.records.latest, judged.before.committed
    warned = {
        day: verdict
        for day in judged.days
        if (verdict := latest[day].verdict).outcome in ("warned", "overridden")
    }
    of_columns = {facts.error for facts in unreadable if facts.lacks_column}
    return BuildResult(
        built={
            day: "its first build" if why == NOT_BUILT else why for day, why in plan.make.items()
        },
        published=[],
        unchanged=[day for day in plan.asked if day not in done and states[day].targets],
        stopped=stopped,
        rejected=count_rejected(latest[day] for day in plan.make),
        warnings={day: [f.message for f in verdict.findings] for day, verdict in warned.items()},
        new_warnings={
            day: [finding.message for finding in found]
            for day, verdict in warned.items()
            if (found := verdict.findings_since(before[day].verdict if day in before else None))
        },
        unusable=[day for day in stopped if day in plan.blocked or day in plan.lost],
        lacking_columns=[day for day in stopped if plan.blocked.get(day) in of_columns],
        waiting=waiting,
    )
