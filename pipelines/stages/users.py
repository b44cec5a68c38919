"""Finds the user of rows that name none, so that all later work stays within one user's rows.

These stages run only on logs that need them: those with a source of requests, with request ids in
rows that have no user, or with actions under another user than their list's.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.days import total_window
from ctxunits.pipelines.stages.grouping import Mask, group_ids, hashes, ints, mix
from ctxunits.pipelines.stages.logins import follow_logins, lacks_own_request
from ctxunits.pipelines.stages.matching import showings
from ctxunits.pipelines.stages.rows import Rows, set_aside, stack, with_user_hash
from ctxunits.pipelines.stages.screening import claim_for_forgotten
from ctxunits.pipelines.stages.search import Matches, Tier, search
from ctxunits.pipelines.stages.units import feature_columns, form_units, least_of
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import Reason

_FOREVER = 2**60


def rate_own_matches(rows: Rows, config: Config) -> Rows:
    """By user: notes in `tier` how well each action fits its user's rows with no request id.

    `resolve_users` cannot see those rows, yet they may rival an anonymous request for an action.
    """
    shown = _shown(rows.listed.filter(pl.col("request_id").is_null()), config)
    rated = [
        actions.with_columns(tier=pl.Series(found.tier, dtype=pl.Int8))
        for actions, found in _searches(shown, rows.actions, config, by_request=False)
    ]
    return replace(rows, actions=stack([rows.actions.clear(), *rated]))


def resolve_users(rows: Rows, config: Config, forgotten: Collection[int] = ()) -> Rows:
    """By request: completes rows from their request's row, and keys each action by its match."""
    for source, name in enumerate(config.sources):
        if config.sources[name].role == "requests":
            rows = _complete(rows, source, config)
    no_user = pl.col("user_id").is_null()
    is_foreign = pl.lit(pl.Series(lacks_own_request(rows, config)))
    loose = [rows.listed.filter(no_user), rows.actions.filter(no_user | is_foreign)]
    ids = pl.concat(part["request_id"] for part in loose).unique()
    is_loose = pl.col("request_id").is_in(ids.implode()).fill_null(False)
    shown = _shown(rows.listed.filter(is_loose), config)
    followed, others = follow_logins(shown, rows.actions.filter(is_foreign), config)
    others = stack([others, rows.actions.filter(is_loose & ~is_foreign)])
    assigned, ambiguous = [rows.actions.filter(~is_loose), followed], []
    for actions, found in _searches(shown, others, config, by_request=True):
        match = _matched(shown, found)
        own, tier = pl.col("tier").fill_null(Tier.NONE), pl.lit(pl.Series(found.tier))
        wins = (tier >= Tier.EARLY) & (tier >= own)
        rivalled = (own == Tier.WITHIN) & match["user_id"].is_null()
        actions = actions.with_columns(
            user_hash=pl.when(wins).then(match["user_hash"]).otherwise("user_hash"),
            tier=pl.max_horizontal(own, tier).cast(pl.Int8),
            ambiguous=wins & (rivalled | pl.Series(found.several_users)),
        )
        assigned.append(actions.filter(ambiguous=False).drop("ambiguous"))
        ambiguous.append(set_aside(actions.filter(ambiguous=True), Reason.AMBIGUOUS))
    rows = rows.rejecting(*ambiguous, actions=stack(assigned))
    return claim_for_forgotten(rows, forgotten) if forgotten else rows


def _complete(rows: Rows, source: int, config: Config) -> Rows:
    """Fills in the user, time, domain and context that listed rows lack, from one source."""
    requests = rows.requests.filter(source=source)
    context = feature_columns(config, requests, "context", "user")
    same = mix(mix(hashes(requests["domain"]), ints(requests["time"])), hashes(requests["user_id"]))
    groups = group_ids(hashes(requests["request_id"]), same)
    is_first = np.zeros(len(requests), np.bool_)
    is_first[least_of(requests, np.arange(len(requests)), groups, context)] = True
    repeats, requests = requests.filter(~is_first), requests.filter(is_first)

    found, is_late = _find_requests(requests, rows.listed, config)
    match = _matched(requests, found).select("user_id", "time", "domain", *context)
    listed = rows.listed.with_columns(
        pl.coalesce(column.name, column) if column.name in rows.listed.columns else column
        for column in match
    )
    is_used = np.zeros(len(requests), np.bool_)
    is_used[found.row[(found.row >= 0) & ~listed["candidate"].to_numpy()]] = True
    return rows.rejecting(
        set_aside(repeats, Reason.DUPLICATE),
        set_aside(requests.filter(~is_used & is_late), Reason.OUTSIDE_WINDOW),
        set_aside(requests.filter(~is_used & ~is_late), Reason.NOTHING_SHOWN),
        set_aside(rows.listed.filter(found.several_users), Reason.AMBIGUOUS),
        listed=with_user_hash(listed.filter(~found.several_users)),
        requests=stack(
            [rows.requests.filter(pl.col("source") != source), requests.filter(is_used)]
        ),
    )


def _find_requests(
    requests: pl.DataFrame, listed: pl.DataFrame, config: Config
) -> tuple[Matches, Mask]:
    """Each row's request, and which requests were stamped too late for a row of theirs.

    A request gives nothing to a row before it, or the row would stand in a history with what was
    logged only later. Where either has no time, the first request of the id is taken.
    """
    no_item = pl.lit(None, pl.String)
    requests, listed = (frame.with_columns(item_id=no_item) for frame in (requests, listed))
    found = Matches(
        np.zeros(len(listed), np.int64), np.full(len(listed), -1), np.zeros(len(listed), np.bool_)
    )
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
        found.several_users[which] = some.several_users
    too_early, is_late = timed & (found.tier == Tier.EARLY), np.zeros(len(requests), np.bool_)
    is_late[found.row[too_early]] = True
    found.row[too_early], found.several_users[too_early] = -1, False
    return found, is_late


def _shown(listed: pl.DataFrame, config: Config) -> pl.DataFrame:
    units, _ = form_units(listed.drop_nulls("time"), config)
    return showings(units, np.arange(len(units.items)))


def _searches(
    shown: pl.DataFrame, actions: pl.DataFrame, config: Config, *, by_request: bool
) -> list[tuple[pl.DataFrame, Matches]]:
    """Each kind of action with its matches, in a window that spans any that it runs from."""
    early = config.matching.early_action
    searches = []
    for (name,), alike in actions.group_by("action"):
        window = total_window(config, name) if name in config.actions else 0
        found = search(shown, alike, by_request=by_request, window=window, early=early)
        searches.append((alike, found))
    return searches


def _matched(rows: pl.DataFrame, found: Matches) -> pl.DataFrame:
    """The row that each seeker found, or nulls."""
    places = pl.Series(found.row)
    return rows.select(pl.all().gather(places.set(places < 0, None)))
