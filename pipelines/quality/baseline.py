"""Which earlier days a day is compared with, and what is usual on them.

Only days that the gate accepted count, so a fault never becomes usual by lasting. A verdict thus
follows from the verdicts before it, and days must be judged in order of date.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from itertools import dropwhile
from statistics import median
from typing import NamedTuple, Protocol

from ctxunits.pipelines.quality.day import DayMetrics
from ctxunits.pipelines.quality.verdict import Verdict
from ctxunits.schemas.config.quality import Quality

_LEAD_IN = 4
"""The lead-in is this many baselines long, so that it can reach back past a lasting fault."""


class Judged(Protocol):
    """A day that has been before the gate."""

    @property
    def metrics(self) -> DayMetrics: ...

    @property
    def verdict(self) -> Verdict: ...


@dataclass(frozen=True)
class JudgedDay:
    metrics: DayMetrics
    verdict: Verdict


class Usual(NamedTuple):
    """The two ends of what is usual. A fall is measured from `low`, and a rise from `high`."""

    low: float
    high: float


@dataclass(frozen=True)
class Baseline:
    """The accepted days that `day` is compared with, oldest first."""

    day: date
    verdicts: dict[date, Verdict]
    metrics: dict[date, DayMetrics]

    @cached_property
    def overridden(self) -> list[date]:
        return [day for day, verdict in self.verdicts.items() if verdict.has_blocks]

    def usual(self, measure: Callable[[DayMetrics], float | None]) -> Usual | None:
        """Returns what is usual for a measure, or None if it has a value on no day.

        That is the median, widened to take in the same weekday a week ago and the level that the
        last override accepted. The first day that returns from that level ends it.
        """
        measured = ((day, measure(metrics)) for day, metrics in self.metrics.items())
        values = {day: value for day, value in measured if value is not None}
        if not values:
            return None
        middle = median(values.values())
        week_ago = values.get(self.day - timedelta(7), middle)
        last_override = max(self.overridden, default=self.day)
        since = [value for day, value in values.items() if day >= last_override] or [middle]
        return Usual(min(middle, week_ago, max(since)), max(middle, week_ago, min(since)))


def choose_baseline(day: date, judged: Mapping[date, Judged], quality: Quality) -> Baseline:
    """Returns the last `baseline_days` accepted days before `day`, however far back.

    `judged` holds the latest attempt at each day. If an action's logs had gaps on all those days,
    the last day without is added. Small days count only once a day of `min_requests` has come.
    """
    chosen: list[date] = []
    lacking: set[str] = set()
    for earlier in sorted((other for other in judged if other < day), reverse=True):
        has_room = len(chosen) < quality.baseline_days
        if not has_room and not lacking:
            break
        if not judged[earlier].verdict.is_accepted:
            continue
        gaps = set(judged[earlier].metrics.subjects("uncovered"))
        if has_room or lacking - gaps:
            lacking = lacking & gaps if chosen else gaps
            chosen.append(earlier)

    def is_small(earlier: date) -> bool:
        return judged[earlier].metrics.total("requests") < quality.min_requests

    # The logs' first days are often mere scraps, while a small day after a large one is a level.
    before = (other for other in judged if other < min(chosen, default=date.min))
    has_begun = any(not is_small(d) and judged[d].verdict.is_accepted for d in before)
    days = chosen[::-1] if has_begun else list(dropwhile(is_small, reversed(chosen)))
    return Baseline(day, {d: judged[d].verdict for d in days}, {d: judged[d].metrics for d in days})


def compared_days(day: date, judged: Mapping[date, Judged], quality: Quality) -> list[date]:
    """Returns the days that a judged day was compared with, and that still count as usual."""
    named = judged[day].verdict.compared_with
    if named is None:
        return list(choose_baseline(day, judged, quality).metrics)
    return [other for other in named if other in judged and judged[other].verdict.is_accepted]


def lead_in(day: date, quality: Quality) -> list[date]:
    """Returns the days to judge before this one, if the logs have them and the lake does not."""
    length = min(_LEAD_IN * quality.baseline_days, day.toordinal() - 1)
    return [day - timedelta(back) for back in range(length, 0, -1)]
