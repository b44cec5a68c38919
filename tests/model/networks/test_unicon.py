import copy
from dataclasses import replace

import pytest
import torch

from benchmarks.batches import SCHEMA
from benchmarks.kernels.baselines import BaselineA, BaselineB
from ctxunits.model.export.samples import random_batch
from ctxunits.model.networks.layout import candidate_items
from ctxunits.model.networks.unicon import layers
from tests.model.networks.paper_unicon import paper_unicon
from tests.model.networks.samples import (
    RICH,
    SHAPE,
    assert_transcribed,
    make_network,
    rich_batch,
    take,
)


def make(schema=RICH, **options):
    return make_network("unicon", schema, **{"blocks": 3, "gumbel_scale": 0} | options)


@pytest.mark.parametrize("keep_ratio", [0.5, [0.3, 0.7]])
def test_outputs_and_gradients_match_the_papers_equations(target, keep_ratio):
    assert_transcribed(make(keep_ratio=keep_ratio), paper_unicon, target.device)


def test_the_history_of_a_split_target_is_computed_once():
    network, batch = make().eval(), take(rich_batch(), [1, 0, 0, 0, 3, 3, 0])
    ids = batch.items.features["item_id"]
    ids[candidate_items(batch)] = torch.arange(len(batch.labels.exposed))
    seen = []
    network.intra[0].register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))

    torch.testing.assert_close(
        network(batch), network(replace(batch, request_keys=torch.arange(7)))
    )
    history = [sum(shape[:-1]) + RICH.extra_tokens * len(shape[:-1]) for shape in SHAPE]
    assert seen[1] - seen[0] == 2 * history[0] + history[3]


def test_dropped_units_skip_the_moe_and_the_last_layer_computes_only_candidates():
    network, rows = make(SCHEMA).eval(), []
    for layer in (*network.inter, network.last):
        layer.moe.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    network(random_batch([[7] * 12 + [5]], SCHEMA))
    assert rows == [6 * 10 + 8, 3 * 10 + 8, 5]


def test_keep_scores_get_a_gradient_whether_their_units_stay_or_go(monkeypatch):
    compress, scored = layers.compress, []

    def watched(tokens, keys, *others):
        # A unit's key reaches the loss through its score alone.
        scored.append(keys.clone())
        scored[-1].retain_grad()
        return compress(tokens, scored[-1], *others)

    monkeypatch.setattr(layers, "compress", watched)
    make(gumbel_scale=0.1).losses(rich_batch(SHAPE[:1]))["click"].total.backward()
    assert [len(keys) for keys in scored] == [10, 6]
    assert all(keys.grad[:-1].all() for keys in scored)


def test_noise_changes_the_choice_in_training_only():
    network, batch = make(gumbel_scale=5), rich_batch()
    assert not torch.equal(network(batch).click, network(batch).click)
    assert torch.equal(network.eval()(batch).click, network(batch).click)


@pytest.mark.parametrize("task", ["click", "exposure", "position"])
def test_a_loss_trains_the_blocks_and_its_own_tower_alone(task):
    network = make()
    network.losses(rich_batch())[task].total.backward()
    heads = network.heads
    towers = {"click": heads.click_in, "exposure": heads.exposure[0], "position": heads.position[0]}
    assert [name for name, tower in towers.items() if tower.weight.grad is not None] == [task]
    assert network.intra[0].query.grad.any()


def test_each_loss_counts_its_own_training_set():
    network, batch = make(), rich_batch([[2, 5]])
    labels = replace(
        batch.labels,
        exposed=torch.tensor([1, 1, 1, 0, 0]).bool(),
        exposure_known=torch.ones(5).bool(),
        positions=torch.tensor([1, 99, 0, 0, 0]).short(),
        actions=torch.tensor([[1, 0], [1, 0], [0, 1], [0, 0], [0, 0]]).bool(),
        actions_known=torch.tensor([[1, 1], [0, 1], [1, 1], [0, 0], [0, 0]]).bool(),
    )
    batch = replace(batch, labels=labels)
    click, exposure, position = network(batch)
    expected = {
        "click": click[0, 1].sigmoid() * (1 - click[2, 0].sigmoid()),
        "exposure": (exposure * torch.tensor([1, 1, 1, -1, -1])).sigmoid().prod(),
        "position": position[0].softmax(0)[0] * position[1].softmax(0)[-1],
    }
    found = {task: (-term.total).exp() for task, term in network.losses(batch).items()}
    torch.testing.assert_close(found, expected)
    assert network.loss_rows(batch) == {"click": 2, "exposure": 5, "position": 2}


def test_with_no_position_a_click_is_the_average_over_training_positions():
    network, batch = make().eval(), rich_batch()
    network.fit_scalers([batch])
    clicks = network(batch).click.sigmoid()
    shown = batch.labels.positions[batch.labels.exposed].long()
    torch.testing.assert_close(clicks[:, 0], clicks[:, shown].mean(1))


@pytest.mark.parametrize("keep_ratio", [1, 0.5])
def test_the_benchmarks_baselines_compute_the_same_function(keep_ratio):
    network, batch = make(keep_ratio=keep_ratio, weigh_candidates=False).eval(), rich_batch()
    twin = copy.deepcopy(network)
    baseline = BaselineA(twin) if keep_ratio == 1 else BaselineB(twin, "bucketed", "bucketed")
    torch.testing.assert_close(baseline(batch), network(batch))
