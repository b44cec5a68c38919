"""How a target becomes examples: its pages, the order of its items, and the split of long pages."""

from typing import NamedTuple

import numpy as np
from numba import njit

from ctxunits.pipelines.shards.columns import Array
from ctxunits.pipelines.shards.history import UnitArrays, first_at_least
from ctxunits.pipelines.shards.visibility import ItemArrays

NOT_SHOWN = -1


class Examples(NamedTuple):
    """E examples in the order of their units, with C candidates."""

    ids: Array  # int64 [E]
    request_keys: Array  # int64 [E]
    units: Array  # int64 [E]: the target's row in `units`
    offsets: Array  # int64 [E + 1]: each example's candidates
    rows: Array  # int32 [C]: the row that gives a candidate its features
    shown_rows: Array  # int32 [C]: the row that gives it its labels, or NOT_SHOWN


def find_examples(units: UnitArrays, items: ItemArrays) -> Examples:
    return Examples(
        *_deal(
            units.targets,
            (units.columns.hashes("request_id"), units.users, units.domains, units.times),
            (items.shown_offsets, items.candidate_offsets, items.ids, items.times),
            units.rules.page_pause_ms,
            units.rules.max_candidates,
        )
    )


@njit(cache=True, nogil=True)
def mix(first: int, second: int) -> int:
    """SplitMix64's finaliser over two hashes. Stored ids and orders depend on it staying as is."""
    state = np.uint64(first) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(second)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.int64(state ^ state >> np.uint64(31))  # type: ignore[return-value]


@njit(cache=True, nogil=True)
def _deal(
    targets: Array, units: tuple[Array, ...], items: tuple[Array, ...], pause: int, most: int
) -> tuple[Array, ...]:
    requests, users, domains, unit_times = units
    shown_offsets, candidate_offsets, item_ids, times = items
    # No more examples or candidates than rows. Pages that are never touched cost no memory.
    room = len(times)
    ids, request_keys = np.empty(room, np.int64), np.empty(room, np.int64)
    example_units, offsets = np.empty(room, np.int64), np.empty(room + 1, np.int64)
    rows, shown_rows = np.empty(room, np.int32), np.empty(room, np.int32)
    keys, order = np.empty(room, np.int64), np.empty(room, np.int64)
    example = at = 0
    for unit in targets:
        request = requests[unit]
        request_key = mix(mix(mix(domains[unit], users[unit]), request), unit_times[unit])
        first, size = candidate_offsets[unit], candidate_offsets[unit + 1] - candidate_offsets[unit]
        has_candidates = size > 0
        if not has_candidates:
            first, size = shown_offsets[unit], shown_offsets[unit + 1] - shown_offsets[unit]
        for place in range(size):
            keys[place], order[place] = times[first + place], first + place
        _sort(keys, order, 0, size)

        first_example, first_at, start = example, at, 0
        while start < size:
            stop = start + 1
            while stop < size and keys[stop] - keys[stop - 1] <= pause:
                stop += 1
            for place in range(start, stop):
                keys[place] = mix(request, item_ids[order[place]])
            _sort(keys, order, start, stop)
            parts = 1 if stop - start <= most else (stop - start + most - 1) // most
            for part in range(parts):
                ids[example] = mix(request_key, example - first_example)
                request_keys[example], example_units[example] = request_key, unit
                offsets[example] = at
                example += 1
                place = start + part
                while place < stop:
                    rows[at] = shown_rows[at] = order[place]
                    at += 1
                    place += parts
            start = stop

        if has_candidates:
            first, size = shown_offsets[unit], shown_offsets[unit + 1] - shown_offsets[unit]
            for place in range(size):
                keys[place], order[place] = item_ids[first + place], first + place
            _sort(keys, order, 0, size)
            for candidate in range(first_at, at):
                item = item_ids[rows[candidate]]
                place = first_at_least(keys, 0, size, item)
                found = place < size and keys[place] == item
                shown_rows[candidate] = order[place] if found else NOT_SHOWN
    offsets[example] = at
    return (
        ids[:example].copy(),
        request_keys[:example].copy(),
        example_units[:example].copy(),
        offsets[: example + 1].copy(),
        rows[:at],
        shown_rows[:at],
    )


@njit(cache=True, nogil=True)
def _sort(keys: Array, rows: Array, start: int, stop: int) -> None:
    """Shell's sort of a range of both by `keys`: in place, and quick on the usual few rows."""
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
