"""Finds the history units that the examples of one request have in common.

Until a unit meets its target, its tokens are the same in each page or candidate shard of the
request, so they are computed once. Shapes are as in `schemas.batch`; a prime marks the distinct.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ctxunits.model.kernels.segments import lengths_of, offsets_of, ranges, segment_ids
from ctxunits.schemas.batch import Batch


class Distinct(NamedTuple):
    units: Tensor  # [U']
    items: Tensor  # [I']
    item_offsets: Tensor  # [U' + 1]
    stand_ins: Tensor  # [U]: the distinct unit that each unit equals


def distinct_units(batch: Batch[Tensor]) -> Distinct | None:
    """None if no unit repeats. A request's examples share units where they stand side by side."""
    offsets, keys, total = (
        batch.example_offsets.long(),
        batch.request_keys,
        batch.units.ages.shape[0],
    )
    leads = (keys != keys.roll(1)) | (torch.arange(keys.shape[0], device=keys.device) == 0)
    leaders = segment_ids(offsets_of(leads), keys.shape[0])[leads.cumsum(0) - 1]

    units, examples = torch.arange(total, device=keys.device), segment_ids(offsets, total)
    is_target = units + 1 == offsets[1:][examples]
    originals = torch.where(is_target, units, units + (offsets[leaders] - offsets[:-1])[examples])
    is_distinct = originals == units

    item_offsets, slots = batch.units.item_offsets, offsets_of(is_distinct)
    sizes = lengths_of(item_offsets)
    unit_count, item_count = torch.stack([is_distinct.sum(), (sizes * is_distinct).sum()]).tolist()
    if not torch.compiler.is_exporting() and unit_count == total:
        return None
    torch._check(unit_count >= 1)
    torch._check(item_count >= 1)

    distinct = segment_ids(slots, unit_count)
    distinct_offsets = offsets_of(sizes[distinct])
    items = ranges(item_offsets[distinct], distinct_offsets, item_count)
    return Distinct(distinct, items, distinct_offsets, slots[originals])
