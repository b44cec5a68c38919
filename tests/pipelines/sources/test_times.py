from datetime import UTC, date, datetime

import polars as pl
import pytest

from ctxunits.pipelines.sources.times import Clock
from ctxunits.pipelines.sources.values import AmbiguousError
from tests.pipelines.sources.reading import T

HOUR = 3_600_000
SPELLINGS = {
    "2026-03-01T10:00:00Z": T,
    "2026-03-01T10:00:00.123456789Z": T + 123,
    "2026-03-01T15:30:00+05:30": T,
    "2026-03-01T10:00:00.5+0000": T + 500,
    "2026-03-01 10:00:00+00": T,
    "2026-03-01 10:00:00 UTC": T,
    "2026-03-01T11:00:00": T,
    " 2026-03-01 11:00 ": T,
    "2026-03-01 11:00:00,250": T + 250,
    "2026/03/01 11:00:00": T,
    "01.03.2026 11:00": T,
    "Mar 1, 2026 11:00 AM": T,
    "Sun, 01 Mar 2026 10:00:00 GMT": T,
    "20260301T100000Z": T,
    "2026-03-01": T - 11 * HOUR,
    "1772359200": T,
    "1772359200.123": T + 123,
    "1772359200123": T + 123,
    "1772359200123.0": T + 123,
    "1772359200123999": T + 123,
    "1772359200123999999": T + 123,
}


@pytest.mark.parametrize(("text", "time"), SPELLINGS.items())
def test_each_spelling(text, time):
    assert Clock("Europe/Berlin").read(pl.Series([text, None])).to_list() == [time, None]


def test_spellings_may_be_mixed_with_junk():
    junk = ["", "soon", "0", "-1", "5", "2026-02-30T00:00:00Z", "0001-01-01T00:00:00Z"]
    times = Clock("Europe/Berlin").read(pl.Series([*SPELLINGS, *junk]))
    assert times.to_list() == [*SPELLINGS.values(), *[None] * len(junk)]


@pytest.mark.parametrize(
    "values",
    [
        [T // 1000],
        [T, T * 1000, T * 10**6 + 999_999],
        [T / 1000],
        [datetime(2026, 3, 1, 10, 0, 0, 999, tzinfo=UTC)],
        [datetime(2026, 3, 1, 11)],
    ],
)
def test_typed_times(values):
    assert Clock("Europe/Berlin").read(pl.Series(values)).to_list() == [T] * len(values)


def test_stated_units_and_formats():
    assert Clock("UTC", unit="s").read(pl.Series([5, 2**62])).to_list() == [5000, None]
    assert Clock("UTC", "%m/%d/%Y %I:%M:%S %p").read(pl.Series(["3/1/2026 10:00:00 AM"]))[0] == T
    assert Clock("UTC", "%Y%m%d").read(pl.Series([20260301]))[0] == T - 10 * HOUR


@pytest.mark.parametrize(
    ("clock", "value", "key"),
    [
        (Clock("UTC"), "01/03/2026 10:00", "time_format"),
        (Clock("UTC"), "01-03-26 10:00:00", "time_format"),
        (Clock("UTC"), 20260301, "time_unit"),
        (Clock("UTC"), "20260301100000", "time_format"),
        (Clock("UTC", "%d/%m/%Y"), "2026-03-01", "time_format"),
    ],
)
def test_ambiguity_says_which_key_to_set(clock, value, key):
    with pytest.raises(AmbiguousError, match=key):
        clock.read(pl.Series([value]))


def test_clock_changes_lose_no_row():
    times = Clock("Europe/Berlin").read(pl.Series(["2026-03-29 02:30:00", "2026-10-25 02:30:00"]))
    assert [f"{datetime.fromtimestamp(time / 1000, UTC):%H:%M}" for time in times] == [
        "01:30",
        "00:30",
    ]


def test_the_end_of_a_short_day():
    day = pl.Series([date(2026, 3, 29)])
    start, end = (Clock("Europe/Berlin", time_of_day=at).read(day)[0] for at in (0, 24 * HOUR))
    assert end - start == 23 * HOUR
