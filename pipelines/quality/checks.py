"""The values that the built-in checks judge: a day's rates, and its drift from its baseline."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ctxunits.pipelines.quality.baseline import Baseline
from ctxunits.pipelines.quality.comparison import (
    ENOUGH_ROWS,
    USUAL,
    Comparison,
    Reading,
    ratio,
    rise_from_usual,
    share_of_usual,
)
from ctxunits.pipelines.quality.day import Counts, DayMetrics, added
from ctxunits.pipelines.quality.freshness import freshness
from ctxunits.pipelines.quality.rates import coverage, rates
from ctxunits.pipelines.quality.volumes import has_usual_hours, volumes
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import KEPT, Reason

PHRASES = {
    "year": "the rows are dated in the year {value:.0f}; is a source's time_unit wrong?",
    "requests": "the day has {value:,.0f} requests; are its logs missing, or in another time_unit?",
    "ledger_imbalance": "{value:,.0f} rows of {subject} are neither kept nor set aside",
    "volume": "requests are {value:.0%} of the usual number",
    "suspect_volume": (
        "requests are {value:.0%} of the usual number, with unusual hours, rates or orphans"
    ),
    "volume_surge": "requests are {value:.1f} times the usual number",
    "domain_volume": "requests in {subject} are {value:.0%} of the usual number",
    "list_length": "lists in {subject} are {value:.0%} of their usual length",
    "actions": "{value:,.0f} items got a {action}; is its log missing, or its time_unit wrong?",
    "action_rate": "the {action} rate in {subject} is {value:.0%} of the usual rate",
    "action_surge": "the {action} rate in {subject} is {value:.1f} times the usual rate",
    "overall_rate": "the {subject} rate is {value:.0%} of the usual rate",
    "overall_surge": "the {subject} rate is {value:.1f} times the usual rate",
    "source_volume": "{subject} has {value:.0%} of the rows that are usual for this traffic",
    "lost_hours": "nearly all the usual rows of {subject} are missing in {value:.0f} of the hours",
    "unseen_action": "{subject} has {value:,.0f} labels, but no recent day has a positive one",
    "uncovered": "the logs of {subject} miss {value:.2g} hours, whose labels are masked",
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
    "table_delay": "{subject} is {value:.0f} days overdue; has its export stopped?",
    "table_age": "{subject} is {value:.0f} days old; has its export stopped?",
}
"""What each check says when it fails."""

FACTS = ("domain_requests", "mean_length", "rate", "lowest", "highest", "renewal_age")
"""Values that no built-in check judges, for users' own expectations."""

# A smaller day is taken for a quiet one only while these hold.
_USUAL_RATE = 0.75
_USUAL_ORPHANS = 0.1


def readings(today: DayMetrics, baseline: Baseline, config: Config) -> list[Reading]:
    """Returns the value of each check that the day has the volume for, and facts for users."""
    day = Comparison(today, baseline, config)
    found = [*_basics(today), *_ledger(day), *_facts(today)]
    # A finished log spills a few actions into one more day, which is empty and not broken.
    if day.requests:
        found += [*volumes(day), *coverage(today), *freshness(day)]
    if day.is_large:
        found += [*_lists(day), *rates(day), *_features(day)]
    return [*found, *_suspect_volume(day, found)]


def missing_share(day: DayMetrics, feature: str) -> float | None:
    missing = day.total("missing", feature)
    return ratio(missing, missing + day.total("present", feature))


def _basics(today: DayMetrics) -> Iterator[Reading]:
    yield "year", "", today.day.year
    yield "requests", "", today.total("targets")
    for source, rows in today.ledger.items():
        accounted = sum(rows.get(entry, 0) for entry in (KEPT, *Reason))
        yield "ledger_imbalance", source, abs(today.rows_read(source) - accounted)
    if "position" in today.subjects("lowest"):
        yield "lowest_position", "", today.total("lowest", "position")


def _orphans(day: DayMetrics, source: str) -> int:
    return day.rows(source, Reason.ORPHAN, Reason.OUTSIDE_WINDOW)


def _orphan_share(source: str, day: DayMetrics) -> float | None:
    return ratio(_orphans(day, source), day.usable_rows(source))


