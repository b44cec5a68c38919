"""Where a batch's targets, candidates and requests lie. Shapes are as in `schemas.batch`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctxunits.model.kernels.segments import lengths_of, offsets_of, ranges, read_sizes, segment_ids
from ctxunits.schemas.batch import Batch, Lists

FEWEST_RIVALS = 0.01
"""Trained on lists of one, a network all but ignores other candidates, having never seen any."""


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


def mean_rivals(sample: Sequence[Batch[Tensor]]) -> Tensor:
    """How many other candidates a candidate's example has, on average."""
    sizes = torch.cat([lengths_of(batch.labels.offsets) for batch in sample]).double()
    return (sizes @ sizes / sizes.sum() - 1).clamp(min=FEWEST_RIVALS)


def follows_its_request(keys: Tensor) -> Tensor:
    """Whether each example is of the same request as the one before it: [E]."""
    return (keys == keys.roll(1)) & (torch.arange(keys.shape[0], device=keys.device) > 0)


def request_leaders(follows: Tensor) -> Tensor:
    """The first of each example's run of followers, whose history they all have: [E]."""
    leads = ~follows
    return segment_ids(offsets_of(leads), leads.shape[0])[leads.cumsum(0) - 1]


class Requests(NamedTuple):
    """R runs of examples, each of which shares some work."""

    leaders: Tensor  # [R]: each one's first example
    offsets: Tensor  # [R + 1]: each one's candidates
    of_candidates: Tensor  # [C]


def requests_of(batch: Batch[Tensor], follows: Tensor) -> Requests:
    """Joins each example that `follows` to the one before it. It waits for the device's count."""
    slots, bounds = offsets_of(~follows), batch.labels.offsets
    leaders = segment_ids(slots, *read_sizes(slots[-1]))
    offsets = torch.cat([bounds[leaders], bounds[-1:]])
    return Requests(leaders, offsets, segment_ids(offsets, batch.labels.exposed.shape[0]))


def even_offsets(segments: int, length: int, device: torch.device) -> Tensor:
    """The offsets of segments that all have this length."""
    return length * torch.arange(segments + 1, dtype=torch.int32, device=device)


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


def extend_runs(offsets: Tensor, segments: Tensor, rows: int, own: int, first: bool) -> Runs:
    """Lays these segments end to end, each with `own` rows of its own, first or last.

    It indexes a tensor that holds the segments' `rows` rows, and then each run's own.
    """
    starts, lengths = offsets[segments], lengths_of(offsets)[segments]
    runs = take_runs(starts - own * first, lengths + own)
    places = runs.rows - (starts - own if first else starts + lengths)[runs.run_ids]
    is_own = (places >= 0) & (places < own)
    indexes = torch.where(is_own, rows + runs.run_ids * own + places, runs.rows)
    return Runs(indexes, runs.offsets, runs.run_ids)


def ids_at(column: Tensor | Lists[Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
    """The ids that these rows hold, and the place among `rows` that each comes from."""
    if not isinstance(column, Lists):
        return column[rows], torch.arange(rows.shape[0], device=rows.device)
    runs = take_runs(column.offsets[rows], lengths_of(column.offsets)[rows])
    return column.values[runs.rows], runs.run_ids
