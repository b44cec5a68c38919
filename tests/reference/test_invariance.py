"""What must not change an example, checked on every array that a model is given.

It covers what the reference leaves out: derived features, delays, a window that runs from another
action, unmatched actions kept as events, and a source of requests.
"""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.pipelines.shards.snapshot import Snapshot
from tests.reference.awkward import DAY, DAYS, awkward_case
from tests.reference.rows import day_of, midnight

pytestmark = pytest.mark.slow


def fuller_case(case, seed):
    config, random = case.config, Random(seed)
    config["actions"]["buy"]["after"] = "click"
    config["sources"]["buys"]["unmatched_domain"] = "shop"
    config["features"]["derived"] = {"item_statistics": {"period": "6h"}}
    columns = {"request_id": "req", "user_id": "uid", "time": "ts"}
    if "logins" in config["sources"]:
        columns["anonymous_id"] = "dev"
    config["sources"]["asked"] = {"role": "requests", "path": "asked", "columns": columns}
    config["features"]["context"]["query"] = "text"
    case.records["asked"] = [
        {key: row[key] for key in columns.values()} | {"query": random.choice(["green tea", "茶"])}
        for row in random.sample(case.records["shown"], 100)
    ]
    return replace(case, as_of=midnight(DAYS[-1], "UTC") + 30 * DAY)


def lake_of(case, folder, order, days=(None,), **options):
    config = load_config(case.write(folder, order))
    for day in days:
        build(config, day and [day], as_of=case.as_of_time, **options)
    snapshot = Snapshot.open(config.output)
    batches = [
        gatherer.batch(np.array([index]))
        for gatherer in map(snapshot.gatherer, snapshot.blocks())
        for index in range(len(gatherer))
    ]
    return {int(batch.example_ids[0]): batch for batch in batches}


def assert_equal(first, second, *parts):
    assert first.keys() == second.keys()
    for key in first:
        one, other = (
            lake[key].map(lambda a: np.nan_to_num(a, nan=-1).tolist()) for lake in (first, second)
        )
        for part in parts:
            assert getattr(one, part) == getattr(other, part), (first[key].times, part)


@pytest.mark.parametrize("seed", range(2))
def test_order_buckets_and_daily_builds_change_nothing(seed, tmp_path):
    assert_days_and_buckets_change_nothing(fuller_case(awkward_case(seed, 40), seed), tmp_path)


def assert_days_and_buckets_change_nothing(case, tmp_path):
    whole = lake_of(case, tmp_path / "range", order=0, buckets=1)
    days = sorted({day_of(int(b.times[0]), case.config["timezone"]) for b in whole.values()})
    daily = lake_of(case, tmp_path / "daily", order=1, days=days, buckets=3)
    assert_equal(whole, daily, "units", "items", "labels")


@pytest.mark.parametrize("seed", [7])
def test_deleting_the_future_changes_no_input(seed, tmp_path):
    assert_the_future_changes_no_input(fuller_case(awkward_case(seed, 40), seed), seed, tmp_path)


def assert_the_future_changes_no_input(case, seed, tmp_path):
    # A row with no time cannot be cut off with its request, so a reused id leaves it ambiguous.
    for name in ("shown", "scored"):
        case.records[name] = [row for row in case.records[name] if row["ts"] is not None]
    whole = lake_of(case, tmp_path / "whole", order=0)
    times, at_the_edge = sorted({int(batch.times[0]) for batch in whole.values()}), 0

    def candidates(batch):
        return batch.items.features["item_id"][batch.units.item_offsets[-2] :].tolist()

    for cut in Random(seed).sample(times[len(times) // 3 :], 3):
        past = lake_of(replace(case, as_of=cut), tmp_path / str(cut), order=0)
        # A page that the cut shortens is another example.
        same = [k for k in past if k in whole and candidates(past[k]) == candidates(whole[k])]
        assert_equal(
            *({key: lake[key] for key in same} for lake in (past, whole)), "units", "items"
        )
        at_the_edge += sum(past[key].times[0] == cut for key in same)
    assert at_the_edge
