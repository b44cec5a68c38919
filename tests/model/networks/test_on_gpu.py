"""Every network as the trainer runs it on a GPU, against itself in float32 on the CPU."""

import copy

import pytest
import torch

from ctxunits.model.networks.catalog import FAMILIES
from ctxunits.model.training.acceleration import accelerate, mixed_precision
from tests.model.networks.samples import SHAPE, make_network, rich_batch
from tests.model.targets import needs_gpu

pytestmark = needs_gpu


def clicks_and_gradient(network, shape):
    device = next(network.parameters()).device
    network.zero_grad()
    with mixed_precision(device):
        clicks = network(rich_batch(shape).map(lambda array: array.to(device))).click
    clicks.sum().backward()
    gradients = [w.grad.to_dense().flatten() for w in network.parameters() if w.grad is not None]
    return clicks.detach().cpu(), torch.cat(gradients).cpu()


@pytest.mark.parametrize("model", FAMILIES)
def test_bf16_and_compiled_regions_change_little(model):
    # UniCon keeps every unit here, since bf16 may settle a near tie the other way.
    on_cpu = make_network(model, **({"keep_ratio": 0.999} if model == "unicon" else {}))
    on_gpu = copy.deepcopy(on_cpu).cuda()
    for shape, compiled in [([[1]], False), (SHAPE, False), (SHAPE, True)]:
        accelerate(on_gpu, compile=compiled, recompute=False)
        pairs = zip(
            clicks_and_gradient(on_gpu, shape), clicks_and_gradient(on_cpu, shape), strict=True
        )
        errors = [float((found - exact).norm() / exact.norm()) for found, exact in pairs]
        assert max(errors) < 0.1, (shape, compiled, errors)
