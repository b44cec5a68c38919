from itertools import combinations

import numpy as np
import pytest

from ctxunits.model.training.metrics import ScoredRows, auc

ROW = np.dtype([("request", "i8"), ("label", "?"), ("score", "f4"), ("group", "i8"), ("all", "i1")])


def slow_auc(rows):
    positives, negatives = rows["score"][rows["label"]], rows["score"][~rows["label"]]
    pairs = np.sign(positives[:, None] - negatives).astype(float)
    return (pairs.mean() + 1) / 2 if pairs.size else None


def slow_ranking(rows):
    """NDCG and MRR, as the mean over every way to place the positives within their ties."""
    orders = [[]]
    for score in sorted(set(rows["score"]), reverse=True):
        tied = rows["label"][rows["score"] == score]
        first = 1 + (rows["score"] > score).sum()
        ways = list(combinations(range(first, first + len(tied)), tied.sum()))
        orders = [[*order, *way] for order in orders for way in ways]
    ranks = np.array(orders)
    ideal = (1 / np.log2(2 + np.arange(ranks.shape[1]))).sum()
    return (1 / np.log2(1 + ranks)).sum(1).mean() / ideal, (1 / ranks[:, 0]).mean()


def slow_metrics(rows):
    requests = [rows[rows["request"] == request] for request in set(rows["request"])]
    mixed = [request for request in requests if slow_auc(request) is not None]
    probabilities = 1 / (1 + np.exp(-rows["score"].astype(float)))
    ndcg, mrr = np.mean([slow_ranking(r) for r in requests if r["label"].any()], axis=0)
    return {
        "ndcg": ndcg,
        "mrr": mrr,
        "auc": slow_auc(rows),
        "gauc": sum(len(r) * slow_auc(r) for r in mixed) / sum(map(len, mixed)),
        "logloss": -np.log(np.where(rows["label"], probabilities, 1 - probabilities)).mean(),
        "calibration": probabilities.sum() / rows["label"].sum(),
        "rows": len(rows),
        "positives": rows["label"].sum(),
    }


def measure(rows, rows_in_memory=10_000):
    with ScoredRows(ROW, rows_in_memory) as scored:
        for piece in np.array_split(rows, 7):
            scored.add(piece)
        return scored.measure("score", ("all", "group"))


@pytest.mark.parametrize("rows_in_memory", [37, 10_000])
@pytest.mark.parametrize("decimals", [0, 6], ids=["ties", "no ties"])
def test_metrics_equal_their_definitions(rows_in_memory, decimals):
    rng = np.random.default_rng(0)
    rows = np.zeros(900, ROW)
    rows["request"] = rng.choice(rng.integers(-(2**63), 2**63, 200), len(rows))
    rows["group"] = rows["request"] % 3 - 1
    rows["label"] = rng.random(len(rows)) < 0.3
    rows["score"] = rng.normal(rows["label"], 1).round(decimals)

    found = measure(rows, rows_in_memory)

    assert found["all"] == {0: pytest.approx(slow_metrics(rows), rel=1e-12)}
    assert found["group"] == {
        group: pytest.approx(slow_metrics(rows[rows["group"] == group]), rel=1e-12)
        for group in (-1, 0, 1)
    }
    assert auc(rows["score"], rows["label"]) == pytest.approx(slow_auc(rows))


def test_one_class_has_no_auc():
    found = measure(np.zeros(10, ROW))["all"][0]
    assert (found["auc"], found["gauc"], found["calibration"]) == (None, None, None)
    assert found["logloss"] == pytest.approx(np.log(2))


def test_extreme_logits_give_a_finite_loss():
    rows = np.array([(1, True, -200, 0, 0), (1, False, 200, 0, 0)], ROW)
    assert measure(rows)["all"][0]["logloss"] == pytest.approx(200)
