"""Outlines: the little that packing a day needs to know of each earlier unit.

An outline is a `Timelines` with few columns, whose `user_id` is hashed already. A row that can
change no later day's view of it is folded into its unit's tallies:

    units   user_id, domain, time, known, event, rows, tally.rows, tally.action.NAME, request_id?
    items   time, action.NAME, item_id

The rows that remain are those that were shown or acted on after their day's end, and all rows of
a unit that may tie with one of another day, which also keeps its request id.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from ctxunits.pipelines.shards.codec import from_parquet, to_parquet
from ctxunits.pipelines.shards.columns import NEVER, Stack, plain
from ctxunits.pipelines.shards.runs import Array, offsets_of
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.features import MISSING_ID

FOLDED_ROWS, FOLDED_ACTION = "tally.rows", "tally.action."

_UNITS, _ITEMS = "outline.units.parquet", "outline.items.parquet"


def outline_of(
    timelines: Timelines, actions: Sequence[str], midnights: Array, contested: Array
) -> Timelines:
    """The outline of the units that have a user, with tallies of these actions.

    `midnights` are sorted, and include the end of each unit's day. `contested` are the times at
    which some unit became known after its day had ended.
    """
    units, items = Stack([timelines.units]), Stack([timelines.items])
    users, times = units.hashes("user_id"), units.numbers("time", np.int64)
    known = units.numbers("known", np.int64)
    may_tie = np.isin(known, contested)
    ends = np.where(may_tie, -NEVER, midnights[np.searchsorted(midnights, times, "right")])
    names = ["time", *(f"action.{action}" for action in actions)]
    stamps = tuple(items.numbers(name, np.int64, NEVER) for name in names)
    has_user = users != MISSING_ID
    tallies, left, rows = _fold(
        offsets_of(units.numbers("rows", np.int64)),
        has_user,
        ends,
        items.numbers("candidate", np.bool_),
        stamps,
    )
    described = {
        "user_id": users,
        "request_id": pc.if_else(may_tie, _text(timelines.units["request_id"]), None),
        "domain": _text(timelines.units["domain"]),
        "time": times,
        "known": known,
        "event": units.numbers("event", np.bool_),
        "rows": left,
        FOLDED_ROWS: tallies[0],
        **{FOLDED_ACTION + a: tally for a, tally in zip(actions, tallies[1:], strict=True)},
    }
    remaining = {
        name: pa.array(stamp[rows], mask=stamp[rows] == NEVER)
        for name, stamp in zip(names, stamps, strict=True)
    }
    remaining["item_id"] = _text(timelines.items["item_id"].take(rows))
    kept = pa.table(described)
    return Timelines(kept if has_user.all() else kept.filter(has_user), pa.table(remaining))


def encode_outlines(outlines: Sequence[Timelines]) -> dict[str, bytes]:
    """The Parquet members that hold these outlines, one after another."""
    units = pa.concat_tables(outline.units for outline in outlines)
    items = pa.concat_tables(outline.items for outline in outlines)
    units = _with_column(units, "known", pc.subtract(units["known"], units["time"]))
    encodings = {"user_id": "PLAIN", "time": "DELTA_BINARY_PACKED"}
    return {_UNITS: to_parquet(units, encodings), _ITEMS: to_parquet(items, {})}


def decode_outline(members: Mapping[str, pa.Buffer]) -> Timelines:
    units = from_parquet(members[_UNITS], dictionaries=["domain"])
    units = _with_column(units, "known", pc.add(units["known"], units["time"]))
    return Timelines(units, from_parquet(members[_ITEMS]))


def _with_column(table: pa.Table, name: str, column: pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, column)


def _text(column: pa.ChunkedArray) -> pa.Array:
    return plain(column).cast(pa.string())


@njit(cache=True, nogil=True)
def _fold(
    offsets: Array, has_user: Array, ends: Array, candidates: Array, stamps: tuple[Array, ...]
) -> tuple[Array, Array, Array]:
    """Each unit's tallies, how many of its rows remain, and which rows those are."""
    tallies = np.zeros((len(stamps), len(ends)), np.int32)
    left, rows = np.zeros(len(ends), np.int32), np.empty(len(candidates), np.int64)
    latest = stamps[0].copy()
    for kind in range(1, len(stamps)):
        for row, stamp in enumerate(stamps[kind]):
            latest[row] = max(latest[row], stamp if stamp != NEVER else -NEVER)
    folded, count = np.zeros(len(candidates), np.bool_), 0
    for unit in range(len(ends)):
        for row in range(offsets[unit], offsets[unit + 1]):
            if has_user[unit] and not candidates[row]:
                folded[row] = latest[row] < ends[unit]
                if not folded[row]:
                    rows[count] = row
                    left[unit] += 1
                    count += 1
    for kind in range(len(stamps)):
        of_kind = stamps[kind]
        for unit in range(len(ends)):
            total = 0
            for row in range(np.uint64(offsets[unit]), np.uint64(offsets[unit + 1])):
                total += folded[row] & (of_kind[row] != NEVER)
            tallies[kind, unit] = total
    return tallies, left, rows[:count]
