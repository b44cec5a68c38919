"""The steps of `compress` in plain PyTorch. `examples` [U] is the example of each unit."""

import torch
from torch import Tensor

from ctxunits.model.kernels.segments import lengths_of, ranges, segment_ids, segment_mean


def score(
    keys: Tensor, probes: Tensor, unit_offsets: Tensor, example_offsets: Tensor, examples: Tensor
) -> Tensor:
    scores = (segment_mean(keys, unit_offsets) * probes.index_select(0, examples)).sum(1)
    return scores.index_fill(0, example_offsets[1:].long() - 1, 0)


def select(scores: Tensor, example_offsets: Tensor, examples: Tensor, permille: int) -> Tensor:
    """1 for each unit that stays, else 0."""
    scores = scores.index_fill(0, example_offsets[1:].long() - 1, torch.inf)
    ascending = scores.argsort(stable=True)
    ascending = ascending[examples[ascending].argsort(stable=True)]
    places = ((lengths_of(example_offsets) - 1) * permille + 999) // 1000 + 1
    positions = torch.arange(scores.shape[0], device=scores.device)
    stays = positions >= (example_offsets[1:] - places)[examples]
    return torch.zeros_like(examples).index_copy(0, ascending, stays.long())


def gather(
    tokens: Tensor,
    unit_offsets: Tensor,
    unit_slots: Tensor,
    token_slots: Tensor,
    unit_count: int,
    token_count: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The slots [U + 1] count the units and tokens kept before each unit."""
    units = segment_ids(unit_slots, unit_count)
    kept_offsets = torch.cat([token_slots[units], token_slots[-1:]])
    rows = ranges(unit_offsets[units], kept_offsets, token_count)
    return tokens.index_select(0, rows), kept_offsets, units
