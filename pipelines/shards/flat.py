"""Examples as flat tables, with a row for each candidate. Shapes are as in `schemas.batch`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ctxunits.pipelines.shards.chains import Block
from ctxunits.pipelines.shards.columns import decode
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.schemas.batch import UNKNOWN_POSITION, Batch, Labels, Lists
from ctxunits.schemas.derived import HOUR_OF_DAY, WEEKDAY
from ctxunits.schemas.features import MISSING_ID, Feature, FeatureSchema

ColumnNames = Mapping[str, Sequence[str]]
"""For each derived feature of several numbers, the name of each."""

OF_REQUEST = ("request_id", "user_id", "domain", "time")
IDS = pa.schema(
    [
        *((name, pa.string()) for name in OF_REQUEST[:-1]),
        ("time", pa.timestamp("ms", "UTC")),
        ("item_id", pa.string()),
    ]
)


def batches_with_ids(
    snapshot: Snapshot, block: Block, rules: ExampleRules, max_tokens: int
) -> Iterator[tuple[Batch[Array], pa.Table]]:
    """A block's batches of about that size, each with its candidates' logged `IDS`."""
    joined, index = snapshot.joined(block), snapshot.index(block)
    timelines, gatherer = joined.timelines(), Gatherer(joined, snapshot.schema, rules)
    tokens = np.empty(len(gatherer), np.int64)
    tokens[gatherer.indexed] = index.tokens(snapshot.schema.extra_tokens, rules.max_units)
    cuts = np.flatnonzero(np.diff(tokens.cumsum() // max_tokens)) + 1
    offsets = gatherer.examples.offsets
    units = np.repeat(gatherer.examples.units, np.diff(offsets))
    item_ids = timelines.items["item_id"].take(gatherer.candidate_rows())
    ids = timelines.units.select(OF_REQUEST).take(units).append_column("item_id", item_ids)
    for examples in np.split(np.arange(len(gatherer)), cuts):
        own = ids[offsets[examples[0]] : offsets[examples[-1] + 1]]
        yield gatherer.batch(examples), own.cast(IDS)


def label_columns(labels: Labels[Array], actions: Sequence[str]) -> dict[str, pa.Array]:
    """What happened to each candidate. A label is null if it is masked or was never shown."""
    return {
        "exposed": pa.array(labels.exposed),
        "position": pa.array(labels.positions, mask=labels.positions == UNKNOWN_POSITION),
    } | {
        f"label_{action}": pa.array(labels.actions[:, a], mask=~labels.actions_known[:, a])
        for a, action in enumerate(actions)
    }


def feature_columns(
    batch: Batch[Array], schema: FeatureSchema, names: ColumnNames
) -> Iterator[tuple[Feature, str, pa.Array]]:
    """Each column that a model is given of a candidate and its request, with its feature and name.

    Outcomes are left out, since a candidate has none.
    """
    targets, sizes = batch.example_offsets[1:] - 1, np.diff(batch.labels.offsets)
    units, candidates = targets.repeat(sizes), np.arange(len(batch.labels.exposed))
    shifts = batch.units.item_offsets[targets] - batch.labels.offsets[:-1]
    items = candidates + shifts.repeat(sizes)
    for feature in schema.features:
        if feature.outcome:
            continue
        if feature.scope == "item":
            rows = candidates if feature.candidates_only else items
            values = decode(batch.items.features[feature.name], rows)
        else:
            values = decode(batch.units.features[feature.name], units)
        for name, column in _columns(feature, values, names):
            yield feature, name, column


def names_of(feature: Feature, names: ColumnNames) -> list[str]:
    """A name for each of a feature's numbers. Those that have none of their own are counted."""
    if feature.kind == "numeric" and feature.width == 1:
        return [feature.name]
    own = names.get(feature.name, ())
    parts = own if len(own) == feature.width else range(feature.width)
    return [f"{feature.name}.{part}" for part in parts]


def _columns(feature: Feature, values: Any, names: ColumnNames) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(values, Lists):
        yield feature.name, pa.ListArray.from_arrays(values.offsets, values.values)
        if values.weights is not None:
            weights = pa.ListArray.from_arrays(values.offsets, values.weights)
            yield f"{feature.name}.weights", weights
    elif feature in (HOUR_OF_DAY, WEEKDAY):
        matches = values[:, None] == np.array([hash_id(str(number)) for number in range(24)])
        yield feature.name, pa.array(matches.argmax(1), mask=~matches.any(1))
    elif feature.kind == "categorical":
        yield feature.name, pa.array(values, mask=values == MISSING_ID)
    else:
        columns = values.reshape(len(values), feature.width).T
        for name, column in zip(names_of(feature, names), columns, strict=True):
            yield name, pa.array(column, mask=np.isnan(column))
