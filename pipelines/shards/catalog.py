"""A block's catalog: its distinct items, so that an item's id and features are stored once."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from ctxunits.pipelines.shards.columns import Stack, is_scalar, plain
from ctxunits.pipelines.shards.examples import mix, mix_each
from ctxunits.pipelines.shards.runs import Array
from ctxunits.schemas.batch import Lists
from ctxunits.schemas.features import Feature


def build_catalog(
    items: pa.Table, features: Sequence[Feature]
) -> tuple[Array, Array, list[Feature]]:
    """Each row's entry, a row of `items` for each entry, and the features that entries hold.

    An item has several entries if its features change. A feature that changes from row to row,
    like a score, would make nearly every row an entry, so it stays out. Entries are ordered by
    falling frequency, which leaves the high bytes of their numbers little to encode.
    """
    columns = Stack([items])
    keys = columns.hashes("item_id")
    entries, rows = distinct(keys)
    held = []
    for feature in features:
        prints = _fingerprints(columns, feature)
        if not np.array_equal(prints[rows][entries], prints):
            finer_keys = mix_each(keys, prints)
            finer_entries, finer_rows = distinct(finer_keys)
            # A further entry repeats the id and all held features: about six values' worth.
            if 6 * (len(finer_rows) - len(rows)) > len(items) - len(finer_rows):
                continue
            keys, entries, rows = finer_keys, finer_entries, finer_rows
        held.append(feature)
    order = np.arange(len(rows))
    if 4 * len(rows) > len(items):
        # So large a catalog is much of its block, and sorted ids store only what each one adds.
        order = pc.sort_indices(plain(items["item_id"].take(rows))).to_numpy()
    order = order[np.argsort(-np.bincount(entries)[order], kind="stable")]
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    return ranks[entries], rows[order], held


def _fingerprints(columns: Stack, feature: Feature) -> Array:
    """An int64 for each row, equal where the values are."""
    if is_scalar(feature) and not feature.outcome:
        return _bits(columns.scalars(feature))
    column = columns.coded(feature)
    table = column.table
    if not isinstance(table, Lists):
        width = table.size // len(table)
        table = Lists(table.ravel(), np.arange(0, table.size + 1, width))
    values = _bits(table.values)
    if table.weights is not None:
        values = mix_each(values, _bits(table.weights))
    prints: Array = _fold(values, table.offsets)[column.codes]
    return prints


def _bits(numbers: Array) -> Array:
    return numbers.view(f"i{numbers.itemsize}").astype(np.int64, copy=False)


@njit(cache=True, nogil=True)
def _fold(values: Array, offsets: Array) -> Array:
    folded = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(folded)):
        state = offsets[row + 1] - offsets[row]
        for place in range(offsets[row], offsets[row + 1]):
            state = mix(state, values[place])
        folded[row] = state
    return folded


@njit(cache=True, nogil=True)
def distinct(hashes: Array) -> tuple[Array, Array]:
    """Numbers the distinct hashes: each row's number, and each number's first row."""
    mask = 1
    while mask < len(hashes) + len(hashes) // 4:
        mask = 2 * mask + 1
    slots = np.full(mask + 1, -1, np.int32)
    numbers, rows = np.empty(len(hashes), np.int32), np.empty(len(hashes), np.int64)
    seen = np.empty_like(hashes)
    count = 0
    for row in range(len(hashes)):
        slot = hashes[row] & mask
        while slots[slot] >= 0 and seen[slots[slot]] != hashes[row]:
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            slots[slot], seen[count], rows[count] = count, hashes[row], row
            count += 1
        numbers[row] = slots[slot]
    return numbers, rows[:count]
