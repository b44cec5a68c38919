"""What a block tells of itself before it is read: its examples' sizes, and its request ids."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import date, timedelta
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from ctxunits.pipelines.shards.codec import DELTAS, from_parquet, to_parquet
from ctxunits.pipelines.shards.columns import Stack
from ctxunits.pipelines.shards.examples import NOT_SHOWN, Examples, find_examples
from ctxunits.pipelines.shards.history import UnitArrays
from ctxunits.pipelines.shards.manifest import DayCounts
from ctxunits.pipelines.shards.outline import FOLDED_ROWS
from ctxunits.pipelines.shards.runs import Array, offsets_of
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.pipelines.shards.visibility import ItemArrays

INDEX, REQUESTS = "index.parquet", "requests.bloom"

_EPOCH = date(1970, 1, 1)
# With these, one block in 200 is read in vain.
_BITS_PER_REQUEST, _PROBES = 12, 5


@dataclass(frozen=True)
class ExampleIndex:
    """A row for each of a block's examples, in the order of its units."""

    time: Array  # int64
    day: Array  # int32: days since 1970
    domain: Array  # int64: its hash
    first: Array  # bool: whether it is the first example of its request
    candidates: Array  # int32
    history_units: Array  # int32
    history_items: Array  # int32
    widest: Array  # int32: no unit of its history has more items

    def tokens(self, extra_tokens: int, max_units: int) -> Array:
        """Each example's tokens. For a history that `max_units` cuts short, an upper bound."""
        units = np.minimum(self.history_units, max_units, dtype=np.int64)
        items = np.minimum(self.history_items - (self.history_units - units), units * self.widest)
        tokens: Array = items + self.candidates + (units + 1) * extra_tokens
        return tokens

    def take(self, rows: Array) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def encode(self) -> bytes:
        deltas = dict.fromkeys(["time", "history_units", "history_items"], DELTAS)
        return to_parquet(pa.table(vars(self)), deltas)

    @classmethod
    def decode(cls, data: pa.Buffer) -> Self:
        table = from_parquet(data)
        return cls(*(table[field.name].to_numpy() for field in fields(cls)))

    @classmethod
    def end_to_end(cls, indexes: Sequence[Self]) -> Self:
        if len(indexes) == 1:
            return indexes[0]
        return cls(*map(np.concatenate, zip(*(vars(i).values() for i in indexes), strict=True)))


class HistorySizes(NamedTuple):
    """What the index says of a history, for each of some units. All are int32."""

    units: Array
    items: Array
    widest: Array


def history_sizes(units: UnitArrays, items: ItemArrays, targets: Array) -> HistorySizes:
    """The sizes of these units' histories, with the rows that an outline has folded away."""
    histories, rows = units.histories(targets), np.diff(items.shown_offsets)
    counted, shown = items.sizes(histories, units.times[targets])
    if FOLDED_ROWS in units.columns:
        folded = units.columns.numbers(FOLDED_ROWS, np.int64)
        before = offsets_of(folded)
        of_runs = offsets_of(before[histories.stops] - before[histories.starts])
        shown, rows = shown + np.diff(of_runs[histories.offsets]), rows + folded
    # A running maximum that starts afresh with each timeline, whose number is in the high bits.
    widest = np.maximum.accumulate(units.firsts << 32 | rows)[targets] & 0xFFFFFFFF
    return HistorySizes(*(column.astype(np.int32) for column in (counted, shown, widest)))


def index_block(
    block: Timelines, actions: Sequence[str], rules: ExampleRules, sizes: HistorySizes | None = None
) -> tuple[ExampleIndex, dict[str, DayCounts]]:
    """The block's index, and its counts by day.

    A block that does not hold its histories needs their `sizes`, with a row for each unit.
    """
    units = UnitArrays(block, rules)
    # When an action became known changes nothing here.
    items = ItemArrays(Stack([block.items]), units, ())
    examples = find_examples(units, items)
    targets = examples.units
    index = ExampleIndex(
        units.times[targets],
        units.days[targets],
        units.domains[targets],
        np.diff(targets, prepend=-1) > 0,
        np.diff(examples.offsets).astype(np.int32),
        *(history_sizes(units, items, targets) if sizes is None else (c[targets] for c in sizes)),
    )
    return index, _count_days(index, examples, items, actions) if len(targets) else {}


def sizes_of_units(block: Timelines, index: ExampleIndex) -> HistorySizes:
    """What the block's index says of each unit's history, and 0 for those that are no target."""
    sizes = np.zeros((3, len(block.units)), np.int32)
    of_examples = np.stack([index.history_units, index.history_items, index.widest])
    sizes[:, block.units["day"].is_valid().to_numpy()] = of_examples[:, index.first]
    return HistorySizes(*sizes)


def _count_days(
    index: ExampleIndex, examples: Examples, items: ItemArrays, actions: Sequence[str]
) -> dict[str, DayCounts]:
    shown = examples.shown_rows != NOT_SHOWN
    closed = items.closed[examples.shown_rows]
    unmasked = (shown & (closed >> bit & 1).astype(bool) for bit in range(len(actions)))
    per_example = [np.diff(offsets_of(flags)[examples.offsets]) for flags in (shown, *unmasked)]
    first_day = int(index.day.min())
    counts = np.stack(
        [
            np.bincount(index.day - first_day, weights)
            for weights in (index.first, None, index.candidates, *per_example)
        ],
        axis=1,
    )
    return {
        day_text(first_day + day): DayCounts(*row[:5], dict(zip(actions[1:], row[5:], strict=True)))  # type: ignore[call-arg]
        for day, row in enumerate(counts.astype(np.int64).tolist())
        if row[0]
    }


def day_text(day: int) -> str:
    return (_EPOCH + timedelta(day)).isoformat()


def day_number(day: str) -> int:
    return (date.fromisoformat(day) - _EPOCH).days


def request_filter(units: pa.Table) -> bytes:
    """A Bloom filter of the request ids of the units that are targets."""
    hashes = Stack([units]).hashes("request_id")[units["day"].is_valid().to_numpy()]
    bits = np.zeros(8 * (1 + len(hashes) * _BITS_PER_REQUEST // 8), bool)
    bits[_probes(hashes, len(bits))] = True
    return np.packbits(bits, bitorder="little").tobytes()


def may_hold(bloom: pa.Buffer, request_hash: int) -> bool:
    places = _probes(np.array([request_hash]), 8 * len(bloom))
    return bool(np.all(np.frombuffer(bloom, np.uint8)[places // 8] >> places % 8 & 1))


def _probes(hashes: Array, bits: int) -> Array:
    low, high = hashes & 0xFFFFFFFF, hashes >> 32 & 0xFFFFFFFF
    places: Array = (low + np.arange(_PROBES)[:, None] * high) % bits
    return places
