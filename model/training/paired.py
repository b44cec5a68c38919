"""The difference between two models on the same rows, with an interval from resampling users.

A user's rows are not independent, so it is users that are drawn again. Each metric is written as
ratios of sums over users, and a draw then only weighs those sums, with no sorting.
"""

from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from ctxunits.model.training.metrics import Rows, log_losses, probabilities, request_sums
from ctxunits.model.training.splits import Part
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.features import DOMAIN, ITEM_ID, MISSING_ID, FeatureSchema

DRAWS = 1_000
CONFIDENCE = 0.95
MOST_GROUPS = 4_096
"""More users than this are drawn in groups, which leaves the interval's expected width as it is."""

Numbers = NDArray[Any]


class Difference(TypedDict):
    """The first model's metric less the other's. One user gives no interval."""

    difference: float
    low: float | None
    high: float | None


class Users:
    """Finds the user of each request of a part. A request with none stands for itself."""

    def __init__(self, lake: str, part: Part) -> None:
        snapshot = Snapshot.open(lake, part.days, versions=part.versions)
        ids_only = FeatureSchema((ITEM_ID, DOMAIN), snapshot.schema.actions)
        pairs = []
        for block in snapshot.blocks():
            gatherer = Gatherer(snapshot.joined(block), ids_only, snapshot.rules)
            keys = gatherer.examples.request_keys
            users = gatherer.units.users[gatherer.examples.units]
            pairs.append([keys, np.where(users == MISSING_ID, keys, users)])
        joined = np.concatenate(pairs, axis=1)
        self._requests, self._users = joined[:, joined[0].argsort()]

    def __call__(self, requests: Numbers) -> Numbers:
        return np.asarray(self._users[np.searchsorted(self._requests, requests)])


def paired_differences(
    ours: Rows, our_users: Numbers, theirs: Rows, their_users: Numbers
) -> dict[str, Any]:
    """Each metric's `Difference`, or None where it is undefined. The rows may be in any order."""
    users = np.unique(our_users)
    count = min(len(users), MOST_GROUPS)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), DRAWS)
    weights = np.vstack([np.ones(count), draws])  # The first row gives the metrics themselves.

    def differences(score: str) -> dict[str, Difference | None]:
        first, second = (
            dict(_resampled(rows, score, np.searchsorted(users, own) % count, weights))
            for rows, own in ((ours, our_users), (theirs, their_users))
        )
        return {name: _interval(first[name] - second[name], count) for name in first}

    without = differences("without_position")
    return {"users": len(users), **differences("with_position"), "without_position": without}


def _resampled(
    rows: Rows, score: str, groups: Numbers, weights: Numbers
) -> Iterator[tuple[str, Numbers]]:
    """Each metric's name, and its value under each row of the groups' weights."""

    def ratio(above: Numbers, below: Numbers, owners: Numbers = groups) -> Numbers:
        sums = [weights @ np.bincount(owners, part, weights.shape[1]) for part in (above, below)]
        return np.asarray(sums[0] / np.where(sums[1] > 0, sums[1], np.nan))

    logits, labels = rows[score], rows["label"]
    # AUC is the mean share of the other class that a row is rightly ordered against. A draw moves
    # it by as much as it moves that mean among positives and among negatives, as in DeLong's test.
    beaten = ratio(labels * _share_below(logits, logits[~labels]), labels)
    beating = ratio(~labels * (1 - _share_below(logits, logits[labels])), ~labels)
    yield "auc", beaten + beating - beaten[0]
    first, sums = request_sums(rows["request"], logits, labels)
    for name, counted in {"gauc": "gauc_rows", "ndcg": "ranked", "mrr": "ranked"}.items():
        yield name, ratio(sums[name], sums[counted], groups[first])
    yield "logloss", ratio(log_losses(logits, labels), np.ones(len(rows)))
    yield "calibration", ratio(probabilities(logits), labels)


def _share_below(scores: Numbers, others: Numbers) -> Numbers:
    """The share of the others that lie below each score. A tie counts as half."""
    others = np.sort(others)
    twice = others.searchsorted(scores, "left") + others.searchsorted(scores, "right")
    return np.asarray(twice / max(2 * len(others), 1))


def _interval(values: Numbers, groups: int) -> Difference | None:
    if np.isnan(values[0]):
        return None
    if groups < 2:
        return Difference(difference=float(values[0]), low=None, high=None)
    low, high = np.nanquantile(values[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Difference(difference=float(values[0]), low=float(low), high=float(high))


def is_no_worse(against: dict[str, Any]) -> bool:
    """Whether a model may replace the one that it was measured against.

    Its first action's log loss must be no higher, and no action's log loss, AUC or GAUC may be
    worse over its whole interval.
    """

    def is_surely_worse(of_action: dict[str, Any]) -> bool:
        highs = [(of_action[name] or {}).get("high") or 0 for name in ("auc", "gauc")]
        return bool(min(highs) < 0 or (of_action["logloss"]["low"] or 0) > 0)

    surely_worse = any(map(is_surely_worse, against["by_action"].values()))
    return bool(against["logloss"]["difference"] <= 0 and not surely_worse)
