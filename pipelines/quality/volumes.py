"""Checks of how many rows came, and when: of requests, of each domain and of each source.

A day that is still running is compared with the same hours of the others.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from math import sqrt
from operator import methodcaller

from ctxunits.pipelines.quality.comparison import ENOUGH_ROWS, Comparison, Reading, share_of_usual
from ctxunits.pipelines.quality.day import Counts, DayMetrics, added

_LOST_BELOW = 0.25
"""An hour is lost if it has less than this share of the rows that the rest of the day suggests."""
_STRAY_HOURS = 2
"""A log with rows in more of its uncovered hours than this is not absent, but has collapsed."""
_SAME_SHAPE = 0.15
"""The share of requests that may come at other hours than usual, as on a holiday."""


def volumes(day: Comparison) -> Iterator[Reading]:
    """Yields the readings of requests and sources, if the usual number of requests is enough."""
    hours = None if day.is_over else day.hours
    retired = _retired_domains(day)

    def expected(other: DayMetrics) -> float:
        gone = sum(other.total("requests", domain, hours) for domain in retired)
        return other.total("requests", None, hours) - gone

    usual = day.baseline.usual(expected)
    if usual is None or usual.low < day.enough:
        return
    requests = expected(day.today)
    yield from share_of_usual("volume", "", requests, usual.low)
    yield from share_of_usual("volume_surge", "", requests, usual.high)
    yield from _domains(day, hours, retired)

    # A log of several domains loses the rows of a retired one.
    with_retired = day.baseline.usual(methodcaller("total", "requests", None, hours)) or usual
    for name, source in day.config.sources.items():
        if not source.is_table and source.runs_on(day.today.day):
            before = usual if source.domain else with_retired
            yield from _Source(day, name).readings(min(requests / before.low, 1))
    if not any(earlier.subjects("logged") for earlier in day.baseline.metrics.values()):
        # Release 0.1.0 counted only requests by hour.
        by_hour = methodcaller("counts", "requests")
        yield "lost_hours", "the exposure logs", _lost_hours(day, by_hour, {}, ENOUGH_ROWS)


def has_usual_hours(day: Comparison) -> bool:
    """Whether requests are spread over the hours as on the baseline's days, but for chance."""
    hours = [str(hour) for hour in range(day.hours)]
    counts = (earlier.counts("requests") for earlier in day.baseline.metrics.values())
    sides = day.today.counts("requests"), added(counts)
    now, then = ([side.get(hour, 0) for hour in hours] for side in sides)
    if not sum(now):
        return False
    moved = sum(abs(a / sum(now) - b / sum(then)) for a, b in zip(now, then, strict=True)) / 2
    return moved <= _SAME_SHAPE + sqrt(len(hours) / sum(now)) / 2


def _retired_domains(day: Comparison) -> set[str]:
    """Returns the domains whose every source of exposures is past its last day."""
    sources = day.config.sources_of("exposures").values()
    running = {source.domain for source in sources if source.runs_on(day.today.day)}
    return {source.domain for source in sources if source.domain} - running


def _domains(day: Comparison, hours: int | None, retired: set[str]) -> Iterator[Reading]:
    earlier = day.baseline.metrics.values()
    domains = sorted(
        {domain for other in earlier for domain in other.subjects("requests")} - retired
    )
    for domain in domains if len(domains) > 1 else ():
        requests = methodcaller("total", "requests", domain, hours)
        if (usual := day.baseline.usual(requests)) and usual.low >= day.enough:
            yield from share_of_usual("domain_volume", domain, requests(day.today), usual.low)


def _lost_hours(
    day: Comparison, rows: Callable[[DayMetrics], Counts | None], excused: Counts, fewest: float
) -> int:
    """Returns the nearly empty hours, in stretches that should have had `fewest` rows.

    `excused` has the share of each hour from which no row is expected.
    """
    counts = {other: rows(metrics) for other, metrics in day.baseline.metrics.items()}

    def rows_at(hour: str, other: DayMetrics) -> float | None:
        by_hour = counts[other.day]
        return None if by_hour is None else by_hour.get(hour, 0) * (1 - excused.get(hour, 0))

    ends = {hour: day.baseline.usual(partial(rows_at, hour)) for hour in map(str, range(day.hours))}
    usual = {hour: end.low for hour, end in ends.items() if end and end.low}
    found = rows(day.today) or {}
    if not usual:
        return 0
    level = min(sum(found.get(hour, 0) for hour in usual) / sum(usual.values()), 1)
    runs = groupby(usual, lambda hour: found.get(hour, 0) < _LOST_BELOW * level * usual[hour])
    lost = (list(hours) for is_lost, hours in runs if is_lost)
    return sum(len(run) for run in lost if level * sum(usual[hour] for hour in run) >= fewest)


class _Source:
    """The volume and hours of one source that is no table."""

    def __init__(self, day: Comparison, name: str) -> None:
        self._day, self._name = day, name
        self._source = day.config.sources[name]

    def readings(self, traffic: float) -> Iterator[Reading]:
        """Reads the source's volume. It may follow `traffic`, the share of the usual requests."""
        day, excused = self._day, self._excused(self._day.today)
        # The ledger has no hours, but it has rows with no time, and days of release 0.1.0.
        by_ledger = day.is_over and not excused

        def count(other: DayMetrics, excused: Counts) -> float | None:
            if by_ledger:
                return other.usable_rows(self._name)
            if (by_hour := self._by_hour(other)) is None:
                return None
            hours = map(str, range(day.hours))
            return sum(by_hour.get(hour, 0) * (1 - excused.get(hour, 0)) for hour in hours)

        usual = day.baseline.usual(lambda d: None if self._excused(d) else count(d, excused))
        if usual is None or not usual.low or (rows := count(day.today, {})) is None:
            return
        fewest = ENOUGH_ROWS * self._rows_at_a_time(usual.low * traffic)
        if usual.low * traffic >= fewest:
            yield from share_of_usual("source_volume", self._name, rows, usual.low * traffic)
        if self._name in day.main_logs and day.today.counts("uncovered", day.main_action):
            fewest /= 3  # Chance has been ruled out already, by the test that masked the labels.
        yield "lost_hours", self._name, _lost_hours(day, self._by_hour, excused, fewest)

    def _excused(self, day: DayMetrics) -> Counts:
        """Returns the share of each hour whose labels a lesser action's log misses and masks."""
        main, action = self._day.main_action, self._source.action
        has_own = self._day.is_in_row or any(
            source.action == main for source in self._day.config.sources_of("actions").values()
        )
        if self._source.role != "actions" or action == main or not (action or has_own):
            return {}
        gaps = day.counts("uncovered", action)
        trickle = [hour for hour in day.counts("logged", self._name) if gaps.get(hour, 0) >= 1]
        if action and len(trickle) > _STRAY_HOURS:
            return {}
        return {hour: min(share, 1) for hour, share in gaps.items()}

    def _by_hour(self, day: DayMetrics) -> Counts | None:
        """Returns the source's rows by hour, if known.

        An earlier day with gaps shows nothing usual.
        """
        if not day.subjects("logged") or (day is not self._day.today and self._excused(day)):
            return None
        return day.counts("logged", self._name)

    def _rows_at_a_time(self, rows: float) -> float:
        """Returns how many rows come or stay away together, as a list's do: chance counts one."""
        is_listed = self._source.role in ("exposures", "candidates")
        together = max(rows, self._day.today.total("shown") if is_listed else 0)
        return max(together / self._day.requests, 1)
