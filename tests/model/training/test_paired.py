import numpy as np
import pytest

from ctxunits.model.training.metrics import ScoredRows, auc, log_losses
from ctxunits.model.training.paired import is_no_worse, paired_differences
from ctxunits.model.training.reports import HEADINGS, ROW

USERS, ROWS = 120, 20


@pytest.fixture(scope="module")
def pair():
    """Two models, each of which suits some users better than others."""
    rng, both = np.random.default_rng(0), []
    users, labels = np.arange(USERS).repeat(ROWS), rng.random(USERS * ROWS) < 0.3
    for skill in (1.5, 0.5):
        rows = np.zeros(len(users), ROW)
        rows["request"], rows["label"] = np.arange(len(users)) // 5, labels
        rows["with_position"] = rng.normal((labels - 0.7) * rng.normal(skill, 1.5, USERS)[users])
        both.append(rows)
    return *both, users


def measured(rows):
    with ScoredRows(ROW) as scored:
        scored.add(rows)
        return scored.measure("with_position", ("overall",))["overall"][0]


def test_the_differences_are_those_of_the_metrics_in_any_order_of_rows(pair):
    ours, theirs, users = pair
    found = paired_differences(ours, users, theirs[::-1], users[::-1])
    for name in HEADINGS:
        expected = measured(ours)[name] - measured(theirs)[name]
        assert found[name]["difference"] == pytest.approx(expected)
        assert found[name]["low"] < expected < found[name]["high"]


@pytest.mark.parametrize("name", ["auc", "logloss"])
def test_the_interval_is_that_of_drawing_whole_users_again(pair, name):
    ours, theirs, users = pair
    metric = auc if name == "auc" else lambda *rows: log_losses(*rows).mean()
    rng, drawn = np.random.default_rng(1), []
    for _ in range(400):
        rows = (rng.integers(0, USERS, (USERS, 1)) * ROWS + np.arange(ROWS)).ravel()
        a, b = (metric(own["with_position"][rows], own["label"][rows]) for own in (ours, theirs))
        drawn.append(a - b)
    found = paired_differences(ours, users, theirs, users)[name]
    assert found["high"] - found["low"] == pytest.approx(3.92 * np.std(drawn), rel=0.12)


def test_only_an_equal_or_better_model_is_no_worse(pair):
    better, worse, users = pair

    def verdict(first, second):
        click, order = (paired_differences(a, users, b, users) for a, b in (first, second))
        return is_no_worse(click | {"by_action": {"click": click, "order": order}})

    assert verdict((better, worse), (worse, worse))
    assert not verdict((worse, better), (better, worse))
    assert not verdict((better, worse), (worse, better))


def test_one_user_gives_no_interval_and_one_class_no_auc():
    rows, users = np.zeros(4, ROW), np.zeros(4, int)
    found = paired_differences(rows, users, rows, users)
    assert (found["auc"], found["logloss"]) == (None, {"difference": 0, "low": None, "high": None})
