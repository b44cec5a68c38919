import json
from dataclasses import replace

import numpy as np
import pytest

from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.features import DOMAIN, ITEM_ID, Feature, FeatureSchema
from tests.pipelines.shards.made import (
    DAY,
    RULES,
    SCHEMA,
    START,
    make_units,
    publish,
    to_timelines,
    unpack,
)

FIRST, SECOND = to_timelines(make_units(0)), to_timelines(make_units(1))


def served(snapshot):
    """In one gatherer, as a loader's window mixes the blocks of several sets."""
    timelines = [snapshot.timelines(block) for block in snapshot.blocks()]
    return unpack(Gatherer(timelines, snapshot.schema, snapshot.rules).batch())


def of_days(timelines, *days):
    examples = unpack(Gatherer(timelines, SCHEMA, RULES).batch())
    return [example for example in examples if (example["time"] - START) // DAY + 1 in days]


def by_id(examples):
    return sorted(examples, key=lambda example: example["id"])


def test_a_set_serves_only_the_days_that_point_to_it(tmp_path):
    publish(tmp_path, FIRST, block_bytes=30_000)
    before = Snapshot.open(tmp_path)
    publish(tmp_path, SECOND, days=["2026-03-02"])
    publish(tmp_path, SECOND, days=["2026-03-02"])
    after = Snapshot.open(tmp_path)
    expected = of_days(FIRST, 1, 3) + of_days(SECOND, 2)
    assert by_id(served(after)) == by_id(expected)
    assert sum(counts.examples for counts in after.days.values()) == len(expected)
    requests = {example["request"]: example["time"] for example in expected}
    assert after.request_times().tolist() == sorted(requests.values())
    assert served(before) == of_days(FIRST, 1, 2, 3)


def test_an_older_set_lacks_the_features_and_actions_added_since(tmp_path):
    units = FIRST.units.select(["user_id", "request_id", "domain", "time", "known", "day", "rows"])
    items = FIRST.items.select(["item_id", "time", "candidate", "action.order"])
    items = items.append_column("closed", [np.ones(len(items), np.int16)])
    publish(tmp_path, Timelines(units, items), FeatureSchema((ITEM_ID, DOMAIN), ("order",)))
    publish(tmp_path, SECOND, days=["2026-03-03"])
    snapshot = Snapshot.open(tmp_path)
    assert snapshot.schema == replace(SCHEMA, domains=("home feed", "orders", "search"))

    examples = served(snapshot)
    old = [example for example in examples if example["time"] < START + 2 * DAY]
    assert examples[len(old) :] == of_days(SECOND, 3)
    missing = {"category": 0, "price": None, "tags": [], "image": [None] * 3, "watched": None}
    for example, was in zip(old, of_days(FIRST, 1, 2), strict=True):
        for unit in (*example["history"], example["target"]):
            assert (unit["query"], unit["gender"]) == ([], 0)
            assert all(item | missing == item for item in unit["items"])
        for labels, were in zip(example["labels"], was["labels"], strict=True):
            assert labels["actions"] == [False, were["actions"][1]]
            assert labels["actions_known"] == [False, labels["exposed"]]


def test_days_that_mean_different_things_are_not_read_together(tmp_path):
    publish(tmp_path, FIRST)
    publish(tmp_path, FIRST, rules=replace(RULES, max_units=2), days=["2026-03-03"])
    with pytest.raises(InputError, match="`max_units` changed since 2026-03-01 to 2026-03-02"):
        Snapshot.open(tmp_path)
    other = FeatureSchema((ITEM_ID, DOMAIN, Feature("price", "item", "categorical")), ("click",))
    with pytest.raises(InputError, match="feature `price` changed"):
        Snapshot.open(tmp_path, "2026-03-03", schema=other)


def test_days_that_are_not_published_are_named(tmp_path):
    with pytest.raises(InputError, match="no day is published"):
        Snapshot.open(tmp_path)
    publish(tmp_path, FIRST)
    (tmp_path / "days" / "2026-03-02.json").unlink()
    assert list(Snapshot.open(tmp_path, (None, "2026-03-09")).days) == ["2026-03-01", "2026-03-03"]
    with pytest.raises(InputError, match="2026-03-02 is not published"):
        Snapshot.open(tmp_path, ["2026-03-01", "2026-03-02"])
    with pytest.raises(InputError, match="no day from 2026-04-01 to 2026-04-02"):
        Snapshot.open(tmp_path, ("2026-04-01", "2026-04-02"))


def test_a_newer_format_or_a_damaged_manifest_is_named(tmp_path):
    path = tmp_path / "shards" / publish(tmp_path, FIRST).name / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(InputError, match=r"manifest\.json: format version 3"):
        Snapshot.open(tmp_path)
    path.write_text(path.read_text()[:100])
    with pytest.raises(InputError, match=r"manifest\.json: damaged"):
        Snapshot.open(tmp_path)
