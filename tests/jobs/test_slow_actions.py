"""Orders mature three days after clicks. No action may learn from what another is judged on."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from ctxunits.jobs import schedule
from ctxunits.jobs.serving.models import load_model
from ctxunits.model.networks.heads import HeadConfig
from ctxunits.model.training import evaluate, evaluation
from ctxunits.model.training.checkpoints import Checkpoint
from ctxunits.model.training.lineage import extended, overlaps
from ctxunits.model.training.splits import Split, SplitRule, split_lake
from tests.jobs.shop import USERS, Shop, at
from tests.jobs.test_actions import days_by_action

pytestmark = pytest.mark.slow

ACTIONS = ["click", "order"]
TRAINING = {
    "model": "examples.gated:Gated",
    "epochs": 1,
    "device": "cpu",
    "options": {"embeddings": {"item_rows": 64, "rows": 16}, "heads": {"actions": ACTIONS}},
}


def shop_in(folder):
    shop = Shop(folder, training=TRAINING)
    sources = shop.settings["sources"]
    sources["orders"] = sources["clicks"] | {"action": "order", "path": "orders/{day}.csv"}
    shop.settings["actions"]["order"] = {"window": "3d"}
    return shop


def trade(shop, *days, later_hours=()):
    shop.trade(*days)
    for day in days:
        for hour in later_hours:
            shown = {"req": f"{hour}-{day}", "uid": "ann", "sku": "tea", "ts": at(day, hour)}
            shop.write("shown", day, [shown | {"pos": 1, "price": 3, "shelf": "top"}], append=True)
        ordered = {"sku": "jam", "ts": at(day, 10, 5)}
        shop.write("orders", day, [{"req": f"{u}{day}", "uid": u, **ordered} for u in USERS])
    shop.build(as_of=at(days[-1] + 1, 8))
    return shop


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Clicks are mature up to the 9th, and orders up to the 6th."""
    return trade(shop_in(tmp_path_factory.mktemp("slow")), *range(1, 10), later_hours=(11, 12))


def split_of(lake, first=1):
    days = f"2026-03-0{first}", None
    return split_lake(lake, SplitRule(), days, HeadConfig(actions=tuple(ACTIONS)))


def examples(lake, part):
    return {number for batch in part.loader(lake) for number in batch.example_ids.tolist()}


def flags(report):
    return {name: own["overlaps_training"] for name, own in report["by_action"].items()}


def test_fresh_days_train_clicks_but_the_held_out_days_of_orders_do_not(shop):
    lake = shop.config.output
    split = split_of(lake)
    assert days_by_action(lake, split.train) == [{1, 2, 3, 4, 7}, {1, 2, 3, 4}]
    assert days_by_action(lake, split.valid) == [{8}, {5}]
    assert days_by_action(lake, split.test) == [{9}, {6}]


@pytest.mark.parametrize("first", [1, 4, 5, 6])
def test_every_example_either_trains_or_is_held_out(shop, first):
    lake = shop.config.output
    split = Split.from_json(json.loads(json.dumps(asdict(split_of(lake, first)))))
    assert split == split_of(lake, first)
    assert not split.untrained
    held_out = [part.of(name) for part in (split.valid, split.test) for name in ACTIONS]
    held = set().union(*(examples(lake, part) for part in held_out))
    trained = examples(lake, split.train)
    assert not trained & held
    assert bool(split.train.gaps) == (first > 4)
    assert len(trained | held) == (len(USERS) + 2) * (10 - first)
    lineage = extended({}, ACTIONS, split.train, min(split.versions))
    assert not any(overlaps(lake, part, lineage) for part in held_out)


def retrained(shop, *days):
    """The folder and the metrics of the scheduled run that follows those days."""
    folder = Path(schedule.retrain(trade(shop, *days).config)["run"])
    return folder, json.loads((folder / "metrics.json").read_text())


def trained_days(shop, folder):
    return days_by_action(shop.config.output, Checkpoint.best(folder).run.split.train)


def test_an_action_is_left_untrained_until_it_has_a_mature_day(tmp_path, capsys):
    shop = shop_in(tmp_path)
    run, metrics = retrained(shop, 1, 2, 3)
    assert "Leaving order untrained" in capsys.readouterr().err
    assert (metrics["untrained"], flags(metrics["test"])) == (["order"], {"click": False})
    assert trained_days(shop, run) == [{1}, set()]
    assert load_model(run).untrained == ("order",)

    run, metrics = retrained(shop, 4, 5, 6, 7)
    assert "untrained" not in metrics
    assert load_model(run).untrained == ()
    assert trained_days(shop, run) == [{2, 5}, {1, 2}]
    assert flags(metrics["test"]) == {"click": False, "order": False}


def test_later_runs_return_to_skipped_days_and_overlapping_figures_have_no_say(
    tmp_path, monkeypatch
):
    shop = shop_in(tmp_path)
    old, _ = retrained(shop, *range(1, 8))
    lake = shop.config.output
    assert trained_days(shop, old) == [{1, 2, 5}, {1, 2}]
    assert not evaluate(lake, old)["overlaps_training"]

    new, metrics = retrained(shop, 8)
    assert trained_days(shop, new) == [{3, 6}, {3}]
    assert flags(metrics["valid"]) == {"click": False, "order": False}
    test = metrics["test"]
    assert flags(test) == {"click": False, "order": True}
    assert test["weighted_logloss"] == pytest.approx(test["logloss"])

    asked = []
    monkeypatch.setattr(evaluation, "is_no_worse", lambda on: asked.extend(on["by_action"]))
    report = evaluate(lake, new, against=old)
    assert (report["overlaps_training"], flags(report), asked) == (True, flags(test), ["click"])
    assert trained_days(shop, retrained(shop, 9)[0]) == [{4, 7}, {4}]
