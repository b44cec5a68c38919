"""Brings item statistics, which are kept by item, to the tasks that pack, which work by user.

While the counts are few, each process holds them all. Otherwise they are exchanged through files:

1. For each range of users, `ask` writes which items its targets have, and in which periods.
2. For each range of items, `answer` reads those questions and the counts, and writes the tallies.
3. A task that packs reads the tallies of its own users.
"""

import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctxunits.pipelines.features import ItemCounts, counts_schema
from ctxunits.pipelines.features.clock import period_starts
from ctxunits.pipelines.lake.files import Lake, row_groups_within
from ctxunits.pipelines.lake.item_counts import ByItem, read_by_item, write_by_item
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.manifest import Hashes
from ctxunits.pipelines.stages.grouping import Ints, group_offsets
from ctxunits.pipelines.stages.nesting import LISTS, lengths_of, whole
from ctxunits.pipelines.stages.rows import bucket_of
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.features import ItemStatistics

_IDS = pa.list_(pa.struct([("item_id", pa.string())]))
ASKED_FROM = pa.schema(
    {"user_hash": pa.int64(), "time": pa.int64(), "target": pa.bool_()} | dict.fromkeys(LISTS, _IDS)
)
"""The columns of the units that `ask` reads."""
_QUESTIONS = pa.schema({"item": pa.int64(), "period": pa.int64(), "asker": pa.int64()})

_held: dict[str, ItemCounts] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class AllCounts:
    """Files of counts that are few enough for a process to read once, for all of its tasks."""

    config: Config
    paths: tuple[str, ...]
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """A Spark worker outlives a job, and the next may read the same files under another config."""

    def of_users(self, lake: Lake, hashes: Hashes) -> ItemCounts:
        with _lock:
            if self.key not in _held:
                _held.clear()
                rows = lake.read_parquet(self.paths, counts_schema(self.config.action_names))
                _held[self.key] = ItemCounts.of(rows, self.config)
            return _held[self.key]


def release_counts() -> None:
    """Frees the counts that this process holds."""
    with _lock:
        _held.clear()


@dataclass(frozen=True)
class Answers:
    """The files of tallies that `answer` wrote, for so many equal ranges of users."""

    config: Config
    paths: tuple[str, ...]
    askers: int

    def of_users(self, lake: Lake, hashes: Hashes) -> "_Tallies":
        first, last = bucket_of(np.array(hashes), self.askers).tolist()
        tables = [_answers_schema(self.config).empty_table()]
        for path in self.paths:
            with lake.open_parquet(path) as parquet:
                groups = row_groups_within(parquet, "asker", (first, last))
                tables.append(parquet.read_row_groups(groups, use_threads=False))
        rows = pl.DataFrame(pa.concat_tables(tables)).drop("asker").rechunk()
        return _Tallies(self.config, rows if first == last else rows.unique(["item", "period"]))


@dataclass(frozen=True)
class _Tallies:
    config: Config
    rows: pl.DataFrame
    """The tally of each `item` and `period` that was asked for, unless it is all 0."""

    def look_up(self, items: Ints, times: Ints, lengths: Ints) -> NDArray[np.float32]:
        periods = _periods(times, self.config).repeat(lengths)
        keys = pl.DataFrame({"item": items, "period": periods})
        found = keys.join(self.rows, on=keys.columns, how="left", maintain_order="left")
        return found.drop(keys.columns).fill_null(0).to_numpy(order="c", writable=True)


def ask(lake: Lake, config: Config, asker: int, units: pa.Table) -> ByItem:
    """Writes each item of these units' targets once for each period in which it is a target."""
    targets = units.filter(units["target"])
    periods, asked = _periods(targets["time"].to_numpy(), config), []
    for lists in (whole(targets[name]) for name in LISTS):
        items = hash_ids(pc.struct_field(lists.flatten(), "item_id"))
        asked.append(pl.DataFrame({"item": items, "period": periods.repeat(lengths_of(lists))}))
    questions = pl.concat(asked).unique().with_columns(asker=pl.lit(asker, pl.Int64))
    return write_by_item(lake, None, questions.to_arrow())


def answer(
    lake: Lake, config: Config, counts: Sequence[ByItem], questions: Sequence[ByItem], items: Hashes
) -> str:
    """Writes the tallies that were asked of a range of items, with a row group for each asker."""
    own = read_by_item(lake, counts, counts_schema(config.action_names), items)
    asked = read_by_item(lake, questions, _QUESTIONS, items)
    hashes, periods = (np.array(asked[name]) for name in ("item", "period"))
    tallies = ItemCounts.of(own, config).look_up(hashes, periods, np.ones_like(hashes))
    columns = [*asked.columns, *np.ascontiguousarray(tallies.T)]
    answers = pa.table(columns, _answers_schema(config)).filter(tallies.any(axis=1))
    ends = np.unique(group_offsets(answers["asker"].to_numpy(), 0)).tolist()
    shares = [answers.slice(start, stop - start) for start, stop in pairwise(ends)] or [answers]
    return lake.write_parquet("counts/undated", *shares, write_statistics=["asker"])[0]


def _answers_schema(config: Config) -> pa.Schema:
    names = counts_schema(config.action_names).names[3:]
    return pa.schema([*_QUESTIONS, *((name, pa.float32()) for name in names)])


def _periods(times: Ints, config: Config) -> Ints:
    statistics = config.features.derived.item_statistics or ItemStatistics()
    return period_starts(times, statistics.period, config.timezone)
