"""A batch as the flat list of named arrays that a compiled network takes. It has no labels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ctxunits.schemas.batch import Batch, Items, Labels, Lists, Units
from ctxunits.schemas.features import FeatureSchema


def flatten_inputs(batch: Batch[Tensor], schema: FeatureSchema) -> dict[str, Tensor]:
    inputs = {
        "request_keys": batch.request_keys,
        "example_offsets": batch.example_offsets,
        "candidate_offsets": batch.labels.offsets,
        "unit_offsets": batch.unit_offsets,
        "item_offsets": batch.units.item_offsets,
        "candidate_examples": torch.repeat_interleave(batch.labels.offsets.diff()),
        "ages": batch.units.ages,
        "positions": batch.items.positions,
        "feedback": batch.items.feedback,
    }
    for feature in schema.features:
        column = (batch.items if feature.scope == "item" else batch.units).features[feature.name]
        parts = vars(column) if isinstance(column, Lists) else {"values": column}
        inputs |= {f"{part}:{feature.name}": a for part, a in parts.items() if a is not None}
    return inputs


def rebuild_batch(inputs: Mapping[str, Tensor], schema: FeatureSchema) -> Batch[Tensor]:
    """Makes a batch of the flat arrays again, and tells the tracer which sizes are equal."""
    keys, ages, positions = inputs["request_keys"], inputs["ages"], inputs["positions"]
    examples, units, items = keys.shape[0], ages.shape[0], positions.shape[0]
    candidates = inputs["candidate_examples"].shape[0]

    def sized(name: str, rows: int) -> Tensor:
        return inputs[name].as_strided((rows, *inputs[name].shape[1:]), inputs[name].stride())

    features: dict[str, dict[str, Any]] = {"item": {}, "unit": {}}
    for feature in schema.features:
        name, of_items = feature.name, feature.scope == "item"
        rows = candidates if feature.candidates_only else items if of_items else units
        features["item" if of_items else "unit"][name] = (
            Lists(
                values := inputs[f"values:{name}"],
                sized(f"offsets:{name}", rows + 1),
                sized(f"weights:{name}", values.shape[0]) if feature.weighted else None,
            )
            if f"offsets:{name}" in inputs
            else sized(f"values:{name}", rows)
        )

    example_offsets = sized("example_offsets", examples + 1)
    unit_offsets, blank = sized("unit_offsets", units + 1), keys.new_empty(candidates)
    return Batch(
        example_ids=keys,
        request_keys=keys,
        times=keys,
        example_offsets=example_offsets,
        unit_offsets=unit_offsets,
        instance_offsets=unit_offsets[example_offsets],
        units=Units(sized("item_offsets", units + 1), ages, features["unit"]),
        items=Items(positions, sized("feedback", items), features["item"]),
        labels=Labels(sized("candidate_offsets", examples + 1), *[blank] * 6),
    )
