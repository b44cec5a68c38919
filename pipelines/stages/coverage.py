"""The time that each action's logs cover. A label's window closes only over such time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import polars as pl

from ctxunits.pipelines.stages.days import day_end, day_start, total_window
from ctxunits.pipelines.stages.silences import (
    FOREVER,
    Stretch,
    broke_off_at,
    days_with_no_file,
    end_of_silence,
    silent_stretches,
    without_weekly,
)
from ctxunits.pipelines.stages.traffic import Traffic, add_traffic, hour_start
from ctxunits.schemas.config import Config, Source
from ctxunits.schemas.config.base import DAY, HOUR, MINUTE
from ctxunits.schemas.config.day_paths import is_daily

_NEVER = -(2**62)
_LONGEST_LAG = 12 * HOUR
_EDGE = 2 * MINUTE
"""A gap takes in the minutes on either side. So little of an hour is not worth reporting."""


class Gap(NamedTuple):
    """A stretch of time that a log of an action does not cover."""

    action: str
    domain: str | None
    """The domain of that log, if it has only one."""
    start: int
    stop: int


@dataclass(frozen=True)
class Log:
    """What the files of one source hold, up to the as-of time."""

    traffic: Traffic = ()
    newest: int = _NEVER
    filled: Collection[date] = ()
    """The days in the paths of the files that have rows."""
    awaited: Collection[date] = ()
    """The days that lack their marker, or some of their files."""


@dataclass(frozen=True)
class Coverage:
    watermarks: Mapping[str, int]
    """For each action that has a log: the time that all its logs have reached."""
    gaps: tuple[Gap, ...] = ()

    def misses(self, action: str, start: pl.Expr, stop: pl.Expr, domain: pl.Expr) -> pl.Expr:
        """Whether the action's logs leave some of each span of time uncovered."""
        if action not in self.watermarks:
            return pl.lit(True)
        overlaps = (
            (start < gap.stop)
            & (stop >= gap.start)
            & (not gap.domain or (domain == gap.domain).fill_null(True))
            for gap in self.gaps
            if gap.action == action
        )
        return pl.any_horizontal(stop > self.watermarks[action], *overlaps)

    def within(self, start: int, stop: int) -> "Coverage":
        """Returns the part that bears on a span of time.

        It stays the same while only the rest changes.
        """
        gaps = (
            gap._replace(start=max(gap.start, start), stop=min(gap.stop, stop))
            for gap in self.gaps
            if gap.start < stop and start < gap.stop
        )
        marks = {action: min(mark, stop) for action, mark in self.watermarks.items()}
        return Coverage(marks, tuple(gaps))

    def uncovered_hours(self, day: date, timezone: str, as_of: int) -> dict[str, dict[str, float]]:
        """Returns, for each action with a gap on the day, the share of each hour in one."""
        midnight, end = day_start(day, timezone), min(as_of, day_end(day, timezone))
        shares: dict[str, dict[str, float]] = defaultdict(dict)
        for gap in self.within(midnight, end).gaps:
            for hour, start in enumerate(range(midnight, end, HOUR)):
                if (length := min(gap.stop, start + HOUR) - max(gap.start, start)) > _EDGE:
                    hours = shares[gap.action]
                    hours[str(hour)] = min(1.0, hours.get(str(hour), 0) + length / HOUR)
        return dict(shares)


def find_coverage(
    config: Config,
    logs: Mapping[str, Log],
    as_of: int,
    recorded: Collection[Gap] = (),
    seen: Collection[str] = (),
) -> Coverage:
    """Returns where all the logs of each action cover it. `logs` has every source but the tables.

    Earlier builds have `recorded` some gaps, and `seen` rows of some logs. A log that has never had
    a row covers nothing.
    """
    marks: dict[str, int] = {}
    stretches: dict[tuple[str, str | None], list[Stretch]] = defaultdict(list)
    zone = config.timezone
    for name, source in config.sources_of("actions").items():
        log, span = logs[name], _span(source, zone)
        shown = _shown(config, logs, source.domain)
        shown = tuple(busy for busy in shown if span[0] <= hour_start(busy.hour, zone) < span[1])
        reached, absent = _progress(source, log, as_of, zone, was_seen=name in seen)
        of_whole_log = _silences(config, source, log.traffic, shown, log.filled)
        for action in _actions_of(config, source):
            marks[action] = min(reached, marks.get(action, FOREVER))
            own, found = log.traffic, of_whole_log
            if not source.action:
                own = tuple(busy for busy in log.traffic if busy.action == action)
                found = found + without_weekly(silent_stretches(own, shown, zone))
            # Slow actions trail what is shown, so their log may begin somewhat later.
            due = hour_start(shown[0].hour + 1, zone) if shown else 0
            due += min(total_window(config, action), _LONGEST_LAG)
            found = [(start, stop) for start, stop in found if start > -FOREVER or stop > due]
            found = [*_unless_handed_over(found, source, _others(config, logs, name, action))]
            earlier = (g for g in recorded if (g.action, g.domain) == (action, source.domain))
            found += [*absent, *_outliving(earlier, own, zone)]
            stretches[action, source.domain] += [
                *_cut_to(found, span),
                *_with_no_log(config, action, source.domain),
            ]
    gaps = (Gap(*key, *stretch) for key, found in stretches.items() for stretch in _joined(found))
    return Coverage(marks, tuple(gaps))


