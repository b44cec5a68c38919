import json
from collections import Counter
from datetime import date, timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from ctxunits.pipelines.quality.day import DayMetrics, summarize
from ctxunits.pipelines.quality.metrics import METRICS, measure
from ctxunits.pipelines.stages.days import day_start
from ctxunits.schemas.config.base import HOUR
from ctxunits.schemas.tables import LEDGER, units_schema
from tests.pipelines.quality.days import TODAY, make_config, make_units


def summary(*buckets, config=None, day=TODAY):
    metrics = pa.concat_tables(measure(units, config or make_config()) for units in buckets)
    return summarize(day, 0, metrics, LEDGER.empty_table())


def test_counts_match_a_plain_loop():
    units = make_units(requests=400, priced=0.7, signed_in=0.9)
    day, rows = summary(units), units.to_pylist()
    items = [item for unit in rows for item in unit["items"]]
    prices = [item["feature_price"] for item in items if item["feature_price"] is not None]
    clicks = Counter(str(item["position"]) for item in items if item["action_click"])
    hours = Counter(str(unit["time"] // HOUR % 24) for unit in rows if unit["domain"] == "feed")
    users = Counter(unit["user_id"] for unit in rows)
    assert day.counts("acted_at") == clicks
    assert day.counts("requests", "feed") == hours
    assert day.counts("delay", "click") == {"3": clicks.total()}
    assert day.total("anonymous") == users.pop(None)
    assert day.total("missing", "price") == len(items) - len(prices)
    assert (day.total("lowest", "price"), day.total("highest", "price")) == (
        min(prices),
        max(prices),
    )
    assert day.counts("user_units") == dict(sorted(users.items(), key=lambda u: (-u[1], u[0]))[:10])


@pytest.mark.parametrize("buckets", [2, 7])
def test_buckets_and_other_days_change_nothing(buckets):
    units = make_units(requests=500, priced=0.8)
    both = pa.concat_tables([make_units(TODAY - timedelta(days=1), 300), units])
    bucket = pc.cast(both["user_id"], "int64").to_numpy() % buckets
    assert summary(*(both.filter(bucket == n) for n in range(buckets))) == summary(units)


def test_odd_units_of_a_25_hour_day():
    features = {"item": {"price": "numeric", "tags": "ids"}}
    config = make_config(timezone="America/New_York", features=features)
    day = date(2026, 11, 1)
    last = day_start(day + timedelta(days=1), config.timezone) - 1

    def unit(domain, positions, **more):
        items = [{"time": last, "position": p, "feature_price": float("inf")} for p in positions]
        return {"day": day, "domain": domain, "time": last, "items": items, "target": True} | more

    rows = [
        unit("搜索", [0, 2, None], candidates=[{"feature_tags": ["a"], "feature_price": -3.0}] * 5),
        unit("搜索", [1, 2, None]),
        unit("orders", [None], event=True, target=False),
    ]
    logged = [
        f for f in config.features.to_schema(["click"]).features if f.name in features["item"]
    ]
    found = summary(
        pa.Table.from_pylist(rows, units_schema(logged, ["click"])), config=config, day=day
    )
    assert found.metrics["requests"] == {"搜索": {"24": 2}}
    assert (found.total("units"), found.total("position_gaps")) == (3, 1)
    assert found.total("target_items") == 5 + 3
    assert (found.total("lowest", "position"), found.total("highest", "price")) == (0, -3)
    assert (found.total("missing", "price"), found.total("present", "tags")) == (6, 5)


def test_no_units_give_no_metrics():
    assert measure(make_units(requests=0), make_config()) == METRICS.empty_table()


def test_survives_json():
    day = summary(make_units(requests=50))
    assert DayMetrics.from_json(json.loads(json.dumps(day.to_json()))) == day
