"""Groups exposure and candidate rows into units, in which each item counts once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numba
import numpy as np
import polars as pl

from ctxunits.pipelines.stages.grouping import (
    Ints,
    Mask,
    as_text,
    break_ties,
    group_ids,
    hashes,
    ints,
    mix,
    offsets_of,
    order_by,
    ranges,
    ranks_of,
    run_starts,
)
from ctxunits.pipelines.stages.rows import set_aside, stack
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
        """The unit of each row of `items` or of `candidates`."""
        return np.repeat(np.arange(len(self.units)), ints(self.units[rows]))

    def take(self, order: Ints) -> Self:
        def rows_of(name: str) -> Ints:
            lengths = ints(self.units[name])
            return ranges((lengths.cumsum() - lengths)[order], lengths[order])

        items, candidates = self.items[rows_of("items")], self.candidates[rows_of("candidates")]
        return type(self)(self.units[order], items, candidates)


def feature_columns(config: Config, rows: pl.DataFrame, *scopes: Scope) -> list[str]:
    """The columns of `rows` that hold features of these scopes, as they are declared."""
    names = (name for scope in scopes for name in config.features.of(scope))
    columns = (prefix + name for name in names for prefix in (FEATURE, WEIGHTS))
    return [column for column in columns if column in rows.columns]


def form_units(listed: pl.DataFrame, config: Config) -> tuple[Units, pl.DataFrame]:
    """The units of these rows, and the rows that are set aside.

    | request | item  | time  | position |    | unit | items                        |
    | ------- | ----- | ----- | -------- |    | ---- | ---------------------------- |
    | r1      | mocha | 10:00 | 2        |    | r1   | latte (1), mocha (2)         |
    | r1      | latte | 10:00 | 1        | -> | r1   | chai (1), after a long pause |
    | r1      | mocha | 10:01 | 2        |
    | r1      | chai  | 12:00 | 1        |
    """
    time, position = ints(listed["time"]), ints(listed["position"], _LAST_POSITION)
    candidate = listed["candidate"].to_numpy()
    item = ranks_of(hashes(listed["item_id"]), listed["item_id"])
    request = hashes(listed["request_id"])
    request = mix(hashes(listed["domain"]), np.where(request == 0, time, request))
    groups = group_ids(ints(listed["user_hash"]), request)
    order = order_by(groups, time, position)

    rules = config.units
    unit, first, leads = _walk(
        order, groups, time, ints(2 * item + candidate), rules.max_pause, rules.max_span
    )
    kept = _settle_repeats(listed, config, first, time, position)
    is_shown = np.zeros(len(leads), np.bool_)
    is_shown[unit[kept & ~candidate]] = True
    leads = _settle_context(listed, config, unit, leads, time)[is_shown]

    rejected = [
        set_aside(listed.filter(first < 0), Reason.PAST_SPAN),
        set_aside(listed.filter((first >= 0) & ~kept), Reason.DUPLICATE),
        set_aside(listed.filter(kept & ~is_shown[unit]), Reason.NOTHING_SHOWN),
    ]
    kept &= is_shown[unit]
    unit = (is_shown.cumsum() - 1)[unit]

    def arranged(rows: Ints) -> tuple[Ints, Ints]:
        rows = rows[order_by(unit[rows], position[rows], time[rows], item[rows])]
        return rows, offsets_of(unit[rows], len(leads))

    shown, shown_offsets = arranged(np.flatnonzero(kept & ~candidate))
    scored, scored_offsets = arranged(np.flatnonzero(kept & candidate))
    context = feature_columns(config, listed, "context", "user")
    units = listed.select(*_UNIT_COLUMNS, *context)[leads].with_columns(
        known=np.minimum.reduceat(time[shown], shown_offsets[:-1]),
        event=False,
        items=np.diff(shown_offsets),
        candidates=np.diff(scored_offsets),
    )
    of_items = listed.drop(*context, "user_id", "request_id", "domain", "candidate")
    return Units(units, of_items[shown], of_items[scored]), stack(rejected)


def _settle_repeats(
    listed: pl.DataFrame, config: Config, first: Ints, time: Ints, position: Ints
) -> Mask:
    """Which rows count. Of repeats at one time and position, that with the least values does."""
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
    """The row that gives each unit its context: of its earliest, that with the least values."""
    context = feature_columns(config, listed, "context", "user")
    lead = leads[unit]
    differs = np.zeros(len(unit), np.bool_)
    for column in context:
        values = hashes(listed[column])
        differs |= values != values[lead]
    rivals = np.flatnonzero(differs & (time == time[lead]))
    tied = np.concatenate([np.unique(lead[rivals]), rivals])
    least = least_of(listed, tied, unit[tied], context)
    leads[unit[least]] = least
    return leads


def least_of(frame: pl.DataFrame, rows: Ints, groups: Ints, columns: Sequence[str]) -> Ints:
    """From each group of these rows, the one whose values are least as text."""
    order = np.argsort(groups)
    starts = run_starts(groups[order])
    return break_ties(rows[order], starts, frame, as_text(frame, columns))[starts]


@numba.njit(cache=True, nogil=True)
def _walk(
    order: Ints, groups: Ints, time: Ints, item: Ints, max_pause: int, max_span: int
) -> tuple[Ints, Ints, Ints]:
    """Each row's unit, the first row of its item there (-1 past the span), and units' firsts."""
    unit = np.empty(len(order), np.int64)
    first = np.empty(len(order), np.int64)
    leads = np.empty(len(order), np.int64)
    items = item.max() + 1 if len(item) else 0
    last_unit = np.full(items, -1, np.int64)
    last_first = np.empty(items, np.int64)
    current = previous = -1
    for row in order:
        if current < 0 or groups[row] != groups[previous] or time[row] - time[previous] > max_pause:
            current += 1
            leads[current] = row
        previous = row
        unit[row] = current
        if time[row] - time[leads[current]] > max_span:
            first[row] = -1
            continue
        if last_unit[item[row]] != current:
            last_unit[item[row]] = current
            last_first[item[row]] = row
        first[row] = last_first[item[row]]
    return unit, first, leads[: current + 1].copy()
