"""A log's records as flat rows, under each way to explode them, and what each column is like."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ctxunits.jobs.check.joins import share_of
from ctxunits.jobs.init import hints
from ctxunits.jobs.init.profiling import Field, Level, numbers_in
from ctxunits.pipelines.stages.grouping import Ints, ints

Mask = NDArray[np.bool_]
Pairs = tuple[Ints, Ints]
"""Rows, each with the next row of the same key."""

BETWEEN = "\x1f"
"""Parts the entries of a list that is not exploded."""
_MOST_ROWS = 200_000


def pairs_of(*keys: Ints) -> Pairs:
    """Returns the pairs of rows that have the same codes in all these keys. -1 is no code."""
    order = np.lexsort(keys)
    rows, following = order[:-1], order[1:]
    same = np.all([(key[rows] == key[following]) & (key[rows] >= 0) for key in keys], axis=0)
    return rows[same], following[same]


def apart(pairs: Pairs, groups: Ints) -> Pairs:
    """Returns the pairs whose rows are in different groups. One list's rows agree on much."""
    differ = groups[pairs[0]] != groups[pairs[1]]
    return pairs[0][differ], pairs[1][differ]


def mean(flags: Mask) -> float:
    return float(flags.mean()) if len(flags) else 0


@dataclass(eq=False)
class Column:
    field: Field
    values: pl.Series
    """The text of each row."""
    is_list: bool = False
    is_borrowed: bool = False
    """Whether it comes from a log of requests."""

    @property
    def name(self) -> str:
        return self.field.name

    def suggests(self, key: str) -> bool:
        return hints.suggests(self.name, key)

    @cached_property
    def codes(self) -> Ints:
        """A number from 0 for each distinct value, and -1 for none."""
        return ints(self.values.rank("dense").fill_null(0)) - 1

    @cached_property
    def counts(self) -> Ints:
        """The rows of each value."""
        return np.bincount(self.codes[self.codes >= 0])

    @property
    def distinct(self) -> int:
        return len(self.counts)

    @property
    def coverage(self) -> float:
        return self.values.count() / max(len(self.values), 1)

    @property
    def top_share(self) -> float:
        """The share of its values that are the commonest one."""
        return float(self.counts.max(initial=0) / max(self.counts.sum(), 1))

    @property
    def is_unique(self) -> bool:
        return self.distinct >= 0.98 * self.values.count()

    @cached_property
    def is_set(self) -> Mask:
        """Whether each row has something other than the usual value, which may be none."""
        return np.asarray(self.codes != np.bincount(self.codes + 1).argmax() - 1)

    @cached_property
    def pairs(self) -> Pairs:
        return pairs_of(self.codes)

    @cached_property
    def numbers(self) -> pl.Series | None:
        return None if self.is_list else numbers_in(self.values)

    @cached_property
    def is_whole(self) -> bool:
        return self.numbers is not None and not (self.numbers % 1 != 0).any()

    @cached_property
    def is_flag(self) -> bool:
        return (
            self.distinct <= 3
            and self.numbers is not None
            and self.numbers.abs().le(1).all()
            and self.is_whole
        )

    def share_like(self, pattern: str) -> float:
        """Returns the share of its first values that have this pattern."""
        return share_of(self.values.drop_nulls().head(500).str.contains(pattern))

    @cached_property
    def is_prose(self) -> bool:
        return self.numbers is None and self.share_like(r"\p{L} +\w|\p{Han}{3}") > 0.3

    @cached_property
    def may_be_key(self) -> bool:
        """Whether it is of a type that ids have."""
        if self.is_list or self.is_prose or self.share_like(r"\d:\d\d|^\d{4}-\d\d-\d\d$") > 0.5:
            return False
        return self.numbers is None or self.is_whole

    @cached_property
    def id_likeness(self) -> float:
        """From 0 to 1. Ids have digits, and numbered ones are of one length or leave few gaps."""
        if self.numbers is None:
            return self.share_like(r"^[^/]*\d[^/]*$")
        numbers = np.unique(self.numbers.drop_nulls().to_numpy().astype(float))
        digits = np.log10(np.abs(numbers) + 1).astype(int)
        is_even = np.bincount(digits).max() > 0.85 * len(digits) and np.median(digits) >= 3
        return 0.9 if is_even else 0.8 * len(numbers) / (np.ptp(numbers) + 1)

    @cached_property
    def chance(self) -> float:
        """The share of all pairs of rows in which it is equal."""
        return float(((np.bincount(self.codes + 1) / len(self.codes)) ** 2).sum())

    def sameness(self, pairs: Pairs) -> float:
        """Returns how much more often than by chance it is equal within these pairs, up to 1."""
        chance = self.chance
        same = mean(self.codes[pairs[0]] == self.codes[pairs[1]])
        return (same - chance) / (1 - chance) if chance < 1 else same

    def follows_from(self, key: "Column | None", lists: Ints | None = None) -> bool:
        """Whether the rows show that the key decides its value, from one of `lists` to another."""
        if key is None or key is self:
            return False
        pairs = key.pairs if lists is None else apart(key.pairs, lists)
        return len(pairs[0]) * (1 - self.chance) >= 10 and self.sameness(pairs) > 0.9


