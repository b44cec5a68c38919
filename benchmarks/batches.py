"""The schema and the shapes of batch that the networks are timed on."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ctxunits.model.export.samples import random_batch
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import DOMAIN, ITEM_ID, Feature, FeatureSchema

SCHEMA = FeatureSchema(
    features=(
        ITEM_ID,
        Feature("category", "item", "categorical"),
        Feature("price", "item", "numeric"),
        DOMAIN,
        Feature("query", "context", "categorical", token="intent"),
        Feature("activity", "user", "numeric", width=4),
    ),
    actions=("click",),
)


def standard_batch(
    examples: int,
    candidates: int,
    seed: int = 0,
    schema: FeatureSchema = SCHEMA,
    max_units: int = 256,
) -> Batch[Tensor]:
    """Histories of 4 to `max_units` units, evenly spread, of 4 to 10 items each."""
    rng = np.random.default_rng(seed)
    # One history from each stratum, so that small batches have the same average.
    strata = np.arange(examples) + rng.random(examples)
    lengths = rng.permutation(4 + strata * (max_units - 3) // examples)
    shape = [[*rng.integers(4, 11, int(length)), candidates] for length in lengths]
    return random_batch(shape, schema, seed)


def split_request(units: int, candidates: int) -> Batch[Tensor]:
    """One request, dealt into examples of up to 300 candidates that share its history."""
    history = np.random.default_rng(0).integers(4, 11, units).tolist()
    examples = -(-candidates // 300)
    batch = random_batch([[*history, candidates // examples]] * examples, SCHEMA)
    of_items = batch.items.positions, batch.items.feedback, *batch.items.features.values()
    of_units = batch.units.ages, *batch.units.features.values()
    for columns, shared in [(of_items, sum(history)), (of_units, units)]:
        for by_example in (column.unflatten(0, (examples, -1)) for column in columns):
            by_example[1:, :shared] = by_example[0, :shared]
    return replace(batch, request_keys=torch.zeros_like(batch.request_keys))
