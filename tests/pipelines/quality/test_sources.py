"""The checks of the sources and actions beside the main ones."""

from datetime import timedelta

import pytest

from tests.pipelines.quality.days import (
    IDS,
    TODAY,
    failed,
    judge,
    judge_in_turn,
    make_config,
    make_day,
    week_before,
)

HOURS = range(24)
CONFIG = make_config(
    {
        "orders": {"role": "actions", "path": "orders.csv", "action": "order", "columns": IDS},
        "views": {
            "role": "events",
            "path": "views.csv",
            "domain": "views",
            "columns": {key: IDS[key] for key in ("user_id", "item_id", "time")},
        },
    },
    actions={"click": {}, "order": {}},
)


def shop_day(day=TODAY, orders=30, views=100, viewed=HOURS, uncovered=(), matched=1.0):
    """`orders` and `views` are rows an hour. Uncovered hours have no order, and masked labels."""
    made = make_day(day)
    ordered = {str(hour): orders for hour in HOURS if hour not in uncovered}
    made.metrics["logged"] |= {"orders": ordered, "views": {str(hour): views for hour in viewed}}
    for name in ("orders", "views"):
        made.ledger[name] = dict.fromkeys(("read", "kept"), int(made.total("logged", name)))
    masked = sum(made.counts("shown")[str(hour)] for hour in uncovered)
    made.metrics["positives"]["order"] = {"": sum(ordered.values()) * matched}
    made.metrics["masked"] = {"order": {"": masked}}
    if uncovered:
        made.metrics["uncovered"] = {"order": {str(hour): 1.0 for hour in uncovered}}
    return made


@pytest.fixture(scope="module")
def week():
    return {day: shop_day(day) for day in (TODAY - timedelta(n) for n in range(1, 8))}


@pytest.mark.parametrize(
    ("traits", "checks"),
    [
        ({}, set()),
        ({"views": 0}, {"source_volume"}),
        ({"views": 15}, {"source_volume"}),
        ({"viewed": range(21)}, {"lost_hours"}),
        ({"orders": 2}, {"source_volume", "overall_rate"}),
        ({"matched": 0.1}, {"overall_rate"}),
        ({"orders": 2, "uncovered": range(12)}, {"source_volume", "overall_rate"}),
    ],
    ids=str,
)
def test_a_source_that_breaks_stops_the_day(week, traits, checks):
    assert failed(judge(shop_day(**traits), week, config=CONFIG), "block") == checks


@pytest.mark.parametrize("uncovered", [HOURS, range(6, 24), range(11, 14)], ids=str)
def test_a_lesser_action_with_masked_hours_only_warns(week, uncovered):
    verdict = judge(shop_day(uncovered=uncovered), week, config=CONFIG)
    assert (verdict.outcome, failed(verdict, "warn")) == ("warned", {"uncovered"})
    assert f"the logs of order miss {len(uncovered)} hours" in verdict.cause


def test_a_log_that_trickles_through_its_masked_hours_has_collapsed(week):
    day = shop_day(orders=2)
    day.metrics["uncovered"] = {"order": {str(hour): 1.0 for hour in HOURS}}
    day.metrics["masked"] = {"order": {"": day.total("shown")}}
    assert failed(judge(day, week, config=CONFIG), "block") == {"source_volume"}


def test_a_small_log_of_the_main_action_that_stalls_stops_the_day():
    day = make_day(rate=0.02, clicked_hours=21)
    day.metrics["uncovered"] = {"click": dict.fromkeys(("21", "22", "23"), 1.0)}
    assert failed(judge(day, week_before(rate=0.02)), "block") == {"lost_hours"}


@pytest.mark.slow
def test_a_log_that_returns_collapsed_after_a_long_gap_is_stopped():
    traits = [{}, *9 * [{"uncovered": HOURS}], {"orders": 2}]
    days = [shop_day(TODAY + timedelta(n), **of_day) for n, of_day in enumerate(traits)]
    outcomes = [verdict.outcome for verdict in judge_in_turn(days, config=CONFIG)]
    assert outcomes == ["passed", *9 * ["warned"], "stopped"]


def test_nothing_is_expected_of_a_source_after_its_last_day(week):
    def until(last_day):
        views = CONFIG.sources["views"].model_copy(update={"last_day": last_day})
        config = CONFIG.model_copy(update={"sources": CONFIG.sources | {"views": views}})
        return judge(shop_day(viewed=()), week, config=config)

    assert "source_volume" in failed(until(TODAY), "block")
    assert not until(TODAY - timedelta(1)).findings


@pytest.mark.parametrize(("last_day", "is_stopped"), [(TODAY - timedelta(1), False), (TODAY, True)])
def test_no_rows_are_expected_of_a_retired_domain(last_day, is_stopped):
    shown = {"role": "exposures", "path": "shown.csv", "columns": IDS}
    config = make_config(
        {
            "shown": shown | {"domain": "search"},
            "feed": shown | {"domain": "feed", "last_day": last_day},
        }
    )
    week = week_before(requests=6000, domains=("feed", "feed", "feed", "search"))
    for earlier in week.values():
        rows = int(earlier.total("shown"))
        for name, share in (("shown", rows // 4), ("feed", rows - rows // 4)):
            earlier.ledger[name] = {"read": share, "kept": share}
    verdict = judge(make_day(requests=1500, domains=("search",)), week, config=config)
    expected = {"volume", "domain_volume", "source_volume"} if is_stopped else set()
    assert {found.check for found in verdict.findings if "volume" in found.check} == expected


@pytest.mark.parametrize(("last_day", "is_late"), [(TODAY - timedelta(1), False), (TODAY, True)])
def test_a_retired_table_may_grow_old(last_day, is_late):
    items = {"role": "items", "path": "items/{day}.csv", "columns": {"item_id": "sku"}}
    day = make_day()
    day.metrics["table_age"] = {"items": {"": 400.0}}
    verdict = judge(day, config=make_config({"items": items | {"last_day": last_day}}))
    assert any(finding.check == "table_age" for finding in verdict.findings) == is_late
