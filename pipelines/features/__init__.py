"""Features, each stateless or point-in-time, and written once for training and serving."""

from ctxunits.pipelines.features.featurizing import featurize
from ctxunits.pipelines.features.item_statistics import (
    ItemCounts,
    Tallies,
    count_items,
    counts_reach,
    counts_schema,
)

__all__ = [
    "ItemCounts",
    "Tallies",
    "count_items",
    "counts_reach",
    "counts_schema",
    "featurize",
]
