"""Sets aside rows that may not become units: of forgotten users, ill-timed, or too many."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.days import days_of
from ctxunits.pipelines.stages.grouping import group_ids, group_offsets, ints, order_by
from ctxunits.pipelines.stages.rows import OF_USERS, PARTS, Rows, set_aside
from ctxunits.pipelines.stages.spool import Spool, unspooled
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import Reason

_WITHHELD = "the line is not kept, since it could be a forgotten user's"
_DAY_BITS = 32


def drop_forgotten(rows: Rows, user_hashes: Collection[int], parts: Sequence[str] = PARTS) -> Rows:
    """Sets aside the rows of forgotten users, which are still counted but keep only their times."""
    if not user_hashes:
        return rows
    is_theirs = pl.col("user_hash").is_in(list(user_hashes))
    blank = {name: pl.lit(None, pl.String) for name in ("request_id", "user_id", "item_id")}
    theirs = (rows.parts[name].filter(is_theirs) for name in parts)
    counted = [set_aside(part, Reason.FORGOTTEN).with_columns(**blank) for part in theirs]
    others = replace(rows, **{name: rows.parts[name].filter(~is_theirs) for name in parts})
    return replace(others, rejected=without_unread_lines(others.rejected)).rejecting(*counted)


def claim_for_forgotten(rows: Mapping[str, Spool], user_hashes: Collection[int]) -> Iterator[Rows]:
    """Keys to a forgotten user the rows that name no user under a request of theirs."""
    only = pl.col("user_hash").is_in(list(user_hashes))
    merged = (pl.first("user_hash"), pl.col("only").all())
    named = (
        frame.select("request_id", "user_id", "user_hash", only=only).drop_nulls()
        for part in ("listed", "requests", "rejected")
        for frame in rows[part]
    )
    owners = pl.concat(frame.group_by("request_id").agg(merged) for frame in named)
    owners = owners.group_by("request_id").agg(merged).filter("only")
    owner = pl.col("request_id").replace_strict(
        owners["request_id"], owners["user_hash"], default=None
    )
    key = pl.coalesce(pl.when(pl.col("user_id").is_null()).then(owner), "user_hash")
    for piece in unspooled(rows):
        yield Rows(**{name: part.with_columns(user_hash=key) for name, part in piece.parts.items()})


def without_unread_lines(rejected: pl.DataFrame) -> pl.DataFrame:
    """Returns the rejected rows without the text of any line that gave no id.

    Such a line could be a forgotten user's, and only the hashes of their ids are known.
    """
    has_no_id = pl.all_horizontal(pl.col("request_id", "user_id", "item_id").is_null())
    is_line = has_no_id & pl.col("reason").is_in([Reason.UNREADABLE, Reason.OVER_LIMIT])
    return rejected.with_columns(
        detail=pl.when(is_line).then(pl.lit(_WITHHELD)).otherwise("detail")
    )


def without_users(rows: pl.DataFrame, user_hashes: Collection[int]) -> pl.DataFrame:
    """Returns the rows of any table, but for those that name one of these users."""
    if not user_hashes or "user_id" not in rows.columns:
        return rows
    rows = rows.filter(~np.isin(hash_ids(rows["user_id"].to_arrow()), list(user_hashes)))
    return without_unread_lines(rows) if "detail" in rows.columns else rows


def drop_strays(rows: Rows, strays: Mapping[int, Collection[date]], timezone: str) -> Rows:
    """Sets aside the rows on their file's stray days. They then count on the file's own."""
    if not strays:
        return rows
    pairs = [
        (file << _DAY_BITS) + (day - date(1970, 1, 1)).days
        for file in strays
        for day in strays[file]
    ]
    kept, found = {}, []
    for name, part in rows.parts.items():
        keys = (ints(part["file"]) << _DAY_BITS) + ints(days_of(part["time"], timezone), 2**30)
        is_stray = np.isin(keys, pairs)
        stated = pl.from_epoch("time", "ms").dt.strftime("%Y-%m-%d %H:%M:%S UTC")
        aside = set_aside(part.filter(is_stray), Reason.STRAY_TIME)
        kept[name] = part.filter(~is_stray)
        found.append(aside.with_columns(detail=stated, time=pl.lit(None, pl.Int64)))
    return Rows(**kept).rejecting(*found)


def drop_timeless(rows: Rows) -> Rows:
    """Sets aside the rows that were to take their time from a request, and found none."""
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
    parts = {name: rows.parts[name] for name in OF_USERS}
    if sum(map(len, parts.values())) <= limit:
        return rows
    keys = pl.concat(part.select("user_hash", "time") for part in parts.values())
    if np.bincount(ints(keys["user_hash"]) & 0xFFFF).max() <= limit:
        return rows
    time = ints(keys["time"])
    groups = group_ids(ints(keys["user_hash"]), ints(days_of(keys["time"], config.timezone)))
    order, offsets = order_by(groups, time), group_offsets(groups, 0)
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
