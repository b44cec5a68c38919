"""The gather's derived features, which cost less to compute than to store.

A tally is a number of items shown and then the count of each action on them. Shards hold tallies
as whole numbers; in a batch each is followed by its actions' rates, NaN if nothing was shown. An
event shows nothing, and counts only as its action. Shapes are as in `schemas.batch`.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from numba import njit

from ctxunits.pipelines.shards.runs import Array, allocate
from ctxunits.schemas.batch import Batch, Lists
from ctxunits.schemas.derived import ACTIVITY, HISTORY_COUNTS_PREFIX, ITEM_STATISTICS
from ctxunits.schemas.features import MISSING_ID, Feature, FeatureSchema

NO_LAST_UNIT = -1
"""Stored in place of the seconds since a user's last unit, if no window holds one."""


@cache
def stored_schema(schema: FeatureSchema) -> FeatureSchema:
    """The features as shards hold them: with no rates, and no counts of the example's history."""
    actions = len(schema.actions)

    def stored(feature: Feature) -> Feature:
        if feature.name not in (ACTIVITY, ITEM_STATISTICS):
            return feature
        return replace(feature, width=feature.width - feature.width // (1 + 2 * actions) * actions)

    kept = (f for f in schema.features if not f.name.startswith(HISTORY_COUNTS_PREFIX))
    return replace(schema, features=tuple(map(stored, kept)))


def with_rates(tallies: Array, actions: int) -> Array:
    """Rows of stored tallies, as a batch holds them."""
    rows, stored = tallies.shape
    width = stored + stored // (1 + actions) * actions
    features = allocate(rows * width, np.float32).reshape(rows, width)
    _add_rates(tallies, actions, features)
    return features


def count_history(batch: Batch[Array], name: str, shown: Array, actions: int) -> Array:
    """The feature of that name: for each candidate, the history's items that share its value.

    A list sums over its ids. `shown` is bool [I], and false for the items of events. It reads only
    the batch's inputs, in which the future is hidden already.
    """
    counted = batch.items.features[name.removeprefix(HISTORY_COUNTS_PREFIX)]
    tallies = np.zeros((batch.labels.offsets[-1], 1 + actions), np.float32)
    _tally(
        counted.values if isinstance(counted, Lists) else counted,
        counted.offsets if isinstance(counted, Lists) else None,
        batch.items.feedback,
        shown,
        batch.example_offsets,
        batch.units.item_offsets,
        tallies,
    )
    return with_rates(tallies, actions)


@njit(cache=True, nogil=True, error_model="numpy")
def _add_rates(tallies: Array, actions: int, features: Array) -> None:
    # Unsigned places spare the check for negative indexes.
    one, count = np.uint64(1), np.uint64(actions)
    per_row, gap = divmod(tallies.shape[1], 1 + actions)
    for row in range(len(tallies)):
        source = place = np.uint64(0)
        for _ in range(per_row):
            shown = features[row, place] = tallies[row, source]
            for action in range(count):
                taken = tallies[row, source + one + action]
                features[row, place + one + action] = taken
                features[row, place + one + count + action] = taken / shown if shown else np.nan
            source += one + count
            place += one + count + count
        if gap:
            seconds = tallies[row, source]
            features[row, place] = np.nan if seconds == NO_LAST_UNIT else seconds


@njit(cache=True, nogil=True)
def _tally(
    values: Array,
    value_offsets: Array | None,
    feedback: Array,
    shown: Array,
    example_offsets: Array,
    item_offsets: Array,
    tallies: Array,
) -> None:
    """Puts each example's candidates in a hash table, and looks its history up there."""
    most = 0
    for stop in example_offsets[1:]:
        first, end = item_offsets[stop - 1], item_offsets[stop]
        most = max(most, _start(value_offsets, end) - _start(value_offsets, first))
    slots = np.empty(_mask(most) + 1, np.int32)
    sums = np.empty((most, tallies.shape[1]), np.int32)
    hits = np.empty(len(values) + 1, np.uint32)
    candidate = 0
    for example in range(len(example_offsets) - 1):
        unit, target = example_offsets[example], example_offsets[example + 1] - 1
        first, end = item_offsets[target], item_offsets[target + 1]
        base = _start(value_offsets, first)
        wanted = values[base : _start(value_offsets, end)]
        mask = _mask(len(wanted))
        slots[: mask + 1] = -1
        sums[: len(wanted)] = 0
        for place, value in enumerate(wanted):
            if value != MISSING_ID:
                slots[_slot(slots, mask, wanted, value)] = place

        # Whether a look-up hits cannot be predicted, so hits are first listed with no branch.
        item, found = item_offsets[unit], np.uint64(0)
        for place in range(np.uint64(_start(value_offsets, item)), np.uint64(base)):
            hits[found] = place
            found += np.uint64(slots[np.uint64(values[place] & mask)] >= 0)
        for hit in hits[:found]:
            owner = slots[_slot(slots, mask, wanted, values[hit])]
            if owner < 0:
                continue
            if value_offsets is None:
                item = np.int32(hit)
            else:
                while value_offsets[item + 1] <= hit:
                    item += 1
            marks = feedback[np.uint32(item)] << 1 | shown[np.uint32(item)]
            for column in range(np.uint64(sums.shape[1])):
                sums[np.uint32(owner), column] += marks >> np.int64(column) & 1

        for item in range(first, end):
            for value in values[_start(value_offsets, item) : _start(value_offsets, item + 1)]:
                owner = slots[_slot(slots, mask, wanted, value)]
                for column in range(sums.shape[1] if owner >= 0 else 0):
                    tallies[candidate, column] += sums[owner, column]
            candidate += 1


@njit
def _start(value_offsets: Array | None, item: int) -> int:
    """Where an item's values begin. A categorical feature has one each, and no offsets."""
    return item if value_offsets is None else int(value_offsets[item])


@njit
def _mask(values: int) -> int:
    """The low bits of a hash that index a table. It is sparse, as most look-ups miss."""
    mask = 1
    while mask < 32 * values:
        mask = 2 * mask + 1
    return mask


@njit(inline="always")
def _slot(slots: Array, mask: int, wanted: Array, value: int) -> int:
    slot = value & mask
    while slots[slot] >= 0 and wanted[slots[slot]] != value:
        slot = (slot + 1) & mask
    return slot
