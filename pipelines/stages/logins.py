"""Actions that name another user than their list does, as when someone logs in between the two."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.days import NEAR_MISS, total_window
from ctxunits.pipelines.stages.grouping import (
    Ints,
    Mask,
    group_ids,
    hashes,
    ints,
    offsets_of,
    order_by,
)
from ctxunits.pipelines.stages.rows import Rows, keys_of
from ctxunits.pipelines.stages.search import Matches, Tier, any_between, search
from ctxunits.pipelines.stages.spool import Spool, partitions, spooled
from ctxunits.schemas.config import Config

OWN_REQUEST_COLUMNS = ("user_hash", "request_id", "time", "candidate")
"""Those of the listed rows that `with_foreign` reads."""


def may_have_logins(config: Config) -> bool:
    """Whether some log of actions names both the user and the request."""
    sources = config.sources_of("actions").values()
    return any({"user_id", "request_id"} <= source.columns.keys() for source in sources)


def with_foreign(listed: Spool, actions: Spool, config: Config) -> Iterator[pl.DataFrame]:
    """Yields the actions, with whether each is `foreign`: as `_lacks_own_request` says."""
    named = (frame.select(OWN_REQUEST_COLUMNS).drop_nulls() for frame in listed)
    shown = listed.like(frame.filter(~pl.col("candidate")) for frame in named)
    for own, alike in partitions(("user_hash", "request_id"), shown, actions):
        for frame in alike:
            lacks = np.ones(len(frame), np.bool_)
            for some in own if len(frame) else ():
                lacks &= _lacks_own_request(some, frame, config)
            yield frame.with_columns(foreign=lacks)


def _lacks_own_request(shown: pl.DataFrame, actions: pl.DataFrame, config: Config) -> Mask:
    """For each action, whether it names a user who was shown nothing under its request id.

    It looks only as far ahead as clocks may differ, so no later request changes a history.
    """
    both = pl.concat(part.select("user_hash", "request_id") for part in (shown, actions))
    groups = group_ids(ints(both["user_hash"]), hashes(both["request_id"]))
    of_shown, times, now = groups[: len(shown)], ints(shown["time"]), ints(actions["time"])
    back = NEAR_MISS + max(total_window(config, action) for action in config.actions)
    has_own = any_between(
        ints(times[order_by(of_shown, times)]),
        offsets_of(of_shown, groups.max(initial=-1) + 1),
        ints(groups[len(shown) :]),
        ints(now - back),
        ints(now + config.matching.early_action),
    )
    has_ids = actions["user_id"].is_not_null() & actions["request_id"].is_not_null()
    lacks: Mask = has_ids.to_numpy() & ~has_own
    return lacks


def foreign_requests(config: Config, most: int, _: int, pieces: Iterable[Rows]) -> Ints | None:
    """By user: the keys of the requests of such actions, or None if there are more than `most`."""
    keys = np.empty(0, np.int64)
    with spooled(pieces) as rows:
        for actions in with_foreign(rows["listed"], rows["actions"], config):
            keys = np.union1d(keys, keys_of(actions.filter("foreign"), "request"))
            if len(keys) > most:
                return None
    return keys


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
