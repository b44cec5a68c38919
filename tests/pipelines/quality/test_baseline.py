"""What is usual, over runs of days that are judged in turn."""

from datetime import timedelta

import pytest

from tests.pipelines.quality.days import (
    TODAY,
    failed,
    judge,
    judge_in_turn,
    make_day,
    week_before,
)

CHANGES = [
    {"rate": 0.02},
    {"requests": 300},
    {"length": 3},
    {"lost_hours": (21, 22, 23)},
    {"domains": ["feed"]},
    {"signed_in": 0.1},
    {"priced": 0.2},
]


def run_of(*traits):
    return [make_day(TODAY + timedelta(n), **of_day) for n, of_day in enumerate(traits)]


def stops(verdicts):
    return [place for place, verdict in enumerate(verdicts) if verdict.stopped]


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_a_fault_stays_stopped_and_one_override_accepts_it(change):
    days = run_of(*5 * [{}], *12 * [change])
    assert stops(judge_in_turn(days)) == list(range(5, 17))
    verdicts = judge_in_turn(days, overridden=[6])
    assert stops(verdicts) == [5]
    assert verdicts[-1].outcome == "passed"


def test_an_override_of_one_odd_day_excuses_no_later_one():
    days = run_of(*4 * [{}], {"rate": 0.02}, {}, {"rate": 0.02})
    verdicts = judge_in_turn(days, overridden=[4])
    assert (verdicts[5].outcome, stops(verdicts)) == ("passed", [6])


@pytest.mark.slow
def test_the_baseline_reaches_back_past_stopped_days_and_leaves_out_first_scraps():
    days = run_of({"requests": 40}, {}, {}, *9 * [{"rate": 0}], {})
    assert judge_in_turn(days)[-1].compared_with == (days[1].day, days[2].day)


def test_days_of_the_first_release_serve_as_a_baseline():
    week = week_before()
    for day in week.values():
        del day.metrics["logged"]
    assert judge(make_day(), week).outcome == "passed"
    assert failed(judge(make_day(lost_hours=(21, 22, 23)), week), "block") == {"lost_hours"}


def with_catalogue(ages):
    days = run_of(*len(ages) * [{"requests": 1000, "domains": ["feed"], "rate": 0.4}])
    for day, age in zip(days, ages, strict=True):
        day.metrics["table_age"] = {"catalogue": {"": age}}
    return days


@pytest.mark.slow
def test_a_daily_table_that_stops_warns_and_then_blocks_until_an_override():
    days = with_catalogue([1, 1, *range(1, 20)])
    verdicts = judge_in_turn(days)
    assert [v.outcome for v in verdicts] == 5 * ["passed"] + 5 * ["warned"] + 11 * ["stopped"]
    assert verdicts[-1].cause.startswith("catalogue is 18 days overdue")
    assert stops(judge_in_turn(days, overridden=[10])) == []


@pytest.mark.slow
def test_a_weekly_table_passes_while_it_is_renewed():
    verdicts = judge_in_turn(with_catalogue([*2 * [*range(1, 8)], *range(1, 16)]))
    assert {verdict.outcome for verdict in verdicts[:23]} == {"passed"}
    assert stops(verdicts) == [28]


def test_a_table_that_was_never_seen_renewed_warns_when_old():
    assert failed(judge_in_turn(with_catalogue([18, 19]))[-1], "warn") == {"table_age"}
