"""Checks of each action: that its logs cover the day, and that it is taken as often as usual."""

from collections.abc import Iterator

from ctxunits.pipelines.quality.comparison import (
    ENOUGH_ROWS,
    Comparison,
    Reading,
    ratio,
    share_of_usual,
)
from ctxunits.pipelines.quality.day import DayMetrics

# An hour that should see this many actions sees none about twice in a billion.
_BUSY_HOUR = 20


def coverage(today: DayMetrics) -> Iterator[Reading]:
    for action in today.subjects("uncovered"):
        yield "uncovered", action, today.total("uncovered", action)


def rates(day: Comparison) -> Iterator[Reading]:
    """Reads each action's rate: the main one's by domain where large enough, others' overall."""
    by_domain = [
        reading for domain in day.today.subjects("requests") for reading in _rate_in(day, domain)
    ]
    yield from by_domain
    for action in day.config.action_names[1 if by_domain else 0 :]:
        yield from _overall_rate(day, action)
    if day.main_logs or day.is_in_row:
        yield from _presence(day)
        yield from _silent_hours(day)
    for action in list(day.config.actions)[1:]:
        days = (day.today, *day.baseline.metrics.values())
        if not any(metrics.total("positives", action) for metrics in days):
            yield "unseen_action", action, day.today.unmasked(action)


def _settled_hours(day: Comparison, metrics: DayMetrics) -> list[str]:
    """Returns the hours whose main action has had its whole window to come."""
    wait = 0 if day.is_in_row else day.config.actions[day.main_action].window
    return [str(hour) for hour in range(day.hours_until(metrics, metrics.as_of - wait))]


def _presence(day: Comparison) -> Iterator[Reading]:
    today = day.today
    usual = day.baseline.usual(
        lambda other: ratio(other.total("acted"), other.total("shown")) or None
    )
    if usual is None or usual.low * today.total("shown") >= _BUSY_HOUR:
        # The next day's log answers the last few items, and must not hide a missing one.
        is_logged = day.is_in_row or any(map(today.rows_read, day.main_logs))
        yield "actions", "", today.total("acted") if is_logged else 0


def _silent_hours(day: Comparison) -> Iterator[Reading]:
    shown, acted = day.today.counts("shown"), day.today.counts("acted")
    if acted:
        rate = sum(acted.values()) / sum(shown[hour] for hour in acted)
        silent = (shown.get(h, 0) for h in _settled_hours(day, day.today) if h not in acted)
        busy = sum(items for items in silent if items * rate >= _BUSY_HOUR)
        yield "silent_hours", "", busy / sum(shown.values())


def _rate_in(day: Comparison, domain: str) -> Iterator[Reading]:
    def counts(metrics: DayMetrics) -> list[float]:
        gaps = metrics.counts("uncovered", day.main_action)
        hours = [hour for hour in _settled_hours(day, metrics) if hour not in gaps]
        by_hour = (metrics.counts(name, domain) for name in ("requests", "shown", "acted"))
        return [sum(found.get(hour, 0) for hour in hours) for found in by_hour]

    def rate(metrics: DayMetrics) -> float | None:
        requests, shown, acted = counts(metrics)
        return ratio(acted, shown) if requests >= day.enough else None

    usual, now = day.baseline.usual(rate), rate(day.today)
    if now is not None and usual and usual.low * counts(day.today)[1] >= ENOUGH_ROWS:
        yield from share_of_usual("action_rate", domain, now, usual.low)
        yield from share_of_usual("action_surge", domain, now, usual.high)


def _overall_rate(day: Comparison, action: str) -> Iterator[Reading]:
    def usual_rate(metrics: DayMetrics) -> float | None:
        is_whole = metrics.unmasked(action) >= metrics.total("shown") / 2
        is_usable = is_whole or not metrics.counts("uncovered", action)
        return metrics.unmasked_rate(action) if is_usable else None

    usual, now = day.baseline.usual(usual_rate), day.today.unmasked_rate(action)
    if now is not None and usual and usual.low * day.today.unmasked(action) >= ENOUGH_ROWS:
        yield from share_of_usual("overall_rate", action, now, usual.low)
        yield from share_of_usual("overall_surge", action, now, usual.high)
