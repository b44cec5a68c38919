"""Chooses the operators' back end, and checks Triton against the references before it is used."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from ctxunits.model.kernels import backend
from ctxunits.model.kernels.attention import segment_attention
from ctxunits.model.kernels.attention.reference import reference_attention
from ctxunits.model.kernels.compression import Compressed, compress, unit_means
from ctxunits.model.kernels.compression.reference import reference_compress, reference_means
from ctxunits.model.kernels.moe import dense_moe
from ctxunits.model.kernels.moe.reference import reference_moe
from ctxunits.model.kernels.segments import offsets_of
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.training import Kernels

# bf16 rounding leaves a relative error under 0.01 here, and a wrong index one near 1.
TOLERANCE = 0.03

Operator = Callable[..., Tensor]


def use_kernels(kernels: Kernels, device: torch.device | str) -> None:
    """Sets the back end of this process. `auto` is Triton on CUDA and plain PyTorch elsewhere."""
    backend.choose(kernels)
    check_kernels(torch.device(device))


def check_kernels(device: torch.device) -> None:
    """Raises `ConfigError` if Triton would run on this device, and fails or is wrong there."""
    if backend.uses_triton(device):
        _check_triton(device)


def relative_errors(
    operator: Operator, reference: Operator, inputs: Sequence[Tensor]
) -> list[float]:
    """The errors of the output and of each input's gradient, against the reference in fp64."""

    def outcomes(function: Operator, leaves: list[Tensor]) -> list[Tensor]:
        output = function(*(leaf.requires_grad_() for leaf in leaves))
        ramp = torch.arange(output.numel(), device=output.device).cos().view_as(output)
        grads = torch.autograd.grad(output, leaves, ramp.to(output.dtype))
        return [output.detach(), *grads]

    found = outcomes(operator, [part.detach() for part in inputs])
    exact = outcomes(reference, [part.detach().double() for part in inputs])
    return [
        float((ours - truth).norm() / truth.norm().clamp(min=1e-9))
        for ours, truth in zip(found, exact, strict=True)
    ]


@cache
def _check_triton(device: torch.device) -> None:
    advice = "run with `--kernels torch` instead"
    try:
        errors = _measure(device)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ConfigError(f"the Triton kernels fail on {device} ({cause}); {advice}") from error
    for name, found in errors.items():
        if not all(error < TOLERANCE for error in found):
            raise ConfigError(f"Triton's {name} differs from its reference on {device}; {advice}")


@torch.enable_grad()
def _measure(device: torch.device) -> dict[str, list[float]]:
    generator = torch.Generator().manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    units = offsets_of(torch.tensor([3, 1, 150, 7, 12, 4], device=device))
    examples = offsets_of(torch.tensor([5, 1], device=device))
    tokens = int(units[-1])

    def compressed(means: Operator, choose: Callable[..., Compressed]) -> Operator:
        def run(tokens: Tensor, probes: Tensor) -> Tensor:
            kept = choose(tokens, means(tokens, units), probes, units, examples, 0.5)
            return torch.cat([kept.tokens.flatten(), 100 * kept.log_gates])

        return run

    def attention_errors(short: bool) -> list[float]:
        return relative_errors(
            lambda q, kv, bias: segment_attention(q, kv, units, units, key_bias=bias, short=short),
            lambda q, kv, bias: reference_attention(q, kv, units, units, bias),
            [draw(tokens, 2, 32), draw(tokens, 2, 2, 32), draw(tokens).float()],
        )

    weights = [draw(*shape, scale=0.125) for shape in [(2, 64), (2, 256, 64), (64, 256)]]
    return {
        "segment attention": attention_errors(short=True) + attention_errors(short=False),
        "dense MoE": relative_errors(dense_moe, reference_moe, [draw(tokens, 64), *weights]),
        "compression": relative_errors(
            compressed(unit_means, compress),
            compressed(reference_means, reference_compress),
            [draw(tokens, 64), draw(2, 64, scale=0.125)],
        ),
    }
