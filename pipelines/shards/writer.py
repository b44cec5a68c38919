"""The one writer of shards: it cuts timelines into blocks, and puts blocks in tars."""

import uuid
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.shards.archive import END_OF_ARCHIVE, checksum, pack_members
from ctxunits.pipelines.shards.codec import encode_block
from ctxunits.pipelines.shards.columns import Stack
from ctxunits.pipelines.shards.derived import stored_schema
from ctxunits.pipelines.shards.history import UnitArrays
from ctxunits.pipelines.shards.index import INDEX, REQUESTS, index_block, request_filter
from ctxunits.pipelines.shards.manifest import BlockEntry, DayCounts, ShardEntry, Span
from ctxunits.pipelines.shards.runs import Array, offsets_of, rows_of
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.schemas.features import FeatureSchema

BLOCK_BYTES = 24 << 20
"""Of the tables in memory. Smaller blocks mix better, but repeat more of the catalog."""
SHARD_BYTES = 128 << 20

# Bounds the memory of histories that domain caps break into many runs.
_TARGETS_AT_ONCE = 1 << 15


def write_shards(
    store: ShardStore,
    shard_set: str,
    timelines: Timelines,
    schema: FeatureSchema,
    rules: ExampleRules,
    *,
    block_bytes: int = BLOCK_BYTES,
    shard_bytes: int = SHARD_BYTES,
) -> list[ShardEntry]:
    """Writes the targets of those timelines, and the units that their histories need.

    Every call names its files anew, so a retried task leaves only files that no manifest lists.
    """
    entries = []
    shard = _Shard()
    for block in cut_blocks(timelines, rules, block_bytes):
        if shard.size >= shard_bytes:
            entries.append(shard.write(store, shard_set))
            shard = _Shard()
        shard.add(block, schema, rules)
    if shard.size:
        entries.append(shard.write(store, shard_set))
    return entries


def cut_blocks(timelines: Timelines, rules: ExampleRules, block_bytes: int) -> Iterator[Timelines]:
    """Blocks of even size. One that starts within a timeline repeats the history that it needs."""
    units = UnitArrays([timelines.units], rules)
    _check(timelines, units)
    if not len(units.targets):
        return
    row_offsets = offsets_of(units.rows)
    needed = _needed_units(units, units.targets)
    row_bytes = timelines.items.nbytes / len(timelines.items)
    unit_bytes = timelines.units.nbytes / len(timelines.units)
    sizes = np.cumsum(units.rows[needed] * row_bytes + unit_bytes)
    bounds = np.linspace(0, sizes[-1], int(sizes[-1] // block_bytes) + 2)[1:-1]
    cuts = np.searchsorted(units.targets, needed[np.searchsorted(sizes, bounds)])
    for targets in np.split(units.targets, cuts):
        if not len(targets):
            continue
        kept = _needed_units(units, targets)
        if kept[-1] - kept[0] == len(kept) - 1:
            start, stop = kept[0], kept[-1] + 1
            rows = slice(row_offsets[start], row_offsets[stop])
            block = Timelines(timelines.units[start:stop], timelines.items[rows])
        else:
            rows_kept = rows_of(row_offsets[kept], units.rows[kept])
            block = Timelines(_take(timelines.units, kept), _take(timelines.items, rows_kept))
        is_target = np.zeros(len(kept), bool)
        is_target[np.searchsorted(kept, targets)] = True
        yield _keep_targets(block, is_target)


def _check(timelines: Timelines, units: UnitArrays) -> None:
    """The gather trusts these without looking, and would otherwise leak or read out of bounds."""
    if units.rows.sum() != len(timelines.items) or np.any(units.rows < 1):
        raise ValueError("every unit needs rows, and `rows` must add up to the rows of `items`")
    if not units.in_order():
        raise ValueError("a user's units must be in order of `known`, which is never before `time`")


def _needed_units(units: UnitArrays, targets: Array) -> Array:
    first = units.firsts[targets[0]]
    reach = np.arange(first, targets[-1] + 1)
    # For each unit, the furthest end of a run of needed units that starts at it.
    stops = np.zeros(len(reach), np.int64)
    stops[targets - first] = targets + 1
    for start in range(0, len(targets), _TARGETS_AT_ONCE):
        histories = units.histories(targets[start : start + _TARGETS_AT_ONCE])
        np.maximum.at(stops, histories.starts - first, histories.stops)
    needed: Array = reach[np.maximum.accumulate(stops) > reach]
    return needed


def _take(table: pa.Table, rows: Array) -> pa.Table:
    # Arrow joins all chunks of a column before it takes from them, so narrow it first.
    return table[rows[0] : rows[-1] + 1].take(rows - rows[0])


def _keep_targets(block: Timelines, is_target: Array) -> Timelines:
    """Makes the other units history only, which needs no candidate rows."""
    units, items = block.units, block.items
    units = _replace(units, "day", pc.if_else(is_target, units["day"], None))
    if "candidate" in items.schema.names and not is_target.all():
        rows = Stack([units]).numbers("rows", np.int64)
        kept = np.repeat(is_target, rows) | ~Stack([items]).numbers("candidate", np.bool_)
        if not kept.all():
            units = _replace(units, "rows", pa.array(np.diff(offsets_of(kept)[offsets_of(rows)])))
            items = items.filter(kept)
    return Timelines(units, items)


def _replace(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, column)


class _Shard:
    def __init__(self) -> None:
        self.size = 0
        self._name = uuid.uuid4().hex
        self._spans: list[bytes] = []
        self._block_days: list[tuple[str, ...]] = []
        self._days: dict[str, DayCounts] = {}
        self._domains: set[str] = set()

    def add(self, block: Timelines, schema: FeatureSchema, rules: ExampleRules) -> None:
        index, days = index_block(block, schema.actions, rules)
        key = f"{self._name}-{len(self._block_days):05}"
        for members in (
            {INDEX: index.encode()},
            {REQUESTS: request_filter(block.units)},
            encode_block(block, stored_schema(schema)),
        ):
            self._spans.append(pack_members(key, members))
            self.size += len(self._spans[-1])
        self._block_days.append(tuple(days))
        for day, counts in days.items():
            self._days[day] = self._days.get(day, DayCounts()) + counts
        self._domains.update(block.units["domain"].unique().to_pylist())

    def write(self, store: ShardStore, shard_set: str) -> ShardEntry:
        self._spans[-1] += END_OF_ARCHIVE
        offsets = offsets_of(np.array([len(span) for span in self._spans])).tolist()
        spans = (
            Span(offset, len(span), checksum(span))
            for offset, span in zip(offsets, self._spans, strict=False)
        )
        blocks = [BlockEntry(next(spans), next(spans), next(spans), d) for d in self._block_days]
        path = f"shards/{shard_set}/{self._name}.tar"
        store.write(path, b"".join(self._spans))
        days = dict(sorted(self._days.items()))
        return ShardEntry(path, offsets[-1], tuple(blocks), days, tuple(sorted(self._domains)))
