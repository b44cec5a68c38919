"""Random packed batches of a given shape, to trace, time or test a network with no lake."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.schemas.batch import Batch, Items, Labels, Lists, Units
from ctxunits.schemas.features import DOMAIN, ITEM_ID, Feature, FeatureSchema


def random_batch(
    shape: Sequence[Sequence[int]], schema: FeatureSchema, seed: int = 0
) -> Batch[Tensor]:
    """A random batch. `shape` has each example's item counts by unit, its target's last."""
    rng = np.random.default_rng(seed)
    example_offsets = _offsets([len(example) for example in shape])
    sizes = np.concatenate(shape)
    is_target = np.isin(np.arange(len(sizes)), example_offsets[1:] - 1)
    in_history = np.repeat(~is_target, sizes)
    unit_offsets = _offsets(sizes + schema.extra_tokens)
    items, candidates, actions = sizes.sum(), sizes[is_target].sum(), len(schema.actions)

    def rows_of(feature: Feature) -> int:
        if feature.scope != "item":
            return len(sizes)
        return int(candidates if feature.candidates_only else items)

    def columns(*scopes: str) -> dict[str, np.ndarray | Lists[np.ndarray]]:
        drawn = {f.name: _column(f, rows_of(f), rng) for f in schema.features if f.scope in scopes}
        if schema.domains and DOMAIN.name in drawn:
            drawn[DOMAIN.name] = rng.choice([hash_id(name) for name in schema.domains], len(sizes))
        return drawn

    exposed = rng.random(candidates) < 0.6
    outcomes = len(schema.numeric_outcomes)
    ids = np.arange(len(shape)) + 1000 * seed
    return Batch(
        example_ids=ids,
        request_keys=ids,
        times=ids,
        example_offsets=example_offsets,
        unit_offsets=unit_offsets,
        instance_offsets=unit_offsets[example_offsets],
        units=Units(
            item_offsets=_offsets(sizes),
            ages=(np.exp(rng.uniform(0, 16, len(sizes))) * ~is_target).astype(np.float32),
            features=columns("context", "user"),
        ),
        items=Items(
            positions=(rng.integers(1, 11, items) * in_history).astype(np.int16),
            feedback=(rng.integers(0, 2**actions, items) * in_history).astype(np.int16),
            features=columns("item"),
        ),
        labels=Labels(
            offsets=_offsets(sizes[is_target]),
            exposed=exposed,
            exposure_known=np.ones(candidates, bool),
            positions=(rng.integers(1, 11, candidates) * exposed).astype(np.int16),
            actions=(rng.random((candidates, actions)) < 0.3) & exposed[:, None],
            actions_known=np.repeat(exposed[:, None], actions, 1),
            delays=rng.exponential(60, candidates).astype(np.float32),
            outcomes=rng.random((candidates, outcomes), np.float32) if outcomes else None,
        ),
    ).map(torch.from_numpy)


def _offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def _column(
    feature: Feature, rows: int, rng: np.random.Generator
) -> np.ndarray | Lists[np.ndarray]:
    def hashes(count: int) -> np.ndarray:
        distinct = 1_000_000 if feature == ITEM_ID else 3 if feature == DOMAIN else 1000
        return (rng.integers(0, distinct, count) + 1) * 0x1E3779B97F4A7C15

    if feature.kind == "categorical":
        return hashes(rows)
    if feature.kind in ("ids", "text"):
        offsets = _offsets(rng.integers(0, 4, rows))
        weights = rng.exponential(3, offsets[-1]).astype(np.float32) if feature.weighted else None
        return Lists(hashes(offsets[-1]), offsets, weights)
    is_single = feature.kind == "numeric" and feature.width == 1
    return rng.lognormal(size=rows if is_single else (rows, feature.width)).astype(np.float32)
