"""Segment attention as Numba kernels, for the small heads on which SDPA is slow on a CPU.

Each lane holds one query, so a softmax over keys needs no sum across lanes. The logits of a few
keys at a time stay in the first cache, and the backward pass computes them again. Shapes are as
in the entry point. A name that ends in `_t` has a column for each lane's query.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ctxunits.model.kernels.lanes import (
    LANES,
    as_arrays,
    exp,
    if_less,
    load,
    product,
    spread,
    store,
    total,
)
from ctxunits.pipelines.shards.runs import Array

_KEYS_AT_ONCE = 64
_FAR = 1e30
_LANE_NUMBERS = np.arange(LANES, dtype=np.float32)[None]


def cpu_attention(
    queries: Tensor,
    keys_values: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    key_bias: Tensor | None,
    window: int | None,
) -> Tensor:
    size = queries.shape[2]
    if spare := -size % LANES:
        queries, keys_values = F.pad(queries, (0, spare)), F.pad(keys_values, (0, spare))
    bias = queries.new_zeros(keys_values.shape[0]) if key_bias is None else key_bias.float()
    offsets = [part.numpy().astype(np.int64) for part in (query_offsets, key_offsets)]
    for bounds, rows in zip(offsets, (len(queries), len(keys_values)), strict=True):
        # The kernels check no index, so a wrong offset would corrupt memory.
        if (np.diff(bounds, prepend=0, append=rows) < 0).any():
            raise ValueError(f"offsets must ascend from 0 or more to at most {rows}")
    if bias.shape != keys_values.shape[:1]:
        raise ValueError(f"expected key_bias [{len(keys_values)}], got {tuple(bias.shape)}")
    tiles = _tiles(*offsets, window or 0)
    outputs: Tensor = _Attention.apply(queries, keys_values, bias, tiles, window or 0, size**-0.5)
    return outputs[..., :size].contiguous() if spare else outputs


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys_values: Tensor, bias: Tensor, *layout: Any
    ) -> Tensor:
        inputs = [part.contiguous() for part in (queries, keys_values, bias)]
        outputs = torch.zeros_like(inputs[0])
        softmaxes = queries.new_empty(len(layout[0]), queries.shape[1], 2, LANES)
        _forward(*as_arrays(*inputs, outputs, softmaxes), *layout)
        ctx.save_for_backward(*inputs, outputs, softmaxes)
        ctx.layout = layout
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = [torch.zeros_like(part) for part in saved[:3]]
        _backward(*as_arrays(*saved, d_outputs, *gradients), *ctx.layout)
        return *gradients, None, None, None


@njit(cache=True, nogil=True)
def _tiles(query_offsets: Array, key_offsets: Array, window: int) -> Array:
    """Cuts segments into tiles of queries that have keys to see.

    A tile's row holds the range of its queries, that of its keys, and its first query's own key.
    """
    tiles, count = np.empty((query_offsets[-1] // LANES + len(query_offsets), 5), np.int64), 0
    for segment in range(len(query_offsets) - 1):
        end = query_offsets[segment + 1]
        for start in range(query_offsets[segment], end, LANES):
            low, high = key_offsets[segment], key_offsets[segment + 1]
            stop, own = min(start + LANES, end), high - (end - start)
            if window:
                low, high = max(low, own - window + 1), own + stop - start
            for place, value in enumerate((start, stop, low, high, own)):
                tiles[count, place] = value
            count += low < high
    return tiles[:count]


@njit(cache=True, nogil=True)
def _transpose(rows: Array, scale: float, rows_t: Array) -> None:
    """Gives each row a lane, scaled, and fills the other lanes with zeros."""
    for column in range(len(rows_t)):
        store(rows_t, column, 0, spread(0))
    for lane in range(len(rows)):
        for column in range(len(rows_t)):
            rows_t[column, lane] = np.float32(scale) * rows[lane, column]


@njit(cache=True, nogil=True)
def _logits(
    keys: Array, queries_t: Array, bias: Array, lead: int, window: int, logits: Array
) -> None:
    """Fills the logits of these keys, the first of which is `lead` after the first query's own."""
    product(keys, queries_t, logits, False)
    for key in range(len(keys)):
        biased = load(logits, key, 0) + bias[key]
        if window:
            lags = load(_LANE_NUMBERS, 0, 0) - (lead + key)
            biased = if_less(lags, 0, -np.inf, if_less(lags, window, biased, -np.inf))
        store(logits, key, 0, biased)


