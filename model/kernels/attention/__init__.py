"""Attention within the segments of packed rows.

Shapes: Q queries, K keys, S segments, H heads, D head size.
"""

from typing import Any

import torch
from torch import Tensor

from ctxunits.model.kernels.attention.bucketed import bucketed_attention
from ctxunits.model.kernels.attention.exportable import exportable_attention
from ctxunits.model.kernels.backend import uses_numba, uses_triton

MAX_HEAD_SIZE = 128
MAX_NUMBA_HEAD_SIZE = 32
"""Larger heads belong to networks that gain from torch's threads, which SDPA uses."""


def segment_attention(
    queries: Tensor,
    keys_values: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    *,
    key_bias: Tensor | None = None,
    window: int | None = None,
    short: bool = False,
) -> Tensor:
    """Each query attends to the keys of its own segment. One with no keys gives zeros.

    Args:
        queries: [Q, H, D].
        keys_values: [K, 2, H, D], as one projection leaves them.
        query_offsets, key_offsets: int32 [S + 1].
        key_bias: float32 [K], added to each key's logits in every head. It takes a gradient.
        window: Makes attention causal, over this many keys up to the query's own. A segment's
            last query stands at its last key.
        short: Says that most segments have a few tokens. It changes only the speed.

    Returns:
        [Q, H, D].
    """
    if queries.dim() != 3 or keys_values.shape[1:] != (2, *queries.shape[1:]):
        shapes = f"{tuple(queries.shape)} and {tuple(keys_values.shape)}"
        raise ValueError(f"expected queries [Q, H, D] and keys_values [K, 2, H, D], got {shapes}")
    if queries.shape[2] > MAX_HEAD_SIZE:
        raise ValueError(f"head size {queries.shape[2]} is past the limit of {MAX_HEAD_SIZE}")
    if query_offsets.shape != key_offsets.shape:
        raise ValueError("query_offsets and key_offsets must bound the same number of segments")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, got {window}")

    if uses_triton(queries.device):
        from ctxunits.model.kernels.attention.fused import fused_attention

        return fused_attention(
            queries, keys_values, query_offsets, key_offsets, key_bias, window, short
        )
    if torch.compiler.is_exporting():
        return exportable_attention(
            queries, keys_values, query_offsets, key_offsets, key_bias, window, short
        )
    outputs: Tensor = _attend_eagerly(
        queries, keys_values, query_offsets, key_offsets, key_bias, window
    )
    return outputs


@torch.compiler.disable
def _attend_eagerly(queries: Tensor, keys_values: Tensor, *layout: Any) -> Tensor:
    if uses_numba(queries, keys_values) and queries.shape[2] <= MAX_NUMBA_HEAD_SIZE:
        from ctxunits.model.kernels.attention.on_cpu import cpu_attention

        return cpu_attention(queries, keys_values, *layout)
    return bucketed_attention(queries, keys_values, *layout)
