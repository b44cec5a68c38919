"""Training several actions whose labels close at different times."""

from datetime import UTC, datetime

import numpy as np
import pytest

from ctxunits.jobs.build import build
from ctxunits.model.training import evaluate, train
from ctxunits.model.training.splits import SplitRule, after, split_lake
from tests.model.training.runs import QUICK, quick

pytestmark = pytest.mark.slow

BOTH = quick(epochs=1, options=QUICK.options | {"heads": {"actions": ["click", "order"]}})


@pytest.fixture(scope="module")
def fresh_lake(config, tmp_path_factory):
    """Clicks are mature on all five days, and orders on the first four."""
    order = config.actions["order"].model_copy(update={"window": 36 * 3_600_000})
    output = str(tmp_path_factory.mktemp("fresh") / "lake")
    changes = {"output": output, "actions": config.actions | {"order": order}}
    build(config.model_copy(update=changes), as_of=datetime(2026, 3, 6, 8, tzinfo=UTC))
    return output


def days_by_action(lake, part):
    """The days of the month from which each action has an unmasked label."""
    mask, found = part.masker(lake, ("click", "order")), [set(), set()]
    for batch in map(mask, part.loader(lake)):
        times = batch.times.repeat_interleave(batch.labels.offsets.diff()).numpy()
        days = (times.astype("M8[ms]") - np.datetime64("2026-02-28")).astype("m8[D]").astype(int)
        for own, known in zip(found, batch.labels.actions_known.T.numpy(), strict=True):
            own |= set(days[known].tolist())
    return found


def test_each_action_is_split_by_its_own_maturity(fresh_lake):
    split = split_lake(fresh_lake, SplitRule(), training=BOTH)
    assert days_by_action(fresh_lake, split.train) == [{1, 2, 3}, {1, 2}]
    assert days_by_action(fresh_lake, split.valid) == [{4}, {3}]
    assert days_by_action(fresh_lake, split.test) == [{5}, {4}]
    assert BOTH.actions == ("click", "order")


def test_a_later_run_takes_up_each_action_where_it_stopped(fresh_lake):
    def part(last):
        return split_lake(fresh_lake, SplitRule(), (None, f"2026-03-0{last}"), BOTH).train

    third = after(fresh_lake, part(5), part(3))
    assert days_by_action(fresh_lake, third) == [{2, 3}, {2}]
    clicks_only = after(fresh_lake, part(5), part(4))
    assert days_by_action(fresh_lake, clicks_only) == [{3}, set()]
    assert after(fresh_lake, part(5), clicks_only) is None
    matured = split_lake(fresh_lake, SplitRule()).train
    assert days_by_action(fresh_lake, after(fresh_lake, matured, clicks_only)) == [set(), {3}]


def test_every_action_is_measured_by_name(fresh_lake, tmp_path):
    test = train(fresh_lake, tmp_path, BOTH)["test"]
    click, order = test["by_action"]["click"], test["by_action"]["order"]
    assert test["auc"] == click["auc"]
    assert 0 < order["positives"] < click["positives"]
    assert test["weighted_logloss"] == pytest.approx(click["logloss"] + order["logloss"])
    again = evaluate(fresh_lake, tmp_path, device="cpu")
    assert (again["by_action"], again["overlaps_training"]) == (test["by_action"], False)
