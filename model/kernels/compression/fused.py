"""The steps of `compress` as Triton operators that `torch.compile` and export see through."""

from typing import Any

import torch
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ctxunits.model.kernels.compression.kernels import (
    gather_units,
    gather_units_backward,
    score_units,
    score_units_backward,
    select_units,
)
from ctxunits.model.kernels.segments import segment_sum
from ctxunits.model.kernels.tiles import padded_width, tile_count

ROWS = 8
SELECT_TILE = 64


def _row_shape(rows: Tensor) -> dict[str, int]:
    return dict(D=int(rows.shape[1]), WIDTH=padded_width(rows.shape[1]), ROWS=ROWS)


def score(
    keys: Tensor, probes: Tensor, unit_offsets: Tensor, example_offsets: Tensor, examples: Tensor
) -> Tensor:
    scores: Tensor = _score(keys, probes.float(), unit_offsets, example_offsets, examples)[0]
    return scores


@triton_op("ctxunits::score_units", mutates_args=())
def _score(
    keys: Tensor, probes: Tensor, unit_offsets: Tensor, example_offsets: Tensor, examples: Tensor
) -> tuple[Tensor, Tensor]:
    units = examples.shape[0]
    scores, means = probes.new_empty(units), probes.new_empty(units, keys.shape[1])
    wrap_triton(score_units)[(units,)](
        keys.contiguous(), probes.contiguous(), unit_offsets, example_offsets, examples,
        scores, means, **_row_shape(keys),
    )  # fmt: skip
    return scores, means


@triton_op("ctxunits::score_units_backward", mutates_args=())
def _score_backward(
    score_grads: Tensor,
    probes: Tensor,
    unit_offsets: Tensor,
    example_offsets: Tensor,
    examples: Tensor,
    token_count: int,
    dtype: torch.dtype,
) -> Tensor:
    key_grads = probes.new_empty(token_count, probes.shape[1], dtype=dtype)
    wrap_triton(score_units_backward)[(examples.shape[0],)](
        score_grads.contiguous(), probes.contiguous(), unit_offsets, example_offsets, examples,
        key_grads, **_row_shape(probes),
    )  # fmt: skip
    return key_grads


def _save_score(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.token_count, ctx.dtype = inputs[0].shape[0], inputs[0].dtype
    ctx.save_for_backward(output[1], *inputs[1:])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate_score(ctx: Any, score_grads: Tensor, _: None) -> tuple[Tensor | None, ...]:
    means, probes, *layout, examples = ctx.saved_tensors
    key_grads = _score_backward(score_grads, probes, *layout, examples, ctx.token_count, ctx.dtype)
    probe_grads = segment_sum(score_grads[:, None] * means, examples, probes.shape[0])
    return key_grads, probe_grads, None, None, None


_score.register_autograd(_differentiate_score, setup_context=_save_score)


@triton_op("ctxunits::select_units", mutates_args=())
def select(scores: Tensor, example_offsets: Tensor, examples: Tensor, permille: int) -> Tensor:
    units = scores.shape[0]
    kept = example_offsets.new_empty(units)
    wrap_triton(select_units)[(tile_count(units, SELECT_TILE),)](
        scores, example_offsets, examples, kept, units, PERMILLE=int(permille), TILE=SELECT_TILE
    )
    return kept


@triton_op("ctxunits::gather_units", mutates_args=())
def gather(
    tokens: Tensor,
    unit_offsets: Tensor,
    unit_slots: Tensor,
    token_slots: Tensor,
    unit_count: int,
    token_count: int,
) -> tuple[Tensor, Tensor, Tensor]:
    kept_tokens = tokens.new_empty(token_count, tokens.shape[1])
    kept_offsets = unit_offsets.new_empty(unit_count + 1)
    units = unit_offsets.new_empty(unit_count, dtype=torch.int64)
    wrap_triton(gather_units)[(unit_offsets.shape[0] - 1,)](
        tokens.contiguous(), unit_offsets, unit_slots, token_slots,
        kept_tokens, kept_offsets, units, **_row_shape(tokens),
    )  # fmt: skip
    return kept_tokens, kept_offsets, units


@triton_op("ctxunits::gather_units_backward", mutates_args=())
def _gather_backward(
    kept_grads: Tensor, unit_offsets: Tensor, token_slots: Tensor, token_count: int
) -> Tensor:
    token_grads = kept_grads.new_empty(token_count, kept_grads.shape[1])
    wrap_triton(gather_units_backward)[(unit_offsets.shape[0] - 1,)](
        kept_grads.contiguous(), unit_offsets, token_slots, token_grads, **_row_shape(kept_grads)
    )
    return token_grads


def _save_gather(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tokens, unit_offsets, _, token_slots = inputs[:4]
    ctx.token_count = tokens.shape[0]
    ctx.save_for_backward(unit_offsets, token_slots)


def _differentiate_gather(ctx: Any, kept_grads: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    token_grads = _gather_backward(kept_grads, *ctx.saved_tensors, ctx.token_count)
    return token_grads, None, None, None, None, None


gather.register_autograd(_differentiate_gather, setup_context=_save_gather)
