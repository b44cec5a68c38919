"""A packed batch in the layouts that other models take: padded, and TorchRec's jagged one.

Shapes: E examples, H the most history units, K the most items in one of those, C the most
candidates, L the longest list of a feature.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ctxunits.schemas.batch import Batch, Lists
from ctxunits.schemas.features import FeatureSchema

Column = Tensor | Lists[Tensor]


@dataclass(frozen=True)
class PaddedBatch:
    """A batch as dense tensors. Padding is zero or false, and follows the real rows.

    A list feature gains a last dimension L, with `NAME.lengths` and any `NAME.weights` beside it.
    """

    history_mask: Tensor  # [E, H]
    history_item_mask: Tensor  # [E, H, K]
    candidate_mask: Tensor  # [E, C]
    history: dict[str, Tensor]  # [E, H, ...]: context and user features
    history_items: dict[str, Tensor]  # [E, H, K, ...]: item features
    target: dict[str, Tensor]  # [E, ...]: context and user features
    candidates: dict[str, Tensor]  # [E, C, ...]: item features
    ages: Tensor  # [E, H]
    positions: Tensor  # [E, H, K]
    feedback: Tensor  # [E, H, K]
    labels: dict[str, Tensor]  # [E, C, ...]: the fields of `Labels`


def to_padded(batch: Batch[Tensor], schema: FeatureSchema) -> PaddedBatch:
    item_offsets = batch.units.item_offsets.long()
    firsts, targets = _bounds(batch)
    units, unit_mask = _grid(firsts, targets - firsts)
    items, item_mask = _grid(item_offsets[units], item_offsets.diff()[units] * unit_mask)
    candidates, candidate_mask = _grid(item_offsets[targets], item_offsets.diff()[targets])
    label_rows, _ = _grid(batch.labels.offsets[:-1].long(), batch.labels.offsets.diff().long())
    labels = {k: v for k, v in vars(batch.labels).items() if k != "offsets" and v is not None}
    per_item = _item_features(batch, schema, candidates_only=False)
    per_candidate = _item_features(batch, schema, candidates_only=True)
    return PaddedBatch(
        history_mask=unit_mask,
        history_item_mask=item_mask,
        candidate_mask=candidate_mask,
        history=_pad_all(batch.units.features, units, unit_mask),
        history_items=_pad_all(per_item, items, item_mask),
        target=_pad_all(batch.units.features, targets, torch.ones_like(targets, dtype=torch.bool)),
        candidates=_pad_all(per_item, candidates, candidate_mask)
        | _pad_all(per_candidate, label_rows, candidate_mask),
        ages=_pad(batch.units.ages, units, unit_mask),
        positions=_pad(batch.items.positions, items, item_mask),
        feedback=_pad(batch.items.feedback, items, item_mask),
        labels=_pad_all(labels, label_rows, candidate_mask),
    )


def to_jagged(batch: Batch[Tensor], schema: FeatureSchema) -> dict[str, Any]:
    """The arguments of TorchRec's `KeyedJaggedTensor`, with a row for each example.

    Each categorical, id list and text feature has the keys `history.NAME` and `target.NAME`.
    Values are hashes with the sign bit cleared: take them modulo the size of their table.
    """
    firsts, targets = _bounds(batch)
    unit_bounds = torch.stack([firsts, targets, targets + 1])
    item_bounds = batch.units.item_offsets.long()[unit_bounds]
    keys, values, lengths, weights = [], [], [], []
    weighted = False
    for features, row_bounds in (
        (batch.units.features, unit_bounds),
        (_item_features(batch, schema, candidates_only=False), item_bounds),
    ):
        for name, column in features.items():
            if not isinstance(column, Lists):
                if column.is_floating_point():
                    continue
                column = Lists(column, torch.arange(len(column) + 1, device=column.device))
            weighted |= column.weights is not None
            bounds = column.offsets.long()[row_bounds]
            for part, starts, stops in zip(("history", "target"), bounds, bounds[1:], strict=False):
                rows = _ranges(starts, stops - starts)
                keys.append(f"{part}.{name}")
                values.append(column.values[rows] & (2**63 - 1))
                lengths.append((stops - starts).int())
                ones = torch.ones_like(rows, dtype=torch.float32)
                weights.append(ones if column.weights is None else column.weights[rows])
    return {
        "keys": keys,
        "values": torch.cat(values),
        "lengths": torch.cat(lengths),
        "weights": torch.cat(weights) if weighted else None,
    }


def _bounds(batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
    """Each example's first unit, and its target."""
    offsets = batch.example_offsets.long()
    return offsets[:-1], offsets[1:] - 1


def _item_features(
    batch: Batch[Tensor], schema: FeatureSchema, *, candidates_only: bool
) -> dict[str, Column]:
    names = (f.name for f in schema.of("item") if f.candidates_only == candidates_only)
    return {name: batch.items.features[name] for name in names}


def _ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device=starts.device)


def _grid(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Those ranges of rows along a new last dimension, and which of its places are real."""
    places = torch.arange(int(lengths.max()) if lengths.numel() else 0, device=starts.device)
    mask = places < lengths[..., None]
    return (starts[..., None] + places) * mask, mask


def _pad(values: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
    padded = values[rows]
    padded[~mask] = 0
    return padded


def _pad_all(columns: dict[str, Column], rows: Tensor, mask: Tensor) -> dict[str, Tensor]:
    padded = {}
    for name, column in columns.items():
        if not isinstance(column, Lists):
            padded[name] = _pad(column, rows, mask)
            continue
        offsets = column.offsets.long()
        lengths = padded[f"{name}.lengths"] = _pad(offsets.diff(), rows, mask)
        places, real = _grid(offsets[rows], lengths)
        padded[name] = _pad(column.values, places, real)
        if column.weights is not None:
            padded[f"{name}.weights"] = _pad(column.weights, places, real)
    return padded