@njit(cache=True, nogil=True)
def _forward(
    queries: Array,
    keys_values: Array,
    bias: Array,
    outputs: Array,
    softmaxes: Array,
    tiles: Array,
    window: int,
    scale: float,
) -> None:
    """Fills `outputs`, and `softmaxes` with each query's largest logit and 1 over its sum."""
    _, heads, size = queries.shape
    queries_t, outputs_t = np.empty((size, LANES), np.float32), np.empty((size, LANES), np.float32)
    weights = np.empty((_KEYS_AT_ONCE, LANES), np.float32)
    for head in range(heads):
        for tile in range(len(tiles)):
            start, stop, low, high, own = tiles[tile]
            _transpose(queries[start:stop, head], scale, queries_t)
            peaks, sums = spread(-_FAR), spread(0)
            for first in range(low, high, _KEYS_AT_ONCE):
                count = min(_KEYS_AT_ONCE, high - first)
                block = keys_values[first : first + count]
                _logits(block[:, 0, head], queries_t, bias[first:], first - own, window, weights)
                earlier = peaks
                for key in range(count):
                    peaks = if_less(load(weights, key, 0), peaks, peaks, load(weights, key, 0))
                shrink = exp(earlier - peaks)
                sums = sums * shrink
                for key in range(count):
                    store(weights, key, 0, exp(load(weights, key, 0) - peaks))
                    sums = sums + load(weights, key, 0)
                for column in range(size if first > low else 0):
                    store(outputs_t, column, 0, load(outputs_t, column, 0) * shrink)
                product(block[:, 1, head].T, weights, outputs_t, first > low)

            softmax = softmaxes[tile, head]
            is_query = if_less(load(_LANE_NUMBERS, 0, 0), stop - start, 1, 0)
            store(softmax, 0, 0, peaks)
            store(softmax, 1, 0, if_less(sums, 0.5, 0, is_query / sums))
            rows = outputs[start:stop, head]
            for lane in range(len(rows)):
                for column in range(size):
                    rows[lane, column] = outputs_t[column, lane] * softmax[1, lane]


@njit(cache=True, nogil=True)
def _backward(
    queries: Array,
    keys_values: Array,
    bias: Array,
    outputs: Array,
    softmaxes: Array,
    d_outputs: Array,
    d_queries: Array,
    d_keys_values: Array,
    d_bias: Array,
    tiles: Array,
    window: int,
    scale: float,
) -> None:
    """Adds the gradients to the three arrays of zeros."""
    _, heads, size = queries.shape
    queries_t = np.empty((size, LANES), np.float32)
    d_outputs_t, means = np.empty_like(queries_t), np.zeros((1, LANES), np.float32)
    weights = np.empty((_KEYS_AT_ONCE, LANES), np.float32)
    d_logits = np.empty_like(weights)
    for head in range(heads):
        for tile in range(len(tiles)):
            start, stop, low, high, own = tiles[tile]
            rows, d_rows = queries[start:stop, head], d_outputs[start:stop, head]
            _transpose(rows, scale, queries_t)
            _transpose(d_rows, 1.0, d_outputs_t)
            # Under each query's weights, this is the mean of their gradients.
            for lane in range(len(rows)):
                means[0, lane] = 0
                for column in range(0, size, LANES):
                    output = load(outputs[:, head], start + lane, column)
                    means[0, lane] += total(load(d_rows, lane, column) * output)

            peaks, inverses = load(softmaxes[tile, head], 0, 0), load(softmaxes[tile, head], 1, 0)
            for first in range(low, high, _KEYS_AT_ONCE):
                count = min(_KEYS_AT_ONCE, high - first)
                block, d_block = keys_values[first : first + count], d_keys_values[first:]
                _logits(block[:, 0, head], queries_t, bias[first:], first - own, window, weights)
                product(block[:, 1, head], d_outputs_t, d_logits, False)
                for key in range(count):
                    shares = exp(load(weights, key, 0) - peaks) * inverses
                    changes = shares * (load(d_logits, key, 0) - load(means, 0, 0))
                    store(weights, key, 0, shares)
                    store(d_logits, key, 0, changes * scale)
                    d_bias[first + key] += total(changes)
                used = d_logits[:count, : len(rows)]
                product(used.T, block[:, 0, head], d_queries[start:stop, head], True)
                product(used, rows, d_block[:, 0, head], True)
                product(weights[:count, : len(rows)], d_rows, d_block[:, 1, head], True)
