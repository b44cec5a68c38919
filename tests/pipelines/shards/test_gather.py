import copy
import random
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
import pytest

from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.schemas.features import DOMAIN, ITEM_ID, FeatureSchema
from tests.pipelines.shards.made import (
    RULES,
    SCHEMA,
    expected_history,
    expected_item,
    expected_unit,
    id_hash,
    make_units,
    to_timelines,
    unpack,
)

CAPPED = replace(RULES, domain_caps={"search": 1, "home feed": 3, "unseen": 2})


def gather(units, rules=RULES):
    """Each target unit with its examples."""
    examples = unpack(Gatherer(to_timelines(units), SCHEMA, rules).batch())
    requests = [list(group) for _, group in groupby(examples, lambda example: example["request"])]
    return list(zip([unit for unit in units if unit["day"]], requests, strict=True))


def target_rows(unit):
    return [item for item in unit["items"] if item["candidate"]] or unit["items"]


@pytest.mark.parametrize("rules", [RULES, CAPPED, replace(RULES, max_units=0, lookback_ms=60_000)])
@pytest.mark.parametrize("seed", range(5))
def test_a_history_is_what_was_known_before_its_target(seed, rules):
    units = make_units(seed)
    for target, examples in gather(units, rules):
        for example in examples:
            assert example["time"] == target["time"]
            assert example["history"] == expected_history(units, target, rules)


def test_a_unit_known_exactly_the_lookback_before_is_kept():
    units = make_units(0)
    rules = replace(RULES, lookback_ms=30_000)
    pairs = gather(units, rules)
    assert all(found[0]["history"] == expected_history(units, t, rules) for t, found in pairs)
    assert any(unit["age"] == 30 for _, found in pairs for unit in found[0]["history"])


@pytest.mark.parametrize("seed", range(5))
def test_a_target_is_its_candidates_with_the_labels_of_its_shown_rows(seed):
    for target, examples in gather(make_units(seed)):
        rows = {id_hash(row["item_id"]): row for row in target_rows(target)}
        shown = {id_hash(row["item_id"]): row for row in target["items"] if not row["candidate"]}
        for example in examples:
            items = example["target"].pop("items")
            assert example["target"] == expected_unit(target) | {"age": 0}
            for item, sales, labels in zip(items, example["sales"], example["labels"], strict=True):
                row, seen = rows.pop(item["item_id"]), shown.get(item["item_id"], {})
                assert (item, sales) == (expected_item(row), row["feature.sales"])
                assert labels == {
                    "exposed": bool(seen),
                    "exposure_known": row["candidate"],
                    "positions": seen.get("position") or 0,
                    "actions": [seen.get(f"action.{name}") is not None for name in SCHEMA.actions],
                    "actions_known": [bool(seen.get("closed", 0) & bit) for bit in (1, 2)],
                    "delays": seen.get("delay"),
                    "outcomes": [seen.get("feature.watched")],
                }
        assert not rows


@pytest.mark.parametrize("seed", range(3))
def test_a_pause_of_over_a_second_starts_a_page(seed):
    for target, examples in gather(make_units(seed), replace(RULES, max_candidates=300)):
        rows = sorted(target_rows(target), key=lambda row: row["time"])
        pages = [{id_hash(rows[0]["item_id"])}]
        for before, row in pairwise(rows):
            pages += [set()] * (row["time"] - before["time"] > 1000)
            pages[-1].add(id_hash(row["item_id"]))
        assert [{item["item_id"] for item in e["target"]["items"]} for e in examples] == pages


def one_request(item_ids, rules):
    units = {"request_id": ["r"], "domain": ["feed"], "time": [9], "known": [9], "day": [0]}
    timelines = Timelines(
        pa.table(units | {"rows": [len(item_ids)]}),
        pa.table({"item_id": item_ids, "time": [9] * len(item_ids)}).append_column(
            "candidate", [[True] * len(item_ids)]
        ),
    )
    gatherer = Gatherer(timelines, FeatureSchema((ITEM_ID, DOMAIN), ("click",)), rules)
    dealt = np.array(item_ids)[gatherer.candidate_rows()]
    return [part.tolist() for part in np.split(dealt, gatherer.batch().labels.offsets[1:-1])]


