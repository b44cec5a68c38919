"""Ranks a network's features by how much worse it predicts once each is shuffled."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctxunits.model.kernels.segments import offsets_of
from ctxunits.model.networks.embeddings import column_of
from ctxunits.model.networks.layout import candidate_items, take_runs, target_units
from ctxunits.model.training.metrics import Rows, auc, log_losses
from ctxunits.pipelines.shards.flat import ColumnNames, names_of
from ctxunits.schemas.batch import Batch, Lists
from ctxunits.schemas.features import Feature, FeatureSchema

SAMPLE_TOKENS = 2**20
"""The size of each rank's sample, which is scored once for each feature and column."""

Batches = Sequence[Batch[Tensor]]


def rank_features(
    score: Callable[[Iterable[Batch[Tensor]]], list[Rows]],
    sample: Batches,
    schema: FeatureSchema,
    names: ColumnNames,
) -> list[dict[str, Any]]:
    """Each feature's change in log loss and AUC, with the most important first.

    A family of derived numbers is shuffled as a whole, and then under `columns` one at a time.
    `score` gives the judged rows of some batches, or none on any rank but the first.
    """
    loss, area = _measured(score(sample))

    def change(name: str, feature: Feature, column: int | None = None) -> dict[str, Any]:
        new_loss, new_area = _measured(score(shuffled(sample, feature, column)))
        lost = None if area is None or new_area is None else new_area - area
        return {"feature": name, "logloss": new_loss - loss, "auc": lost}

    def ranked(changes: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        return sorted(changes, key=lambda entry: -entry["logloss"])

    def with_columns(feature: Feature) -> dict[str, Any]:
        is_family = feature.kind == "numeric" and feature.width > 1
        columns = enumerate(names_of(feature, names) if is_family else [])
        own = ranked(change(name, feature, column) for column, name in columns)
        return change(feature.name, feature) | {"columns": own}

    return ranked(map(with_columns, schema.features))


def shuffled(
    sample: Batches, feature: Feature, column: int | None = None
) -> Iterator[Batch[Tensor]]:
    """The batches with a feature's values, or one column's, dealt anew over the whole sample.

    Targets trade only with targets and history with history, since their values differ in kind:
    a target has no outcome, for one.
    """
    in_targets = [_in_target(batch, feature) for batch in sample]
    is_target = torch.cat(in_targets)
    sources, generator = torch.arange(len(is_target)), torch.Generator().manual_seed(0)
    for role in (is_target, ~is_target):
        sources[role] = sources[role][torch.randperm(int(role.sum()), generator=generator)]
    pool = _joined([column_of(batch, feature) for batch in sample])

    for batch, rows in zip(sample, sources.split(list(map(len, in_targets))), strict=True):
        if column is None:
            values = _taken(pool, rows)
        else:
            values = column_of(batch, feature).clone()
            values[:, column] = pool[rows, column]
        # Each copy of a unit now has values of its own.
        changed = replace(batch, units=replace(batch.units, originals=None)).map(lambda own: own)
        owner = changed.items if feature.scope == "item" else changed.units
        owner.features[feature.name] = values
        yield changed


def _in_target(batch: Batch[Tensor], feature: Feature) -> Tensor:
    """Whether each row of a feature belongs to a target."""
    if feature.candidates_only:
        return torch.ones_like(batch.labels.exposed)
    if feature.scope == "item":
        rows, targets = batch.items.positions, candidate_items(batch)
    else:
        rows, targets = batch.units.ages, target_units(batch.example_offsets)
    return torch.zeros(len(rows), dtype=torch.bool).index_fill(0, targets.long(), True)


def _joined(columns: list[Any]) -> Any:
    if not isinstance(columns[0], Lists):
        return torch.cat(columns)
    return Lists(
        torch.cat([lists.values for lists in columns]),
        offsets_of(torch.cat([lists.offsets.diff() for lists in columns])),
        None if columns[0].weights is None else torch.cat([lists.weights for lists in columns]),
    )


def _taken(column: Any, rows: Tensor) -> Any:
    if not isinstance(column, Lists):
        return column[rows]
    runs = take_runs(column.offsets[rows], column.offsets.diff()[rows])
    weights = None if column.weights is None else column.weights[runs.rows]
    return replace(column, values=column.values[runs.rows], offsets=runs.offsets, weights=weights)


def _measured(parts: list[Rows]) -> tuple[float, float | None]:
    if not sum(map(len, parts)):
        return 0, None
    rows = np.concatenate(parts)
    logits, labels = rows["with_position"], rows["label"]
    return float(log_losses(logits, labels).mean()), auc(logits, labels)
