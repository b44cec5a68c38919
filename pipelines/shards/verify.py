"""The check of a shard that is written but not yet published."""

from collections.abc import Iterator

import numpy as np

from ctxunits.pipelines.shards.archive import unpack_members
from ctxunits.pipelines.shards.codec import decode_block
from ctxunits.pipelines.shards.history import UnitArrays
from ctxunits.pipelines.shards.index import index_block, sizes_of_units
from ctxunits.pipelines.shards.manifest import DayCounts, ShardEntry
from ctxunits.pipelines.shards.outline import decode_outline
from ctxunits.pipelines.shards.reader import decode_index, read_spans
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.features import MISSING_ID, FeatureSchema


def verify_shard(
    store: ShardStore,
    schema: FeatureSchema,
    rules: ExampleRules,
    shard: ShardEntry,
    is_layer: bool = False,
) -> list[str]:
    """Reads all of a shard back, and returns its faults: of checksums, offsets, order and counts.

    It reads no other shard, so it takes a layer's word for the sizes of its histories.
    """
    try:
        faults = _faults(store, schema, rules, shard, is_layer)
        return [f"{store.url(shard.path)}: {fault}" for fault in faults]
    except InputError as error:
        return [str(error)]


def _faults(
    store: ShardStore, schema: FeatureSchema, rules: ExampleRules, shard: ShardEntry, is_layer: bool
) -> Iterator[str]:
    spans = dict(zip(shard.spans, read_spans(store, shard, shard.spans), strict=True))
    days: dict[str, DayCounts] = {}
    known = []
    for number, entry in enumerate(shard.blocks):
        block = decode_block(unpack_members(spans[entry.data]))
        units, stored = UnitArrays(block, rules), decode_index(spans[entry.index])
        if units.rows.sum() != len(block.items):
            yield f"the offsets of block {number} do not cover its items"
            return
        if not units.in_order():
            yield f"the units of block {number} are out of time order"
        has_sizes = is_layer and stored.first.sum() == len(units.targets)
        sizes = sizes_of_units(block, stored) if has_sizes else None
        index, counts = index_block(block, schema.actions, rules, sizes)
        if not all(map(np.array_equal, vars(index).values(), vars(stored).values())):
            yield f"the index of block {number} disagrees with its examples"
        for day, count in counts.items():
            days[day] = days.get(day, DayCounts()) + count
        own = slice(entry.repeated, None)
        known.append(units.known[own][units.users[own] != MISSING_ID])
    if days != shard.days:
        yield "its examples are not those that the manifest counts"
    if shard.outline:
        outline = decode_outline(unpack_members(spans[shard.outline]))
        if not np.array_equal(outline.known, np.concatenate(known)):
            yield "its outline disagrees with its units"
