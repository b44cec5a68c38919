"""The values that the built-in checks judge: a day's rates, and its drift from its baseline."""

from collections.abc import Callable, Iterator
from operator import methodcaller

import numpy as np

from ctxunits.pipelines.quality.baseline import Baseline
from ctxunits.pipelines.quality.day import Counts, DayMetrics, added
from ctxunits.pipelines.stages.days import day_end, day_start
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import HOUR
from ctxunits.schemas.tables import KEPT, READ, Reason

Reading = tuple[str, str, float]
"""A check's name, its subject (a domain, source or feature, or blank for the day), its value."""

PHRASES = {
    "year": "the rows are dated in the year {value:.0f}; is a source's time_unit wrong?",
    "requests": "the day has {value:,.0f} requests; are its logs missing, or in another time_unit?",
    "ledger_imbalance": "{value:,.0f} rows of {subject} are neither kept nor set aside",
    "volume": "requests are {value:.0%} of the usual number",
    "volume_surge": "requests are {value:.1f} times the usual number",
    "domain_volume": "requests in {subject} are {value:.0%} of the usual number",
    "list_length": "lists in {subject} are {value:.0%} of their usual length",
    "actions": "{value:,.0f} items got a {action}; is its log missing, or its time_unit wrong?",
    "action_rate": "the {action} rate in {subject} is {value:.0%} of the usual rate",
    "action_surge": "the {action} rate in {subject} is {value:.1f} times the usual rate",
    "silent_hours": "{value:.0%} of the items were shown in hours with no {action} at all",
    "quiet_hours": "the day's last {value:.0f} hours have no request",
    "rejected": "{value:.1%} of the rows of {subject} could not be used",
    "duplicates": "{value:.0%} of the rows of {subject} repeat another",
    "orphans": "{value:.0%} of the rows of {subject} found no exposure in time",
    "anonymous": "{value:.0%} more of the requests than usual have no user",
    "heaviest_user": "one user has {value:.0%} of the units",
    "lowest_position": "the lowest position is {value:.0f}; does a source need first_position: 0?",
    "position_gaps": "positions skip or repeat in {value:.0%} of the requests in {subject}",
    "missing": "{subject} is missing in {value:.0%} of the rows",
    "missing_rise": "{subject} is missing in {value:.0%} more of the rows than usual",
    "drift": "{subject} has drifted, with a stability index of {value:.2f}",
}
"""What each check says when it fails."""

FACTS = ("domain_requests", "mean_length", "rate", "lowest", "highest")
"""Values that no built-in check judges, for users' own expectations."""

_UNUSABLE = (
    *(Reason.UNREADABLE, Reason.OVER_LIMIT, Reason.PAST_SPAN),
    *(Reason.NO_TIME, Reason.NO_ITEM, Reason.NO_REQUEST),
)
# Chance alone halves a count with this mean less than once in 10,000 days.
_ENOUGH_ROWS = 60
# An hour that should see this many actions sees none about twice in a billion.
_BUSY_HOUR = 20


def readings(today: DayMetrics, baseline: Baseline, config: Config) -> list[Reading]:
    """The value of each check that the day has the volume for, and some plain facts for users."""
    day = _Day(today, baseline, config)
    found = [*day.basics(), *day.sources(), *day.facts()]
    # A finished log spills a few actions into one more day, which is empty and not broken.
    if day.requests:
        found += day.traffic()
    if day.requests >= day.enough:
        found += [*day.lists(), *day.actions(), *day.features()]
    return found


def missing_share(day: DayMetrics, feature: str) -> float | None:
    missing = day.total("missing", feature)
    return _ratio(missing, missing + day.total("present", feature))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _stability_index(first: Counts, second: Counts) -> float:
    keys = sorted(first.keys() | second.keys())
    counts = np.array([[side.get(key, 0) for key in keys] for side in (first, second)])
    # The floor keeps a bin that one side lacks from making the index infinite.
    p, q = np.maximum(counts / counts.sum(axis=1, keepdims=True), 1e-3)
    return float(np.sum((p - q) * np.log(p / q)))


