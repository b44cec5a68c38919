import json
from datetime import date, timedelta
from pathlib import Path

import pyarrow.compute as pc
import pytest
import yaml

from ctxunits.pipelines.quality.checks import PHRASES
from ctxunits.pipelines.quality.gate import miscounts
from ctxunits.pipelines.quality.verdict import Verdict
from ctxunits.pipelines.shards.manifest import DayCounts
from ctxunits.pipelines.stages.days import day_start
from ctxunits.schemas.config.base import HOUR
from ctxunits.schemas.config.quality import Checks, Floor
from ctxunits.schemas.errors import ConfigError
from tests.pipelines.quality.days import (
    TODAY,
    failed,
    judge,
    make_day,
    make_units,
    week_before,
)

ALL_ORPHANS = [("clicks", "read"), ("clicks", "orphan action")]
HALF_ORPHANS = {("clicks", "read"): 1800, ("clicks", "kept"): 900, ("clicks", "orphan action"): 900}


@pytest.fixture(scope="module")
def week():
    return week_before()


def test_every_check_has_a_phrase():
    assert list(PHRASES) == list(Checks.model_fields)


@pytest.mark.slow
def test_a_usual_day_passes_and_keeps_the_standard_result(week):
    verdict = judge(make_day(), week)
    assert (verdict.outcome, verdict.cause) == ("passed", "")
    assert verdict.readings.keys() >= {"volume", "source_volume", "lost_hours", "action_rate"}
    result = verdict.results["metrics"]
    assert result["success"]
    assert result["statistics"]["successful_expectations"] == len(result["results"]) == 4
    assert Verdict.from_json(json.loads(json.dumps(verdict.to_json(), allow_nan=False))) == verdict


@pytest.mark.parametrize(
    ("check", "traits"),
    [
        ("orphans", {"requests": 0, "entries": dict.fromkeys(ALL_ORPHANS, 1800)}),
        ("volume", {"requests": 700}),
        ("lost_hours", {"lost_hours": (11, 12, 13)}),
        ("lost_hours", {"lost_hours": (21, 22, 23)}),
        ("lost_hours", {"clicked_hours": 21}),
        ("suspect_volume", {"requests": 1500, "rate": 0.06}),
        ("suspect_volume", {"requests": 1500, "entries": HALF_ORPHANS}),
        ("overall_rate", {"requests": 900, "rate": 0.03}),
        ("actions", {"requests": 900, "rate": 0}),
        ("volume", {"requests": 10}),
        ("domain_volume", {"domains": ["feed"]}),
        ("list_length", {"length": 3}),
        ("actions", {"rate": 0}),
        ("actions", {"rate": 0.001, "entries": {("clicks", "read"): 0, ("clicks", "kept"): 0}}),
        ("action_rate", {"rate": 0.03}),
        ("silent_hours", {"clicked_hours": 16}),
        ("ledger_imbalance", {"entries": {("shown", "kept"): 17_999}}),
        ("rejected", {"entries": {("shown", "read"): 28_000, ("shown", "no time"): 10_000}}),
        ("orphans", {"entries": {("clicks", "read"): 20_000, ("clicks", "orphan action"): 18_000}}),
        ("anonymous", {"signed_in": 0.1}),
        ("missing_rise", {"priced": 0}),
        ("year", {"day": date(1970, 1, 21), "requests": 5}),
    ],
)
def test_defaults_stop_a_broken_day(week, check, traits):
    verdict = judge(make_day(**traits), week)
    assert check in failed(verdict, "block")
    assert verdict.stopped
    assert not verdict.feeds_history
    assert not verdict.results["metrics"]["success"]


@pytest.mark.parametrize(
    ("check", "traits"),
    [
        ("volume", {"requests": 1950}),
        ("volume_surge", {"requests": 7000}),
        ("action_surge", {"rate": 0.2}),
        ("lost_hours", {"lost_hours": (12,)}),
        ("position_gaps", {"step": 2}),
        ("drift", {"price": 2000}),
        ("duplicates", {"entries": {("shown", "read"): 36_000, ("shown", "duplicate"): 18_000}}),
    ],
)
def test_an_odd_day_warns_and_goes_on(week, check, traits):
    verdict = judge(make_day(**traits), week)
    assert (verdict.outcome, failed(verdict, "warn")) == ("warned", {check})


def test_the_cause_names_the_fault_and_its_key(week):
    assert judge(make_day(requests=600), week, checks={"domain_volume": {"block": None}}).cause == (
        "requests are 20% of the usual number (quality.checks.volume.block: 0.25)"
    )


@pytest.mark.parametrize("requests", [750, 900, 1500])
def test_an_even_fall_only_warns_down_to_a_quarter(week, requests):
    verdict = judge(make_day(requests=requests), week, checks={"domain_volume": {"warn": None}})
    assert (verdict.outcome, failed(verdict, "warn")) == ("warned", {"volume"})


def test_a_first_day_that_ends_early_warns():
    assert failed(judge(make_day(hours=12)), "warn") == {"quiet_hours"}


def test_a_first_day_with_no_clicks_is_stopped():
    assert failed(judge(make_day(rate=0)), "block") == {"actions"}


