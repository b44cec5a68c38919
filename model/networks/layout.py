"""Where a batch's targets and candidates lie. Shapes are as in `schemas.batch`."""

from torch import Tensor

from ctxunits.model.kernels.segments import ranges
from ctxunits.schemas.batch import Batch


def target_units(example_offsets: Tensor) -> Tensor:
    """Each example's target, which is its last unit: [E]."""
    return example_offsets[1:].long() - 1


def candidate_items(batch: Batch[Tensor]) -> Tensor:
    """Each candidate's row among all items: [C]."""
    starts = batch.units.item_offsets[target_units(batch.example_offsets)]
    return ranges(starts, batch.labels.offsets, batch.labels.exposed.shape[0])
