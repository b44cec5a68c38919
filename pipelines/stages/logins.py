"""Actions that name another user than their list does, as when someone logs in between the two."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.days import NEAR_MISS, longest_window, total_window
from ctxunits.pipelines.stages.grouping import (
    Ints,
    group_ids,
    group_offsets,
    ints,
    order_by,
)
from ctxunits.pipelines.stages.rows import Rows, keys_of
from ctxunits.pipelines.stages.search import Matches, Tier, any_between, search
from ctxunits.pipelines.stages.spool import Spool, partitions, spooled
from ctxunits.schemas.config import Config

HEAD_COLUMNS = ("user_hash", "user_id", "request_id", "time", "candidate")
"""Those that `request_heads` reads."""


def may_have_logins(config: Config) -> bool:
    """Whether some log of actions names both the user and the request."""
    sources = config.sources_of("actions").values()
    return any({"user_id", "request_id"} <= source.gives for source in sources)


def request_heads(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the `user_hash`, the key of the request and the `time` of the rows that have all.

    Candidate rows are left out, since they show nothing.
    """
    is_whole = pl.all_horizontal(pl.col("user_id", "request_id", "time").is_not_null())
    rows = rows.select(pl.selectors.by_name(*HEAD_COLUMNS, require_all=False))
    rows = rows.filter(is_whole & ~pl.col("candidate") if "candidate" in rows else is_whole)
    return rows.select("user_hash", "time", request_id=keys_of(rows, "request"))


def with_foreign(listed: Spool, actions: Spool, config: Config) -> Iterator[pl.DataFrame]:
    """Yields the actions, each with whether it is `foreign`: its user had no request of its id."""
    keyed = (
        frame.with_columns(request_id=keys_of(frame, "request"), id_as_logged="request_id")
        for frame in actions
    )
    for frame in _judged(listed.like(map(request_heads, listed)), actions.like(keyed), config):
        has_ids = pl.col("user_id").is_not_null() & pl.col("id_as_logged").is_not_null()
        named = frame.with_columns(request_id="id_as_logged", foreign=pl.col("foreign") & has_ids)
        yield named.drop("id_as_logged")


def foreign_requests(config: Config, most: int, _: int, heads: Iterable[Rows]) -> Ints | None:
    """Returns the keys of such actions' requests in a bucket of users, or None past `most`."""
    keys = np.empty(0, np.int64)
    with spooled(heads) as rows:
        for actions in _judged(rows["listed"], rows["actions"], config):
            keys = np.union1d(keys, ints(actions.filter("foreign")["request_id"]))
            if len(keys) > most:
                return None
    return keys


def _judged(shown: Spool, actions: Spool, config: Config) -> Iterator[pl.DataFrame]:
    """Yields the actions with `foreign`. In both spools, `request_id` is the request's key.

    It looks only as far ahead as clocks may differ, so no later request changes a history.
    """
    back = NEAR_MISS + longest_window(config)
    for own, alike in partitions(("user_hash", "request_id"), shown, actions):
        for frame in alike:
            has_own, now = np.zeros(len(frame), np.bool_), ints(frame["time"])
            for some in (some for some in own if len(some) and len(frame)):
                keys = (
                    np.concatenate([ints(some[k]), ints(frame[k])])
                    for k in ("user_hash", "request_id")
                )
                groups = group_ids(*keys)
                of_shown, times = groups[: len(some)], ints(some["time"])
                has_own |= any_between(
                    ints(times[order_by(of_shown, times)]),
                    group_offsets(of_shown, groups.max() + 1),
                    ints(groups[len(some) :]),
                    ints(now - back),
                    ints(now + config.matching.early_action),
                )
            yield frame.with_columns(foreign=~has_own)


def login_searches(
    shown: pl.DataFrame, actions: pl.DataFrame, config: Config
) -> list[tuple[pl.DataFrame, Matches]]:
    """Returns each kind of action with its matches among the units of all users."""
    # With a unit for a user, the search tells whether several units fit.
    units, early, searches = shown.with_columns(user_id="unit"), config.matching.early_action, []
    for (name,), alike in actions.group_by("action"):
        window = total_window(config, name) if name in config.actions else 0
        seekers = alike.with_columns(user_id=pl.lit(None, pl.Int64))
        found = search(units, seekers, by_request=True, window=window, early=early)
        searches.append((alike, found))
    return searches


def follow_logins(
    shown: pl.DataFrame, actions: pl.DataFrame, config: Config
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Gives each of these actions to the one unit that fits its request id and item, if one does.

    Returns those that went to a unit of another user, keyed by that user; and the others.
    """
    followed, others = [], []
    for alike, found in login_searches(shown, actions, config):
        fits = (found.tier >= Tier.EARLY) & ~found.several_users
        fits[fits] = shown["user_id"].gather(found.row[fits]).is_not_null().to_numpy()
        owner = shown["user_hash"].gather(found.row[fits])
        followed.append(alike.filter(fits).with_columns(user_hash=owner, other_user=True))
        others.append(alike.filter(~fits))
    return pl.concat([actions.clear(), *followed]), pl.concat([actions.clear(), *others])
