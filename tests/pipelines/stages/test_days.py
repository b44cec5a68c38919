from datetime import date

import polars as pl
import pytest

from ctxunits.pipelines.stages.days import day_end, day_start, days_of, describe_days
from ctxunits.schemas.config.base import HOUR


@pytest.mark.parametrize(
    ("zone", "day", "hours"),
    [
        ("Europe/Berlin", date(2026, 3, 29), 23),
        ("Europe/Berlin", date(2026, 10, 25), 25),
        ("America/Santiago", date(2026, 9, 6), 23),  # It has no midnight.
        ("America/Havana", date(2026, 11, 1), 25),  # It has two.
    ],
)
def test_a_day_of_23_or_25_hours_is_whole(zone, day, hours):
    start, end = day_start(day, zone), day_end(day, zone)
    assert end - start == hours * HOUR
    times = pl.Series([start - 1, start, start + HOUR, end - 1, end, None])
    local = times.cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(zone).dt.date()
    assert days_of(times, zone).to_list() == local.to_list()
    assert (local == day).to_list() == [False, True, True, True, False, None]


def test_days_are_described_as_runs():
    days = [date(2026, 3, day) for day in (9, 1, 2, 3)]
    assert describe_days(days) == "2026-03-01 to 2026-03-03, 2026-03-09"
