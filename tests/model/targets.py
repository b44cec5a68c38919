"""The back ends, devices and dtypes that the operators and networks are tested on."""

import os
from typing import NamedTuple

import pytest
import torch

from ctxunits.model.kernels import backend
from ctxunits.model.kernels.startup import relative_errors

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
needs_interpreter = [
    pytest.mark.kernels,
    pytest.mark.skipif(
        not os.environ.get("TRITON_INTERPRET"), reason="Triton runs on the GPU here"
    ),
]


class Target(NamedTuple):
    kernels: str
    device: str
    dtype: torch.dtype

    def draw(self, *shape, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, self.dtype)

    def offsets(self, lengths):
        return torch.tensor([0, *lengths], device=self.device).cumsum(0).int()

    def assert_matches(self, operator, reference, inputs):
        """In the output and every gradient, about as near fp64 as plain PyTorch in this dtype."""
        ours = relative_errors(operator, reference, inputs)
        eager = relative_errors(reference, reference, inputs)
        floor = max(1e-6, torch.finfo(self.dtype).eps / 2)
        assert all(a <= 2 * b + floor for a, b in zip(ours, eager, strict=True)), (ours, eager)


# The interpreter's bf16 products are wrong, so bf16 is left to the GPU.
TARGETS = [
    pytest.param(Target("torch", "cpu", torch.float32), id="torch"),
    pytest.param(Target("auto", "cpu", torch.float32), id="numba"),
    pytest.param(Target("triton", "cpu", torch.float32), id="interpreted", marks=needs_interpreter),
    pytest.param(
        Target("triton", "cpu", torch.half), id="interpreted-fp16", marks=needs_interpreter
    ),
    pytest.param(Target("triton", "cuda", torch.bfloat16), id="cuda", marks=needs_gpu),
    pytest.param(Target("torch", "cuda", torch.bfloat16), id="cuda-torch", marks=needs_gpu),
]


@pytest.fixture(params=TARGETS)
def target(request):
    torch.manual_seed(0)
    with backend.chosen(request.param.kernels):
        yield request.param
