"""Cuts timelines into the blocks of a shard set, and indexes each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.shards.columns import Stack
from ctxunits.pipelines.shards.history import UnitArrays
from ctxunits.pipelines.shards.index import ExampleIndex, HistorySizes, index_block
from ctxunits.pipelines.shards.manifest import ALL_HASHES, DayCounts, Hashes
from ctxunits.pipelines.shards.runs import Array, offsets_of, rows_of
from ctxunits.pipelines.shards.shared_vectors import trimmed, unshared_size
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines

BLOCK_BYTES = 24 << 20
"""Of the tables in memory. Smaller blocks mix better, but repeat more of the catalog."""

# Bounds the memory of histories that domain caps break into many runs.
_TARGETS_AT_ONCE = 1 << 15

Outliner = Callable[[Timelines], Timelines]


@dataclass(frozen=True)
class NewBlock:
    """A block that is ready to be written. `BlockEntry` explains the fields that they share."""

    timelines: Timelines
    index: ExampleIndex
    days: dict[str, DayCounts]
    hashes: Hashes = ALL_HASHES
    repeated: int = 0
    outline: Timelines | None = None
    history: Timelines | None = None


def standalone_blocks(
    timelines: Timelines, actions: Sequence[str], rules: ExampleRules, block_bytes: int
) -> Iterator[NewBlock]:
    """Blocks of even size with the targets and the units that their histories need, and no other.

    One that starts within a timeline repeats the history that it needs.
    """
    cutter = _Cutter(timelines, rules)
    targets = cutter.units.targets
    if not len(targets):
        return
    needed = _needed_units(cutter.units, targets)
    firsts = needed[cutter.even_cuts(needed, block_bytes)]
    for own in np.split(targets, np.searchsorted(targets, firsts)):
        if len(own):
            block = cutter.block(_needed_units(cutter.units, own), own)
            yield NewBlock(block, *index_block(block, actions, rules))


def base_blocks(
    timelines: Timelines,
    actions: Sequence[str],
    rules: ExampleRules,
    kept: Array,
    ranges: Sequence[Hashes],
    outliner: Outliner,
    block_bytes: int,
) -> Iterator[NewBlock]:
    """A block of the `kept` units for each range of the column `user_hash`.

    A range that a heavy user swells is cut further. Its blocks still stand alone, by repeating the
    history that their targets need.
    """
    cutter = _Cutter(timelines, rules)
    hashes, targets = timelines.units["user_hash"].to_numpy()[kept], cutter.units.targets
    for low, high in ranges:
        inside = kept[np.searchsorted(hashes, low) : np.searchsorted(hashes, high, "right")]
        if not len(inside):
            continue
        for own in filter(len, np.split(inside, cutter.even_cuts(inside, 2 * block_bytes))):
            first, stop = np.searchsorted(targets, [own[0], own[-1] + 1])
            repeats = _needed_units(cutter.units, targets[first:stop])
            repeats = repeats[repeats < own[0]]
            block = cutter.block(np.concatenate([repeats, own]), targets[first:stop])
            outline = outliner(drop_first(block, len(repeats)))
            index, days = index_block(block, actions, rules)
            yield NewBlock(block, index, days, (low, high), len(repeats), outline)


def layer_blocks(
    timelines: Timelines,
    actions: Sequence[str],
    rules: ExampleRules,
    sizes: HistorySizes,
    ranges: Sequence[Hashes],
    outliner: Outliner,
) -> Iterator[NewBlock]:
    """A block of one day's units for each range of the column `user_hash`.

    `sizes` has a row for each unit, since the histories are mostly in other sets.
    """
    cutter, hashes = _Cutter(timelines, rules), timelines.units["user_hash"].to_numpy()
    for low, high in ranges:
        start, stop = np.searchsorted(hashes, low), np.searchsorted(hashes, high, "right")
        if start < stop:
            block = cutter.take(np.arange(start, stop))
            own_sizes = HistorySizes(*(column[start:stop] for column in sizes))
            index, days = index_block(block, actions, rules, own_sizes)
            yield NewBlock(block, index, days, (low, high), 0, outliner(block), light_copy(block))


def drop_first(block: Timelines, units: int) -> Timelines:
    """The block without so many units at its start."""
    if not units:
        return block
    return Timelines(
        block.units[units:], block.items[pc.sum(block.units["rows"][:units]).as_py() :]
    )


def light_copy(block: Timelines) -> Timelines | None:
    """The block as history, if most of its rows are candidates, which later days need not read."""
    if 2 * Stack([block.items]).numbers("candidate", np.bool_).sum() <= len(block.items):
        return None
    return _keep_targets(block, np.zeros(len(block.units), bool))


class _Cutter:
    def __init__(self, timelines: Timelines, rules: ExampleRules) -> None:
        self._timelines = timelines
        self.units = units = UnitArrays(timelines, rules)
        self._row_offsets = offsets_of(units.rows)
        # The gather trusts these without looking, and would otherwise leak or read out of bounds.
        if units.rows.sum() != len(timelines.items) or np.any(units.rows < 1):
            raise ValueError("every unit needs rows, and `rows` must add up to the rows of `items`")
        if not units.in_order():
            raise ValueError(
                "a user's units must be in order of `known`, which is never before `time`"
            )

    def even_cuts(self, units: Array, most_bytes: int) -> Array:
        """The places among these units that part them into even shares of at most that size."""
        row_bytes = self._timelines.items.nbytes / len(self._timelines.items)
        unit_bytes = unshared_size(self._timelines.units) / len(self._timelines.units)
        sizes = np.cumsum(self.units.rows[units] * row_bytes + unit_bytes)
        bounds = np.linspace(0, sizes[-1], int(sizes[-1] // most_bytes) + 2)[1:-1]
        return np.searchsorted(sizes, bounds)

    def block(self, kept: Array, targets: Array) -> Timelines:
        is_target = np.zeros(len(kept), bool)
        is_target[np.searchsorted(kept, targets)] = True
        return _keep_targets(self.take(kept), is_target)

    def take(self, kept: Array) -> Timelines:
        units, items, offsets = self._timelines.units, self._timelines.items, self._row_offsets
        start, stop = kept[0], kept[-1] + 1
        if stop - start == len(kept):
            return Timelines(
                trimmed(units[start:stop]), trimmed(items[offsets[start] : offsets[stop]])
            )
        rows = rows_of(offsets[kept], self.units.rows[kept])
        return Timelines(trimmed(_take(units, kept)), trimmed(_take(items, rows)))


def _needed_units(units: UnitArrays, targets: Array) -> Array:
    """These targets, and the units of their histories."""
    if not len(targets):
        return targets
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