def test_small_days_are_not_judged_on_rates():
    assert judge(make_day(requests=200, rate=0), week_before(requests=900)).outcome == "passed"


def test_a_rare_action_may_be_absent():
    assert not judge(make_day(rate=0), week_before(rate=0.0002)).stopped


def test_a_running_day_is_compared_with_the_same_hours(week):
    noon = day_start(TODAY, "UTC") + 12 * HOUR
    assert judge(make_day(requests=1500, hours=12, as_of=noon), week).outcome == "passed"


def test_a_quiet_weekday_is_usual_from_its_second_week(week):
    week_ago, before = (TODAY - timedelta(days=n) for n in (7, 8))
    week = week | {before: make_day(before)}
    assert not judge(make_day(requests=600), week | {week_ago: make_day(week_ago, 650)}).stopped


def test_a_quiet_first_weekend_is_stopped_with_advice(week):
    saturday = make_day(date(2026, 3, 7), 600)
    assert "no weekend is known yet" in judge(saturday, week).cause
    last_saturday = date(2026, 2, 28)
    assert "weekend" not in judge(saturday, week | {last_saturday: make_day(last_saturday)}).cause


def test_days_outside_the_baseline_change_no_verdict(week):
    others = [TODAY + timedelta(days=n) for n in (-9, -8, 0, 1)]
    crowded = week | {day: make_day(day, 20_000) for day in others}
    assert judge(make_day(), crowded).readings == judge(make_day(), week).readings


def test_a_limit_can_be_moved_or_turned_off(week):
    verdict = judge(make_day(requests=700), week, checks={"volume": {"block": None}})
    assert "volume" in failed(verdict, "warn")
    assert not verdict.stopped
    assert judge(make_day(), week, checks={"requests": {"block": 5000}}).stopped


def test_an_override_is_recorded_and_cannot_publish_nothing(week):
    verdict = judge(make_day(requests=600), week, "a public holiday")
    assert (verdict.outcome, verdict.override) == ("overridden", "a public holiday")
    assert verdict.feeds_history
    assert judge(make_day(requests=0), week, "a public holiday").stopped


def test_a_day_before_or_after_the_exposure_log_is_stopped_but_feeds_history(week):
    before = judge(make_day(requests=0, entries=dict.fromkeys(ALL_ORPHANS, 1800)))
    for verdict in before, judge(make_day(requests=0), week):
        assert (verdict.outcome, verdict.stopped, verdict.feeds_history) == ("empty", True, True)


def test_expectations_on_items_units_and_metrics():
    between = "expect_column_values_to_be_between"
    expectations = [
        {"type": between, "kwargs": {"column": "price", "max_value": 50}, "severity": "warn"},
        {"type": between, "kwargs": {"column": "items", "min_value": 6}, "table": "units"},
        {"type": between, "kwargs": {"column": "rate", "min_value": 0.5}, "table": "metrics"},
    ]
    verdict = judge(make_day(), expectations=expectations)
    dear = pc.sum(pc.greater(make_units()["items"].chunk(0).flatten().field("feature_price"), 50))
    assert [(finding.severity, finding.message) for finding in verdict.findings] == [
        ("block", f"{between} on rate fails in 2 of 8 rows"),
        ("warn", f"{between} on price fails in {dear.as_py():,} of 18,000 rows"),
    ]
    assert verdict.results["units"]["success"]


def test_expectations_on_rows_read_a_bounded_sample():
    count = {"type": "expect_table_row_count_to_be_between", "table": "units"}
    kwargs = {"min_value": 200, "max_value": 400}
    assert not judge(make_day(), expectations=[count | {"kwargs": kwargs}], max_units=300).stopped


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ({"type": "expect_nothing"}, "expect_nothing"),
        ({"type": "expect_column_values_to_not_be_null"}, "column"),
        ({"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "prize"}}, "prize"),
    ],
)
def test_a_wrong_expectation_is_a_config_error(written, cause):
    with pytest.raises(ConfigError, match=rf"^pipeline.yaml: quality.expectations.0: .*{cause}"):
        judge(make_day(), expectations=[written])


def test_shards_must_hold_what_the_units_do():
    day = make_day(requests=10)
    assert miscounts(day, DayCounts(requests=10, candidates=60)) == []
    assert miscounts(day, DayCounts(requests=10, candidates=54)) == [
        "the shards hold 54 target items, but the units hold 60"
    ]


def test_the_docs_give_each_default_and_an_example_that_runs():
    page = (Path(__file__).parents[3] / "docs" / "quality.md").read_text(encoding="utf-8")
    for check, limits in Checks():
        sign = "<" if isinstance(limits, Floor) else ">"
        cells = ["|" if limit is None else f"{sign} {limit:g} |" for _, limit in limits]
        (row,) = (line for line in page.splitlines() if line.startswith(f"| `{check}` |"))
        assert row.endswith(" ".join(["|", *cells]))
    example = yaml.safe_load(page.split("```yaml\n")[1].split("```")[0])
    assert failed(judge(make_day(), **example["quality"]), "warn") == {"expectations"}
