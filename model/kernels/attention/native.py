"""Segment attention as C++ that is compiled into a CPU bundle. It has no backward pass.

With small heads SDPA spends its time on padding and on many small calls of MKL. Shapes are as in
the entry point.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ctxunits.model.kernels.attention.bucketed import bucketed_attention

HEAD_SIZES = range(4, 33, 4)


def native_attention(
    queries: Tensor,
    keys_values: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    key_bias: Tensor | None,
) -> Tensor:
    bias = queries.new_zeros(keys_values.shape[0]) if key_bias is None else key_bias.float()
    arguments = queries, keys_values, query_offsets.int(), key_offsets.int(), bias
    outputs: Tensor = _operator(*(argument.contiguous() for argument in arguments))
    return outputs


def c_shims() -> dict[Any, list[str]]:
    """Returns the operator's code, for AOTInductor's option `custom_ops_to_c_shims`.

    That writes `extern` before what it takes for a declaration. Given the definition instead, it
    makes a bundle that needs no library of ours.
    """
    source = Path(__file__).with_suffix(".cpp").read_text()
    return {torch.ops.ctxunits.native_attention.default: [f'"C++" {{\n{source}}}']}


@torch.library.custom_op("ctxunits::native_attention", mutates_args=(), device_types="cpu")
def _operator(
    queries: Tensor, keys_values: Tensor, query_offsets: Tensor, key_offsets: Tensor, bias: Tensor
) -> Tensor:
    """This body serves a graph that is run without being compiled."""
    found = bucketed_attention(queries, keys_values, query_offsets, key_offsets, bias, None)
    return found.contiguous()


@_operator.register_fake
def _outputs_like(queries: Tensor, *_: Tensor) -> Tensor:
    return queries.new_empty(queries.shape)
