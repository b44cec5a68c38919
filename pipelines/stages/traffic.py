"""When a log has rows, in a form that is small and adds up over batches and files."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from typing import NamedTuple

import polars as pl

from ctxunits.pipelines.stages.days import day_end, day_start
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import HOUR, MINUTE


class BusyHour(NamedTuple):
    """An hour in which a log has rows."""

    action: str | None
    """The action of those rows, in a log of actions."""
    hour: int
    """Its number, as `hour_start` counts."""
    rows: int
    minutes: int
    """Bit m is set if minute m has a row."""


Traffic = tuple[BusyHour, ...]
"""In order of hour."""


def hour_start(hour: int, timezone: str) -> int:
    """Returns the time at which an hour starts.

    Hours count from 1970, in step with the zone's own.
    """
    return hour * HOUR + day_start(date(2026, 1, 1), timezone) % HOUR


def traffic_of(rows: pl.DataFrame, config: Config, source: str) -> Traffic:
    """Returns the hours of a source's canonical rows. Those with no time are left out."""
    minute = ((pl.col("time") - hour_start(0, config.timezone)) // MINUTE).alias("minute")
    if config.sources[source].role == "actions":
        counted = rows.select(minute, "action", rows=1)
    else:
        runs = rows.select(minute.rle().struct.rename_fields(["rows", "minute"])).unnest("minute")
        counted = runs.with_columns(action=pl.lit(None, pl.String))
    bit = pl.lit(2, pl.Int64).pow(pl.col("minute") % 60)
    hours = (
        counted.drop_nulls("minute")
        .group_by("action", "minute")
        .sum()
        .group_by("action", hour=pl.col("minute") // 60)
        .agg(pl.sum("rows"), minutes=bit.sum())
    )
    return tuple(map(BusyHour._make, hours.sort("hour", "action").iter_rows()))


def rows_by_hour(traffic: Traffic, day: date, timezone: str) -> dict[str, float]:
    """Returns the rows in each hour of a day, by the number of hours since its midnight."""
    edges = day_start(day, timezone), day_end(day, timezone)
    first, stop = ((edge - hour_start(0, timezone)) // HOUR for edge in edges)
    rows: dict[str, float] = defaultdict(float)
    start, end = (bisect_left(traffic, hour, key=lambda busy: busy.hour) for hour in (first, stop))
    for busy in traffic[start:end]:
        rows[str(busy.hour - first)] += busy.rows
    return dict(rows)


def add_traffic(parts: Iterable[Traffic]) -> Traffic:
    """Returns the traffic of several batches or files together."""
    total: dict[tuple[int, str], BusyHour] = {}
    for busy in (busy for part in parts for busy in part):
        if other := total.get(key := (busy.hour, busy.action or "")):
            busy = busy._replace(rows=busy.rows + other.rows, minutes=busy.minutes | other.minutes)
        total[key] = busy
    return tuple(total[key] for key in sorted(total))
