"""The order of an epoch's batches: a pure function of the shard indexes, an `Order` and the epoch.

Blocks are shuffled and grouped into windows. A window's requests are shuffled, singly or a few
neighbours at a time, and cut into batches. The list of all windows' batches is cut into lanes of
equal length, and the epoch takes a batch from each lane in turn:

    windows   | a0 a1 a2 a3 | b0 b1 | c0 c1 c2 |
    lanes     | a0 a1 a2 | a3 b0 b1 | c0 c1 c2 |       every second lane runs backwards
    epoch       a0 b1 c0   a1 b0 c1   a2 a3 c2

So a place in the epoch is one integer, whatever the number of ranks. A rank takes every R-th
batch, and if R divides the number of lanes, it reads only its own share of the windows.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import njit

from ctxunits.pipelines.shards.chains import Block
from ctxunits.pipelines.shards.examples import mix
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.index import ExampleIndex
from ctxunits.pipelines.shards.reader import READERS
from ctxunits.pipelines.shards.runs import (
    AHEAD,
    Array,
    first_at_least,
    offsets_of,
    prefetch,
    rows_of,
)
from ctxunits.pipelines.shards.snapshot import Snapshot


@dataclass(frozen=True)
class Order:
    """All that decides the batches, apart from the data and the epoch."""

    max_tokens: int
    max_units: int
    times: tuple[int | None, int | None]
    gaps: tuple[tuple[int, int], ...]
    domains: tuple[str, ...] | None
    shuffle: bool
    by_day: bool
    seed: int
    lanes: int
    window_blocks: int
    together: int


class Window(NamedTuple):
    blocks: list[Block]
    seed: int


class Cuts(NamedTuple):
    """A window's batches. Examples are numbered through the indexes of its blocks."""

    examples: Array
    offsets: Array

    def batch(self, number: int) -> Array:
        """A batch's examples, sorted to be kind to the caches and keep a request together."""
        return np.sort(self.examples[self.offsets[number] : self.offsets[number + 1]])


class Place(NamedTuple):
    lane: int
    window: int
    batch: int
    next_window: int | None
    """The window that the lane will need after this one."""


class Totals(NamedTuple):
    """The size of an epoch, or of a part of one."""

    batches: int = 0
    requests: int = 0
    tokens: int = 0
    history_units: int = 0
    """Counted once for each request."""


