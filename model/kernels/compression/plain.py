"""The steps of compression in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ctxunits.model.kernels.segments import (
    lengths_of,
    ranges,
    segment_ids,
    segment_softmax,
    segment_sum,
)


def pool(tokens: Tensor, unit_offsets: Tensor) -> Tensor:
    sizes = lengths_of(unit_offsets)
    sums = segment_sum(tokens, segment_ids(unit_offsets, tokens.shape[0]), sizes.shape[0])
    return sums / sizes.clamp(min=1)[:, None]


def choose(
    keys: Tensor,
    probes: Tensor,
    noise: Tensor | None,
    unit_offsets: Tensor,
    example_offsets: Tensor,
    permille: int,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Each unit's log gate [U], and the units and tokens that it adds [2, 1 + U], after a zero."""
    examples, targets = segment_ids(example_offsets, keys.shape[0]), example_offsets[1:].long() - 1
    places = ((lengths_of(example_offsets) - 1) * permille + 999) // 1000
    scores = (keys.float() * probes.index_select(0, examples)).sum(1)
    scores = scores if noise is None else scores + noise

    ascending = scores.detach().nan_to_num().index_fill(0, targets, torch.inf).argsort(stable=True)
    ascending = ascending[examples[ascending].argsort(stable=True)]
    is_high = torch.arange(keys.shape[0], device=keys.device) >= (targets - places)[examples]
    stays = torch.zeros_like(examples).index_copy(0, ascending, is_high.long())
    kept = F.pad(torch.stack([stays, stays * lengths_of(unit_offsets)]), (1, 0))
    if not scores.requires_grad:
        return torch.zeros_like(scores), kept

    logits = (scores / temperature).index_fill(0, targets, -1e30)
    relaxed = places[examples] * segment_softmax(logits, examples, places.shape[0])
    return relaxed - relaxed.detach(), kept


def gather(
    tokens: Tensor, unit_offsets: Tensor, slots: Tensor, unit_count: int, token_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Packs the kept units. The slots [2, U + 1] count the units and tokens kept before each."""
    units = segment_ids(slots[0], unit_count)
    kept_offsets = torch.cat([slots[1][units], slots[1, -1:]])
    rows = ranges(unit_offsets[units], kept_offsets, token_count)
    return tokens.index_select(0, rows), kept_offsets, units
