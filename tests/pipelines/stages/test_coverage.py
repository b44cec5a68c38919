"""Which time a log of actions covers: a fault is found, and chance is left alone."""

import numpy as np
import polars as pl
import pytest

from ctxunits.jobs.config import parse_config
from ctxunits.pipelines.stages.coverage import Log, find_coverage
from ctxunits.pipelines.stages.days import day_of
from ctxunits.pipelines.stages.traffic import add_traffic, rows_by_hour, traffic_of
from ctxunits.schemas.config.base import DAY, HOUR, MINUTE

MONDAY = 1_772_409_600_000
IDS = {"request_id": "r", "user_id": "u", "item_id": "i", "time": "t"}


def times(per_day, days=14, seed=0):
    """Milliseconds after the first midnight, drawn by chance."""
    random = np.random.default_rng(seed)
    return np.sort(random.integers(0, days * DAY, random.poisson(per_day * days)))


def without(rows, start, stop):
    return rows[(rows < start) | (rows >= stop)]


def coverage(shown, path="all.csv", keys=None, **logs):
    """Each log has the times of its orders, or those of each of its actions."""
    sources = {"shown": {"role": "exposures", "path": path, "columns": IDS}}
    for name, rows in logs.items():
        named = (
            {"columns": IDS | {"action": "a"}} if isinstance(rows, dict) else {"action": "order"}
        )
        own = (keys or {}).get(name, {})
        sources[name] = {"role": "actions", "path": path, "columns": IDS} | named | own
    config = parse_config({"sources": sources, "actions": {"click": {}, "order": {}}})
    found = {}
    for name, rows in {"shown": shown, **logs}.items():
        by_action = rows if isinstance(rows, dict) else {"order": rows}
        frame = pl.concat(
            pl.DataFrame({"time": own + MONDAY}).with_columns(action=pl.lit(action))
            for action, own in by_action.items()
        )
        filled = {day_of(time, "UTC") for time in (frame["time"] // DAY * DAY).unique()}
        found[name] = Log(traffic_of(frame, config, name), frame["time"].max(), filled)
    return find_coverage(config, found, MONDAY + 400 * DAY)


def gaps(found, unit=HOUR, action="order"):
    def rounded(time):
        return round((time - MONDAY) / unit) if abs(time) < 2**60 else None

    return [(rounded(gap.start), rounded(gap.stop)) for gap in found.gaps if gap.action == action]


@pytest.mark.parametrize("path", ["all.csv", "{day}.csv"])
@pytest.mark.parametrize("per_day", [0.2, 1, 10, 300, 20_000])
def test_a_working_log_has_no_gap_however_rare_its_action(per_day, path):
    shown = times(5000, 28)
    for seed in range(1, 4):
        assert not coverage(shown, path, orders=times(per_day, 28, seed)).gaps


@pytest.mark.parametrize(("per_day", "hours"), [(100, 12), (1000, 2), (20_000, 1)])
def test_a_stretch_that_should_have_had_many_rows_is_a_gap(per_day, hours):
    orders = without(times(per_day, seed=1), 100 * HOUR, (100 + hours) * HOUR)
    [(start, stop)] = gaps(coverage(times(5000), orders=orders))
    assert 98 <= start <= 100
    assert 100 + hours <= stop <= 102 + hours


def test_a_missing_file_leaves_just_its_day_uncovered_on_less_evidence():
    orders = without(times(12, seed=1), 5 * DAY, 6 * DAY)
    assert gaps(coverage(times(5000), "{day}.csv", orders=orders), MINUTE) == [(7200, 8640)]
    assert not coverage(times(5000), orders=orders).gaps


def test_a_day_that_every_log_lost_is_uncovered():
    shown, orders = (without(times(n, seed=n), 5 * DAY, 6 * DAY) for n in (5000, 100))
    assert gaps(coverage(shown, "{day}.csv", orders=orders), DAY) == [(5, 6)]


def test_a_slow_action_on_a_small_site_has_gaps_too():
    orders = without(times(70, seed=1), 100 * HOUR, 114 * HOUR)
    assert gaps(coverage(times(400), orders=orders), DAY) == [(4, 5)]


def test_hours_that_every_log_lost_are_a_gap():
    shown, orders = (without(times(n, seed=n), 100 * HOUR, 130 * HOUR) for n in (5000, 500))
    assert gaps(coverage(shown, orders=orders)) == [(100, 130)]


def test_a_file_that_is_missing_every_week_is_a_gap_each_time():
    orders = times(100, 21, seed=1)
    found = coverage(times(5000, 21), "{day}.csv", orders=orders[orders // DAY % 7 != 2])
    assert gaps(found, DAY) == [(2, 3), (9, 10), (16, 17)]


def test_strays_do_not_end_a_stall_and_lasting_does_not_make_it_usual():
    strays = np.array([2 * DAY + 20 * MINUTE, 9 * DAY, 9 * DAY + HOUR, 50 * DAY])
    orders = np.concatenate([times(250, 2, seed=1), strays])
    assert gaps(coverage(times(5000, 60), orders=orders), DAY) == [(2, None)]


def test_a_stray_after_the_end_of_every_log_moves_no_watermark():
    orders = np.append(times(250, seed=1), 30 * DAY)
    assert coverage(times(5000), orders=orders).watermarks["order"] < MONDAY + 14 * DAY


def test_a_log_that_starts_late_does_not_cover_the_time_before():
    orders = without(times(250, seed=1), 0, 9 * DAY)
    assert gaps(coverage(times(5000), orders=orders), DAY) == [(None, 9)]


def test_each_action_of_a_shared_log_has_its_own_gaps():
    both = {"click": times(2000, seed=1), "order": without(times(200, seed=2), 3 * DAY, 5 * DAY)}
    found = coverage(times(5000), did=both)
    assert (gaps(found, DAY), gaps(found, DAY, "click")) == ([(3, 5)], [])
    both = {"click": without(both["click"], 3 * DAY, 5 * DAY), "order": np.array([DAY, 9 * DAY])}
    assert gaps(coverage(times(5000), did=both), DAY) == [(3, 5)]


@pytest.mark.parametrize(
    "usual",
    [
        lambda rows: rows // DAY * DAY + DAY - 1,
        lambda rows: rows[(rows % DAY > 9 * HOUR) & (rows % DAY < 17 * HOUR)],
        lambda rows: rows[rows // DAY % 7 < 5],
    ],
    ids=["dates", "office hours", "weekdays"],
)
def test_silences_that_come_as_usual_are_no_gaps(usual):
    shown = times(5000, 26)
    assert not coverage(shown, orders=usual(times(1000, 26, seed=1))).gaps


def test_a_log_is_not_blamed_when_little_was_shown():
    shown, orders = (without(times(n, seed=n), 50 * HOUR, 53 * HOUR) for n in (200_000, 2000))
    trickle = np.arange(50 * HOUR, 53 * HOUR, MINUTE)
    assert not coverage(np.sort(np.append(shown, trickle)), orders=orders).gaps


def test_one_log_may_take_over_from_another():
    orders, keys = times(250, seed=1), {"old": {"complete": True}}
    old, new = without(orders, 6 * DAY, 99 * DAY), without(orders, 0, 6 * DAY)
    assert not coverage(times(5000), keys=keys, old=old, new=new).gaps
    assert gaps(coverage(times(5000), keys=keys, old=old, new=orders), DAY) == [(6, None)]


def test_traffic_is_the_same_however_the_rows_are_divided():
    source = {"role": "exposures", "path": "all.csv", "columns": IDS}
    config = parse_config({"sources": {"shown": source}, "timezone": "Asia/Kolkata"})
    rows = pl.DataFrame({"time": MONDAY + times(3000, 3)}).sample(fraction=1, shuffle=True, seed=0)
    whole = traffic_of(rows, config, "shown")
    assert add_traffic(traffic_of(part, config, "shown") for part in rows.iter_slices(999)) == whole
    day = day_of(MONDAY + DAY, config.timezone)
    first_hour = rows["time"].is_between(MONDAY + 1110 * MINUTE, MONDAY + 1170 * MINUTE, "left")
    assert rows_by_hour(whole, day, config.timezone)["0"] == first_hour.sum()
