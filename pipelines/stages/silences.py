"""Finds the stretches in which a log of actions is silent, though it should have had rows.

A log is compared with what was shown meanwhile. The evidence for a silence is minus the logarithm
of the probability that a working log would keep it, which is about the number of rows that are
missing. Minutes are counted and not rows, so a burst or a nightly batch is no evidence.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import date
from itertools import chain, islice, pairwise
from typing import Self

import numba
import numpy as np
from numpy.typing import NDArray

from ctxunits.pipelines.stages.days import day_end, day_of, day_start, days_between
from ctxunits.pipelines.stages.grouping import Ints, Mask
from ctxunits.pipelines.stages.traffic import Traffic, hour_start
from ctxunits.schemas.config.base import DAY, HOUR, MINUTE

Floats = NDArray[np.float64]
Stretch = tuple[int, int]
"""From a time, and up to another."""

FOREVER = 2**61

_SILENT = 20.0
"""The evidence that a silence needs. Chance gives as much twice in a billion tries."""
_NO_FILE = 5.0
"""The evidence that a day with no file needs, since the absent file is evidence too."""
_ALIVE = 4.0
"""The evidence against a silence from a minute with rows. So a few strays do not end one."""
_FEW_MINUTES = 3
_USUAL_DAYS = 7
_USUAL_MINUTES = 200
"""What is usual comes from the last `_USUAL_DAYS`, or as many more as have this many minutes."""
_WEEK = 7 * DAY


@dataclass(frozen=True)
class _Grid:
    """A log's traffic on some days, each of 24 hours."""

    rows: Floats
    """[days, 24]"""
    minutes: Mask
    """[days, 24, 60]: whether the minute has a row."""

    @classmethod
    def of(cls, traffic: Traffic, days: Ints) -> Self:
        hours, rows, bits = (np.array([busy[n] for busy in traffic], np.int64) for n in (1, 2, 3))
        places = days.searchsorted(hours // 24), hours % 24
        counts, masks = np.zeros((len(days), 24)), np.zeros((len(days), 24, 1), "<i8")
        np.add.at(counts, places, rows)
        np.bitwise_or.at(masks[..., 0], places, bits)
        return cls(counts, np.unpackbits(masks.view(np.uint8), -1, 60, "little").view(np.bool_))


def silent_stretches(acted: Traffic, shown: Traffic, timezone: str) -> list[Stretch]:
    """Finds a log's silences. One that reaches an end of all traffic goes on for ever."""
    if not acted or not shown:
        return []
    known = np.unique([busy.hour // 24 for busy in (*acted, *shown)]).tolist()
    lost = (range(day, later) for day, later in pairwise(known) if later - day <= _USUAL_DAYS)
    days = np.unique([*known, *chain.from_iterable(lost)])
    log, exposures = _Grid.of(acted, days), _Grid.of(shown, days)
    evidence = np.where(log.minutes, -_ALIVE, _evidence(log, exposures))
    is_down = _most_likely_down(evidence.ravel(), _SILENT)
    edges = np.flatnonzero(np.diff(is_down, prepend=False, append=False)).reshape(-1, 2)
    busy = np.flatnonzero(log.minutes)

    def time_of(place: int) -> int:
        day, minute = divmod(int(busy[place]), 24 * 60)
        return hour_start(24 * int(days[day]), timezone) + minute * MINUTE

    # The minutes with rows on either side belong to it too, since they may be cut short.
    return [
        (
            time_of(before - 1) if before else -FOREVER,
            time_of(after) + MINUTE if after < len(busy) else FOREVER,
        )
        for before, after in busy.searchsorted(edges).tolist()
    ]


def end_of_silence(acted: Traffic, start: int, timezone: str) -> int:
    """Returns when a log has had rows in more than a few minutes since a time, or `FOREVER`."""
    minutes = (
        time
        for busy in acted
        for minute in range(60)
        if busy.minutes >> minute & 1
        and (time := hour_start(busy.hour, timezone) + minute * MINUTE) >= start
    )
    return next(islice(minutes, _FEW_MINUTES, None), FOREVER)


def days_with_no_file(
    acted: Traffic, shown: Traffic, filled: Collection[date], timezone: str
) -> list[Stretch]:
    """Returns the days that should have had rows, but are not among the `filled` ones."""
    rows, exposures = (_rows_by_day(traffic, timezone) for traffic in (acted, shown))
    if not filled:
        return []
    lost = []
    for day in sorted({*exposures, *days_between(min(filled), max(filled))}.difference(filled)):
        # The nearest days with a file, and those between them that have none.
        nearest = sorted(filled, key=lambda other: (abs(other - day), other))[:_USUAL_DAYS]
        others = [other for other in days_between(min(nearest), max(nearest)) if other != day]
        usual = sum(rows.get(other, 0) for other in others)
        evidence = expected = usual / len(others)
        if day in exposures:
            rate = usual / max(1, sum(exposures.get(other, 0) for other in others))
            expected = rate * exposures[day]
            evidence = -exposures[day] * np.log1p(-min(rate, 0.999))
        # A day's rows may stand in the file of another.
        if evidence >= _NO_FILE and rows.get(day, 0) < expected / 2:
            lost.append((day_start(day, timezone), day_end(day, timezone)))
    return lost


def without_weekly(stretches: list[Stretch]) -> list[Stretch]:
    """Drops the stretches that come week after week, as when an office is closed."""

    def repeats(start: int, stop: int) -> Iterator[bool]:
        for shift in (-2 * _WEEK, -_WEEK, _WEEK, 2 * _WEEK):
            yield any(
                max(abs(start + shift - begins), abs(stop + shift - ends)) < (stop - start) / 4
                for begins, ends in stretches
            )

    return [(a, b) for a, b in stretches if b - a >= _WEEK / 2 or sum(repeats(a, b)) < 2]


def broke_off_at(acted: Traffic, timezone: str) -> int:
    """Returns when a log fell silent, if only a few rows have followed. Otherwise `FOREVER`."""
    if not acted:
        return FOREVER
    days = np.unique([busy.hour // 24 for busy in acted])[-_USUAL_DAYS - _FEW_MINUTES :]
    recent = tuple(busy for busy in acted if busy.hour // 24 >= days[0])
    day, minute = np.divmod(np.flatnonzero(_Grid.of(recent, days).minutes), 24 * 60)
    times = hour_start(0, timezone) + days[day] * DAY + minute * MINUTE
    for last in range(max(0, len(times) - _FEW_MINUTES - 1), len(times) - 1):
        pace = last / max(times[last] - times[0], DAY)
        # A wrong alarm here only keeps labels open until a few more rows have come.
        enough = _NO_FILE if last >= 2 * _NO_FILE else _SILENT
        if pace * (times[last + 1] - times[last]) >= enough:
            return int(times[last])
    return FOREVER


def _evidence(log: _Grid, exposures: _Grid) -> Floats:
    """Returns what each minute would say for a silence, if it had no row."""
    busy, open_minutes = log.minutes.sum(axis=2), exposures.minutes.sum(axis=2)
    first, stop = _usual_days(busy.sum(axis=1))

    def usual(values: NDArray[np.generic]) -> Floats:
        sums = np.cumsum(np.vstack([np.zeros(24), values]), axis=0)
        return np.asarray(sums[stop] - sums[first])

    def per_open_minute(minutes: NDArray[np.generic]) -> Floats:
        """An hour of the day that only this day has is taken to be like the others."""
        hits = usual(minutes * (open_minutes > 0))
        overall = hits.sum(axis=1, keepdims=True) / (tries.sum(axis=1, keepdims=True) + 1)
        return np.where(tries > open_minutes, hits / (tries + 1), overall)

    # Quick actions come in the minutes in which something is shown, and slow ones at any time.
    tries = usual(open_minutes)
    at_once = -np.log1p(-per_open_minute((log.minutes & exposures.minutes).sum(axis=2)))
    volume = exposures.rows / open_minutes.clip(1) * tries / usual(exposures.rows).clip(1)
    while_open = np.maximum(at_once, per_open_minute(busy)) * volume.clip(max=1)

    # Where the exposures are lost too, only the log's own pace is left to go by.
    hours = np.flatnonzero(open_minutes)
    places = np.arange(open_minutes.size).reshape(open_minutes.shape)
    is_dark = (open_minutes == 0) & (hours[0] < places) & (places < hours[-1])
    while_dark = is_dark * usual(busy) / (60 * (stop - first))[:, None]
    return np.asarray(while_open[..., None] * exposures.minutes + while_dark[..., None])


def _usual_days(minutes: Ints) -> tuple[Ints, Ints]:
    """Returns the range of days that shows each day what is usual.

    Only a log's first days look ahead.
    """
    sums = np.append(0, minutes.cumsum())
    enough = max(_USUAL_DAYS, int(sums.searchsorted(_USUAL_MINUTES)))
    stop = np.arange(1, len(sums)).clip(enough).clip(max=len(minutes))
    first = sums.searchsorted(sums[stop] - _USUAL_MINUTES, "right") - 1
    return np.minimum(first, stop - _USUAL_DAYS).clip(0), stop


def _rows_by_day(traffic: Traffic, timezone: str) -> dict[date, int]:
    rows: dict[date, int] = {}
    start = hour_start(0, timezone)
    for busy in traffic:
        day = day_of(start + busy.hour * HOUR, timezone)
        rows[day] = rows.get(day, 0) + busy.rows
    return rows


@numba.njit(cache=True, nogil=True)
def _most_likely_down(evidence: Floats, price: float) -> Mask:
    """Returns the minutes of the stretches whose evidence, less a price for each, is greatest."""
    lead = np.empty(len(evidence))  # Of the best reading that is down then, over the best up.
    score = -price
    for minute in range(len(evidence)):
        score = min(max(score, -price), 0.0) + evidence[minute]
        lead[minute] = score
    is_down = np.zeros(len(evidence), np.bool_)
    down = False
    for minute in range(len(evidence) - 1, -1, -1):
        down = lead[minute] > (-price if down else 0.0)
        is_down[minute] = down
    return is_down
