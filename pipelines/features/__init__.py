"""Features, each stateless or point-in-time, and written once for training and serving."""

from ctxunits.pipelines.features.item_statistics import (
    ItemCounts,
    Tallies,
    count_items,
    counts_reach,
    counts_schema,
)
from ctxunits.pipelines.features.timelines import featurize

__all__ = [
    "ItemCounts",
    "Tallies",
    "count_items",
    "counts_reach",
    "counts_schema",
    "featurize",
]
