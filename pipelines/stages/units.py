"""Groups exposure and candidate rows into units, in which each item counts once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numba
import numpy as np
import polars as pl

from ctxunits.pipelines.shards.runs import rows_of
from ctxunits.pipelines.stages.grouping import (
    Ints,
    Mask,
    as_text,
    break_ties,
    group_ids,
    group_offsets,
    hashes,
    ints,
    mix,
    order_by,
    ranks_of,
    run_starts,
    take,
    tied_places,
)
from ctxunits.pipelines.stages.rows import set_aside, stack
from ctxunits.pipelines.stages.showings import join_showings
from ctxunits.schemas.config import Config
from ctxunits.schemas.features import Scope
from ctxunits.schemas.tables import FEATURE, LABEL, WEIGHTS, Reason

_LAST_POSITION = 2**31
_UNIT_COLUMNS = ("user_hash", "user_id", "request_id", "domain", "time")


@dataclass(frozen=True)
class Units:
    """Units as three flat frames. A unit's rows are adjacent, and in the order of the units.

    `units` has `items` and `candidates`: how many rows of those frames are its own.
    """

    units: pl.DataFrame
    items: pl.DataFrame
    candidates: pl.DataFrame

    @classmethod
    def concat(cls, parts: Sequence["Units"]) -> Self:
        return cls(
            stack([part.units for part in parts]),
            stack([part.items for part in parts]),
            stack([part.candidates for part in parts]),
        )

    def unit_of(self, rows: str) -> Ints:
        """Returns the unit of each row of `items` or of `candidates`."""
        return np.repeat(np.arange(len(self.units)), ints(self.units[rows]))

    def take(self, order: Ints) -> Self:
        def rows(name: str) -> pl.DataFrame:
            lengths = ints(self.units[name])
            starts = lengths.cumsum() - lengths
            return take(getattr(self, name), rows_of(starts[order], lengths[order]))

        return type(self)(take(self.units, order), rows("items"), rows("candidates"))


def feature_columns(config: Config, rows: pl.DataFrame, *scopes: Scope) -> list[str]:
    """Returns the columns of `rows` that hold features of these scopes, as they are declared."""
    names = (name for scope in scopes for name in config.features.of(scope))
    columns = (prefix + name for name in names for prefix in (FEATURE, WEIGHTS))
    return [column for column in columns if column in rows.columns]


def form_units(listed: pl.DataFrame, config: Config) -> tuple[Units, pl.DataFrame]:
    """Returns the units of these rows, and the rows that are set aside.

    | request | item  | time  | position |    | unit | items                        |
    | ------- | ----- | ----- | -------- |    | ---- | ---------------------------- |
    | r1      | mocha | 10:00 | 2        |    | r1   | latte (1), mocha (2)         |
    | r1      | latte | 10:00 | 1        | -> | r1   | chai (1), after a long pause |
    | r1      | mocha | 10:01 | 2        |
    | r1      | chai  | 12:00 | 1        |
    """
    time, position = ints(listed["time"]), ints(listed["position"], _LAST_POSITION)
    candidate = listed["candidate"].to_numpy()
    item = hashes(listed["item_id"])
    request = hashes(listed["request_id"])
    request = mix(hashes(listed["domain"]), np.where(request == 0, time, request))
    groups = group_ids(ints(listed["user_hash"]), request)
    order = order_by(groups, time, position)

    rules, bounds = config.units, group_offsets(groups, 0)
    walked = order, bounds, time, ints(item + candidate)
    unit, first, leads = _walk(*walked, rules.max_pause, rules.max_span)
    kept = _settle_repeats(listed, config, first, time, position)
    is_shown = np.zeros(len(leads), np.bool_)
    is_shown[unit[kept & ~candidate]] = True
    leads = _settle_context(listed, config, unit, leads, time)[is_shown]

    has_shown = is_shown[unit]
    dropped = {
        Reason.PAST_SPAN: first < 0,
        Reason.DUPLICATE: (first >= 0) & ~kept,
        Reason.NOTHING_SHOWN: kept & ~has_shown,
    }
    rejected = [set_aside(listed[np.flatnonzero(rows)], why) for why, rows in dropped.items()]
    kept &= has_shown

    def arranged(chosen: Mask) -> tuple[Ints, Ints]:
        """Returns these rows by unit, position, time and id, and how many each unit has."""
        rows, starts = _by_position(order, chosen, unit, position, time)
        if len(tied := tied_places(starts)):
            ranks = ranks_of(item[rows[tied]], listed["item_id"][rows[tied]])
            rows[tied] = rows[tied][order_by(starts[tied].cumsum() - 1, ranks)]
        return rows, np.bincount(unit[rows], minlength=len(is_shown))[is_shown]

    (shown, items), (scored, candidates) = arranged(kept & ~candidate), arranged(kept & candidate)
    context = feature_columns(config, listed, "context", "user")
    units = take(listed.select(*_UNIT_COLUMNS, *context), leads).with_columns(
        known=np.minimum.reduceat(time[shown], items.cumsum() - items),
        event=False,
        items=items,
        candidates=candidates,
    )
    of_items = listed.drop(*context, "user_id", "request_id", "domain", "candidate")
    repeats = np.flatnonzero(dropped[Reason.DUPLICATE] & ~candidate)
    places = np.empty(len(listed) if len(repeats) else 0, np.int64)
    if len(repeats):
        places[first[shown]] = np.arange(len(shown))
    joined = join_showings(
        take(of_items, shown), take(of_items, repeats), places[first[repeats]], config
    )
    return Units(units, joined, take(of_items, scored)), stack(rejected)


def _settle_repeats(
    listed: pl.DataFrame, config: Config, first: Ints, time: Ints, position: Ints
) -> Mask:
    """Marks the rows that count. Of repeats at one time and position, the least does."""
    kept: Mask = first == np.arange(len(first))
    repeats = np.flatnonzero(~kept & (first >= 0))
    earlier = first[repeats]
    repeats = repeats[(time[repeats] == time[earlier]) & (position[repeats] == position[earlier])]
    tied = np.concatenate([np.unique(first[repeats]), repeats])
    labels = (LABEL + action for action in config.actions)
    values = [*labels, "outcome_time", *feature_columns(config, listed, "item"), "source"]
    kept[tied] = False
    kept[least_of(listed, tied, first[tied], values)] = True
    return kept


def _settle_context(
    listed: pl.DataFrame, config: Config, unit: Ints, leads: Ints, time: Ints
) -> Ints:
    """Returns the row that gives each unit its context: the least of its earliest."""
    context = feature_columns(config, listed, "context", "user")
    if not context:
        return leads
    lead, values = leads[unit], reduce(mix, (hashes(listed[column]) for column in context))
    rivals = np.flatnonzero(values != values[lead])
    rivals = rivals[time[rivals] == time[lead[rivals]]]
    tied = np.concatenate([np.unique(lead[rivals]), rivals])
    least = least_of(listed, tied, unit[tied], context)
    leads[unit[least]] = least
    return leads


def least_of(frame: pl.DataFrame, rows: Ints, groups: Ints, columns: Sequence[str]) -> Ints:
    """Returns from each group of these rows the one whose values are least as text."""
    if len(rows) == 0:
        return rows
    order = np.argsort(groups)
    starts = run_starts(groups[order])
    return break_ties(rows[order], starts, frame, as_text(frame, columns))[starts]


@numba.njit(cache=True, nogil=True)
def _walk(
    order: Ints, bounds: Ints, time: Ints, item: Ints, max_pause: int, max_span: int
) -> tuple[Ints, Ints, Ints]:
    """Returns each row's unit, its item's first row there (-1 past the span), and units' firsts.

    `bounds` cuts `order` into requests, and `item` is a hash.
    """
    unit, first, leads = np.empty_like(order), np.empty_like(order), np.empty_like(order)
    # A hash table of first rows. Those of earlier units count as empty, so it is never cleared.
    size, longest = 64, np.diff(bounds).max() if len(order) else 0
    while size < 2 * longest:
        size *= 2
    rows, owners = np.empty(size, np.int64), np.full(size, -1, np.int64)
    current = -1
    for request in range(len(bounds) - 1):
        start, stop = bounds[request], bounds[request + 1]
        mask = 63 if stop - start <= 32 else size - 1  # Most requests stay in the cache.
        for place in range(start, stop):
            row = order[place]
            if place == start or time[row] - time[order[place - 1]] > max_pause:
                current += 1
                leads[current] = row
            unit[row] = current
            if time[row] - time[leads[current]] > max_span:
                first[row] = -1
                continue
            slot = item[row] >> 20 & mask
            while owners[slot] == current and item[rows[slot]] != item[row]:
                slot = (slot + 1) & mask
            if owners[slot] != current:
                owners[slot], rows[slot] = current, row
            first[row] = rows[slot]
    return unit, first, leads[: current + 1].copy()


@numba.njit(cache=True, nogil=True)
def _by_position(
    order: Ints, chosen: Mask, unit: Ints, position: Ints, time: Ints
) -> tuple[Ints, Mask]:
    """Sorts the chosen rows of each unit, which `order` has by time, and marks where ties start."""
    rows = order[chosen[order]]
    starts = np.ones(len(rows), np.bool_)
    start = 0
    while start < len(rows):
        stop, is_sorted = start + 1, True
        while stop < len(rows) and unit[rows[stop]] == unit[rows[start]]:
            is_sorted &= position[rows[stop - 1]] <= position[rows[stop]]
            stop += 1
        if not is_sorted:
            own = rows[start:stop]
            own[:] = own[np.argsort(position[own], kind="mergesort")]
        for place in range(start + 1, stop):
            row, before = rows[place], rows[place - 1]
            starts[place] = position[row] != position[before] or time[row] != time[before]
        start = stop
    return rows, starts
