"""Segment attention as a fixed graph of CPU operators, for export. It has no backward pass.

A graph cannot hold a varying number of buckets, so it has one, or two where segments are short.
Shapes: B segments of a bucket, padded to M queries and N keys; the rest as in the entry point.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ctxunits.model.kernels.attention.padding import pad, visible_keys
from ctxunits.model.kernels.segments import lengths_of, offsets_of, read_sizes, segment_ids

# Shown lists stay under this many tokens, and are not padded to the length of a candidate pool.
LONGEST_SHORT = 48


def exportable_attention(
    queries: Tensor,
    keys_values: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    key_bias: Tensor | None,
    window: int | None,
    short: bool,
) -> Tensor:
    rows, keys, lengths = queries.shape[0], keys_values.shape[0], lengths_of(key_offsets)
    buckets = [torch.arange(lengths.shape[0])]
    if short:
        # No bucket may be empty. One that would be takes a segment of the other's again.
        first = buckets[0] == 0
        sides = lengths <= LONGEST_SHORT, lengths > LONGEST_SHORT
        buckets = [_members(side | (first & ~side.any())) for side in sides]

    # Padding reads a spare row of zeros, and writes to one that is cut off.
    queries, keys_values = F.pad(queries, (0, 0, 0, 0, 0, 1)), F.pad(keys_values, (0,) * 7 + (1,))
    bias = queries.new_zeros(()) if key_bias is None else F.pad(key_bias, (0, 1))
    outputs = torch.zeros_like(queries)
    for segments in buckets:
        query_place = pad(query_offsets, segments, _width)
        key_place = pad(key_offsets, segments, _width)
        query_rows, key_rows = query_place.or_spare(rows), key_place.or_spare(keys)
        visible = visible_keys(query_place, key_place, window)
        logits = bias if key_bias is None else bias[key_rows][:, None, None, :]
        attended = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries[query_rows].transpose(1, 2),
            keys_values[:, 0][key_rows].transpose(1, 2),
            keys_values[:, 1][key_rows].transpose(1, 2),
            attn_mask=torch.where(visible, logits, -torch.inf),
        )[0]
        outputs = outputs.index_put([query_rows], attended.transpose(1, 2))
    return outputs[:rows]


def _width(longest: Tensor) -> int:
    """The width to pad to. It is at least 2, since a graph takes a size of 1 to broadcast."""
    return read_sizes(longest.clamp(min=2), least=2)[0]


def _members(chosen: Tensor) -> Tensor:
    return segment_ids(offsets_of(chosen), *read_sizes(chosen.sum()))