class _Day:
    def __init__(self, today: DayMetrics, baseline: Baseline, config: Config) -> None:
        self.today, self.config = today, config
        self.enough = config.quality.min_requests
        self.requests = today.total("requests")
        self.action = config.action_names[0]
        self.action_logs = [
            name
            for name, source in config.sources_of("actions").items()
            if source.action in (self.action, None)
        ]
        self.in_row = any(self.action in source.labels for source in config.sources.values())
        self.baseline, self._usual_of = list(baseline.metrics.values()), baseline.usual

    def _hours_until(self, day: DayMetrics, time: int) -> int:
        return (time - day_start(day.day, self.config.timezone)) // HOUR

    def _settled_hours(self, day: DayMetrics) -> int:
        """The hours whose main action has had its whole window to come."""
        wait = 0 if self.in_row else self.config.actions[self.action].window
        return self._hours_until(day, day.as_of - wait)

    def _usual(
        self, measure: Callable[[DayMetrics], float | None]
    ) -> tuple[float, float] | tuple[None, None]:
        return self._usual_of(measure) or (None, None)

    def basics(self) -> Iterator[Reading]:
        yield "year", "", self.today.day.year
        yield "requests", "", self.today.total("targets")
        for source, rows in self.today.ledger.items():
            accounted = sum(rows.get(entry, 0) for entry in (KEPT, *Reason))
            yield "ledger_imbalance", source, abs(rows.get(READ, 0) - accounted)
        if "position" in self.today.subjects("lowest"):
            yield "lowest_position", "", self.today.total("lowest", "position")

    def sources(self) -> Iterator[Reading]:
        for source, rows in self.today.ledger.items():
            wanted = rows.get(READ, 0) - rows.get(Reason.FILTERED, 0)
            unusable = sum(rows.get(reason, 0) for reason in _UNUSABLE)
            lost = rows.get(Reason.ORPHAN, 0) + rows.get(Reason.OUTSIDE_WINDOW, 0)
            # Rows that were lost in bulk are volume too, unless the exposure log has yet to begin.
            volume = max(self.requests, unusable, lost if self.baseline else 0)
            if wanted < _ENOUGH_ROWS or volume < self.enough:
                continue
            yield "rejected", source, unusable / wanted
            yield "duplicates", source, rows.get(Reason.DUPLICATE, 0) / wanted
            if source in self.action_logs:
                yield "orphans", source, lost / wanted

    def traffic(self) -> Iterator[Reading]:
        """A day that is still running is compared with the same hours of the others."""
        hours = self._hours_until(self.today, self.today.as_of)
        domains = sorted({domain for day in self.baseline for domain in day.subjects("requests")})
        for domain in (None, *domains):
            requests = self.today.total("requests", domain, hours)
            low, high = self._usual(methodcaller("total", "requests", domain, hours))
            if low is None or high is None or low < self.enough:
                continue
            if domain is None:
                yield "volume", "", requests / low
                yield "volume_surge", "", requests / high
            elif len(domains) > 1:
                yield "domain_volume", domain, requests / low

    def lists(self) -> Iterator[Reading]:
        today = self.today
        end = day_end(today.day, self.config.timezone)
        newest = max(map(int, today.counts("requests")))
        yield (
            "quiet_hours",
            "",
            max(self._hours_until(today, min(end, today.as_of)) - newest - 1, 0),
        )
        heaviest = max(today.counts("user_units").values(), default=0)
        yield "heaviest_user", "", heaviest / today.total("units")
        _, high = self._usual(lambda day: day.total("anonymous") / day.total("requests"))
        if high is not None:
            yield "anonymous", "", today.total("anonymous") / self.requests - high
        for domain in today.subjects("requests"):
            if today.total("requests", domain) >= self.enough:
                yield from self._lists_in(domain)

    def _lists_in(self, domain: str) -> Iterator[Reading]:
        requests = self.today.total("requests", domain)
        yield "position_gaps", domain, self.today.total("position_gaps", domain) / requests
        low, _ = self._usual(
            lambda day: _ratio(day.total("shown", domain), day.total("requests", domain))
        )
        if low:
            yield "list_length", domain, self.today.total("shown", domain) / requests / low

    def actions(self) -> Iterator[Reading]:
        today = self.today
        if not self.action_logs and not self.in_row:
            return
        low, _ = self._usual(lambda day: day.total("acted") / day.total("shown") or None)
        if low is None or low * today.total("shown") >= _BUSY_HOUR:
            # The next day's log answers the last few items, and must not hide a missing one.
            logged = any(today.ledger.get(name, {}).get(READ) for name in self.action_logs)
            yield "actions", "", today.total("acted") if logged or self.in_row else 0

        shown, acted = today.counts("shown"), today.counts("acted")
        if acted:
            rate = sum(acted.values()) / sum(shown[hour] for hour in acted)
            settled = [hour for hour in shown if int(hour) < self._settled_hours(today)]
            busy = [hour for hour in settled if shown[hour] * rate >= _BUSY_HOUR]
            silent = sum(shown[hour] for hour in busy if hour not in acted)
            yield "silent_hours", "", silent / today.total("shown")
        for domain in today.subjects("requests"):
            yield from self._action_rate_in(domain)

    def _action_rate_in(self, domain: str) -> Iterator[Reading]:
        def rate(day: DayMetrics) -> float | None:
            hours = self._settled_hours(day)
            if day.total("requests", domain, hours) < self.enough:
                return None
            return day.total("acted", domain, hours) / day.total("shown", domain, hours)

        low, high = self._usual(lambda day: rate(day) or None)
        now, shown = rate(self.today), self.today.total("shown", domain)
        if now is not None and low and high and low * shown >= _ENOUGH_ROWS:
            yield "action_rate", domain, now / low
            yield "action_surge", domain, now / high

    def features(self) -> Iterator[Reading]:
        for feature in self.config.features.declared:
            yield from self._feature(feature)

    def _feature(self, feature: str) -> Iterator[Reading]:
        missing = missing_share(self.today, feature)
        if missing is None:
            return
        yield "missing", feature, missing
        _, high = self._usual(lambda day: missing_share(day, feature))
        if high is not None:
            yield "missing_rise", feature, missing - high
        now = self.today.counts("present", feature)
        before = added(day.counts("present", feature) for day in self.baseline)
        if min(sum(now.values()), sum(before.values())) >= self.enough:
            yield "drift", feature, _stability_index(now, before)

    def facts(self) -> Iterator[Reading]:
        today = self.today
        for domain in today.subjects("requests"):
            requests, shown = today.total("requests", domain), today.total("shown", domain)
            yield "domain_requests", domain, requests
            yield "mean_length", domain, shown / requests
            yield "rate", domain, today.total("acted", domain) / shown
        for metric in ("lowest", "highest"):
            for subject in today.subjects(metric):
                yield metric, subject, today.total(metric, subject)
