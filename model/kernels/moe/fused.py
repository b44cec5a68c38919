"""Launches the MoE's kernels, as operators that `torch.compile` and export see through."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ctxunits.model.kernels.moe.kernels import activate, activate_backward
from ctxunits.model.kernels.tiles import padded_width, tile_count

# From a sweep on an H100. Two such programs fit on a multiprocessor, so one multiplies while the
# other activates; wider tiles, which fit only once, were slower.
TILINGS = {
    "forward": dict(ROWS=128, COLUMNS=64, STEP=64, num_warps=4, num_stages=3),
    "backward": dict(ROWS=128, COLUMNS=64, STEP=64, num_warps=8, num_stages=3),
}


def fused_experts(tokens: Tensor, log_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    inputs = [part.contiguous() for part in (tokens, log_weights, gate_up, down)]
    learning = torch.is_grad_enabled() and any(part.requires_grad for part in inputs)
    outputs: Tensor = _forward(*inputs, learning)[0]
    return outputs


def _launch_options(direction: str, log_weights: Tensor, down: Tensor) -> dict[str, int]:
    """The sizes, and tiles that lie within one expert and fit in shared memory."""
    experts, width, hidden = int(log_weights.shape[1]), int(down.shape[0]), int(down.shape[1])
    tiling = TILINGS[direction]
    columns = math.gcd(tiling["COLUMNS"], hidden // experts)
    step = min(tiling["STEP"] * 2 // down.element_size(), padded_width(width))
    return tiling | dict(X=experts, F=hidden, D=width, COLUMNS=columns, STEP=step)


def _grid(rows: int, options: dict[str, int]) -> tuple[int]:
    return (tile_count(rows, options["ROWS"]) * (options["F"] // options["COLUMNS"]),)


@triton_op("ctxunits::dense_experts", mutates_args=())
def _forward(
    tokens: Tensor, log_weights: Tensor, gate_up: Tensor, down: Tensor, learning: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows, options = tokens.shape[0], _launch_options("forward", log_weights, down)
    activations = tokens.new_empty(rows, options["F"])
    gates = tokens.new_empty(rows if learning else 0, options["F"])
    wrap_triton(activate)[_grid(rows, options)](
        tokens, log_weights, gate_up, activations, gates if learning else None, rows, **options
    )
    return activations @ down.T, activations, gates


@triton_op("ctxunits::dense_experts_backward", mutates_args=())
def _backward(
    output_grads: Tensor, log_weights: Tensor, down: Tensor, activations: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    rows, options = output_grads.shape[0], _launch_options("backward", log_weights, down)
    gate_up_grads = gates.new_empty(rows, 2 * options["F"])
    tiles_per_expert = options["F"] // options["X"] // options["COLUMNS"]
    log_weight_grads = log_weights.new_empty(rows, options["X"], tiles_per_expert)
    wrap_triton(activate_backward)[_grid(rows, options)](
        output_grads, log_weights, down, activations, gates, gate_up_grads, log_weight_grads, rows,
        **options,
    )  # fmt: skip
    return gate_up_grads, log_weight_grads.sum(2)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, output_grads: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    tokens, log_weights, gate_up, down, activations, gates = ctx.saved_tensors
    output_grads = output_grads.contiguous()
    grads, log_weight_grads = _backward(output_grads, log_weights, down, activations, gates)
    token_grads = grads @ gate_up.flatten(0, 1)
    gate_up_grad = (grads.T @ tokens).view_as(gate_up)
    return token_grads, log_weight_grads, gate_up_grad, output_grads.T @ activations, None


_forward.register_autograd(_differentiate, setup_context=_save)
