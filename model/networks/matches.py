"""Tells a network which of a candidate's values are also in its request, or in its history.

That two ids are equal is plain from their hashes, but from their embeddings it must be learned id
by id, and never is for rare ones. Shapes: F categorical item features, K kinds of history item,
N members of lists, W columns; the rest as in `schemas.batch`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels.segments import lengths_of, segment_ids, segment_sum
from ctxunits.model.networks.layout import (
    candidate_examples,
    candidate_items,
    take_runs,
    target_units,
)
from ctxunits.schemas.batch import Batch, Lists
from ctxunits.schemas.derived import CLOCK
from ctxunits.schemas.features import DOMAIN, ID_KINDS, MISSING_ID, FeatureSchema

Column = Tensor | Lists[Tensor]

LEAST_DEVIATION = 0.1
"""A rare match starts no louder than one in a hundred would."""


class MatchEmbedding(nn.Module):
    """Embeds each candidate's matches as one more field: [C, e]. It reads no other candidate."""

    mean: Tensor  # [W]

    def __init__(self, schema: FeatureSchema, size: int) -> None:
        super().__init__()
        known = [f for f in schema.features if not (f.outcome or f.candidates_only)]
        of_item = [f for f in known if f.scope == "item"]
        of_request = [f for f in known if f.scope != "item" and f not in (DOMAIN, *CLOCK)]
        self.categories = [f.name for f in of_item if f.kind == "categorical"]
        self.item_ids = [f.name for f in of_item if f.kind in ID_KINDS]
        self.request_ids = [f.name for f in of_request if f.kind in ID_KINDS]
        self.vector_pairs = [
            (asked.name, own.name)
            for asked in of_request
            for own in of_item
            if asked.kind == own.kind == "vector" and asked.width == own.width
        ]
        self.actions = len(schema.actions)
        per_item_feature = len(self.request_ids) + sum(
            f.kind in ("ids", "text") for f in of_request
        )
        width = (
            len(self.categories) * (1 + 2 * self.actions)
            + len(self.item_ids) * per_item_feature
            + len(self.vector_pairs)
        )
        self.register_buffer("mean", torch.zeros(width))
        self.projection = nn.Linear(width, size, bias=False)

    def forward(self, batch: Batch[Tensor]) -> Tensor:
        vectors: Tensor = self.projection(self.columns(batch).to(self.mean.dtype) - self.mean)
        return vectors

    def fit(self, sample: Sequence[Batch[Tensor]]) -> None:
        """Starts the columns that vary at one strength, however many others never match."""
        deviation, mean = torch.std_mean(
            torch.cat(list(map(self.columns, sample))), 0, correction=0
        )
        varies = deviation > 0
        strength = varies * (len(mean) / varies.sum().clamp(min=1)).sqrt()
        self.projection.weight.mul_(strength / deviation.clamp(min=LEAST_DEVIATION))
        self.mean.copy_(mean)

    def columns(self, batch: Batch[Tensor]) -> Tensor:
        """All matches of each candidate: [C, W]."""
        items: dict[str, Any] = batch.items.features
        units: dict[str, Any] = batch.units.features
        rows, examples = candidate_items(batch), candidate_examples(batch)
        targets = target_units(batch.example_offsets)[examples]
        categories = torch.stack([items[name] for name in self.categories])
        columns = [_in_history(batch, categories, rows, examples, self.actions)]
        if self.request_ids:
            asked = [units[name] for name in self.request_ids]
            columns += [_in_request(asked, targets, items[name], rows) for name in self.item_ids]
        for asked_name, own_name in self.vector_pairs:
            pair = units[asked_name][targets].nan_to_num(), items[own_name][rows].nan_to_num()
            columns.append(F.cosine_similarity(*pair).nan_to_num()[:, None])
        return torch.cat(columns, dim=1)


def _in_history(
    batch: Batch[Tensor], categories: Tensor, rows: Tensor, examples: Tensor, actions: int
) -> Tensor:
    """The share of each kind of history item that has each of a candidate's values: [C, F * K]."""
    units = segment_ids(batch.units.item_offsets, categories.shape[1])
    owners = segment_ids(batch.example_offsets, batch.units.ages.shape[0])[units]
    kinds = _kinds_of_item(batch, units, owners, actions)
    totals = segment_sum(kinds, owners, batch.request_keys.shape[0])[examples]

    # Once sorted, an example's items with one value lie together, and a running count tallies them.
    keys = categories ^ owners
    ordered, order = keys.sort(dim=1)
    so_far = F.pad(kinds[order].cumsum(1, dtype=torch.int32), (0, 0, 1, 0))
    features = torch.arange(categories.shape[0], device=rows.device)[:, None]
    first, end = _equal_range(ordered, keys[:, rows])
    counts = so_far[features, end] - so_far[features, first]
    counts = counts * (categories[:, rows] != MISSING_ID)[:, :, None]
    return (counts / totals.clamp(min=1)).transpose(0, 1).flatten(1)


def _kinds_of_item(batch: Batch[Tensor], units: Tensor, owners: Tensor, actions: int) -> Tensor:
    """Whether each item is in history, got each action, and was the last to get it: [I, K]."""
    offsets, targets = batch.units.item_offsets, target_units(batch.example_offsets)[owners]
    in_history = (units != targets)[:, None]
    bits = batch.items.feedback[:, None] >> torch.arange(actions, device=units.device)
    acted = in_history & (bits & 1).bool()
    so_far = F.pad(acted.cumsum(0), (0, 0, 1, 0))
    is_latest = acted & (so_far[offsets[units + 1]] == so_far[offsets[targets]])
    return torch.cat([in_history, acted, is_latest], dim=1)


def _in_request(asked: Sequence[Column], targets: Tensor, own: Column, rows: Tensor) -> Tensor:
    """How many ids of one item feature are in each of the request's features: [C, ·].

    A list, such as a query's words, also gives the share of its own ids that the item has.
    """
    if isinstance(own, Lists):
        runs = take_runs(own.offsets[rows], lengths_of(own.offsets)[rows])
        ids, candidates = own.values[runs.rows], runs.run_ids
    else:
        ids, candidates = own[rows], torch.arange(rows.shape[0], device=rows.device)
    units = targets[candidates]
    found = torch.stack([_holds(column, units, ids) for column in asked], dim=1)
    counts = segment_sum(found & (ids != MISSING_ID)[:, None], candidates, rows.shape[0])
    shares = [
        (counts[:, [index]] / lengths_of(column.offsets)[targets, None].clamp(min=1)).clamp(max=1)
        for index, column in enumerate(asked)
        if isinstance(column, Lists)
    ]
    return torch.cat([counts.log1p(), *shares], dim=1)


def _holds(column: Column, units: Tensor, ids: Tensor) -> Tensor:
    """Whether each of these units has the id beside it in this feature: [N]."""
    if not isinstance(column, Lists):
        return column[units] == ids
    keys = column.values ^ segment_ids(column.offsets, column.values.shape[0])
    first, end = _equal_range(keys.sort().values, ids ^ units)
    return end > first


def _equal_range(ordered: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where each key's run begins and ends among the sorted keys."""
    return torch.searchsorted(ordered, keys), torch.searchsorted(ordered, keys, right=True)
