"""Self-attention within segments, by each of PyTorch's own operators.

Each takes queries [T, H, D], keys and values [T, 2, H, D], the offsets and a bound on the longest
segment, and returns [T, H, D].
"""

import torch
from torch import Tensor
from torch._inductor.choices import InductorChoices
from torch._inductor.template_heuristics.triton import FlexBwDConfig
from torch._inductor.virtualized import V
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from ctxunits.model.kernels.attention.bucketed import bucketed_attention
from ctxunits.model.kernels.segments import segment_ids


def varlen(q: Tensor, kv: Tensor, offsets: Tensor, longest: int) -> Tensor:
    return varlen_attn(q, kv[:, 0], kv[:, 1], offsets, offsets, longest, longest)


def bucketed(q: Tensor, kv: Tensor, offsets: Tensor, longest: int) -> Tensor:
    """SDPA over segments of like length, since the others have no training path on a CPU."""
    return bucketed_attention(q, kv, offsets, offsets, None, None)


class SmallTiles(InductorChoices):
    """Inductor skips mask blocks smaller than its default backward tiles, unless it has others."""

    def get_flex_attention_bwd_configs(self, *arguments):
        return [
            *super().get_flex_attention_bwd_configs(*arguments),
            FlexBwDConfig(32, 32, 32, 32, 3, 4),
        ]


V.set_choices_handler(SmallTiles())


def flex(q: Tensor, kv: Tensor, offsets: Tensor, longest: int, block: int) -> Tensor:
    """FlexAttention. It is fast only under `torch.compile`."""
    k, v = kv.permute(1, 2, 0, 3)[:, None]
    tiles = ("BLOCK_M", "BLOCK_N", "BLOCK_N1", "BLOCK_M2")
    options = dict.fromkeys(tiles, block) | dict(
        BLOCK_M1=32, BLOCK_N2=32, num_warps=block // 16, num_stages=3
    )
    attended = flex_attention(
        q.transpose(0, 1)[None],
        k,
        v,
        block_mask=_block_mask(offsets, q.shape[0], block),
        kernel_options=options if block < 128 else {"FORCE_USE_FLEX_ATTENTION": True},
    )
    return attended[0].transpose(0, 1)


def _block_mask(offsets: Tensor, tokens: int, block: int) -> BlockMask:
    """Read off the offsets, which is far cheaper than `create_block_mask`'s test of every pair."""
    segments = segment_ids(offsets, tokens)
    blocks = torch.arange((tokens + block - 1) // block, device=offsets.device)
    first = segments[blocks * block]
    last = segments[(blocks * block + block - 1).clamp(max=tokens - 1)]
    start, end = offsets[first], offsets[last + 1]
    low, high = start // block, (end + block - 1) // block

    # Two blocks that lie wholly in one segment need no mask.
    inner = (start + block - 1) // block
    whole = (first == last) & (blocks * block + block <= end)
    full = torch.where(whole, end // block - inner, 0)
    partial_blocks = low[:, None] + blocks
    partial_blocks += full[:, None] * (partial_blocks >= inner[:, None])
    lists = [
        part.clamp(max=blocks.shape[0] - is_index).int()[None, None]
        for is_index, part in [
            (0, high - low - full),
            (1, partial_blocks),
            (0, full),
            (1, inner[:, None] + blocks),
        ]
    ]

    def same_segment(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return segments[query] == segments[key]

    # The mask is symmetric, so the same lists serve queries and keys.
    return BlockMask((tokens, tokens), *lists, *lists, (block, block), same_segment)


# Lambdas, since the compiler would take a partial's block size for a dynamic size.
OPERATORS = {
    "varlen": varlen,
    "flex 128": lambda *inputs: flex(*inputs, block=128),
    "flex 64": lambda *inputs: flex(*inputs, block=64),
    "flex 32": lambda *inputs: flex(*inputs, block=32),
    "bucketed": bucketed,
}
