"""The dense MoE as Numba kernels, for narrow tokens on a CPU.

A few tokens go through a few hidden units at a time, so the wide activations never leave the first
cache. Nothing wide is kept for the backward pass, which computes them again. Shapes: S slices of
L hidden units, one for each lane; the rest as in the entry point.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctxunits.model.kernels.lanes import LANES, as_arrays, load, product, sigmoid, store, total
from ctxunits.pipelines.shards.runs import Array

_TOKENS_AT_ONCE = 32


def cpu_experts(tokens: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The sum of the experts' outputs [T, d], under each token's weights [T, X]."""
    width = tokens.shape[1]
    gate_up = gate_up.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(1, 2)  # [S, 2 * L, d]
    mixed: Tensor = _Experts.apply(tokens, weights, gate_up, down.T.reshape(-1, LANES, width))
    return mixed


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        tokens, weights, gate_up, down = inputs
        outputs = tokens.new_empty(tokens.shape)
        _forward(*as_arrays(tokens, weights, gate_up.mT, down, outputs))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, ...]:
        tokens, weights, gate_up, down = inputs = ctx.saved_tensors
        gradients = tuple(part.new_zeros(part.shape) for part in inputs)
        _backward(*as_arrays(tokens, weights, gate_up, gate_up.mT, down.mT, d_outputs, *gradients))
        return gradients


@njit(cache=True, nogil=True)
def _forward(tokens: Array, weights: Array, gate_up_t: Array, down: Array, outputs: Array) -> None:
    slices_each = len(down) // weights.shape[1]
    hidden = np.empty((_TOKENS_AT_ONCE, 2 * LANES), np.float32)
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        rows = tokens[start : start + _TOKENS_AT_ONCE]
        for part in range(len(down)):
            product(rows, gate_up_t[part], hidden, False)
            shares = weights[start:, part // slices_each]
            for row in range(len(rows)):
                gates, ups = load(hidden, row, 0), load(hidden, row, LANES)
                store(hidden, row, 0, gates * ups * shares[row] * sigmoid(gates))
            product(hidden[: len(rows), :LANES], down[part], outputs[start:], part > 0)


@njit(cache=True, nogil=True)
def _backward(
    tokens: Array,
    weights: Array,
    gate_up: Array,
    gate_up_t: Array,
    down_t: Array,
    d_outputs: Array,
    d_tokens: Array,
    d_weights: Array,
    d_gate_up: Array,
    d_down: Array,
) -> None:
    """Adds the gradients to the four arrays of zeros."""
    slices_each = len(down_t) // weights.shape[1]
    # Each is overwritten in turn: the first by its gradient, and the second by what it is one of.
    hidden = np.empty((_TOKENS_AT_ONCE, 2 * LANES), np.float32)
    activations = np.empty((_TOKENS_AT_ONCE, LANES), np.float32)
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        stop = start + _TOKENS_AT_ONCE
        rows, d_rows = tokens[start:stop], d_outputs[start:stop]
        for part in range(len(down_t)):
            product(rows, gate_up_t[part], hidden, False)
            product(d_rows, down_t[part], activations, False)
            expert = part // slices_each
            shares, d_shares = weights[start:, expert], d_weights[start:, expert]
            for row in range(len(rows)):
                gates, ups = load(hidden, row, 0), load(hidden, row, LANES)
                sigmoids, d_activations = sigmoid(gates), load(activations, row, 0)
                opened = gates * sigmoids
                d_shares[row] += total(d_activations * opened * ups)
                d_activations = d_activations * shares[row]
                slopes = sigmoids + opened * (1 - sigmoids)
                store(hidden, row, 0, d_activations * ups * slopes)
                store(hidden, row, LANES, d_activations * opened)
                store(activations, row, 0, opened * ups * shares[row])
            product(activations[: len(rows)].T, d_rows, d_down[part], True)
            product(hidden[: len(rows)].T, rows, d_gate_up[part], True)
            product(hidden[: len(rows)], gate_up[part], d_tokens[start:], True)
