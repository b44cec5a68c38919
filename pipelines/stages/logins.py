"""Actions that name another user than their list does, as when someone logs in between the two."""

from collections.abc import Iterable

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
from ctxunits.pipelines.stages.search import Tier, any_between, search
from ctxunits.schemas.config import Config

OWN_REQUEST_COLUMNS = ("user_hash", "request_id", "time", "candidate")
"""Those of the listed rows that `lacks_own_request` reads."""


def may_have_logins(config: Config) -> bool:
    """Whether some log of actions names both the user and the request."""
    sources = config.sources_of("actions").values()
    return any({"user_id", "request_id"} <= source.columns.keys() for source in sources)


def lacks_own_request(rows: Rows, config: Config) -> Mask:
    """For each action, whether it names a user who was shown nothing under its request id.

    It looks only as far ahead as clocks may differ, so no later request changes a history.
    """
    actions = rows.actions
    shown = rows.listed.select(OWN_REQUEST_COLUMNS).filter(~pl.col("candidate")).drop_nulls()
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
    rows = Rows.concat(pieces)
    keys = np.unique(keys_of(rows.actions.filter(lacks_own_request(rows, config)), "request"))
    return keys if len(keys) <= most else None


def follow_logins(
    shown: pl.DataFrame, actions: pl.DataFrame, config: Config
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Gives each of these actions to the one unit that fits its request id and item, if one does.

    Returns those that went to a unit of another user, keyed by that user; and the others.
    """
    # With a unit for a user, the search tells whether several units fit.
    units, followed, others = shown.with_columns(user_id="unit"), [], []
    for (name,), alike in actions.group_by("action"):
        window = total_window(config, name) if name in config.actions else 0
        seekers = alike.with_columns(user_id=pl.lit(None, pl.Int64))
        early = config.matching.early_action
        found = search(units, seekers, by_request=True, window=window, early=early)
        fits = (found.tier >= Tier.EARLY) & ~found.several_users
        fits[fits] = shown["user_id"].gather(found.row[fits]).is_not_null().to_numpy()
        owner = shown["user_hash"].gather(found.row[fits])
        followed.append(alike.filter(fits).with_columns(user_hash=owner, other_user=True))
        others.append(alike.filter(~fits))
    return pl.concat([actions.clear(), *followed]), pl.concat([actions.clear(), *others])
