"""Sets aside rows that may not become units: of forgotten users, with no time, past a limit."""

from collections.abc import Collection

import numpy as np
import polars as pl

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.days import days_of
from ctxunits.pipelines.stages.grouping import group_ids, ints, offsets_of, order_by
from ctxunits.pipelines.stages.rows import Rows, set_aside
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import Reason

_OF_USERS = ("listed", "actions", "events")


def drop_forgotten(rows: Rows, user_hashes: Collection[int]) -> Rows:
    """A forgotten user's rows are still counted, but nothing else of them is left."""
    if not user_hashes:
        return rows
    is_theirs = pl.col("user_hash").is_in(list(user_hashes))
    blank = {name: pl.lit(None, pl.String) for name in ("request_id", "user_id", "item_id")}
    counted = (
        set_aside(part.filter(is_theirs), Reason.FORGOTTEN).with_columns(**blank)
        for part in rows.parts.values()
    )
    return Rows(**{name: part.filter(~is_theirs) for name, part in rows.parts.items()}).rejecting(
        *counted
    )


def without_users(rows: pl.DataFrame, user_hashes: Collection[int]) -> pl.DataFrame:
    """The rows of any table, but those that name one of these users."""
    if not user_hashes or "user_id" not in rows.columns:
        return rows
    return rows.filter(~np.isin(hash_ids(rows["user_id"].to_arrow()), list(user_hashes)))


def drop_timeless(rows: Rows) -> Rows:
    """Rows that were to take their time from a request, and found none."""
    if not rows.listed["time"].has_nulls():
        return rows
    timeless = set_aside(rows.listed.filter(pl.col("time").is_null()), Reason.NO_TIME)
    return rows.rejecting(timeless, listed=rows.listed.drop_nulls("time"))


def limit_users(rows: Rows, config: Config, *, more_to_come: bool = False) -> Rows:
    """Sets aside a user's rows of a day, from the time of the first that is past the limit.

    The earliest are kept, so what happens later never changes a history. While there is more to
    come that first row stays too, since it tells the time.
    """
    limit = config.limits.rows_per_user_day
    parts = {name: rows.parts[name] for name in _OF_USERS}
    if sum(map(len, parts.values())) <= limit:
        return rows
    keys = pl.concat(part.select("user_hash", "time") for part in parts.values())
    if np.bincount(ints(keys["user_hash"]) & 0xFFFF).max() <= limit:
        return rows
    time = ints(keys["time"])
    groups = group_ids(ints(keys["user_hash"]), ints(days_of(keys["time"], config.timezone)))
    order, offsets = order_by(groups, time), offsets_of(groups, 0)
    is_excess = np.zeros(len(keys), np.bool_)
    for group in np.flatnonzero(np.diff(offsets) > limit):
        own = order[offsets[group] : offsets[group + 1]]
        kept = limit + 1 if more_to_come else np.searchsorted(time[own], time[own[limit]])
        is_excess[own[kept:]] = True
    bounds = np.cumsum([len(part) for part in parts.values()])[:-1]
    excess = dict(zip(parts, np.split(is_excess, bounds), strict=True))
    return rows.rejecting(
        *(set_aside(part.filter(excess[name]), Reason.HEAVY_USER) for name, part in parts.items()),
        **{name: part.filter(~excess[name]) for name, part in parts.items()},
    )
