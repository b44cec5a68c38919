"""The specification of `segment_attention`: one segment at a time, with its logits in full."""

from itertools import pairwise

import torch
from torch import Tensor


def reference_attention(
    queries: Tensor,
    keys_values: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    key_bias: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    outputs = []
    bounds = zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    for (query_start, query_end), (key_start, key_end) in bounds:
        keys, values = keys_values[key_start:key_end].unbind(1)
        logits = torch.einsum("qhd,khd->hqk", queries[query_start:query_end], keys)
        logits = logits / queries.shape[2] ** 0.5
        if key_bias is not None:
            logits = logits + key_bias[key_start:key_end].to(logits.dtype)

        visible = torch.ones(logits.shape[1:], dtype=torch.bool, device=logits.device)
        if window is not None:
            diagonal = visible.shape[1] - visible.shape[0]
            visible = visible.tril(diagonal).triu(diagonal - window + 1)
        weights = logits.masked_fill(~visible, torch.finfo(logits.dtype).min).softmax(-1) * visible
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    return torch.cat(outputs)
