import numpy as np
import pytest
import torch

from ctxunits.model.networks.layout import candidate_items
from ctxunits.model.training.importance import rank_features, shuffled
from ctxunits.model.training.reports import ROW
from tests.model.networks.samples import RICH, make_network, rich_batch

FEATURES = {feature.name: feature for feature in RICH.features}


def test_the_one_column_that_a_model_reads_comes_first_by_name():
    sample = [rich_batch(seed=seed) for seed in range(3)]
    for batch in sample:
        batch.labels.actions[:, 0] = batch.items.features["counts"][:, 1] > 1

    def score(batches):
        parts = [np.zeros(len(batch.labels.exposed), ROW) for batch in sample]
        for rows, batch in zip(parts, batches, strict=True):
            rows["label"] = batch.labels.actions[:, 0].numpy()
            rows["with_position"] = batch.items.features["counts"][:, 1].log().numpy()
        return parts

    first, *others = rank_features(score, sample, RICH, {"counts": ["a", "b", "c"]})
    assert first["auc"] < -0.3
    assert [(c["feature"], c["logloss"] > 0) for c in first["columns"]] == [
        ("counts.b", True),
        ("counts.a", False),
        ("counts.c", False),
    ]
    assert {(entry["logloss"], entry["auc"]) for entry in others} == {(0, 0)}


def test_candidates_trade_values_only_with_candidates():
    def prices(batches):
        return torch.cat(
            [batch.items.features["price"][candidate_items(batch)] for batch in batches]
        )

    sample = [rich_batch(seed=seed) for seed in range(2)]
    before, after = prices(sample), prices(shuffled(sample, FEATURES["price"]))
    assert not torch.equal(before, after)
    assert torch.equal(before.sort().values, after.sort().values)


@pytest.mark.parametrize("name", ["tags", "words", "image.v2", "type"])
def test_a_feature_of_any_kind_reaches_the_network_shuffled(name):
    network, batch = make_network("base").eval(), rich_batch()
    [changed] = shuffled([batch], FEATURES[name])
    assert not torch.equal(network(changed).click, network(batch).click)
