"""Finds the column that says when each row happened."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import polars as pl

from ctxunits.jobs.check.joins import share_of
from ctxunits.jobs.init import hints
from ctxunits.jobs.init.views import Column, View, mean
from ctxunits.pipelines.sources.times import Clock
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.schemas.config.base import DAY, HOUR

_FORMS = [
    date.replace("/", mark) + clock
    for date in ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d")
    for mark in ("/", "-", "")
    for clock in (" %H:%M:%S%.f", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "%H%M%S", "%H", "")
] + ["%Y年%m月%d日 %H:%M:%S", "%d/%b/%Y:%H:%M:%S %z", "%y%m%d%H"]
_LIKE_A_TIME = (
    r"^\d{8,}([.,]\d+|[T ]\d.*)?$|^\d{4}[-/年]\d\d?[-/月]\d"
    r"|^(\w+,? )?(\d\d?[-/. ]\w+[-/. ]|\p{L}+ \d\d?,? )\d{4}\b"
)
_CLOCK = r"^\d\d?:\d\d(:\d\d(\.\d+)?)?$"
_LONGEST = 25 * 365 * DAY
"""Numbers that spread over more than this are ids, though each could be a time."""


@dataclass(frozen=True)
class Time:
    columns: tuple[Column, ...]
    """One, or a date and a time of day."""
    values: Ints
    """Milliseconds, with -1 for none."""
    forms: tuple[str, ...]
    """The values of `time_format` that fit, if it needs one."""

    @property
    def fineness(self) -> int:
        """0 for dates, 1 for whole hours, and 2 for anything finer."""
        return sum(bool((self.values[self.values >= 0] % step).any()) for step in (DAY, HOUR))

    @property
    def names_no_zone(self) -> bool:
        """Whether the moments that it stands for depend on the config's `timezone`."""
        text, form = self.columns[0].values.drop_nulls().head(5), next(iter(self.forms), None)
        here, there = (Clock(zone, form).read(text, strict=False) for zone in ("UTC", "Asia/Tokyo"))
        return not here.equals(there)

    @property
    def series(self) -> pl.Series:
        return pl.Series(self.values).replace(-1, None)


def times_in(view: View) -> list[Time]:
    """Returns every column that parses as a time."""
    return [time for column in view.columns if (time := _time_in(column))]


def find_time(view: View, latest: bool = False) -> Time | None:
    """Returns the finest time that nearly every row has.

    An event is often stamped several times on its way. The earliest stamp is nearest to when a list
    was shown, and only the `latest` is sure not to make an action known before it happened.
    """
    times = times_in(view)
    times = [time for time in (*times, *_with_clock(times, view)) if mean(time.values >= 0) >= 0.8]
    if not times:
        return None
    most = max(len(np.unique(time.values)) for time in times)

    def rank(time: Time) -> tuple[float, ...]:
        column, steps = time.columns[0], np.diff(time.values)
        return (
            not (column.is_whole and hints.names_code(column.name)),
            time.fineness,
            len(np.unique(time.values)) >= most / 10,
            column.suggests("time"),
            max(mean(steps >= 0), mean(steps <= 0)) > 0.97,
            float(np.median(time.values)),
        )

    best = max(times, key=rank)
    lags = [(float(np.median(time.values - best.values)), time) for time in times]
    alike = [one for one in lags if abs(one[0]) < HOUR / 2 and rank(one[1])[:3] == rank(best)[:3]]
    if not latest and best.columns[0].suggests("time"):
        return best
    return min(alike, key=lambda one: (-one[0] if latest else one[0], one[1] is not best))[1]


def _with_clock(times: list[Time], view: View) -> Iterator[Time]:
    clocks = [one for one in view.columns if not one.is_list and one.share_like(_CLOCK) > 0.95]
    for date in (time.columns[0] for time in times if not time.fineness):
        for clock in clocks:
            if time := _parsed(date.values + " " + clock.values, date):
                yield replace(time, columns=(date, clock))


@lru_cache(maxsize=512)
def _time_in(column: Column) -> Time | None:
    return _parsed(column.values, column)


def _parsed(text: pl.Series, column: Column) -> Time | None:
    first = text.drop_nulls().head(50)
    if column.is_list or share_of(first.str.contains(_LIKE_A_TIME)) < 0.8:
        return None
    forms: tuple[str, ...] = ()
    if not _reads(first, None):
        if not first.str.contains(r"^\d+[/年-]\w+[/月-]\d|^[12]\d{7,13}$").all():
            return None
        forms = tuple(form for form in _FORMS if _reads(first, form) and _reads(text, form))
        forms = forms[:1] if column.is_whole else forms
        if not forms:
            return None
    times = Clock("UTC", forms[0] if forms else None).read(text, strict=False)
    if times.count() < 0.9 * text.count():
        return None
    early, late = np.quantile(times.drop_nulls().to_numpy(), (0.02, 0.98))
    if column.is_whole and late - early > _LONGEST:
        return None
    return Time((column,), times.fill_null(-1).to_numpy(), forms)


def _reads(text: pl.Series, form: str | None) -> bool:
    with suppress(ValueError, pl.exceptions.PolarsError):
        times = Clock("UTC", form).read(text)
        is_recent = times.is_between(20 * 365 * DAY, 130 * 365 * DAY) if form else times > 0
        return int(is_recent.sum()) >= (0.999 if form else 0.9) * text.count()
    return False
