"""Segment attention in plain PyTorch: segments of like length go through SDPA together.

Shapes: B segments of a bucket, padded to M queries and N keys; the rest as in the entry point.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ctxunits.model.kernels.attention.padding import Padded, pad, visible_keys
from ctxunits.model.kernels.segments import lengths_of

# Lengths within a bucket differ by less than this factor, which bounds the padding.
BUCKET_GROWTH = 1.3
# Up to this length a segment costs mostly overhead, so fewer buckets are worth more padding.
SHORTEST_BUCKET = 4


def bucketed_attention(
    queries: Tensor,
    keys_values: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    key_bias: Tensor | None,
    window: int | None,
) -> Tensor:
    head_size = queries.shape[2]
    if key_bias is not None:
        queries, keys_values = _with_bias_channel(queries, keys_values, key_bias)

    buckets = _buckets(lengths_of(query_offsets), lengths_of(key_offsets))
    if not buckets:  # No query has a key: zeros, still tied to the inputs for the backward pass.
        return 0 * (queries + keys_values.sum((0, 1)))[..., :head_size]
    query_places = [pad(query_offsets, segments) for segments in buckets]
    key_places = [pad(key_offsets, segments) for segments in buckets]

    outputs = []
    for bucket_queries, bucket_keys_values, query_place, key_place in zip(
        _gather(queries, query_places),
        _gather(keys_values, key_places),
        query_places,
        key_places,
        strict=True,
    ):
        keys, values = bucket_keys_values.permute(2, 0, 3, 1, 4)
        attended = _attend(
            bucket_queries.transpose(1, 2), keys, values, head_size, query_place, key_place, window
        )
        outputs.append(attended.transpose(1, 2)[..., :head_size].flatten(0, 1))
    return _unpad(outputs, query_places, queries.shape[0])


def _with_bias_channel(queries: Tensor, keys_values: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Moves the bias into the dot product: SDPA's fast paths give a mask no gradient."""
    spare = 8 if queries.is_cuda else 1  # CUDA's kernels take head sizes in steps of 8.
    channels = bias.to(keys_values.dtype) * (queries.shape[2] ** 0.5 / spare)
    channels = channels[:, None, None, None].expand(*keys_values.shape[:3], spare)
    return F.pad(queries, (0, spare), value=1), torch.cat([keys_values, channels], dim=3)


def _buckets(query_lengths: Tensor, key_lengths: Tensor) -> list[Tensor]:
    """The segments of each bucket, leaving out those with no query or no key."""

    def grade(lengths: Tensor, growth: float) -> Tensor:
        return (lengths.clamp(min=SHORTEST_BUCKET).log() / math.log(growth)).long()

    segments = ((query_lengths > 0) & (key_lengths > 0)).nonzero().squeeze(1)
    grades = grade(key_lengths, BUCKET_GROWTH) * 64 + grade(query_lengths, BUCKET_GROWTH**2)
    grades, order = grades[segments].sort(stable=True)
    sizes = grades.unique_consecutive(return_counts=True)[1].tolist()
    return list(segments[order].split(sizes)) if sizes else []


def _gather(packed: Tensor, places: list[Padded]) -> list[Tensor]:
    """Each bucket's padded rows, from one gather, so the backward pass fills only one gradient."""
    gathered = packed.index_select(0, torch.cat([place.rows.flatten() for place in places]))
    parts = gathered.split([place.rows.numel() for place in places])
    return [part.unflatten(0, place.rows.shape) for part, place in zip(parts, places, strict=True)]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, size: int, queries: Padded, keys: Padded, window: int | None
) -> Tensor:
    visible = visible_keys(queries, keys, window)
    if window is None:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=size**-0.5)

    # cuDNN does not give zeros for a query that sees nothing.
    sighted = visible.any(3, keepdim=True)
    return F.scaled_dot_product_attention(q, k, v, visible | ~sighted, scale=size**-0.5) * sighted


def _unpad(outputs: list[Tensor], places: list[Padded], rows: int) -> Tensor:
    """Packs the buckets' outputs again. Padding goes to a spare row, which is cut off."""
    targets = [place.or_spare(rows).flatten() for place in places]
    padded = torch.cat(outputs)
    packed = padded.new_zeros(rows + 1, *padded.shape[1:])
    return packed.index_copy_(0, torch.cat(targets), padded)[:rows]
