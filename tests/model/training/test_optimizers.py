import copy

import pytest
import torch
from torch import nn

from ctxunits.model.training import Training
from ctxunits.model.training.id_tables import deferred_tables, place_network
from ctxunits.model.training.muon import CpuMuon, orthogonalised
from ctxunits.model.training.optimizers import Optimizers, adagrad_step, sum_repeats_in_place
from ctxunits.model.training.ranks import Ranks


def start(rows=20, **options):
    torch.manual_seed(0)
    with deferred_tables():
        network = nn.Sequential(nn.Embedding(rows, 4, sparse=True), nn.Linear(4, 3))
    tables = place_network(network, Ranks(torch.device("cpu")), sharded=False)
    optimizers = Optimizers(network, tables, Training(**options))
    optimizers.reset_tables(epoch=0, common={})
    return network, optimizers


def step(network, optimizers):
    network(torch.tensor([1, 2, 2])).square().sum().backward()
    optimizers.step()


def test_adagrad_is_torchs_on_rows_that_repeat():
    torch.manual_seed(0)
    table = nn.Embedding(9, 4, sparse=True)
    stock = torch.optim.Adagrad(table.parameters(), lr=0.1, eps=1e-3)
    weight, squares = table.weight.detach().clone(), torch.zeros(9, 4)
    for _ in range(3):
        rows, gradients = torch.randint(7, (30,)), torch.randn(30, 4)
        table.weight.grad = torch.zeros(9, 4).index_add_(0, rows, gradients)
        stock.step()
        adagrad_step(weight, squares, rows, gradients, rate=0.1, epsilon=1e-3)
    torch.testing.assert_close(weight, table.weight)


def test_repeats_are_summed_at_their_first_place():
    rows, sums = sum_repeats_in_place(torch.tensor([5, 2, 5, 9]), torch.tensor([1.0, 2, 4, 8]))
    assert (rows.tolist(), sums.tolist()) == ([2, 5, 5, 9], [2, 5, 0, 8])


def test_the_first_step_is_scaled_by_the_warm_up():
    network, optimizers = start(warmup_steps=10, learning_rate=0.1)
    before = network[1].bias.detach().clone()
    step(network, optimizers)
    torch.testing.assert_close((network[1].bias - before).abs(), torch.full((3,), 0.01))


def test_muon_gives_matrices_an_update_with_even_singular_values():
    spreads = {}
    for name in ("muon", "adamw"):
        network, optimizers = start(optimizer=name, weight_decay=0)
        before = network[1].weight.detach().clone()
        network[1].weight.grad = 1 + 0.2 * torch.eye(3, 4)
        optimizers.step()
        values = torch.linalg.svdvals(network[1].weight - before)
        spreads[name] = values[-1] / values[0]
    assert spreads["muon"] > 0.5 > spreads["adamw"]


def test_the_average_is_pinned_while_warming_up_and_then_lags():
    network, optimizers = start(warmup_steps=2, ema=0.05)
    for _ in range(2):
        step(network, optimizers)
    pinned = network[1].weight.detach().clone()
    assert torch.equal(optimizers.averages["1.weight"], pinned)

    step(network, optimizers)
    live = network[1].weight.detach().clone()
    with optimizers.averaged():
        torch.testing.assert_close(network[1].weight, live.lerp(pinned, 0.05), rtol=0, atol=1e-7)
    assert torch.equal(network[1].weight, live)


def test_a_reset_redraws_tables_and_leaves_dense_weights():
    network, optimizers = start(rows=70_000, embedding_scale=0.5)
    step(network, optimizers)
    table, dense = network[0].weight.detach().clone(), network[1].weight.detach().clone()
    optimizers.reset_tables(epoch=1, common={})
    assert not torch.isclose(network[0].weight, table).all(1).any()
    assert network[0].weight.std().item() == pytest.approx(0.5, rel=0.01)
    assert not optimizers.squares["0"].any()
    assert optimizers.state_dict()["steps"] == 0
    assert torch.equal(network[1].weight, dense)


def test_a_huge_table_takes_no_memory_until_it_is_placed():
    with deferred_tables():
        assert nn.Embedding(10**7, 8, sparse=True).weight.is_meta
    assert not nn.Embedding(70_000, 1).weight.is_meta


def test_muon_on_a_cpu_makes_torchs_updates_and_takes_its_state():
    torch.manual_seed(0)
    shapes = [(32, 32), (4, 32), (256, 32), (17, 40), (3, 3)]
    ours, theirs = ([nn.Parameter(torch.zeros(shape)) for shape in shapes] for _ in range(2))
    options = {"lr": 0.1, "adjust_lr_fn": "match_rms_adamw"}
    muon, stock = CpuMuon(ours, **options), torch.optim.Muon(theirs, **options)
    for number in range(3):
        for one, other in zip(ours[:-1], theirs, strict=False):
            one.grad = other.grad = torch.randn_like(one)
        muon.step()
        stock.step()
        if number == 1:
            muon.load_state_dict(copy.deepcopy(stock.state_dict()))
    for one, other in zip(ours, theirs, strict=True):
        assert (one - other).norm() <= 0.03 * other.norm()  # Torch's rounds to bf16.


@pytest.mark.parametrize("rank", [0, 1, 5, 32])
def test_steps_on_the_gram_matrix_are_those_on_the_matrix_whatever_its_rank(rank):
    torch.manual_seed(0)
    matrix, (a, b, c) = (
        1e-3 * torch.randn(32, rank) @ torch.randn(rank, 96),
        (3.4445, -4.775, 2.0315),
    )
    exact = matrix.double() / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = exact @ exact.T
        exact = a * exact + (b * gram + c * gram @ gram) @ exact
    (found,) = orthogonalised([matrix], (a, b, c), 5, 1e-7)
    assert (found - exact).norm() <= 1e-3 * exact.norm()
