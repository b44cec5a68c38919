"""Built examples' features depend on the logs before their time, and on nothing else."""

from datetime import UTC, date, datetime

import numpy as np
import pytest
import yaml

from ctxunits.jobs.build import build
from ctxunits.jobs.config import parse_config
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.simulator import Simulation, simulate

LAST_DAY = date(2026, 3, 14)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """The derived features reach further back than the history, and the logs further still."""
    simulation = Simulation(days=14, requests=30, users=6, items=30, late_clicks=0.3)
    file = simulate(tmp_path_factory.mktemp("logs"), simulation).config
    written = yaml.safe_load(file.read_text())
    written["history"] = {"max_units": 5, "lookback": "1d"}
    written["quality"] = {"baseline_days": 0}
    written["features"]["derived"] = {
        "activity": {"windows": ["1h", "4d"], "domains": ["orders"]},
        "item_statistics": {"period": "3h", "window": "8d"},
    }
    return parse_config(written, file)


def inputs(config, lake, *builds):
    """Each of the last day's examples, by id, after these builds."""
    config = config.model_copy(update={"output": str(lake)})
    for options in builds:
        build(config, **options)
    snapshot, examples = Snapshot.open(lake, LAST_DAY), {}
    for gatherer in map(snapshot.gatherer, snapshot.blocks()):
        for index, example_id in enumerate(gatherer.examples.ids):
            batch = gatherer.batch(np.array([index]))
            examples[example_id] = {"units": vars(batch.units), "items": vars(batch.items)}
    return examples


@pytest.fixture(scope="module")
def backfilled(config, tmp_path_factory):
    examples = inputs(config, tmp_path_factory.mktemp("lake"), {})
    for part, name in [("units", "user_activity"), ("items", "item_statistics")]:
        assert any(example[part]["features"][name][:, 1].any() for example in examples.values())
    return examples


@pytest.mark.slow
def test_a_day_built_alone_has_the_backfills_features(config, backfilled, tmp_path):
    alone = inputs(config, tmp_path, {"days": [LAST_DAY], "buckets": 3})
    np.testing.assert_equal(alone, backfilled)


@pytest.mark.slow
def test_days_built_in_any_order_have_the_backfills_features(config, backfilled, tmp_path):
    builds = ({"days": [LAST_DAY.replace(day=day)]} for day in (12, 3, 14))
    np.testing.assert_equal(inputs(config, tmp_path, *builds), backfilled)


@pytest.mark.slow
def test_deleting_the_future_changes_no_feature(config, backfilled, tmp_path):
    early = inputs(config, tmp_path, {"as_of": datetime(2026, 3, 14, 16, 20, tzinfo=UTC)})
    assert 0 < len(early) < len(backfilled)
    np.testing.assert_equal(early, {example: backfilled[example] for example in early})


@pytest.mark.spark
@pytest.mark.usefixtures("spark")
def test_spark_gives_the_same_features(config, backfilled, tmp_path):
    on_spark = inputs(config, tmp_path, {"days": [LAST_DAY], "engine": "spark", "buckets": 2})
    np.testing.assert_equal(on_spark, backfilled)
