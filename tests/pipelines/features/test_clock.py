from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from ctxunits.pipelines.features.clock import hour_and_weekday, period_starts
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.schemas.config.base import DAY, HOUR

ZONES = ["UTC", "Asia/Kathmandu", "America/New_York", "America/Santiago", "Pacific/Kiritimati"]
A_YEAR = np.random.default_rng(0).integers(1_767_225_600_000, 1_798_761_600_000, 3000)


def local(time, zone):
    return datetime.fromtimestamp(int(time) // 1000, ZoneInfo(zone))


@pytest.mark.parametrize("zone", ZONES)
def test_hour_and_weekday_are_local(zone):
    hours, weekdays = hour_and_weekday(A_YEAR[:500], zone)
    clocks = [local(time, zone) for time in A_YEAR[:500]]
    assert hours.tolist() == [hash_id(str(clock.hour)) for clock in clocks]
    assert weekdays.tolist() == [hash_id(str(clock.isoweekday())) for clock in clocks]


@pytest.mark.parametrize("zone", ZONES)
def test_a_period_of_a_day_is_the_local_day_whatever_its_length(zone):
    times = np.arange(A_YEAR.min(), A_YEAR.max(), HOUR)
    for time, start in zip(times, period_starts(times, DAY, zone), strict=True):
        assert local(start - 1, zone).date() < local(start, zone).date() == local(time, zone).date()


@pytest.mark.parametrize("zone", ZONES)
def test_shorter_periods_start_afresh_at_midnight(zone):
    midnights = period_starts(A_YEAR, DAY, zone)
    expected = A_YEAR - (A_YEAR - midnights) % (7 * HOUR)
    assert period_starts(A_YEAR, 7 * HOUR, zone).tolist() == expected.tolist()