def _ledger(day: Comparison) -> Iterator[Reading]:
    today = day.today
    for source in today.ledger:
        wanted = today.rows_read(source) - today.rows(source, Reason.FILTERED)
        unusable, lost = wanted - today.usable_rows(source), _orphans(today, source)
        # Rows that were lost in bulk are volume too, unless the exposure log has yet to begin.
        is_bulk = max(unusable, lost if day.baseline.metrics else 0) >= day.enough
        if wanted < ENOUGH_ROWS or not (day.is_large or is_bulk):
            continue
        yield "rejected", source, unusable / wanted
        yield "duplicates", source, today.rows(source, Reason.DUPLICATE) / wanted
        if source in day.main_logs:
            yield "orphans", source, lost / wanted


def _suspect_volume(day: Comparison, found: list[Reading]) -> Iterator[Reading]:
    """Yields the volume again, if anything suggests that rows were lost, not that few came."""
    volume = {check: value for check, _, value in found if check in ("volume", USUAL + "volume")}
    if not volume:
        return
    is_suspect = not has_usual_hours(day) or any(
        value < _USUAL_RATE for check, _, value in found if check in ("action_rate", "overall_rate")
    )
    for source in day.config.sources_of("actions"):
        usual = day.baseline.usual(partial(_orphan_share, source))
        if usual and day.today.usable_rows(source) >= ENOUGH_ROWS:
            is_suspect |= (_orphan_share(source, day.today) or 0) > usual.high + _USUAL_ORPHANS
    if is_suspect:
        yield "suspect_volume", "", volume["volume"]
        yield USUAL + "suspect_volume", "", volume[USUAL + "volume"]


def _lists(day: Comparison) -> Iterator[Reading]:
    today = day.today
    newest = max(map(int, today.counts("requests")))
    yield "quiet_hours", "", max(day.hours - newest - 1, 0)
    heaviest = max(today.counts("user_units").values(), default=0)
    yield "heaviest_user", "", heaviest / today.total("units")
    usual = day.baseline.usual(lambda other: other.total("anonymous") / other.total("requests"))
    if usual:
        anonymous = today.total("anonymous") / day.requests
        yield from rise_from_usual("anonymous", "", anonymous, usual.high)
    for domain in today.subjects("requests"):
        if today.total("requests", domain) >= min(day.enough, day.requests):
            yield from _lists_in(day, domain)


def _lists_in(day: Comparison, domain: str) -> Iterator[Reading]:
    def length(metrics: DayMetrics) -> float | None:
        return ratio(metrics.total("shown", domain), metrics.total("requests", domain))

    gaps, requests = (day.today.total(name, domain) for name in ("position_gaps", "requests"))
    yield "position_gaps", domain, gaps / requests
    if (usual := day.baseline.usual(length)) and usual.low:
        yield from share_of_usual("list_length", domain, length(day.today) or 0, usual.low)


def _features(day: Comparison) -> Iterator[Reading]:
    for feature in day.config.features.declared:
        missing = missing_share(day.today, feature)
        if missing is None:
            continue
        yield "missing", feature, missing
        if usual := day.baseline.usual(partial(missing_share, feature=feature)):
            yield from rise_from_usual("missing_rise", feature, missing, usual.high)
        now = day.today.counts("present", feature)
        before = added(other.counts("present", feature) for other in day.baseline.metrics.values())
        if min(sum(now.values()), sum(before.values())) >= day.enough:
            yield "drift", feature, _stability_index(now, before)


def _stability_index(first: Counts, second: Counts) -> float:
    keys = sorted(first.keys() | second.keys())
    counts = np.array([[side.get(key, 0) for key in keys] for side in (first, second)])
    # The floor keeps a bin that one side lacks from making the index infinite.
    p, q = np.maximum(counts / counts.sum(axis=1, keepdims=True), 1e-3)
    return float(np.sum((p - q) * np.log(p / q)))


def _facts(today: DayMetrics) -> Iterator[Reading]:
    for domain in today.subjects("requests"):
        requests, shown = today.total("requests", domain), today.total("shown", domain)
        yield "domain_requests", domain, requests
        yield "mean_length", domain, shown / requests
        yield "rate", domain, today.total("acted", domain) / shown
    for metric in ("lowest", "highest"):
        for subject in today.subjects(metric):
            yield metric, subject, today.total(metric, subject)
