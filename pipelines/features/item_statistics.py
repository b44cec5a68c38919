"""How often all users saw and acted on an item, in the periods before a request's own.

Each shown item and each action counts in the period in which it became known. Counts add up, so
any share of the units may be counted anywhere, and the tables laid end to end.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit
from numpy.typing import NDArray

from ctxunits.pipelines.features.clock import period_starts
from ctxunits.pipelines.features.encoding import whole
from ctxunits.pipelines.shards.hashing import hash_ids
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
    if not statistics or len(units) == 0:
        return schema.empty_table()
    lists = whole(units["items"])
    items, lengths = lists.flatten(), pc.list_value_length(lists).fill_null(0).to_numpy()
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


@dataclass(frozen=True)
class ItemCounts:
    """Running sums of the counts, by item and then period, to be looked up for any time."""

    items: Ints
    periods: Ints
    sums: NDArray[np.uint32]
    """[rows + 1, 1 + actions], of the rows before. They wrap, and their differences are exact."""
    directory: Ints
    """Where the items of each range of hashes begin."""
    statistics: ItemStatistics
    timezone: str

    @classmethod
    def of(cls, counts: pa.Table, config: Config) -> Self:
        """From tables of `count_items`, laid end to end."""
        names = counts_schema(config.action_names).names[3:]
        rows = (
            pl.LazyFrame(counts)
            .group_by("item", "period")
            .agg(pl.col(names).sum())
            .sort("item", "period")
            .collect()
        )
        items, periods = (rows[key].to_numpy(writable=True) for key in ("item", "period"))
        sums = np.zeros((len(rows) + 1, len(names)), np.uint32)
        np.cumsum(rows.select(names).to_numpy(), axis=0, dtype=np.uint32, out=sums[1:])
        bits = max(1, (2 * rows["item"].n_unique()).bit_length())
        ranges = np.bincount((items >> (64 - bits)) + 2 ** (bits - 1), minlength=2**bits)
        directory = np.concatenate([[0], np.cumsum(ranges)])
        statistics = config.features.derived.item_statistics or ItemStatistics()
        return cls(items, periods, sums, directory, statistics, config.timezone)

    def look_up(self, items: Ints, times: Ints, lengths: Ints) -> NDArray[np.float32]:
        """A tally for each item's hash. The items come in lists, each with a time and a length."""
        ends = period_starts(times, self.statistics.period, self.timezone)
        shift = 65 - (len(self.directory) - 1).bit_length()
        table = (self.items, self.periods, self.sums, self.directory)
        return _look_up(*table, shift, items, ends, lengths, self.statistics.window)


@njit(cache=True, nogil=True)
def _look_up(
    counted: Ints,
    periods: Ints,
    sums: NDArray[np.uint32],
    directory: Ints,
    shift: int,
    items: Ints,
    ends: Ints,
    lengths: Ints,
    window: int,
) -> NDArray[np.float32]:
    tallies = np.empty((len(items), sums.shape[1]), np.float32)
    row = 0
    for unit, end in enumerate(ends):
        for _ in range(lengths[unit]):
            slot = (items[row] >> shift) + len(directory) // 2
            low, high = directory[slot], directory[slot + 1]
            stop = _first_from(counted, periods, low, high, items[row], end)
            start = _first_from(counted, periods, low, stop, items[row], end - window)
            for column in range(sums.shape[1]):
                tallies[row, column] = np.uint32(sums[stop, column] - sums[start, column])
            row += 1
    return tallies


@njit(inline="always")
def _first_from(counted: Ints, periods: Ints, low: int, high: int, item: int, period: int) -> int:
    """The first row in a range that is not before this item and period."""
    while low < high:
        middle = (low + high) // 2
        if (counted[middle], periods[middle]) < (item, period):
            low = middle + 1
        else:
            high = middle
    return low
