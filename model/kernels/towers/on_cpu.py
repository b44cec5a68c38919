"""`logits_by_position` as Numba kernels, which store no activation."""

from typing import Any

import torch
from numba import njit
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctxunits.model.kernels.lanes import LANES, as_arrays, load, sigmoid, spread, store, total
from ctxunits.pipelines.shards.runs import Array


class CpuLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, positions, weights)
        logits = hidden.new_empty(len(hidden), len(positions))
        _forward(*as_arrays(hidden, positions, weights, logits))
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        gradients = tuple(part.new_zeros(part.shape) for part in inputs)
        _backward(*as_arrays(*inputs, d_logits, *gradients))
        return gradients


@njit(cache=True, nogil=True)
def _forward(hidden: Array, positions: Array, weights: Array, logits: Array) -> None:
    for row in range(len(hidden)):
        for position in range(len(positions)):
            sums = spread(0)
            for column in range(0, hidden.shape[1], LANES):
                inputs = load(hidden, row, column) + load(positions, position, column)
                sums = sums + inputs * sigmoid(inputs) * load(weights, 0, column)
            logits[row, position] = total(sums)


@njit(cache=True, nogil=True)
def _backward(
    hidden: Array,
    positions: Array,
    weights: Array,
    d_logits: Array,
    d_hidden: Array,
    d_positions: Array,
    d_weights: Array,
) -> None:
    """Adds the gradients to the three arrays of zeros."""
    for row in range(len(hidden)):
        for position in range(len(positions)):
            # A loss mostly reads the logged position alone.
            d_logit = d_logits[row, position]
            if d_logit == 0:
                continue
            for column in range(0, hidden.shape[1], LANES):
                inputs = load(hidden, row, column) + load(positions, position, column)
                gates = sigmoid(inputs)
                outputs = inputs * gates
                changes = (gates + outputs * (1 - gates)) * load(weights, 0, column) * d_logit
                store(d_hidden, row, column, load(d_hidden, row, column) + changes)
                store(d_positions, position, column, load(d_positions, position, column) + changes)
                store(d_weights, 0, column, load(d_weights, 0, column) + outputs * d_logit)
