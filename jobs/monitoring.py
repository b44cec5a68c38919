"""What `status` tells a monitoring system: each day's state, age, rows and checks."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from ctxunits.jobs.status import DayStatus, status_and_records
from ctxunits.pipelines.quality.baseline import JudgedDay, compared_days
from ctxunits.pipelines.quality.results import CheckResult, check_results
from ctxunits.pipelines.quality.verdict import Finding, Outcome
from ctxunits.pipelines.stages.days import day_end, milliseconds
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import SECOND


@dataclass(frozen=True)
class DayFigures(DayStatus):
    """A day's status, and what its latest build found, whether that was stopped or not."""

    age_seconds: int
    """The time since the day ended."""
    as_of: datetime | None = None
    verdict: Outcome | None = None
    findings: tuple[Finding, ...] = ()
    rows: dict[str, dict[str, int]] = field(default_factory=dict)
    """The ledger, by source and entry."""
    checks: list[CheckResult] = field(default_factory=list)


def figures(
    config: Config, as_of: datetime | None = None, last: int | None = None
) -> list[DayFigures]:
    """Returns the figures of the days that `status` lists, or of the `last` few."""
    days, records = status_and_records(config, as_of)
    judged = {day: JudgedDay(one.metrics, one.verdict) for day, one in records.latest.items()}
    now, found = milliseconds(as_of, config), []
    for status in days[-last:] if last else days:
        age = (now - day_end(status.day, config.timezone)) // SECOND
        if status.day not in judged:
            found.append(DayFigures(**vars(status), age_seconds=age))
            continue
        metrics, verdict = judged[status.day].metrics, judged[status.day].verdict
        earlier = [judged[day].verdict for day in compared_days(status.day, judged, config.quality)]
        found.append(
            DayFigures(
                **vars(status),
                age_seconds=age,
                as_of=datetime.fromtimestamp(metrics.as_of // SECOND, UTC),
                verdict=verdict.outcome,
                findings=verdict.findings,
                rows=metrics.ledger,
                checks=check_results(verdict, earlier, config.quality),
            )
        )
    return found
