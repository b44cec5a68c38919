"""Every network as the trainer runs it in bf16, against itself in float32 on the CPU."""

import copy

import pytest
import torch

from ctxunits.model.networks.catalog import FAMILIES
from ctxunits.model.training.acceleration import accelerate, mixed_precision
from tests.model.networks.samples import SHAPE, make_network, rich_batch
from tests.model.targets import needs_gpu


def clicks_and_gradient(network, shape, on_cpu_too=False):
    device = next(network.parameters()).device
    network.zero_grad()
    with mixed_precision(device, on_cpu_too):
        clicks = network(rich_batch(shape).map(lambda array: array.to(device))).click
    clicks.sum().backward()
    gradients = [w.grad.to_dense().flatten() for w in network.parameters() if w.grad is not None]
    return clicks.detach().cpu(), torch.cat(gradients).cpu()


def network_without_ties(model):
    """UniCon keeps every unit here, since bf16 may settle a near tie the other way."""
    return make_network(model, **({"keep_ratio": 0.999} if model == "unicon" else {}))


def largest_error(found, exact):
    return max(float((a - b).norm() / b.norm()) for a, b in zip(found, exact, strict=True))


@pytest.mark.parametrize("model", FAMILIES)
def test_bf16_on_a_cpu_changes_little(model):
    network = network_without_ties(model)
    found, exact = (clicks_and_gradient(network, SHAPE, bf16) for bf16 in (True, False))
    assert 0 < largest_error(found, exact) < 0.1


@pytest.mark.parametrize("model", [pytest.param(name, marks=needs_gpu) for name in FAMILIES])
def test_bf16_and_compiled_regions_change_little(model):
    on_cpu = network_without_ties(model)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    for shape, compiled in [([[1]], False), (SHAPE, False), (SHAPE, True)]:
        accelerate(on_gpu, compile=compiled, recompute=False)
        error = largest_error(*(clicks_and_gradient(own, shape) for own in (on_gpu, on_cpu)))
        assert error < 0.1, (shape, compiled)
