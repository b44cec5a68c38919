"""Several actions in one network, the weights of rows, and the listwise loss."""

from dataclasses import replace

import pytest
import torch

from ctxunits.model.networks.ranker import logits_at
from ctxunits.model.networks.tasks import listwise_loss
from ctxunits.schemas.errors import ConfigError, InputError
from tests.model.networks.samples import make_network, rich_batch, take

BOTH = {"actions": ["click", "order"]}


def labelled(actions, known):
    batch = rich_batch([[2, 4]])
    actions, known = torch.tensor(actions).bool(), torch.tensor(known).bool()
    return replace(batch, labels=replace(batch.labels, actions=actions, actions_known=known))


@pytest.mark.parametrize("given", ["click", {"order": "click"}])
def test_each_action_has_its_own_tower_weight_mask_and_condition(given):
    heads = BOTH | {"given": given, "action_weights": {"order": 3}}
    network = make_network("base", heads=heads)
    batch = labelled([[1, 1], [1, 0], [0, 0], [1, 0]], [[1, 1], [0, 1], [1, 1], [1, 0]])
    p, q = (logits_at(own, batch.labels.positions).sigmoid() for own in network(batch).actions)
    losses, rows = network.losses(batch), network.loss_rows(batch)

    torch.testing.assert_close((-losses["click"].total).exp(), p[0] * (1 - p[2]) * p[3])
    torch.testing.assert_close((-losses["action_order"].total).exp(), q[0] * (1 - q[1]))
    assert (losses["action_order"].weight, rows["click"], rows["action_order"]) == (3, 3, 2)
    losses["action_order"].total.backward()
    assert network.heads.further[0].click_in.weight.grad.any()
    assert network.heads.click_in.weight.grad is None


def test_two_paths_carry_every_action():
    paths, batch = make_network("base", heads=BOTH, paths={"count": 2}), rich_batch()
    first, second = (path(batch).actions[1] for path in (paths.first, paths.second))
    torch.testing.assert_close(paths(batch).actions[1], (first + second) / 2)
    assert paths.losses(batch).keys() == paths.loss_rows(batch).keys()


def test_the_heads_compile_as_one_graph():
    heads, rows = make_network("base", heads=BOTH).heads, torch.randn(5, 64)
    compiled = torch.compile(heads, backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(rows).actions, heads(rows).actions)


def test_a_row_counts_by_its_logged_weight_and_a_missing_one_is_1():
    network = make_network("base", heads={"row_weight": "price"})
    batch = labelled([[1, 0]] * 4, [[1, 1]] * 4)
    batch.items.features["price"][2:] = torch.tensor([2, 0, torch.nan, 0.5])
    p = network(batch).click_at(batch.labels.positions).sigmoid()
    expected = p[0] ** 2 * p[2] * p[3] ** 0.5
    torch.testing.assert_close((-network.losses(batch)["click"].total).exp(), expected)
    assert network.loss_rows(batch)["click"] == 3.5

    batch.items.features["price"][3], batch.labels.exposed[1] = -4, True
    with pytest.raises(InputError, match="price is -4 in example 0"):
        network.row_weights.check(batch)


def test_the_listwise_loss_spans_a_requests_pages_and_no_other_request():
    batch = take(rich_batch([[2], [2]]), [0, 0, 1])
    p = torch.tensor([0.1, 0.2, 0.3, 0.9, 0.5, 0.25])
    truth, weights = torch.tensor([0, 1, 0, 1, 1, 0]).bool(), torch.tensor([1.0, 1, 1, 0, 1, 1])
    loss = listwise_loss(p.logit(), truth, weights, batch)
    assert (-loss).exp().item() == pytest.approx(0.2 / 0.6 * 0.5 / 0.75)

    network = make_network("base", heads=BOTH | {"listwise_weight": 0.5})
    assert network.losses(batch)["listwise_order"].weight == 0.5
    assert network.losses(batch).keys() == network.loss_rows(batch).keys()


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        ({"actions": ["click", "buy"]}, "heads.actions: no action is named 'buy'"),
        ({"actions": ["click", "click"]}, "heads.actions: one is repeated"),
        (BOTH | {"action": "click"}, "but not both"),
        ({"action_weights": {"order": 2}}, "heads.action_weights: 'order' is not predicted"),
        (BOTH | {"given": {"order": "order"}}, "is the action to be predicted"),
        ({"row_weight": "tags"}, "no numeric feature is named 'tags'"),
    ],
)
def test_wrong_options_are_named(heads, message):
    with pytest.raises(ConfigError, match=message):
        make_network("base", heads=heads)
