"""Models that predict clicks and slower orders, from the split to a bundle."""

import numpy as np
import polars as pl
import pytest
import torch
from torch._inductor import config as inductor_config

from ctxunits.jobs.serving.batches import score_shards
from ctxunits.jobs.serving.export import export
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.jobs.train import train
from ctxunits.model import training
from ctxunits.model.export.compiler import trace
from ctxunits.model.export.inputs import flatten_inputs
from ctxunits.model.networks.heads import HeadConfig
from ctxunits.model.networks.tasks import RowWeights
from ctxunits.model.training import Training, evaluate, evaluation
from ctxunits.model.training.splits import SplitRule, split_lake
from tests.jobs.shop import USERS, Shop, at

pytestmark = pytest.mark.slow

HEADS = HeadConfig(actions=("click", "order"))
TRAINING = {
    "model": "examples.gated:Gated",
    "epochs": 30,
    "patience": 30,
    "warmup_steps": 0,
    "learning_rate": 0.02,
    "device": "cpu",
    "options": {
        "embeddings": {"item_rows": 64, "rows": 16},
        "heads": {"actions": ["click", "order"], "row_weight": "worth", "listwise_weight": 0.1},
    },
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """All click tea and order jam. Clicks are mature on five days, and orders on four."""
    shop = Shop(tmp_path_factory.mktemp("actions"), training=TRAINING).trade(1, 2, 3, 4, 5)
    sources = shop.settings["sources"]
    sources["orders"] = sources["clicks"] | {"action": "order", "path": "orders/{day}.csv"}
    sources["shown"]["columns"]["worth"] = "pos"
    shop.settings["actions"]["order"] = {"window": "1d"}
    shop.settings["features"]["item"]["worth"] = {"kind": "numeric", "outcome": True}
    for day in range(1, 6):
        ordered = {"sku": "jam", "ts": at(day, 10, 5)}
        shop.write("orders", day, [{"req": f"{u}{day}", "uid": u, **ordered} for u in USERS])
    shop.build(as_of=at(6, 8))
    return shop


@pytest.fixture(scope="module")
def metrics(shop):
    return train(shop.config, shop.folder / "run")


def days_by_action(lake, part):
    """The days of the month from which each action has an unmasked label."""
    mask, found = part.masker(lake, ("click", "order")), [set(), set()]
    for batch in map(mask, part.loader(lake)):
        times = batch.times.repeat_interleave(batch.labels.offsets.diff()).numpy()
        days = (times.astype("M8[ms]") - np.datetime64("2026-02-28")).astype("m8[D]").astype(int)
        for own, known in zip(found, batch.labels.actions_known.T.numpy(), strict=True):
            own |= set(days[known].tolist())
    return found


def test_each_action_is_split_by_its_own_maturity(shop):
    lake = shop.config.output
    split = split_lake(lake, SplitRule(), heads=HEADS)
    assert days_by_action(lake, split.train) == [{1, 2}, {1, 2}]
    assert days_by_action(lake, split.valid) == [{4}, {3}]
    assert days_by_action(lake, split.test) == [{5}, {4}]
    assert shop.config.training.actions == ("click", "order")
    assert Training(options={"heads": {"given": {"a": "b"}}}).actions == (None, "b")


def test_an_outcome_weighs_its_candidate_and_stays_out_of_the_input(shop):
    loader = split_lake(shop.config.output, SplitRule()).test.loader(shop.config.output)
    [batch] = loader
    assert RowWeights("worth", loader.schema)(batch).tolist() == batch.labels.positions.tolist()
    assert batch.items.features["worth"][-2:].isnan().all()


def test_every_action_is_learned_and_measured_by_name(shop, metrics):
    test = metrics["test"]
    assert {name: (own["auc"], own["rows"]) for name, own in test["by_action"].items()} == {
        "click": (1, 8),
        "order": (1, 8),
    }
    assert test["logloss"] == test["by_action"]["click"]["logloss"]
    assert test["weighted_logloss"] > test["logloss"]
    again = evaluate(shop.config.output, shop.folder / "run", against=shop.folder / "run")
    assert (again["by_action"], again["overlaps_training"]) == (test["by_action"], False)
    assert again["against"]["by_action"]["order"]["logloss"]["difference"] == 0


def test_a_model_that_drops_an_action_is_not_called_no_worse(shop, metrics, monkeypatch):
    options = TRAINING["options"] | {"heads": {"actions": ["click"]}}
    clicks_only = Training(**TRAINING | {"epochs": 1, "options": options})
    training.train(shop.config.output, shop.folder / "clicks only", clicks_only)
    monkeypatch.setattr(evaluation, "is_no_worse", lambda differences: True)
    report = evaluate(shop.config.output, shop.folder / "clicks only", against=shop.folder / "run")
    assert (report["against"]["dropped"], report["against"]["no_worse"]) == (["order"], False)


def test_scores_from_shards_carry_each_action_and_its_label(shop, metrics, tmp_path):
    score_shards(shop.folder / "run", shop.config.output, tmp_path / "scores.parquet")
    scores = pl.read_parquet(tmp_path / "scores.parquet")
    assert scores["click"].equals(scores["score_click"], check_names=False)
    last = scores.filter(request_id="ann5").sort("position")
    assert last.select("item_id", "position", "label_click", "label_order").rows() == [
        ("tea", 1, True, None),
        ("jam", 2, False, None),
    ]
    assert last["score_order"].arg_max() == 1


def request_of(user, *items):
    fields = {"req": "new", "uid": user, "ts": at(6, 9).isoformat()}
    return {"fields": fields, "candidates": [{"sku": item, "price": 3} for item in items]}


def test_a_request_is_scored_for_each_action_by_the_model_and_by_its_graph(shop, metrics):
    run, request = shop.folder / "run", request_of("ann", "jam", "tea")
    scorer = Scorer(run, shop.config.output)
    scores = scorer.score(request)
    assert (scores.click[:, 0].argmax(), scores.actions["order"][:, 0].argmax()) == (1, 0)

    trained = training.load_network(run)
    program, _ = trace(trained.network, trained.schema, torch.device("cpu"))
    batch = scorer.encoder.encode(request).batch.map(torch.as_tensor)
    inputs = list(flatten_inputs(batch, trained.schema).values())
    with torch.no_grad():
        found = program.module(check_guards=False)(inputs)
        torch.testing.assert_close(list(found), list(trained.network(batch)))


@pytest.mark.serving
def test_a_bundle_of_one_path_of_unidot_carries_each_action_by_name(shop, tmp_path):
    options = TRAINING["options"] | {"layers": 1, "paths": {"count": 2}}
    train(shop.config, tmp_path, model="unidot", options=options, max_steps=3)
    # Optimising takes most of the compiler's time. The bundle in `serving` is made as users do.
    unoptimised = {"aot_inductor.debug_compile": True, "aot_inductor.precompile_headers": False}
    with inductor_config.patch(unoptimised):
        compiled = Scorer(export(tmp_path, path="second"), shop.config.output)
    eager, small = Scorer(tmp_path, shop.config.output), request_of("ann", "jam", "tea")
    assert np.abs(compiled.score(small).click - eager.score(small).click).max() > 1e-4

    eager.model.predict.serve = "second"
    for request in (small, request_of("new", "tea"), request_of("ann", *range(100))):
        found, expected = compiled.score(request).actions, eager.score(request).actions
        assert list(found) == ["click", "order"]
        for action, scores in found.items():
            np.testing.assert_allclose(scores, expected[action], atol=1e-4)
