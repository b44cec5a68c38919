"""The options that are open to every network: two paths, the heads' tasks, and the embeddings."""

from dataclasses import replace

import pytest
import torch

from ctxunits.model.networks.embeddings import EmbeddingConfig, Embeddings, ListEmbedding, Table
from ctxunits.schemas.batch import Lists
from ctxunits.schemas.features import Feature
from tests.model.networks.samples import RICH, make_network, rich_batch


def tables_of(network):
    return [name for name, module in network.named_modules() if isinstance(module, Table)]


@pytest.mark.parametrize("model", ["unicon", "unidot"])
def test_two_paths_store_and_train_one_set_of_tables(model):
    shared = {"shared": ["type"], "shared_rows": 11}
    paths = make_network(model, paths={"count": 2}, embeddings=shared)
    assert tables_of(paths) == [f"first.{name}" for name in tables_of(paths.first)]
    assert not [key for key in paths.second.state_dict() if "table" in key or "shared" in key]
    paths.second.losses(rich_batch())["exposure"].total.backward()
    assert all(paths.get_submodule(name).weight.grad is not None for name in tables_of(paths))
    assert paths.first.heads.norm.weight.grad is None


def test_either_path_serves_alone_or_both_by_their_mean_logit():
    paths, batch = make_network("base", paths={"count": 2}), rich_batch()
    first, second = paths.first(batch).click, paths.second(batch).click
    torch.testing.assert_close(paths(batch).click, (first + second) / 2)
    paths.serve = "second"
    paths.first.register_forward_pre_hook(lambda *_: pytest.fail("the first path ran"))
    assert torch.equal(paths(batch).click, second)


@pytest.mark.parametrize("epoch", [0, 1])
def test_from_the_second_epoch_each_path_is_drawn_to_the_other(epoch):
    paths, batch = make_network("base", paths={"count": 2}), rich_batch()
    paths.start_epoch(epoch)
    weight, labels = paths.first.heads.click_in.weight, batch.labels
    found = sum(term.weight * term.total for term in paths.losses(batch).values())
    p, q = (
        path(batch).click_at(labels.positions).sigmoid() for path in (paths.first, paths.second)
    )
    own = paths.first.losses(batch)["click"].total
    expected = own + 20 * epoch * (p - q.detach())[labels.exposed].square().sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in (found, expected)))


def test_conversion_is_learned_and_judged_on_clicked_items():
    network = make_network("base", heads={"action": "order", "given": "click"})
    batch = rich_batch([[2, 4]])
    labels = replace(
        batch.labels,
        actions=torch.tensor([[1, 1], [1, 0], [0, 0], [1, 0]]).bool(),
        actions_known=torch.tensor([[1, 1], [1, 1], [1, 1], [1, 0]]).bool(),
    )
    [task] = network.tasks
    assert (task.column, task.judged(labels).tolist()) == (1, [True, True, False, False])
    p = network(batch).click_at(labels.positions).sigmoid()
    loss = network.losses(replace(batch, labels=labels))["click"].total
    torch.testing.assert_close((-loss).exp(), p[0] * (1 - p[1]))


def test_the_delay_head_learns_the_logarithm_where_there_is_a_delay():
    network, batch = make_network("unidot"), rich_batch([[2, 3]])
    batch.labels.delays[:] = torch.tensor([1.0, torch.nan, 3.0]).expm1()
    network.heads.delay.weight.data.zero_()
    network.fit_scalers([batch])
    total, weight = network.losses(batch)["delay"]
    assert (total.item(), weight) == pytest.approx((2, 0.01))
    assert network.loss_rows(batch)["delay"] == 2


def test_without_the_position_input_all_positions_score_the_same():
    clicks = make_network("base", heads={"position_input": False})(rich_batch()).click
    torch.testing.assert_close(clicks, clicks[:, :1].expand_as(clicks))


@pytest.mark.parametrize(
    ("kind", "scale"), [("logarithms", 2.0), ("counts", 0.2), ("similarities", 1.0)]
)
def test_a_lists_weights_are_read_by_their_kind(kind, scale):
    feature = Feature("tags", "item", "ids", weighted=True)
    embed = ListEmbedding(feature, EmbeddingConfig(weights={"tags": kind}), None)
    plain = Lists(torch.tensor([5]), torch.tensor([0, 1]))
    weighted = replace(plain, weights=torch.tensor([2.0]).expm1())
    torch.testing.assert_close(embed(weighted), scale * embed(plain))


def test_features_in_the_shared_table_keep_equal_ids_apart():
    embeddings = Embeddings(RICH, EmbeddingConfig(shared=("type", "query"), shared_rows=1000))
    batch = rich_batch()
    batch.units.features["type"] = batch.units.features["query"]
    fields = embeddings(batch)
    assert (fields.context[:, 1] != fields.user[:, 1]).all()
    (fields.context[:, 1] + fields.user[:, 1]).sum().backward()
    assert embeddings.shared.weight.grad.to_dense().sum() == 2 * fields.user[:, 1].numel()
