"""Grouping and ordering on integer keys, in linear time where groups are small."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import polars as pl
from numpy.typing import NDArray

from ctxunits.pipelines.stages.vectors import as_lists

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

_SMALL_GROUP = 48


def ints(values: pl.Series | NDArray[Any], missing: int = 0) -> Ints:
    """Returns a read-only int64 array. Kernels take only these, so each is compiled once."""
    if isinstance(values, pl.Series):
        values = values.cast(pl.Int64)
        values = (values.fill_null(missing) if values.has_nulls() else values).to_numpy()
    view = np.ascontiguousarray(values, np.int64).view()
    view.flags.writeable = False
    return view


def hashes(values: pl.Series) -> Ints:
    """Returns keys that compare values in this process and are never stored. A null gives 0."""
    keys = values.hash().to_numpy().view(np.int64)
    return ints(keys * values.is_not_null().to_numpy() if values.has_nulls() else keys)


def mix(first: Ints, second: Ints) -> Ints:
    """Returns one key that stands for two."""
    return first * np.int64(0x2545F4914F6CDD1D) + second


def group_ids(first: Ints, second: Ints | None = None) -> Ints:
    """Numbers the distinct keys, or pairs of keys, from 0 as they first appear."""
    return ints(_group_ids(ints(first), ints(first if second is None else second)))


def ranks_of(keys: Ints, values: pl.Series | None = None) -> Ints:
    """Returns small integers that sort as the keys do, or as the values that they are hashes of."""
    groups = group_ids(keys)
    sample = np.empty(groups.max(initial=-1) + 1, np.int64)
    sample[groups] = np.arange(len(groups))
    order = np.argsort(keys[sample]) if values is None else values[sample].arg_sort().to_numpy()
    ranks = np.empty_like(sample)
    ranks[order] = np.arange(len(sample))
    return ints(ranks[groups])


def group_offsets(groups: Ints, count: int) -> Ints:
    """Returns where each of `count` groups starts in rows ordered by group, and the end."""
    return ints(np.concatenate([[0], np.bincount(groups, minlength=count).cumsum()]))


def order_by(groups: Ints, *keys: Ints) -> Ints:
    """Returns the stable order of rows by group number, then by up to three keys."""
    first, second, third = (ints(key) for key in (*keys, groups, groups, groups)[:3])
    return ints(_order_by(ints(groups), group_offsets(groups, 0), first, second, third))


def run_starts(*keys: Ints) -> Mask:
    """Marks each row that differs in some key from the row before it."""
    starts = np.zeros(len(keys[0]), np.bool_)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def tied_places(starts: Mask) -> Ints:
    """Returns the rows in runs of more than one."""
    return np.flatnonzero(~starts | ~np.append(starts[1:], True)[: len(starts)])


def break_ties(order: Ints, starts: Mask, rows: pl.DataFrame, by: Sequence[pl.Expr]) -> Ints:
    """Sorts each run of `order` by these expressions. Only tied rows are ever compared."""
    tied = tied_places(starts)
    if len(tied) == 0 or not by:
        return order
    keys = rows[order[tied]].select(key.alias(str(place)) for place, key in enumerate(by))
    keys.insert_column(0, pl.Series("run", starts[tied].cumsum()))
    settled = order.copy()
    settled[tied] = order[tied][keys.select(pl.arg_sort_by(keys.columns)).to_series().to_numpy()]
    return ints(settled)


def as_text(rows: pl.DataFrame, columns: Sequence[str]) -> list[pl.Expr]:
    """Returns sort keys that put the least values as text first, and missing ones last."""
    keys = []
    for name in (name for name in columns if name in rows.columns):
        column = pl.col(name)
        if rows.schema[name] == pl.Binary:
            column = column.map_batches(as_lists, pl.List(pl.Float32))
        if rows.schema[name] in (pl.List, pl.Binary):
            column = column.cast(pl.List(pl.String)).list.join(",")
        keys += [column.is_null(), column.cast(pl.String)]
    return keys


def take(frame: pl.DataFrame, rows: Ints) -> pl.DataFrame:
    """Returns `frame[rows]`, in a fifteenth of the time if the frame is in several chunks."""
    return frame.rechunk()[pl.Series(rows.astype(np.uint32))]


@numba.njit(cache=True, nogil=True)
def _group_ids(first: Ints, second: Ints) -> Ints:
    groups = np.empty(len(first), np.int64)
    keys = np.empty((len(first), 2), np.int64)
    # The table grows with the groups, not the rows, so that it stays in the cache while it can.
    table = np.full(1024, -1, np.int32)
    count = 0
    for row in range(len(first)):
        one, other = first[row], second[row]
        if row and one == first[row - 1] and other == second[row - 1]:
            groups[row] = groups[row - 1]
            continue
        if 4 * count >= len(table):
            table = np.full(4 * len(table), -1, np.int32)
            for group in range(count):
                table[_slot(table, keys, keys[group, 0], keys[group, 1])] = group
        slot = _slot(table, keys, one, other)
        if table[slot] < 0:
            table[slot], keys[count, 0], keys[count, 1] = count, one, other
            count += 1
        groups[row] = table[slot]
    return groups


@numba.njit(inline="always")
def _slot(table: NDArray[np.int32], keys: Ints, one: int, other: int) -> int:
    """Returns where in the table this pair's group is, or belongs."""
    slot = ((one * 0x2545F4914F6CDD1D + other) * 0x5851F42D4C957F2D >> 31) & (len(table) - 1)
    while table[slot] >= 0 and (keys[table[slot], 0] != one or keys[table[slot], 1] != other):
        slot = (slot + 1) & (len(table) - 1)
    return slot


@numba.njit(cache=True, nogil=True)
def _order_by(groups: Ints, offsets: Ints, first: Ints, second: Ints, third: Ints) -> Ints:
    order = np.empty(len(groups), np.int64)
    ends = offsets[:-1].copy()
    for row in range(len(groups)):
        group = groups[row]
        place = ends[group]
        ends[group] += 1
        if offsets[group + 1] - offsets[group] <= _SMALL_GROUP:
            key = (first[row], second[row], third[row])
            while place > offsets[group]:
                before = order[place - 1]
                if (first[before], second[before], third[before]) <= key:
                    break
                order[place] = before
                place -= 1
        order[place] = row
    for group in range(len(offsets) - 1):
        if offsets[group + 1] - offsets[group] > _SMALL_GROUP:
            rows = order[offsets[group] : offsets[group + 1]]
            for keys in (third, second, first):
                values = keys[rows]
                if (values[1:] < values[:-1]).any():
                    rows[:] = rows[np.argsort(values, kind="mergesort")]
    return order
