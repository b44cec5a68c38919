"""The steps of compression as Triton operators that `torch.compile` and export see through."""

from typing import Any

import torch
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ctxunits.model.kernels.compression.kernels import (
    choose_units,
    choose_units_backward,
    gather_units,
    gather_units_backward,
    pool_units,
    pool_units_backward,
)
from ctxunits.model.kernels.tiles import padded_width

ROWS = 8
RANK_TILE = 64


def _row_shape(rows: Tensor) -> dict[str, int]:
    return dict(D=int(rows.shape[1]), WIDTH=padded_width(rows.shape[1]), ROWS=ROWS)


@triton_op("ctxunits::pool_units", mutates_args=())
def pool(tokens: Tensor, unit_offsets: Tensor) -> Tensor:
    means = tokens.new_empty(unit_offsets.shape[0] - 1, tokens.shape[1], dtype=torch.float32)
    wrap_triton(pool_units)[(means.shape[0],)](
        tokens.contiguous(), unit_offsets, means, **_row_shape(tokens)
    )
    return means


@triton_op("ctxunits::pool_units_backward", mutates_args=())
def _pool_backward(
    mean_grads: Tensor, unit_offsets: Tensor, rows: int, dtype: torch.dtype
) -> Tensor:
    token_grads = mean_grads.new_empty(rows, mean_grads.shape[1], dtype=dtype)
    wrap_triton(pool_units_backward)[(mean_grads.shape[0],)](
        mean_grads.contiguous(), unit_offsets, token_grads, **_row_shape(mean_grads)
    )
    return token_grads


def _save_pool(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.rows, ctx.dtype = inputs[0].shape[0], inputs[0].dtype
    ctx.save_for_backward(inputs[1])


def _differentiate_pool(ctx: Any, mean_grads: Tensor) -> tuple[Tensor, None]:
    return _pool_backward(mean_grads, *ctx.saved_tensors, ctx.rows, ctx.dtype), None


pool.register_autograd(_differentiate_pool, setup_context=_save_pool)


@triton_op("ctxunits::choose_units", mutates_args=())
def choose(
    keys: Tensor,
    probes: Tensor,
    noise: Tensor | None,
    unit_offsets: Tensor,
    example_offsets: Tensor,
    permille: int,
    temperature: float,
) -> tuple[Tensor, Tensor, Tensor]:
    units = keys.shape[0]
    log_gates, scores = (keys.new_empty(units, dtype=torch.float32) for _ in range(2))
    kept = unit_offsets.new_empty(2, units + 1)
    wrap_triton(choose_units)[(probes.shape[0],)](
        keys.contiguous(), probes.contiguous(), noise, unit_offsets, example_offsets,
        scores, log_gates, kept, units, PERMILLE=int(permille), TILE=RANK_TILE, **_row_shape(keys),
    )  # fmt: skip
    return log_gates, kept, scores


@triton_op("ctxunits::choose_units_backward", mutates_args=())
def _choose_backward(
    gate_grads: Tensor,
    keys: Tensor,
    probes: Tensor,
    example_offsets: Tensor,
    scores: Tensor,
    permille: int,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    key_grads, probe_grads = keys.new_empty(keys.shape), probes.new_empty(probes.shape)
    wrap_triton(choose_units_backward)[(probes.shape[0],)](
        gate_grads.contiguous(), keys.contiguous(), probes.contiguous(), example_offsets, scores,
        key_grads, probe_grads,
        PERMILLE=int(permille), TEMPERATURE=temperature, TILE=RANK_TILE, **_row_shape(keys),
    )  # fmt: skip
    return key_grads, probe_grads


def _save_choice(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    keys, probes, _, _, example_offsets, *ctx.settings = inputs
    ctx.save_for_backward(keys, probes, example_offsets, output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate_choice(ctx: Any, gate_grads: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    return *_choose_backward(gate_grads, *ctx.saved_tensors, *ctx.settings), *[None] * 5


choose.register_autograd(_differentiate_choice, setup_context=_save_choice)


@triton_op("ctxunits::gather_units", mutates_args=())
def gather(
    tokens: Tensor,
    unit_offsets: Tensor,
    slots: Tensor,
    unit_count: int,
    token_count: int,
) -> tuple[Tensor, Tensor, Tensor]:
    kept_tokens = tokens.new_empty(token_count, tokens.shape[1])
    kept_offsets = unit_offsets.new_empty(unit_count + 1)
    units = unit_offsets.new_empty(unit_count, dtype=torch.int64)
    wrap_triton(gather_units)[(unit_offsets.shape[0] - 1,)](
        tokens.contiguous(), unit_offsets, slots.contiguous(),
        kept_tokens, kept_offsets, units, **_row_shape(tokens),
    )  # fmt: skip
    return kept_tokens, kept_offsets, units


@triton_op("ctxunits::gather_units_backward", mutates_args=())
def _gather_backward(
    kept_grads: Tensor, unit_offsets: Tensor, slots: Tensor, token_count: int
) -> Tensor:
    token_grads = kept_grads.new_empty(token_count, kept_grads.shape[1])
    wrap_triton(gather_units_backward)[(unit_offsets.shape[0] - 1,)](
        kept_grads.contiguous(),
        unit_offsets,
        slots.contiguous(),
        token_grads,
        **_row_shape(kept_grads),
    )
    return token_grads


def _save_gather(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tokens, unit_offsets, slots = inputs[:3]
    ctx.token_count = tokens.shape[0]
    ctx.save_for_backward(unit_offsets, slots)


def _differentiate_gather(ctx: Any, kept_grads: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    token_grads = _gather_backward(kept_grads, *ctx.saved_tensors, ctx.token_count)
    return token_grads, None, None, None, None


gather.register_autograd(_differentiate_gather, setup_context=_save_gather)