def _progress(
    source: Source, log: Log, as_of: int, timezone: str, *, was_seen: bool
) -> tuple[int, list[Stretch]]:
    """Returns the time that a log has reached, and what it is known to lack before then."""
    start, stop = _span(source, timezone)
    has_rows = was_seen or log.newest != _NEVER
    # A retired log's last rows get a day to come.
    has_ended = as_of >= stop + (0 if source.last_day in log.filled else DAY)
    if has_ended and not has_rows:
        return as_of, [(start, stop)]
    reached = min(log.newest, broke_off_at(log.traffic, timezone))
    if has_ended or (source.complete and has_rows):
        reached = as_of
    elif source.first_day:
        reached = max(reached, min(start, as_of))
    absent = _joined([(day_start(day, timezone), day_end(day, timezone)) for day in log.awaited])
    if absent and absent[-1][1] > as_of:  # The log is merely behind, and has no gap.
        return min(reached, absent[-1][0]), absent[:-1]
    return reached, absent


def _span(source: Source, timezone: str) -> Stretch:
    """Returns the time from a source's first day to its last."""
    return (
        day_start(source.first_day, timezone) if source.first_day else -FOREVER,
        day_end(source.last_day, timezone) if source.last_day else FOREVER,
    )


def _cut_to(stretches: Iterable[Stretch], span: Stretch) -> list[Stretch]:
    cut = ((max(start, span[0]), min(stop, span[1])) for start, stop in stretches)
    return [(start, stop) for start, stop in cut if start < stop]


def _with_no_log(config: Config, action: str, domain: str | None) -> list[Stretch]:
    """Returns the time outside the days of every log that has this action in this domain."""
    spans = [
        _span(source, config.timezone)
        for source in config.sources_of("actions").values()
        if action in _actions_of(config, source) and source.domain in (None, domain)
    ]
    edges = [-FOREVER, *(edge for span in _joined(spans) for edge in span), FOREVER]
    return _cut_to(zip(edges[::2], edges[1::2], strict=True), (-FOREVER, FOREVER))


def _outliving(recorded: Iterable[Gap], acted: Traffic, timezone: str) -> Iterator[Stretch]:
    """Yields the gaps that no rows have filled, and whose earlier rows have expired since.

    Those rows were what showed that the log should have had any.
    """
    begins = hour_start(acted[0].hour, timezone) if acted else FOREVER
    for gap in (gap for gap in recorded if gap.start <= begins):
        resumed = end_of_silence(acted, gap.start, timezone)
        if gap.stop == FOREVER or gap.stop <= resumed:
            yield gap.start, min(gap.stop, resumed)


def _actions_of(config: Config, source: Source) -> list[str]:
    return [source.action] if source.action else list(config.actions)


def _shown(config: Config, logs: Mapping[str, Log], domain: str | None) -> Traffic:
    """Returns the traffic that a log of this domain answers.

    Requests stand in for rows with no time.
    """
    return add_traffic(
        logs[name].traffic
        for name, source in config.sources_of("exposures", "requests").items()
        if None in (domain, source.domain) or domain == source.domain
        if source.role == "exposures" or not _are_timed(config)
    )


def _are_timed(config: Config) -> bool:
    return all("time" in source.columns for source in config.sources_of("exposures").values())


def _silences(
    config: Config, source: Source, acted: Traffic, shown: Traffic, filled: Collection[date]
) -> list[Stretch]:
    """Returns a log's silences. One that absent files explain is just their days."""
    silent = silent_stretches(acted, shown, config.timezone)
    lost: list[Stretch] = []
    if all(map(is_daily, source.path)):
        lost = _joined(days_with_no_file(acted, shown, filled, config.timezone))
    unexplained = [
        (start, stop)
        for start, stop in silent
        if not any(first - HOUR < start and stop < last + HOUR for first, last in lost)
    ]
    return _joined(lost + without_weekly(unexplained))


def _others(config: Config, logs: Mapping[str, Log], name: str, action: str) -> list[Traffic]:
    """Returns the traffic of this action in the other logs of the same domain."""
    domain = config.sources[name].domain
    found = (
        tuple(busy for busy in logs[other].traffic if busy.action == action)
        for other, source in config.sources_of("actions").items()
        if other != name and source.domain == domain
    )
    return [traffic for traffic in found if traffic]


def _unless_handed_over(
    stretches: list[Stretch], source: Source, others: list[Traffic]
) -> Iterator[Stretch]:
    """Drops the gaps before a log takes over from another, or after it hands over to one."""
    for start, stop in stretches:
        took_over = start == -FOREVER and any(abs(t[-1].hour - stop // HOUR) <= 48 for t in others)
        handed_over = stop == FOREVER and any(abs(t[0].hour - start // HOUR) <= 48 for t in others)
        if not took_over and not (handed_over and source.complete):
            yield start, stop


def _joined(stretches: list[Stretch]) -> list[Stretch]:
    joined: list[Stretch] = []
    for start, stop in sorted(stretches):
        if joined and start <= joined[-1][1]:
            start, earlier = joined.pop()
            stop = max(stop, earlier)
        joined.append((start, stop))
    return joined
