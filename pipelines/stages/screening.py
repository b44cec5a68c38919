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


def limit_users(rows: Rows, config: Config) -> Rows:
    """Once a user has had the limit of rows on a day, that day's later rows are set aside.

    The earliest are kept, so what happens later never changes a history.
    """
    limit = config.limits.rows_per_user_day
    parts = {name: rows.parts[name] for name in _OF_USERS}
    keys = pl.concat(part.select("user_hash", "time") for part in parts.values())
    if len(keys) <= limit or np.bincount(ints(keys["user_hash"]) & 0xFFFF).max() <= limit:
        return rows
    time = ints(keys["time"])
    groups = group_ids(ints(keys["user_hash"]), ints(days_of(keys["time"], config.timezone)))
    offsets = offsets_of(groups, 0)
    last_kept = time[order_by(groups, time)[np.minimum(offsets[:-1] + limit, offsets[1:]) - 1]]
    bounds = np.cumsum([len(part) for part in parts.values()])[:-1]
    excess = dict(zip(parts, np.split(time > last_kept[groups], bounds), strict=True))
    return rows.rejecting(
        *(set_aside(part.filter(excess[name]), Reason.HEAVY_USER) for name, part in parts.items()),
        **{name: part.filter(~excess[name]) for name, part in parts.items()},
    )
