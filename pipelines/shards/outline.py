"""Outlines: the little that packing a day needs to know of each earlier unit.

An outline is a `Timelines` with few columns, whose `user_id` is hashed already. A row that is the
same to every later day is folded into its unit's tallies:

    units   user_id, domain, time, known, event, rows, tally.rows, tally.action.NAME, request_id
    items   time, action.NAME, item_id

The rows that remain are those that were shown or acted on after their day's end, and all rows of
a unit that may tie with one of another day. Apart from user and time, most units are then alike,
so a unit is stored as when it became known and its row in a small table of kinds.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from ctxunits.pipelines.shards.catalog import distinct
from ctxunits.pipelines.shards.codec import DELTAS, from_parquet, to_parquet
from ctxunits.pipelines.shards.columns import NEVER, Stack, plain
from ctxunits.pipelines.shards.examples import mix_each
from ctxunits.pipelines.shards.join import Part, runs_of
from ctxunits.pipelines.shards.runs import Array, offsets_of
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.features import MISSING_ID

FOLDED_ROWS, FOLDED_ACTION = "tally.rows", "tally.action."

_USERS, _UNITS, _KINDS, _ITEMS = (
    f"outline.{name}.parquet" for name in ("users", "units", "kinds", "items")
)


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
    columns = Stack([units])
    known, has_rows = columns.numbers("known", np.int64), columns.numbers("rows", np.bool_)
    keys = mix_each(columns.hashes("domain"), np.where(has_rows, np.arange(len(units)), -1))
    for name in (name for name in units.column_names if name.startswith(("tally.", "event"))):
        keys = mix_each(keys, columns.numbers(name, np.int64))
    numbers, firsts = distinct(keys)
    # A unit with no rows left became known on its own day, so that time can stand for its own.
    waits = np.where(has_rows, known - columns.numbers("time", np.int64), 0)[firsts]
    kinds = units.drop_columns(["user_id", "known"]).take(firsts).append_column("wait", [waits])
    users, lengths = runs_of(columns.hashes("user_id"))
    return {
        _USERS: to_parquet(pa.table({"user": users, "units": lengths}), {"user": "PLAIN"}),
        _UNITS: to_parquet(pa.table({"known": known, "kind": numbers}), {"known": DELTAS}),
        _KINDS: to_parquet(kinds, {}),
        _ITEMS: to_parquet(pa.concat_tables(outline.items for outline in outlines), {}),
    }


def decode_outline(members: Mapping[str, pa.Buffer], until: int = NEVER) -> Part:
    """A stored outline, ready to be joined."""
    users, units, kinds, items = (
        from_parquet(members[n]) for n in (_USERS, _UNITS, _KINDS, _ITEMS)
    )
    known, rows = units["known"].to_numpy(), units["kind"].to_numpy()
    times = known - kinds["wait"].to_numpy().take(rows)
    runs = (users["user"].to_numpy(), users["units"].to_numpy())
    return Part(Timelines(kinds, items), *runs, known, times, until, rows=rows)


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
