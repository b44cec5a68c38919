"""Sorts a batch's history into the kinds of item that a candidate is compared with.

Shapes: K kinds; the rest as in `schemas.batch`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ctxunits.model.kernels.segments import running_counts, segment_ids, segment_sum
from ctxunits.model.networks.layout import target_units
from ctxunits.schemas.batch import Batch


class Past(NamedTuple):
    """Which of N items or units are of each kind in their example's history. No target's is."""

    examples: Tensor  # [N]
    kinds: Tensor  # bool [N, K]

    def totals(self, examples: int) -> Tensor:
        """Each example's number of each kind: [E, K]."""
        return segment_sum(self.kinds, self.examples, examples)


def kinds_of_item(actions: int) -> int:
    return 1 + 2 * actions


def past_items(batch: Batch[Tensor], actions: int) -> Past:
    """Whether each item is in history, got each action, and was in the last unit to get it."""
    offsets, past = batch.units.item_offsets, past_units(batch)
    units = segment_ids(offsets, batch.items.feedback.shape[0])
    examples, in_history = past.examples[units], past.kinds[units]
    bits = batch.items.feedback[:, None] >> torch.arange(actions, device=units.device)
    acted = in_history & (bits & 1).bool()
    so_far = running_counts(acted)
    target_starts = offsets[target_units(batch.example_offsets)[examples]]
    is_latest = acted & (so_far[offsets[units + 1]] == so_far[target_starts])
    return Past(examples, torch.cat([in_history, acted, is_latest], dim=1))


def past_units(batch: Batch[Tensor]) -> Past:
    """Whether each unit is in history, which is the one kind."""
    units = torch.arange(batch.units.ages.shape[0], device=batch.units.ages.device)
    examples = segment_ids(batch.example_offsets, units.shape[0])
    return Past(examples, (units != target_units(batch.example_offsets)[examples])[:, None])


def past_units_among(batch: Batch[Tensor], chosen: Tensor) -> Past:
    """Whether each unit is a chosen one of history, and whether it is the last such."""
    examples, in_history = past_units(batch)
    counted = in_history[:, 0] & chosen
    so_far = counted.cumsum(0)
    is_latest = counted & (so_far == so_far[target_units(batch.example_offsets)[examples]])
    return Past(examples, torch.stack([counted, is_latest], dim=1))
