"""Tells a network which of a candidate's values are also in its request, or in its history.

That two ids are equal is plain from their hashes, but from their embeddings it must be learned id
by id, and never is for rare ones. Shapes: F features, K kinds of history item or unit, N and M ids,
W columns; the rest as in `schemas.batch`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels.segments import equal_range, lengths_of, segment_ids, segment_sum
from ctxunits.model.kernels.tallies import tally
from ctxunits.model.networks.history import (
    Past,
    kinds_of_item,
    past_items,
    past_units_among,
)
from ctxunits.model.networks.layout import candidate_examples, candidate_items, ids_at, target_units
from ctxunits.schemas.batch import Batch, Lists
from ctxunits.schemas.derived import CLOCK
from ctxunits.schemas.features import DOMAIN, ID_KINDS, MISSING_ID, FeatureSchema

Column = Tensor | Lists[Tensor]
OwnIds = tuple[Tensor, Tensor]
"""The ids that candidates hold in one feature, and the candidate that holds each."""

LEAST_DEVIATION = 0.1
"""A rare match starts no louder than one in a hundred would."""


class MatchEmbedding(nn.Module):
    """Embeds each candidate's matches as one more field: [C, e]. It reads no other candidate.

    With `wide`, it also looks into the lists of history's items, and into history's requests.
    """

    mean: Tensor  # [W]

    def __init__(self, schema: FeatureSchema, size: int, wide: bool) -> None:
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
        self.item_lists = [name for name in self.item_ids if wide and name not in self.categories]
        self.past_requests = [
            f.name for f in of_request if wide and f.scope == "context" and f.kind in ID_KINDS
        ]
        self.actions = len(schema.actions)
        per_item_feature = len(self.request_ids) + sum(
            f.kind in ("ids", "text") for f in of_request
        )
        width = (
            (len(self.categories) + len(self.item_lists)) * kinds_of_item(self.actions)
            + len(self.item_ids) * (per_item_feature + 2 * len(self.past_requests))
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
        past = past_items(batch, self.actions)
        totals = past.totals(batch.request_keys.shape[0])[examples].clamp(min=1)
        categories = torch.stack([items[name] for name in self.categories])
        counts = _tally(categories, past, categories[:, rows], examples)
        columns = [(counts / totals).transpose(0, 1).flatten(1)]
        own = {
            name: ids_at(items[name], rows)
            for name in (self.item_ids if self.request_ids else self.item_lists)
        }
        if self.request_ids:
            asked = [units[name] for name in self.request_ids]
            columns += [_in_request(asked, targets, *ids) for ids in own.values()]
        for asked_name, own_name in self.vector_pairs:
            pair = units[asked_name][targets].nan_to_num(), items[own_name][rows].nan_to_num()
            columns.append(F.cosine_similarity(*pair).nan_to_num()[:, None])
        for name in self.item_lists:
            columns.append(_in_past(items[name], past, [own[name]], examples)[:, 0] / totals)
        for name in self.past_requests:
            columns.append(_in_past_requests(batch, units[name], list(own.values()), examples))
        return torch.cat(columns, dim=1)


def _in_past_requests(
    batch: Batch[Tensor], column: Column, own: Sequence[OwnIds], examples: Tensor
) -> Tensor:
    """Each item feature's ids in one feature of earlier requests, and of the last to have it."""
    has_it = lengths_of(column.offsets) > 0 if isinstance(column, Lists) else column != MISSING_ID
    past = past_units_among(batch, has_it)
    totals = past.totals(batch.request_keys.shape[0])[examples, None].clamp(min=1)
    return (_in_past(column, past, own, examples) / totals).flatten(1)


def _in_past(column: Column, past: Past, own: Sequence[OwnIds], examples: Tensor) -> Tensor:
    """How often a column of history holds the ids of each of a candidate's features: [C, ·, K]."""
    if isinstance(column, Lists):
        holders = segment_ids(column.offsets, column.values.shape[0])
        column, past = column.values, Past(past.examples[holders], past.kinds[holders])
    ids, candidates = map(torch.cat, zip(*own, strict=True))
    slots = torch.cat([places * len(own) + index for index, (_, places) in enumerate(own)])
    counts = _tally(column[None], past, ids[None], examples[candidates])[0]
    sums = segment_sum(counts, slots, examples.shape[0] * len(own))
    return torch.unflatten(sums, 0, (-1, len(own)))


def _tally(ids: Tensor, past: Past, asked: Tensor, examples: Tensor) -> Tensor:
    """Counts the ids [F, N] of each kind that equal those asked [F, M] in their examples."""
    counts = tally(ids ^ past.examples, past.kinds, asked ^ examples)
    return counts * (asked != MISSING_ID)[:, :, None]


def _in_request(
    asked: Sequence[Column], targets: Tensor, ids: Tensor, candidates: Tensor
) -> Tensor:
    """How many ids of one item feature are in each of the request's features: [C, ·].

    A list, such as a query's words, also gives the share of its own ids that the item has.
    """
    units = targets[candidates]
    found = torch.stack([_holds(column, units, ids) for column in asked], dim=1)
    counts = segment_sum(found & (ids != MISSING_ID)[:, None], candidates, targets.shape[0])
    shares = [
        (count / lengths_of(column.offsets)[targets, None].clamp(min=1)).clamp(max=1)
        for count, column in zip(counts.split(1, dim=1), asked, strict=True)
        if isinstance(column, Lists)
    ]
    return torch.cat([counts.log1p(), *shares], dim=1)


def _holds(column: Column, units: Tensor, ids: Tensor) -> Tensor:
    """Whether each of these units has the id beside it in this feature: [N]."""
    if not isinstance(column, Lists):
        return column[units] == ids
    keys = column.values ^ segment_ids(column.offsets, column.values.shape[0])
    first, end = equal_range(keys.sort().values, ids ^ units)
    return end > first
