"""Days in the pipeline's time zone, and how far the rules reach beyond a day."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from typing import cast
from zoneinfo import ZoneInfo

import numba
import numpy as np
import polars as pl
from numpy.typing import NDArray

from ctxunits.pipelines.stages.grouping import Ints, ints
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY, HOUR

NEAR_MISS = 12 * HOUR
"""An action that misses a window by no more than this is outside the window, and no orphan."""

ADOPTION = DAY
"""A user adopts a device's units of this long before its login."""

_EPOCH = date(1970, 1, 1)


def milliseconds(moment: datetime | None, config: Config) -> int:
    """Returns a moment, or now, in milliseconds. One that names no zone is in the pipeline's."""
    moment = moment or datetime.now(UTC)
    return round(
        moment.replace(tzinfo=moment.tzinfo or ZoneInfo(config.timezone)).timestamp() * 1e3
    )


def day_start(day: date, timezone: str) -> int:
    return round(datetime.combine(day, time(), ZoneInfo(timezone)).timestamp()) * 1000


def day_end(day: date, timezone: str) -> int:
    return day_start(day + timedelta(1), timezone)


def day_of(moment: int, timezone: str) -> date:
    return datetime.fromtimestamp(moment // 1000, ZoneInfo(timezone)).date()


def days_of(times: pl.Series, timezone: str) -> pl.Series:
    """Returns the day of each time."""
    if times.null_count() == len(times):
        return times.cast(pl.Date).alias("day")
    first, last = (day_of(cast(int, bound), timezone) for bound in (times.min(), times.max()))
    if first == last and not times.has_nulls():
        return pl.Series("day", [first]).new_from_index(0, len(times))
    # A search among midnights is several times quicker than converting each time to the zone.
    midnights = [day_start(day, timezone) for day in days_between(first, last + timedelta(1))]
    found = pl.Series("day", _days(ints(times), ints(np.array(midnights)), (first - _EPOCH).days))
    return (found.set(times.is_null(), None) if times.has_nulls() else found).cast(pl.Date)


def days_between(first: date, last: date) -> list[date]:
    return [first + timedelta(step) for step in range((last - first).days + 1)]


def describe_days(days: Iterable[date]) -> str:
    """Writes days as ranges, such as `2026-03-01 to 2026-03-04, 2026-03-09`."""
    runs: list[list[date]] = []
    for day in sorted(days):
        if runs and runs[-1][-1] + timedelta(1) == day:
            runs[-1][1:] = [day]
        else:
            runs.append([day])
    return ", ".join(" to ".join(map(str, run)) for run in runs)


def total_window(config: Config, action: str) -> int:
    """Returns how long after an item is shown the action may still count, through any `after`."""
    declared = config.actions[action]
    return declared.window + (total_window(config, declared.after) if declared.after else 0)


def longest_window(config: Config) -> int:
    return max(total_window(config, action) for action in config.actions)


def reach_back(config: Config) -> int:
    """Returns how much older than an action, or a login, the rows may be that bear on it."""
    oldest_unit = max(longest_window(config) + NEAR_MISS, ADOPTION * config.has_links)
    return oldest_unit + config.units.max_span + config.units.max_pause


def label_reach(config: Config) -> int:
    """Returns how long after a day's end one of its labels may still be open."""
    horizon = config.features.derived.delay_horizon or 0
    return config.units.max_span + max(longest_window(config), horizon)


def timeline_reach(config: Config) -> int:
    """Returns how long before a target a unit may have become known, and still matter to it.

    The oldest unit of a history has a user token too, whose windows lie further back.
    """
    activity = config.features.derived.activity
    if not activity:
        return config.history.lookback
    time_to_known = max(config.units.max_span, config.matching.known_delay)
    return config.history.lookback + time_to_known + max(activity.windows)


def margin_days(config: Config, day: date) -> tuple[date, date]:
    """Returns the first and last day with rows that can change this day's units or its ledger."""
    before, zone = reach_back(config), config.timezone
    after = max(label_reach(config), NEAR_MISS) + config.matching.early_action
    return day_of(day_start(day, zone) - before, zone), day_of(day_end(day, zone) + after, zone)


@numba.njit(cache=True, nogil=True)
def _days(times: Ints, midnights: Ints, first: int) -> NDArray[np.int32]:
    """Neighbours mostly share a day, and then need no search."""
    days, day = np.empty(len(times), np.int32), 0
    for row, moment in enumerate(times):
        if not midnights[day] <= moment < midnights[day + 1]:
            day = int(np.searchsorted(midnights[1:-1], moment, "right"))
        days[row] = first + day
    return days
