"""Multiplies a candidate's fields by those of its request, and by the means of its history's.

Such products are what a taste or a synonym comes to, and attention takes many examples to find
them. Shapes: F fields, e embedding size, K kinds of history item; the rest as in `schemas.batch`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels.segments import offsets_of, read_sizes, segment_ids, segment_sum
from ctxunits.model.networks.history import Past, kinds_of_item, past_items, past_units
from ctxunits.model.networks.layout import candidate_examples, candidate_items, target_units
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema

HISTORY_GAIN = 3.0
"""A mean of many vectors is short, and the request's own would hide it."""
PRODUCT_GAIN = 0.5
"""The products start about as large as the other fields."""


class Embedded(NamedTuple):
    """A batch with the fields of all its items and units."""

    batch: Batch[Tensor]
    item: Tensor  # [I, F, e]
    context: Tensor  # [U, F, e]
    user: Tensor  # [U, F, e]


class CrossEmbedding(nn.Module):
    """Embeds each candidate's products as one more field: [C, e]. It reads no other candidate."""

    def __init__(self, schema: FeatureSchema, size: int) -> None:
        super().__init__()
        self.actions, kinds = len(schema.actions), kinds_of_item(len(schema.actions))
        items = sum(not feature.candidates_only for feature in schema.of("item"))
        contexts, users = len(schema.of("context")), len(schema.of("user"))
        self.of_items = nn.Linear(items * size, size, bias=False)
        self.of_contexts = nn.Linear(contexts * size, size, bias=False)
        self.of_history = nn.Linear((kinds + 1) * size, size, bias=False)
        self.of_request = nn.Linear((contexts + users) * size, size)
        self.of_candidate = nn.Linear(items * size, size)
        self.of_products = nn.Linear(size, size, bias=False)
        self.of_dots = nn.Linear(kinds * items, size, bias=False)

    def forward(self, embedded: Embedded) -> Tensor:
        batch, item, context, user = embedded
        targets, examples = target_units(batch.example_offsets), candidate_examples(batch)
        own = item.index_select(0, candidate_items(batch))
        items = _means(item, past_items(batch, self.actions), targets.shape[0])
        contexts = _means(context, past_units(batch), targets.shape[0])

        history = [self.of_items(items.flatten(2)), self.of_contexts(contexts.flatten(2))]
        request = [fields.index_select(0, targets) for fields in (context, user)]
        wanted = HISTORY_GAIN * self.of_history(torch.cat(history, 1).flatten(1))
        wanted = wanted + self.of_request(torch.cat(request, 1).flatten(1))
        offered = self.of_candidate(own.flatten(1))
        products = _normed(wanted).index_select(0, examples) * _normed(offered)
        dots = (items.index_select(0, examples) * own[:, None]).sum(3)
        field: Tensor = PRODUCT_GAIN * self.of_products(products) + self.of_dots(dots.flatten(1))
        return field


def _means(fields: Tensor, past: Past, examples: int) -> Tensor:
    """Each kind's mean fields, counting one row of zeros so that few say less: [E, K, F, e]."""
    # Few rows are of any kind but the first, so only the pairs of a row and its kinds are read.
    kinds, slots = past.kinds.shape[1], offsets_of(past.kinds.flatten())
    pairs = segment_ids(slots, *read_sizes(slots[-1], least=0))
    rows = pairs // kinds
    groups = past.examples[rows] * kinds + pairs % kinds
    sums = segment_sum(fields.index_select(0, rows), groups, examples * kinds)
    totals = past.totals(examples)[:, :, None, None]
    return torch.unflatten(sums, 0, (examples, kinds)) / (totals + 1)


def _normed(vectors: Tensor) -> Tensor:
    return F.rms_norm(vectors, vectors.shape[1:], eps=1e-6)
