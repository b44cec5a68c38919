"""The check of a shard that is written but not yet published."""

from collections.abc import Iterator

import numpy as np

from ctxunits.pipelines.shards.history import UnitArrays
from ctxunits.pipelines.shards.index import index_block
from ctxunits.pipelines.shards.manifest import DayCounts, ShardEntry
from ctxunits.pipelines.shards.reader import read_block, read_index, read_span
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.features import FeatureSchema


def verify_shard(
    store: ShardStore, schema: FeatureSchema, rules: ExampleRules, shard: ShardEntry
) -> list[str]:
    """Reads all of it back, and returns its faults: of checksums, offsets, order and counts."""
    try:
        return [
            f"{store.url(shard.path)}: {fault}" for fault in _faults(store, schema, rules, shard)
        ]
    except InputError as error:
        return [str(error)]


def _faults(
    store: ShardStore, schema: FeatureSchema, rules: ExampleRules, shard: ShardEntry
) -> Iterator[str]:
    days: dict[str, DayCounts] = {}
    for number, entry in enumerate(shard.blocks):
        read_span(store, shard, entry.requests)
        block = read_block(store, shard, entry)
        units = UnitArrays([block.units], rules)
        if units.rows.sum() != len(block.items):
            yield f"the offsets of block {number} do not cover its items"
            return
        if not units.in_order():
            yield f"the units of block {number} are out of time order"
        index, counts = index_block(block, schema.actions, rules)
        stored = read_index(store, shard, entry)
        if not all(map(np.array_equal, vars(index).values(), vars(stored).values())):
            yield f"the index of block {number} disagrees with its examples"
        for day, count in counts.items():
            days[day] = days.get(day, DayCounts()) + count
    if days != shard.days:
        yield "its examples are not those that the manifest counts"