@pytest.mark.parametrize(("size", "parts"), [(1, 1), (300, 1), (301, 2), (5000, 17)])
def test_a_long_page_is_dealt_round_robin_in_an_order_that_ignores_its_rows(size, parts):
    ids = [str(number) for number in range(size)]
    [order] = one_request(ids, ExampleRules(max_candidates=size))
    assert sorted(order) == sorted(ids)
    assert size == 1 or order != ids
    assert one_request(ids[::-1], ExampleRules()) == [order[part::parts] for part in range(parts)]


@pytest.mark.parametrize("seed", range(3))
def test_deleting_the_future_changes_no_history(seed):
    units = make_units(seed, users=2)
    for target, examples in gather(units):
        time = target["time"]
        past = []
        for unit in copy.deepcopy([unit for unit in units if unit["known"] < time]):
            unit["items"] = [item for item in unit["items"] if item["time"] < time]
            for item in unit["items"]:
                for name in ("action.click", "action.order", "known.watched"):
                    item[name] = item[name] if item[name] and item[name] < time else None
                item["feature.watched"] = item["known.watched"] and item["feature.watched"]
            past += [unit | {"day": None}] * (unit["user_id"] == target["user_id"])
        [(_, again)] = gather([*past, target])
        assert again == examples


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_changing_a_targets_labels_changes_no_input(seed):
    units, rng = make_units(seed, users=2), random.Random(seed)
    for number, (target, examples) in enumerate(gather(units)):
        changed = copy.deepcopy(target)
        rng.shuffle(changed["items"])
        for row in changed["items"]:
            row["position"], row["closed"], row["delay"] = 99, 2, 1.0
            row["action.click"] = None if row["action.click"] else row["time"]
            row["feature.watched"], row["known.watched"] = 77.0, row["time"] - 1
        if target_rows(target) is not target["items"]:
            changed["items"] = [
                *target_rows(changed),
                target_rows(changed)[0] | {"candidate": False},
            ]
        _, again = gather([changed if unit is target else unit for unit in units])[number]
        assert [e.pop("labels") for e in again] != [e.pop("labels") for e in examples]
        assert again == examples


def test_an_example_is_the_same_in_any_batch_and_its_offsets_count_its_tokens():
    gatherer = Gatherer(to_timelines(make_units(0)), SCHEMA, CAPPED)
    whole = unpack(gatherer.batch())
    assert len({example["id"] for example in whole}) == len(whole)
    chosen = np.random.default_rng(0).permutation(len(whole))[:40]
    batch = gatherer.batch(chosen)
    assert unpack(batch) == [whole[number] for number in chosen]
    tokens = [[len(u["items"]) + 3 for u in (*e["history"], e["target"])] for e in unpack(batch)]
    assert np.diff(batch.unit_offsets).tolist() == [size for sizes in tokens for size in sizes]
    assert np.diff(batch.instance_offsets).tolist() == list(map(sum, tokens))
    assert batch.unit_offsets.dtype == batch.instance_offsets.dtype == np.int32


def test_no_history_reaches_from_one_table_into_the_next():
    timelines = to_timelines([unit for unit in make_units(1) if unit["user_id"] == "u0"])
    once = unpack(Gatherer(timelines, SCHEMA, RULES).batch())
    assert unpack(Gatherer([timelines, timelines], SCHEMA, RULES).batch()) == once * 2


def test_an_empty_batch_has_the_types_of_any_other():
    def types(batch):
        return batch.map(lambda array: (array.dtype, array.shape[1:]))

    empty = Gatherer([], SCHEMA, RULES).batch()
    assert len(empty) == 0
    assert types(empty) == types(Gatherer(to_timelines(make_units(0)), SCHEMA, RULES).batch())
