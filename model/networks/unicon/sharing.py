"""Finds the history units that the examples of one user have in common.

Until a unit meets its target, its tokens are the same in each example that sees the same of it, so
they are computed once. Shapes are as in `schemas.batch`; a prime marks the distinct.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ctxunits.model.kernels.segments import lengths_of, offsets_of, ranges, read_sizes, segment_ids
from ctxunits.model.networks.layout import follows_its_request, request_leaders
from ctxunits.schemas.batch import Batch


class DistinctUnits(NamedTuple):
    units: Tensor  # [U']
    items: Tensor  # [I']
    item_offsets: Tensor  # [U' + 1]
    stand_ins: Tensor  # [U]: the distinct unit that each unit equals


def distinct_units(batch: Batch[Tensor]) -> DistinctUnits | None:
    """Finds the units that the batch's examples share, or None if it is plain that none are."""
    originals = batch.units.originals
    originals = _originals_within_requests(batch) if originals is None else originals
    if originals is None:
        return None
    is_distinct = originals == torch.arange(originals.shape[0], device=originals.device)
    item_offsets, slots = batch.units.item_offsets, offsets_of(is_distinct)
    sizes = lengths_of(item_offsets)
    unit_count, item_count = read_sizes(is_distinct.sum(), (sizes * is_distinct).sum())
    distinct = segment_ids(slots, unit_count)
    distinct_offsets = offsets_of(sizes[distinct])
    items = ranges(item_offsets[distinct], distinct_offsets, item_count)
    return DistinctUnits(distinct, items, distinct_offsets, slots[originals])


def _originals_within_requests(batch: Batch[Tensor]) -> Tensor | None:
    """Returns `Units.originals` as far as adjacent examples of one request tell them."""
    keys, offsets = batch.request_keys, batch.example_offsets.long()
    follows = follows_its_request(keys)
    if not torch.compiler.is_exporting() and not follows.any():
        return None
    leaders, total = request_leaders(follows), batch.units.ages.shape[0]
    units, examples = torch.arange(total, device=keys.device), segment_ids(offsets, total)
    is_target = units + 1 == offsets[1:][examples]
    return torch.where(is_target, units, units + (offsets[leaders] - offsets[:-1])[examples])
