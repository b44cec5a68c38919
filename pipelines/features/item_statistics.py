"""How often all users saw and acted on an item, in the periods before a request's own.

Each shown item and each action counts in the period in which it became known. Counts add up, so
any share of the units may be counted anywhere, and the tables laid end to end.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit
from numpy.typing import NDArray

from ctxunits.pipelines.features.clock import period_starts
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.nesting import lengths_of, whole, without_adopted
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY, HOUR
from ctxunits.schemas.config.features import ItemStatistics
from ctxunits.schemas.tables import ACTION

Ints = NDArray[np.int64]


def counts_schema(actions: Iterable[str]) -> pa.Schema:
    """`day` is that of the units counted, `item` the id's hash, and `period` a period's start."""
    keys = [("day", pa.date32()), ("item", pa.int64()), ("period", pa.int64())]
    counts = ("shown", *(ACTION + action for action in actions))
    return pa.schema([*keys, *((name, pa.int32()) for name in counts)])


def counts_reach(config: Config) -> int:
    """How long before a target a unit may be, and still count in the target's item statistics."""
    statistics = config.features.derived.item_statistics
    return statistics.window + DAY + HOUR + _longest_wait(config) if statistics else 0


def _longest_wait(config: Config) -> int:
    """The latest after a unit's time that its items and their matched actions can become known."""
    label_delay = max(source.label_delay or 0 for source in config.sources.values())
    windows = sum(action.window for action in config.actions.values())
    return config.units.max_span + max(windows, label_delay) + config.matching.known_delay


def count_items(units: pa.Table, config: Config) -> pa.Table:
    """Counts rows of the units table. It reads `day`, `time`, `event` and the items' times."""
    schema = counts_schema(config.action_names)
    statistics = config.features.derived.item_statistics
    if not statistics or len(units := without_adopted(units)) == 0:
        return schema.empty_table()
    lists = whole(units["items"])
    items, lengths = lists.flatten(), lengths_of(lists)
    hashes = hash_ids(pc.struct_field(items, "item_id"))
    days = np.repeat(units["day"].cast(pa.int32()).to_numpy(), lengths)
    # A stated label time can be any time at all. Past `counts_reach` it would count only if the
    # days happened to be built together.
    deadlines = np.repeat(units["time"].to_numpy() + _longest_wait(config), lengths)
    events = np.repeat(units["event"].to_numpy(), lengths)

    parts = []
    for name in schema.names[3:]:
        stamps = pc.struct_field(items, "time" if name == "shown" else name)
        known = stamps.fill_null(np.iinfo(np.int64).max).to_numpy()
        counted = ~events if name == "shown" else known <= deadlines
        rows = slice(None) if counted.all() else np.flatnonzero(counted)
        periods = period_starts(known[rows], statistics.period, config.timezone)
        keys = pl.LazyFrame({"day": days[rows], "item": hashes[rows], "period": periods})
        parts.append(keys.group_by(pl.all()).len(name))
    counts = pl.concat(parts, how="diagonal").with_columns(pl.col(schema.names[3:]).fill_null(0))
    return counts.collect().to_arrow().cast(schema)


class Tallies(Protocol):
    """Anything that can give the item statistics of some targets."""

    def look_up(self, items: Ints, times: Ints, lengths: Ints) -> NDArray[np.float32]:
        """A tally for each item's hash. The items come in lists, each with a time and a length."""


@dataclass(frozen=True)
class ItemCounts:
    """Running sums of the counts, by item and then period, to be looked up for any time."""

    periods: Ints
    """The start of every period with a count, sorted."""
    items: Ints
    """Each item's hash, sorted."""
    shift: int
    directory: Ints
    """Where the items begin for each value of `hash >> shift`, from that of the first item on."""
    offsets: Ints
    """Each item's rows."""
    rows: NDArray[np.uint32]
    """A period's number, and the sums of the rows before. Sums wrap; differences are exact."""
    statistics: ItemStatistics
    timezone: str

    @classmethod
    def of(cls, counts: pa.Table, config: Config) -> Self:
        """From tables of `count_items`, laid end to end."""
        items, item_numbers = _numbered(counts["item"])
        periods, period_numbers = _numbered(counts["period"])
        names = counts_schema(config.action_names).names[3:]
        tallies = np.stack([counts[name].to_numpy() for name in names], axis=1)
        by_period = _stable_order(period_numbers, np.arange(len(counts)), len(periods))
        order = _stable_order(item_numbers, by_period, len(items))
        offsets, rows = _accumulate(order, item_numbers, period_numbers, tallies, len(items))
        least, most = (int(items[0]), int(items[-1])) if len(items) else (0, 0)
        shift = min(63, max(0, (most - least).bit_length() - (2 * len(items) + 1).bit_length()))
        directory = np.concatenate([[0], np.bincount((items >> shift) - (least >> shift)).cumsum()])
        statistics = config.features.derived.item_statistics or ItemStatistics()
        return cls(periods, items, shift, directory, offsets, rows, statistics, config.timezone)

    def look_up(self, items: Ints, times: Ints, lengths: Ints) -> NDArray[np.float32]:
        own = period_starts(times, self.statistics.period, self.timezone)
        spans = np.searchsorted(self.periods, np.stack([own - self.statistics.window, own], axis=1))
        numbers = _find_items(self.items, self.directory, self.shift, items)
        tallies: NDArray[np.float32] = _sum_spans(
            self.offsets, self.rows, len(self.periods), numbers, spans, lengths
        )
        return tallies