class EpochPlan:
    """Where each batch of an epoch comes from. It reads every index once."""

    def __init__(self, snapshot: Snapshot, order: Order, epoch: int) -> None:
        self._snapshot, self.order, self.epoch = snapshot, order, epoch
        blocks = snapshot.blocks()
        stages = [blocks]
        if order.by_day:
            stages = [
                [block.of_days([day]) for block in blocks if day in block.days]
                for day in snapshot.days
            ]
        seed = mix(order.seed, epoch if order.shuffle else 0)
        grouped = [self._group(stage, mix(seed, number)) for number, stage in enumerate(stages)]
        self.windows = [window for windows in grouped for window in windows]
        with ThreadPoolExecutor(READERS) as pool:
            counts = list(pool.map(self._count, self.windows))
        self.totals = Totals(*map(sum, zip(*counts, strict=True)))
        self._window_offsets = offsets_of(np.array([own.batches for own in counts], np.int64))
        self._stage_offsets = self._window_offsets[offsets_of(np.array([*map(len, grouped)]))]

    def __len__(self) -> int:
        return int(self._window_offsets[-1])

    def locate(self, position: int) -> Place:
        """Where the epoch's batch of that number comes from."""
        stage = _range_holding(self._stage_offsets, position)
        start, stop = map(int, self._stage_offsets[stage : stage + 2])
        turn, lane = divmod(position - start, self.order.lanes)
        length, longer = divmod(stop - start, self.order.lanes)
        first = start + lane * length + min(lane, longer)
        last = first + length + (lane < longer) - 1
        # Neighbours then reach the window that they share at the same time, and it is read once.
        batch = last - turn if lane % 2 else first + turn
        window = _range_holding(self._window_offsets, batch)
        low, high = map(int, self._window_offsets[window : window + 2])
        beyond = low - 1 if lane % 2 else high
        following = (
            _range_holding(self._window_offsets, beyond) if first <= beyond <= last else None
        )
        return Place(lane, window, batch - low, following)

    def cut(self, window: Window, indexes: Iterable[ExampleIndex]) -> Cuts:
        """The window's batches, from the index of each of its blocks."""
        return self._cut(window, map(self._describe, indexes))

    def _cut(self, window: Window, parts: Iterable[tuple[Array, Array, Array]]) -> Cuts:
        order = self.order
        tokens, first, wanted = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        starts = np.flatnonzero(first)
        requests = np.flatnonzero(wanted[starts])
        if order.shuffle:
            requests = _shuffled_in_groups(requests, order.together, window.seed)
        examples, totals, offsets = _line_up(
            requests, np.append(starts, len(first)), tokens, order.max_tokens
        )
        return Cuts(examples, offsets[_even_cuts(totals, order.max_tokens)])

    def _count(self, window: Window) -> Totals:
        indexes = [*map(self._snapshot.index, window.blocks)]
        described = [*map(self._describe, indexes)]
        requests = tokens = units = 0
        for index, (sizes, first, wanted) in zip(indexes, described, strict=True):
            lengths = np.minimum(index.history_units[first & wanted], self.order.max_units)
            requests, units = requests + len(lengths), units + int(lengths.sum())
            tokens += int(sizes.sum(where=wanted))
        return Totals(len(self._cut(window, described).offsets) - 1, requests, tokens, units)

    def _group(self, blocks: list[Block], seed: int) -> list[Window]:
        numbers = np.arange(len(blocks))
        if self.order.shuffle:
            _shuffle(numbers, seed)
        # A joined block is as large as two others at least.
        weight = len(blocks) + sum(block.is_joined for block in blocks)
        count = min(-(-weight // self.order.window_blocks), len(blocks))
        return [
            Window([blocks[number] for number in part], mix(seed, window))
            for window, part in enumerate(np.array_split(numbers, count) if count else [])
        ]

    def _describe(self, index: ExampleIndex) -> tuple[Array, Array, Array]:
        """Each example's tokens, whether it opens a request, and whether it is wanted."""
        order = self.order
        start, stop = order.times
        wanted = np.ones(len(index.time), bool)
        if start is not None:
            wanted &= index.time >= start
        if stop is not None:
            wanted &= index.time < stop
        for start, stop in order.gaps:
            wanted &= (index.time < start) | (stop <= index.time)
        if order.domains is not None:
            wanted &= np.isin(index.domain, [hash_id(domain) for domain in order.domains])
        tokens = index.tokens(self._snapshot.schema.extra_tokens, order.max_units)
        return tokens, index.first, wanted


def _range_holding(offsets: Array, place: int) -> int:
    return int(offsets.searchsorted(place, "right")) - 1


def _shuffled_in_groups(requests: Array, size: int, seed: int) -> Array:
    """Keeps neighbours together, which are mostly one user's. Each seed cuts other groups."""
    if size == 1:
        _shuffle(requests, seed)
        return requests
    starts = np.arange(-(seed % size), len(requests), size)
    _shuffle(starts, seed)
    starts, stops = starts.clip(0), (starts + size).clip(max=len(requests))
    shuffled: Array = requests[rows_of(starts, stops - starts)]
    return shuffled


@njit(cache=True, nogil=True)
def _shuffle(values: Array, seed: int) -> None:
    """Shuffles in place by our own hash, since NumPy's order may change with its release."""
    for place in range(len(values) - 1, 0, -1):
        other = (mix(seed, place) >> 32 & 0xFFFFFFFF) * (place + 1) >> 32
        values[place], values[other] = values[other], values[place]


@njit(cache=True, nogil=True)
def _line_up(
    requests: Array, request_offsets: Array, tokens: Array, budget: int
) -> tuple[Array, Array, Array]:
    """The examples of those requests, and the tokens and examples before each place to cut.

    A request's examples share a history, which the network computes once if they share a batch.
    So they may be parted only if they are over the budget together.
    """
    examples = np.empty(len(tokens), np.int64)
    totals, offsets = np.zeros(len(tokens) + 1, np.int64), np.zeros(len(tokens) + 1, np.int64)
    count = places = total = 0
    for place, request in enumerate(requests):
        prefetch(request_offsets, requests[min(place + 2 * AHEAD, len(requests) - 1)])
        prefetch(tokens, request_offsets[requests[min(place + AHEAD, len(requests) - 1)]])
        start, stop = request_offsets[request], request_offsets[request + 1]
        together = 0
        for example in range(start, stop):
            together += tokens[example]
        for example in range(start, stop):
            examples[count] = example
            count += 1
            total += tokens[example]
            if together > budget or example == stop - 1:
                places += 1
                totals[places], offsets[places] = total, count
    return examples[:count], totals[: places + 1], offsets[: places + 1]


def _even_cuts(totals: Array, budget: int) -> Array:
    """As few batches as the budget allows, under the least budget that needs no more."""
    best: Array = _greedy_cuts(totals, budget)
    low, high = int(totals[-1]) // max(len(best) - 1, 1), budget
    while high - low > budget // 200:
        middle = (low + high) // 2
        cuts = _greedy_cuts(totals, middle)
        if len(cuts) == len(best):
            best, high = cuts, middle
        else:
            low = middle + 1
    return best


@njit(cache=True, nogil=True)
def _greedy_cuts(totals: Array, budget: int) -> Array:
    """Where to cut so that each batch is as full as it may be. An oversize example stands alone."""
    cuts = np.empty(len(totals), np.int64)
    cuts[0] = count = at = 0
    while at < len(totals) - 1:
        at = max(at + 1, first_at_least(totals, at, len(totals), totals[at] + budget + 1) - 1)
        count += 1
        cuts[count] = at
    return cuts[: count + 1].copy()
