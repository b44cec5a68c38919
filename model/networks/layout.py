"""Where a batch's targets, candidates and requests lie. Shapes are as in `schemas.batch`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ctxunits.model.kernels.segments import lengths_of, offsets_of, ranges, read_sizes, segment_ids
from ctxunits.schemas.batch import Batch, Lists


def target_units(example_offsets: Tensor) -> Tensor:
    """Each example's target, which is its last unit: [E]."""
    return example_offsets[1:].long() - 1


def candidate_items(batch: Batch[Tensor]) -> Tensor:
    """Each candidate's row among all items: [C]."""
    starts = batch.units.item_offsets[target_units(batch.example_offsets)]
    return ranges(starts, batch.labels.offsets, batch.labels.exposed.shape[0])


def candidate_examples(batch: Batch[Tensor]) -> Tensor:
    """Each candidate's example: [C]."""
    return segment_ids(batch.labels.offsets, batch.labels.exposed.shape[0])


def follows_its_request(keys: Tensor) -> Tensor:
    """Whether each example is of the same request as the one before it: [E]."""
    return (keys == keys.roll(1)) & (torch.arange(keys.shape[0], device=keys.device) > 0)


def request_leaders(follows: Tensor) -> Tensor:
    """The first of each example's run of followers, whose history they all have: [E]."""
    leads = ~follows
    return segment_ids(offsets_of(leads), leads.shape[0])[leads.cumsum(0) - 1]


class Runs(NamedTuple):
    """S runs of another tensor's rows, end to end. They may overlap."""

    rows: Tensor  # [N]
    offsets: Tensor  # [S + 1]
    run_ids: Tensor  # [N]: each row's run


def take_runs(starts: Tensor, lengths: Tensor) -> Runs:
    """Lays runs with these starts and lengths end to end. It waits for the device's total."""
    offsets = offsets_of(lengths)
    (total,) = read_sizes(offsets[-1], least=0)
    run_ids = segment_ids(offsets, total)
    rows = torch.arange(total, device=offsets.device) + (starts - offsets[:-1])[run_ids]
    return Runs(rows, offsets, run_ids)


def ids_at(column: Tensor | Lists[Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
    """The ids that these rows hold, and the place among `rows` that each comes from."""
    if not isinstance(column, Lists):
        return column[rows], torch.arange(rows.shape[0], device=rows.device)
    runs = take_runs(column.offsets[rows], lengths_of(column.offsets)[rows])
    return column.values[runs.rows], runs.run_ids
