"""Completes listed rows from a source of requests. The rows are those of one bucket of requests."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.grouping import Mask, group_ids, hashes, ints, mix
from ctxunits.pipelines.stages.rows import set_aside, stack, with_user_hash
from ctxunits.pipelines.stages.search import Matches, Tier, matched_rows, search
from ctxunits.pipelines.stages.spool import Spool, partitions
from ctxunits.pipelines.stages.units import feature_columns, least_of
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import Reason

_FOREVER = 2**60


def complete_rows(rows: dict[str, Spool], source: int, config: Config) -> dict[str, Spool]:
    """Fills in the user, time, domain and context that listed rows lack, from one source."""
    rejected = rows["rejected"]
    own = rows["requests"].like(frame.filter(source=source) for frame in rows["requests"])
    requests = own.like(_distinct(own, rejected, config))
    is_used, is_late = np.zeros((2, len(requests)), np.bool_)

    def complete(listed: pl.DataFrame) -> pl.DataFrame:
        find = partial(_find_requests, listed=listed, config=config)
        near = requests.narrowed(lambda frame: find(frame)[0].decisive)
        (found, late), numbers = find(near), ints(near["number"])
        context = feature_columns(config, near, "context", "user")
        match = matched_rows(near, found).select("user_id", "time", "domain", *context)
        is_used[numbers[found.row[(found.row >= 0) & ~listed["candidate"].to_numpy()]]] = True
        is_late[numbers[late]] = True
        rejected.add(set_aside(listed.filter(found.several_users), Reason.AMBIGUOUS))
        filled = listed.with_columns(
            pl.coalesce(column.name, column) if column.name in listed.columns else column
            for column in match
        )
        return with_user_hash(filled.filter(~found.several_users))

    listed = rows["listed"].like(map(complete, rows["listed"]))
    kept = own.like(frame.filter(pl.col("source") != source) for frame in rows["requests"])
    for frame in requests:
        used, late = (flags[ints(frame["number"])] for flags in (is_used, is_late))
        kept.add(frame.filter(used).drop("number"))
        rejected.add(
            set_aside(frame.filter(~used & late), Reason.OUTSIDE_WINDOW),
            set_aside(frame.filter(~used & ~late), Reason.NOTHING_SHOWN),
        )
    return rows | {"listed": listed, "requests": kept}


def _distinct(requests: Spool, rejected: Spool, config: Config) -> Iterator[pl.DataFrame]:
    """Yields each request once, with a `number`, and sets its repeats aside."""
    count = 0
    for (alike,) in partitions(("request_id", "user_id", "time"), requests):
        kept: list[pl.DataFrame] = []
        for frame in alike:
            rows = stack([*kept, frame])
            same = mix(mix(hashes(rows["domain"]), ints(rows["time"])), hashes(rows["user_id"]))
            groups = group_ids(hashes(rows["request_id"]), same)
            context = feature_columns(config, rows, "context", "user")
            is_first = np.zeros(len(rows), np.bool_)
            is_first[least_of(rows, np.arange(len(rows)), groups, context)] = True
            rejected.add(set_aside(rows.filter(~is_first), Reason.DUPLICATE))
            kept = [rows.filter(is_first)]
        yield kept[0].with_columns(number=np.arange(count, count + len(kept[0])))
        count += len(kept[0])


def _find_requests(
    requests: pl.DataFrame, listed: pl.DataFrame, config: Config
) -> tuple[Matches, Mask]:
    """Returns each row's request, and which requests were stamped too late for a row of theirs.

    A request gives nothing to a row before it, or the row would stand in a history with what was
    logged only later. Where either has no time, the first request of the id is taken.
    """
    no_item = pl.lit(None, pl.String)
    requests, listed = (frame.with_columns(item_id=no_item) for frame in (requests, listed))
    several, decisive = (np.zeros(len(frame), np.bool_) for frame in (listed, requests))
    found = Matches(np.zeros(len(listed), np.int64), np.full(len(listed), -1), several, decisive)
    timed = listed["time"].is_not_null().to_numpy() & (not requests["time"].has_nulls())
    named = listed["request_id"].is_not_null().to_numpy()
    span, stamped = config.units.max_span, requests.with_columns(pl.col("time").fill_null(0))
    for which, time, early in (
        (named & timed, pl.col("time"), config.matching.early_action),
        (named & ~timed, pl.lit(-1, pl.Int64), _FOREVER),
    ):
        seekers = listed.filter(which).with_columns(time=time)
        some = search(stamped, seekers, by_request=True, window=span, early=early)
        found.tier[which], found.row[which] = some.tier, some.row
        several[which] = some.several_users
        decisive |= some.decisive
    too_early, is_late = timed & (found.tier == Tier.EARLY), np.zeros(len(requests), np.bool_)
    is_late[found.row[too_early]] = True
    found.row[too_early], found.several_users[too_early] = -1, False
    return found, is_late
