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


@pytest.mark.parametrize(
    ("form", "text", "time"),
    [
        ("%Y%m%dT%H%M%SZ", "20260301T100000Z", T),
        ("%Y-%m-%dT%H:%M:%S.%fZ", "2026-03-01T10:00:00.25Z", T + 250),
        ("%Y-%m-%d %H:%M:%S,%f UTC", "2026-03-01 10:00:00,250 UTC", T + 250),
        ("%a, %d %b %Y %T GMT", "Sun, 01 Mar 2026 10:00:00 GMT", T),
        ("%FT%T+05:30", "2026-03-01T15:30:00+05:30", T),
        ("%FT%T%z", "2026-03-01T10:00:00Z", T),
        ("%F %T %z %Z", "2026-03-01 19:00:00 +0900 JST", T),
        ("%F %T PST", "2026-03-01 02:00:00 PST", T),
        ("%F %T %Z", "2026-03-01 02:00:00 PST", T),
        ("%F %T %Z", "2026-03-01 10:00:00 UTC", T),
        ("%F %T %Z", "2026-03-01 18:00:00 GMT+8", T),
        ("%F %T %Z", "2026-03-01 07:00:00 -03", T),
        ("%F %T %Z", "2026-03-01 05:00:00 America/New_York", T),
        ("%FT%T%Z", "2026-03-01T10:00:00Z", T),
        ("%FT%T[%Z]", "2026-03-01T19:00:00[Asia/Tokyo]", T),
        ("%a %b %d %T %Z %Y", "Sun Mar 01 02:00:00 PST 2026", T),
        ("%F %I:%M %p %Z", "2026-03-01 02:00 AM PST", T),
        ("%y%m%d%H", "26030102", T),
        ("%y%m%d%H", 26030102, T),
        ("%F %I %p", "2026-03-01 02 AM", T),
        ("%FT%HZ", "2026-03-01T10Z", T),
    ],
)
def test_a_format_reads_zones_fractions_and_bare_hours(form, text, time):
    times = Clock("America/Los_Angeles", form).read(pl.Series([text, None]))
    assert times.to_list() == [time, None]


def test_an_abbreviation_tells_apart_the_hour_that_occurs_twice():
    text = pl.Series(["2026-11-01 01:30 PDT", "2026-11-01 01:30 PST", "2026-11-01 09:30 UTC", "x"])
    summer, winter, utc, junk = Clock("America/Los_Angeles", "%F %R %Z").read(text)
    assert (winter - summer, utc, junk) == (HOUR, winter, None)


@pytest.mark.parametrize("form", ["%F %R %Z", "%F %R CST"])
def test_an_abbreviation_of_another_place_is_refused(form):
    with pytest.raises(AmbiguousError, match=r"CST .* set this source's timezone"):
        Clock("Asia/Tokyo", form).read(pl.Series(["2026-03-01 18:00 CST"]))


def test_a_bare_hour_stands_for_its_end_where_a_bare_date_does():
    clock = Clock("UTC", "%y%m%d%H", time_of_day=24 * HOUR)
    assert clock.read(pl.Series(["26030109"]))[0] == T


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "America/Los_Angeles"])
@pytest.mark.parametrize(
    "spell", [str, datetime.date, lambda at: at, lambda at: f"{at.date()}", datetime.isoformat]
)
def test_a_table_keeps_the_order_of_far_dates(zone, spell):
    stamps = [datetime(year, 1, 1) for year in (1, 1753, 1900, 1970, 2026)] + [datetime.max]
    clock = Clock(zone, time_of_day=24 * HOUR, any_year=True)
    times = clock.read(pl.Series([spell(stamp) for stamp in stamps]))
    assert times.diff().drop_nulls().gt(0).to_list() == [True] * 5
    assert times[3] < T < times[5]


def test_but_a_misread_year_does_not_make_a_version_old():
    clock = Clock("UTC", "%Y-%m-%d", any_year=True)
    assert clock.read(pl.Series(["26-03-01", "1970-01-01"])).to_list() == [None, 0]
    epochs = pl.Series([0, -2_208_988_800, -1, T])
    assert Clock("UTC", any_year=True).read(epochs).to_list() == [0, 0, None, T]


def test_a_far_label_time_stands_for_none():
    text = pl.Series(["0001-01-01 00:00:00", "9999-12-31 23:59:59", "0", "2026-03-01 10:00:00"])
    assert Clock("UTC").read_or_zero(text).to_list() == [0, 0, 0, T]