def _numbered(column: pa.ChunkedArray) -> tuple[Ints, Ints]:
    """A column's distinct values, sorted, and each row's place among them."""
    coded = pc.dictionary_encode(whole(column))
    values, places = np.unique(coded.dictionary.to_numpy(), return_inverse=True)
    return values, places[coded.indices.to_numpy()]


@njit(cache=True, nogil=True)
def _stable_order(keys: Ints, rows: Ints, distinct: int) -> Ints:
    """A counting sort of the rows by their keys."""
    places = np.zeros(distinct + 1, np.int64)
    for key in keys:
        places[key + 1] += 1
    places = np.cumsum(places)
    order = np.empty_like(rows)
    for row in rows:
        order[places[keys[row]]] = row
        places[keys[row]] += 1
    return order


@njit(cache=True, nogil=True)
def _accumulate(
    order: Ints, items: Ints, periods: Ints, tallies: NDArray[np.int32], distinct: int
) -> tuple[Ints, NDArray[np.uint32]]:
    offsets = np.zeros(distinct + 1, np.int64)
    rows = np.zeros((len(order) + 1, 1 + tallies.shape[1]), np.uint32)
    end, last = 0, (-1, -1)
    for row in order:
        if (items[row], periods[row]) != last:
            last = items[row], periods[row]
            rows[end, 0] = periods[row]
            end += 1
            offsets[items[row] + 1] = end
            for column in range(1, rows.shape[1]):
                rows[end, column] = rows[end - 1, column]
        for column in range(1, rows.shape[1]):
            rows[end, column] += tallies[row, column - 1]
    return offsets, rows[: end + 1].copy()


@njit(cache=True, nogil=True)
def _find_items(items: Ints, directory: Ints, shift: int, wanted: Ints) -> Ints:
    """The place of each wanted hash among the items, or -1."""
    numbers = np.full(len(wanted), -1)
    for row, item in enumerate(wanted):
        if len(items) == 0 or not items[0] <= item <= items[-1]:
            continue
        slot = (item >> shift) - (items[0] >> shift)
        for place in range(directory[slot], directory[slot + 1]):
            if items[place] == item:
                numbers[row] = place
    return numbers


@njit(cache=True, nogil=True)
def _sum_spans(
    offsets: Ints, rows: NDArray[np.uint32], periods: int, numbers: Ints, spans: Ints, lengths: Ints
) -> NDArray[np.float32]:
    tallies = np.zeros((len(numbers), rows.shape[1] - 1), np.float32)
    end = 0
    for unit, length in enumerate(lengths):
        end += length
        for row in range(end - length, end):
            if numbers[row] < 0:
                continue
            low, high = offsets[numbers[row]], offsets[numbers[row] + 1]
            start = _first_from(rows, low, high, spans[unit, 0], periods)
            stop = _first_from(rows, low, high, spans[unit, 1], periods)
            for column in range(1, rows.shape[1]):
                tallies[row, column - 1] = np.uint32(rows[stop, column] - rows[start, column])
    return tallies


@njit(inline="always")
def _first_from(rows: NDArray[np.uint32], low: int, high: int, period: int, periods: int) -> int:
    """An item's first row from that period on.

    It has at most one row a period, which narrows the search: to nothing, if it has one in each.
    """
    low, high = max(low, high - (periods - period)), min(high, low + period)
    while low < high:
        middle = (low + high) // 2
        before = rows[middle, 0] < period
        low, high = (middle + 1, high) if before else (low, middle)
    return low
