"""What every check starts from: a day, its baseline and the config."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ctxunits.pipelines.quality.baseline import Baseline
from ctxunits.pipelines.quality.day import DayMetrics
from ctxunits.pipelines.stages.days import day_end, day_start
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import HOUR

Reading = tuple[str, str, float]
"""A check's name, its subject (a domain, source, action or feature, or blank), its value."""

USUAL = "usual_"
"""With this before a check's name, a reading is the usual quantity that the check starts from."""

ENOUGH_ROWS = 60
"""Chance alone halves a count with this mean less than once in 10,000 days."""


@dataclass(frozen=True)
class Comparison:
    today: DayMetrics
    baseline: Baseline
    config: Config

    @cached_property
    def requests(self) -> float:
        return self.today.total("requests")

    @property
    def enough(self) -> int:
        return self.config.quality.min_requests

    @property
    def is_large(self) -> bool:
        """Whether rates are judged. A fall in volume that only warns must not turn them off."""
        usual = self.baseline.usual(lambda day: day.total("requests"))
        was_large = usual is not None and usual.high >= self.enough
        return self.requests >= (self.enough / 4 if was_large else self.enough)

    @cached_property
    def hours(self) -> int:
        """The whole hours of the day that had passed by its as-of time."""
        return self.hours_until(self.today, self.today.as_of)

    @property
    def is_over(self) -> bool:
        return self.today.as_of >= day_end(self.today.day, self.config.timezone)

    @property
    def main_action(self) -> str:
        return self.config.action_names[0]

    @cached_property
    def is_in_row(self) -> bool:
        """Whether exposure rows carry the main action."""
        return any(self.main_action in source.labels for source in self.config.sources.values())

    @cached_property
    def main_logs(self) -> list[str]:
        """The sources of actions that may hold the main one."""
        logs = self.config.sources_of("actions").items()
        return [name for name, source in logs if source.action in (self.main_action, None)]

    def hours_until(self, day: DayMetrics, time: int) -> int:
        """Returns the whole hours of a day that lie before a time."""
        zone = self.config.timezone
        return (min(time, day_end(day.day, zone)) - day_start(day.day, zone)) // HOUR


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def share_of_usual(check: str, subject: str, quantity: float, usual: float) -> Iterator[Reading]:
    yield check, subject, quantity / usual
    yield USUAL + check, subject, usual


def rise_from_usual(check: str, subject: str, quantity: float, usual: float) -> Iterator[Reading]:
    yield check, subject, quantity - usual
    yield USUAL + check, subject, usual
