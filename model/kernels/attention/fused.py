"""Launches the attention kernels, as operators that `torch.compile` and export see through."""

from typing import Any

import torch
from torch import Tensor
from torch.library import triton_op, wrap_triton

from ctxunits.model.kernels.attention.kernels import (
    attend,
    attend_backward,
    find_baselines,
    find_ranges,
)
from ctxunits.model.kernels.tiles import padded_width, tile_count

# Fixed, not autotuned: tuning at compile time would run the kernels on random offsets. These were
# the best of a sweep on an H100. For units, tiles of 16 rows tied on lists of 10, but took twice as
# long where targets had 300 candidates.
TILINGS = {
    ("forward", "short"): dict(TILE=64, STEP=32, PHASES=1, num_warps=4, num_stages=3),
    ("forward", "long"): dict(TILE=128, STEP=64, PHASES=2, num_warps=8, num_stages=3),
    ("backward", "short"): dict(TILE=64, STEP=32, PHASES=1, num_warps=4, num_stages=3),
    ("backward", "long"): dict(TILE=64, STEP=32, PHASES=2, num_warps=4, num_stages=3),
}
# Four-byte rows would not fit in shared memory in the tiles above.
FLOAT32_TILING = dict(TILE=32, STEP=32, PHASES=2, num_warps=4, num_stages=1)
RANGE_TILE = 256
BASELINE_TILE = 32


def fused_attention(
    queries: Tensor,
    keys_values: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    key_bias: Tensor | None,
    window: int | None,
    short: bool,
) -> Tensor:
    outputs: Tensor = _forward(
        queries.contiguous(),
        keys_values.contiguous(),
        None if key_bias is None else key_bias.float().contiguous(),
        query_offsets.int().contiguous(),
        key_offsets.int().contiguous(),
        window,
        short,
    )[0]
    return outputs


def _tiling(direction: str, short: bool, queries: Tensor) -> dict[str, int]:
    if queries.dtype == torch.float32:
        return FLOAT32_TILING
    return TILINGS[direction, "short" if short else "long"]


def _head_shape(queries: Tensor) -> dict[str, int]:
    heads, size = int(queries.shape[1]), int(queries.shape[2])
    return dict(H=heads, D=size, WIDTH=padded_width(size))


def _ranges(
    own_offsets: Tensor, other_offsets: Tensor, rows: int, reach: tuple[int, int] | None
) -> Tensor:
    ranges = own_offsets.new_empty(rows, 2)
    before, after = reach or (None, None)
    wrap_triton(find_ranges)[(tile_count(rows, RANGE_TILE),)](
        own_offsets, other_offsets, ranges, rows, own_offsets.shape[0],
        BEFORE=before, AFTER=after, TILE=RANGE_TILE,
    )  # fmt: skip
    return ranges


@triton_op("ctxunits::segment_attention", mutates_args=())
def _forward(
    queries: Tensor,
    keys_values: Tensor,
    key_bias: Tensor | None,
    query_offsets: Tensor,
    key_offsets: Tensor,
    window: int | None,
    short: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, heads = queries.shape[:2]
    ranges = _ranges(query_offsets, key_offsets, rows, (int(window) - 1, 0) if window else None)
    outputs = queries.new_empty(queries.shape)
    log_totals = queries.new_empty(heads * rows, dtype=torch.float32)
    tiling = _tiling("forward", short, queries)
    wrap_triton(attend)[(tile_count(rows, tiling["TILE"]) * heads,)](
        queries, keys_values, key_bias, ranges, outputs, log_totals, rows,
        **_head_shape(queries), **tiling,
    )  # fmt: skip
    return outputs, log_totals, ranges


@triton_op("ctxunits::segment_attention_backward", mutates_args=())
def _backward(
    output_grads: Tensor,
    queries: Tensor,
    keys_values: Tensor,
    key_bias: Tensor | None,
    query_offsets: Tensor,
    key_offsets: Tensor,
    outputs: Tensor,
    log_totals: Tensor,
    query_ranges: Tensor,
    window: int | None,
    short: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, heads), keys = queries.shape[:2], keys_values.shape[0]
    key_ranges = _ranges(key_offsets, query_offsets, keys, (0, int(window) - 1) if window else None)
    baselines = log_totals.new_empty(log_totals.shape)
    wrap_triton(find_baselines)[(tile_count(rows, BASELINE_TILE) * heads,)](
        outputs, output_grads, baselines, rows, **_head_shape(queries), TILE=BASELINE_TILE
    )

    query_grads = queries.new_empty(queries.shape)
    key_value_grads = keys_values.new_empty(keys_values.shape)
    bias_grads = log_totals.new_empty(heads * keys)
    tiling = _tiling("backward", short, queries)
    longer: Any = torch.sym_max(rows, keys)
    wrap_triton(attend_backward)[(tile_count(longer, tiling["TILE"]) * heads,)](
        queries, keys_values, key_bias, query_ranges, key_ranges, log_totals, baselines,
        output_grads, query_grads, key_value_grads, bias_grads, rows, keys,
        **_head_shape(queries), **tiling,
    )  # fmt: skip
    return query_grads, key_value_grads, bias_grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.window, ctx.short = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, output_grads: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    query_grads, key_value_grads, bias_grads = _backward(
        output_grads.contiguous(), *saved, ctx.window, ctx.short
    )
    keys, _, heads, _ = saved[1].shape
    bias_grad = bias_grads.view(heads, keys).sum(0) if ctx.needs_input_grad[2] else None
    return query_grads, key_value_grads, bias_grad, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