@dataclass(eq=False)
class View:
    """The rows that a source gives if it explodes these lists."""

    explode: list[str]
    columns: list[Column]
    records: Ints
    """The record of each row."""

    def __len__(self) -> int:
        return len(self.records)

    def take(self, rows: Ints) -> "View":
        columns = (replace(one, values=one.values.gather(rows)) for one in self.columns)
        kept = [column for column in columns if column.values.count()]
        return View(self.explode, kept, self.records[rows])

    def is_exploded(self, column: Column) -> bool:
        """Whether it has a value for each entry of a list, and not one for the whole record."""
        return not column.is_list and column.field.level.name in self.explode


def views_of(fields: dict[str, Field], wanted: Mask) -> Iterator[View]:
    """Yields the wanted records as they are, and then exploded by each list or set of lists."""
    levels = dict.fromkeys(level for one in fields.values() for level in one.level.chain)
    entries = {level: np.flatnonzero(wanted[_holders(level)[level.chain[0]]]) for level in levels}
    done: list[Level] = []
    for level in levels:
        if level in done or not len(entries[level]):
            continue
        own = level.parents[entries[level]]
        beside = [
            other
            for other in levels
            if other.parent is level.parent and np.array_equal(other.parents[entries[other]], own)
        ]
        done += beside
        rows = {above: at[entries[level][:_MOST_ROWS]] for above, at in _holders(level).items()}
        rows |= {other: entries[other][:_MOST_ROWS] for other in beside}
        columns = [column for one in fields.values() if (column := _column_of(one, rows))]
        exploded = [other.name for other in levels if other in rows and other.parent]
        yield View(exploded, [one for one in columns if one.values.count()], rows[level.chain[0]])


def _column_of(one: Field, rows: dict[Level, Ints]) -> Column | None:
    """Returns the field for the rows made of these entries, if they reach it or hold its list."""
    if one.level in rows:
        return Column(one, one.cells.gather(rows[one.level]))
    if one.level.parent and one.level.parent in rows:
        return Column(one, _joined(one).gather(rows[one.level.parent]), is_list=True)
    return None


def _holders(level: Level) -> dict[Level, Ints]:
    """Returns, for the level and each above it, the entry there of each of this level's entries."""
    holders = {level: np.arange(len(level.parents))}
    while level.parent:
        holders[level.parent], level = level.parents[holders[level]], level.parent
    return holders


@lru_cache(maxsize=128)
def _joined(one: Field) -> pl.Series:
    """Returns the field's list, as one text, for each entry of the level above it."""
    assert one.level.parent
    entries = pl.DataFrame({"parent": one.level.parents, "text": one.cells}).drop_nulls()
    lists = entries.group_by("parent").agg(pl.col("text").str.join(BETWEEN))
    empty = pl.repeat(None, len(one.level.parent.parents), dtype=pl.String, eager=True)
    return empty.scatter(lists["parent"], lists["text"])
