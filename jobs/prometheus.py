"""The figures of each day, as gauges in Prometheus's text format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from ctxunits.jobs.monitoring import DayFigures
from ctxunits.jobs.status import State
from ctxunits.pipelines.quality.verdict import Outcome
from ctxunits.schemas.tables import KEPT, READ, Reason

_GAUGES = {
    "day_state": "1 for the state that the day is in, and 0 for each other.",
    "day_age_seconds": "The time since the day ended. It is negative while the day runs.",
    "day_requests": "The day's published requests.",
    "day_verdict": "1 for the gate's verdict on the day's latest build, and 0 for each other.",
    "day_as_of_timestamp_seconds": "The as-of time of the day's latest build.",
    "rows_read": "The rows of the day that were read from a source.",
    "rows": "Those rows, by the reason that they were set aside for, or as kept.",
    "check_value": "The value of a check.",
    "check_limit": "The least or greatest value at which a check holds.",
    "check_result": "0 if a check passed, 1 if it warns, and 2 if it blocks.",
}
_LEVELS = {"pass": 0, "warn": 1, "block": 2}

_Sample = tuple[str, dict[str, str], float]


def prometheus_text(lake: str, days: Sequence[DayFigures]) -> bytes:
    """Returns the figures as gauges in Prometheus's text format, each labelled with the lake."""
    registry = CollectorRegistry()
    registry.register(_Gauges(lake, days))
    return generate_latest(registry)


@dataclass(eq=False)
class _Gauges(Collector):
    lake: str
    days: Sequence[DayFigures]

    def collect(self) -> list[Metric]:
        gauges = {name: Metric(f"ctxunits_{name}", text, "gauge") for name, text in _GAUGES.items()}
        for day in self.days:
            of_day = {"lake": self.lake, "day": str(day.day)}
            for name, labels, value in (*_of_day(day), *_of_rows(day), *_of_checks(day)):
                gauges[name].add_sample(gauges[name].name, of_day | labels, value)
        return list(gauges.values())


def _of_day(day: DayFigures) -> Iterator[_Sample]:
    for state in get_args(State):
        yield "day_state", {"state": state}, state == day.state
    yield "day_age_seconds", {}, day.age_seconds
    yield "day_requests", {}, day.requests
    if day.as_of:
        yield "day_as_of_timestamp_seconds", {}, day.as_of.timestamp()
        for verdict in get_args(Outcome):
            yield "day_verdict", {"verdict": verdict}, verdict == day.verdict


def _of_rows(day: DayFigures) -> Iterator[_Sample]:
    for source, rows in day.rows.items():
        yield "rows_read", {"source": source}, rows.get(READ, 0)
        for reason in (KEPT, *(str(reason) for reason in Reason if reason in rows)):
            yield "rows", {"source": source, "reason": reason}, rows.get(reason, 0)


def _of_checks(day: DayFigures) -> Iterator[_Sample]:
    for one in day.checks:
        labels = {"check": one.check, "subject": one.subject}
        yield "check_result", labels, _LEVELS[one.result]
        if one.value is not None:
            yield "check_value", labels, one.value
    for check, limits in {one.check: one.limits for one in day.checks}.items():
        for severity, bounds in limits.items():
            for bound, limit in bounds.items():
                yield "check_limit", {"check": check, "severity": severity, "bound": bound}, limit
