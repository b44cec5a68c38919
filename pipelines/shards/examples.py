"""How a target becomes examples: its pages, the order of its items, and the split of long pages."""

from typing import NamedTuple

import numpy as np
from numba import njit

from ctxunits.pipelines.shards.history import UnitArrays
from ctxunits.pipelines.shards.runs import Array, allocate, first_at_least
from ctxunits.pipelines.shards.visibility import ItemArrays

NOT_SHOWN = -1

_FEW = 16
_LAST_KEY = np.iinfo(np.int64).max


class Examples(NamedTuple):
    """E examples in the order of their units, with C candidates."""

    ids: Array  # int64 [E]
    request_keys: Array  # int64 [E]
    units: Array  # int64 [E]: the target's row in `units`
    pooled: Array  # bool [E]: whether the target's candidates were logged
    offsets: Array  # int64 [E + 1]: each example's candidates
    rows: Array  # int32 [C]: the row that gives a candidate its features
    shown_rows: Array  # int32 [C]: the row that gives it its labels, or NOT_SHOWN


def find_examples(units: UnitArrays, items: ItemArrays) -> Examples:
    """Cuts each target into examples: of its candidate rows, or its shown rows if it has none."""
    targets = units.targets
    firsts, stops = items.candidate_offsets[:-1][targets], items.candidate_offsets[1:][targets]
    pooled = stops > firsts
    firsts = np.where(pooled, firsts, items.shown_offsets[:-1][targets])
    sizes = np.where(pooled, stops, items.shown_offsets[1:][targets]) - firsts
    requests = units.columns.hashes("request_id")[targets]

    rows = allocate(int(sizes.sum()), np.int32)
    rules = units.rules
    owners, numbers, offsets = _deal(
        requests,
        firsts,
        sizes,
        items.ids,
        items.times,
        rules.page_pause_ms,
        rules.max_candidates,
        rows,
    )
    shown_rows = rows
    if pooled.any():
        shown_rows = _find_shown(targets, sizes, rows, items.shown_offsets, items.ids)

    keys = mix_each(units.domains[targets], units.users[targets])
    keys = mix_each(mix_each(keys, requests), units.times[targets])[owners]
    ids = mix_each(keys, numbers)
    return Examples(ids, keys, targets[owners], pooled[owners], offsets, rows, shown_rows)


@njit(cache=True, nogil=True)
def mix(first: int, second: int) -> int:
    """SplitMix64's finaliser over two hashes. Example ids and orders depend on it staying as is."""
    state = np.uint64(first) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(second)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(state ^ state >> np.uint64(31))  # type: ignore[return-value]


@njit(cache=True, nogil=True)
def mix_each(first: Array, second: Array) -> Array:
    mixed = np.empty_like(first)
    for row in range(len(first)):
        mixed[row] = mix(first[row], second[row])
    return mixed


@njit(cache=True, nogil=True)
def _deal(
    requests: Array,
    firsts: Array,
    sizes: Array,
    item_ids: Array,
    times: Array,
    pause: int,
    most: int,
    rows: Array,
) -> tuple[Array, Array, Array]:
    """Fills `rows`. Returns each example's target, its number in that target, and the offsets."""
    # There are no more examples than rows, and pages that are never touched cost no memory.
    owners, numbers = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    offsets = np.empty(len(rows) + 1, np.int64)
    keys, order = np.empty(len(rows) + _FEW, np.int64), np.empty(len(rows), np.int64)
    example = at = 0
    for target in range(len(requests)):
        first, size = np.uint64(firsts[target]), sizes[target]
        earliest = latest = times[first]
        for place in range(np.uint64(size)):
            time = times[first + place]
            earliest, latest = min(earliest, time), max(latest, time)
            keys[place] = mix(requests[target], item_ids[first + place])
        if size <= min(_FEW, most) and latest - earliest <= pause:
            _sort_few(keys, size, firsts[target], rows, at)
            owners[example], numbers[example], offsets[example] = target, 0, at
            example += 1
            at += size
            continue

        for place in range(size):
            keys[place], order[place] = times[firsts[target] + place], firsts[target] + place
        _sort(keys, order, 0, size)
        number = start = 0
        while start < size:
            stop = start + 1
            while stop < size and keys[stop] - keys[stop - 1] <= pause:
                stop += 1
            for place in range(start, stop):
                keys[place] = mix(requests[target], item_ids[order[place]])
            _sort(keys, order, start, stop)
            parts = (stop - start + most - 1) // most
            for part in range(parts):
                owners[example], numbers[example], offsets[example] = target, number, at
                example += 1
                number += 1
                for place in range(start + part, stop, parts):
                    rows[at] = order[place]
                    at += 1
            start = stop
    offsets[example] = at
    return owners[:example], numbers[:example], offsets[: example + 1].copy()


@njit(cache=True, nogil=True)
def _find_shown(targets: Array, sizes: Array, rows: Array, offsets: Array, ids: Array) -> Array:
    """For each of the targets' rows, its unit's shown row of the same item."""
    shown_rows = np.empty_like(rows)
    keys, order = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    at = 0
    for target, unit in enumerate(targets):
        shown = offsets[unit + 1] - offsets[unit]
        for place in range(shown):
            keys[place], order[place] = ids[offsets[unit] + place], offsets[unit] + place
        _sort(keys, order, 0, shown)
        for candidate in range(at, at + sizes[target]):
            item = ids[rows[candidate]]
            place = first_at_least(keys, 0, shown, item)
            found = place < shown and keys[place] == item
            shown_rows[candidate] = order[place] if found else NOT_SHOWN
        at += sizes[target]
    return shown_rows


@njit(inline="always")
def _sort_few(keys: Array, size: int, first: int, rows: Array, at: int) -> None:
    """Sorts one short page by counting lesser keys, where a sort would mispredict its branches.

    A key's place stands in for its last bits, to part equal ones.
    """
    for place in range(_FEW):
        keys[place] = keys[place] & -_FEW | place if place < size else _LAST_KEY
    for place in range(size):
        rank = 0
        for other in range(_FEW):
            rank += keys[other] < keys[np.uint64(place)]
        rows[np.uint64(at + rank)] = first + place


@njit(cache=True, nogil=True)
def _sort(keys: Array, rows: Array, start: int, stop: int) -> None:
    """Shell's sort of a range of both by `keys`: in place, and quick on a few rows."""
    gap = 1
    while gap < (stop - start) // 9:
        gap = 3 * gap + 1
    while gap:
        for place in range(start + gap, stop):
            key, row = keys[place], rows[place]
            while place - gap >= start and keys[place - gap] > key:
                keys[place], rows[place] = keys[place - gap], rows[place - gap]
                place -= gap
            keys[place], rows[place] = key, row
        gap //= 3
