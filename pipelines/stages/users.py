"""Finds the user of rows that name none, so that all later work stays within one user's rows.

These stages run only on logs that need them: those with a source of requests, with request ids in
rows that have no user, or with actions under another user than their list's.

They take a bucket in pieces. A flood is dealt out on the disk, by user and then by item, and each
action meets only the few showings that decide its match. The result is that of one piece.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import partial

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.adoption import follow_pieces, lend_pieces, split_lent
from ctxunits.pipelines.stages.days import total_window
from ctxunits.pipelines.stages.grouping import (
    Ints,
    Mask,
    group_ids,
    hashes,
    ints,
    mix,
    order_by,
    run_starts,
)
from ctxunits.pipelines.stages.links import AssignOwners
from ctxunits.pipelines.stages.logins import follow_logins, login_searches, with_foreign
from ctxunits.pipelines.stages.matching import showings
from ctxunits.pipelines.stages.requests import complete_rows
from ctxunits.pipelines.stages.rows import Rows, set_aside, stack
from ctxunits.pipelines.stages.screening import claim_for_forgotten
from ctxunits.pipelines.stages.search import Matches, Tier, matched_rows, search
from ctxunits.pipelines.stages.spool import Spool, partitions, spooled, unspooled
from ctxunits.pipelines.stages.units import form_units
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import Reason

_SHOWN = Rows().listed.columns
"""All that decides a showing: neither features nor labels do."""


def settle_users(rows: Rows, config: Config) -> Rows:
    """Returns what a build's shuffles make of rows that are all in memory, but lends no row."""
    if not config.has_links:
        return Rows.concat(resolve_pieces(rate_pieces([rows], config), config))
    owned = Rows.concat(AssignOwners(config)([rows]))
    resolved = resolve_pieces(rate_pieces([owned], config), config)
    return split_lent(Rows.concat(follow_pieces(lend_pieces(resolved, config), config)))[0]


def resolve_users(rows: Rows, config: Config, forgotten: Collection[int] = ()) -> Rows:
    """Returns what `resolve_pieces` makes of rows that are all in memory."""
    return Rows.concat(resolve_pieces([rows], config, forgotten))


def rate_pieces(pieces: Iterable[Rows], config: Config) -> Iterator[Rows]:
    """Notes in `tier` how well each action fits its user's rows with no request id.

    `resolve_pieces` cannot see those rows, yet they may rival an anonymous request for an action.
    """
    with spooled(pieces) as rows:
        # With no request id a unit has a single time, so it needs no other rows to be formed.
        unnamed = (frame.filter(pl.col("request_id").is_null()) for frame in rows["listed"])
        shown = rows["listed"].like(_shown(frame, config) for frame in unnamed)
        rated = rows["actions"].like()
        for near, actions in _meetings(shown, rows["actions"], config, by_request=False):
            for alike, found in _searches(near, actions, config, by_request=False):
                rated.add(alike.with_columns(tier=pl.Series(found.tier, dtype=pl.Int8)))
        yield from unspooled(rows | {"actions": rated})


def resolve_pieces(
    pieces: Iterable[Rows], config: Config, forgotten: Collection[int] = ()
) -> Iterator[Rows]:
    """Completes rows from their request's row, and keys each action by its match."""
    with spooled(pieces) as rows:
        for source, name in enumerate(config.sources):
            if config.sources[name].role == "requests":
                rows = complete_rows(rows, source, config)
        rows["actions"] = _assign_actions(rows, config)
        yield from claim_for_forgotten(rows, forgotten) if forgotten else unspooled(rows)


def _assign_actions(rows: dict[str, Spool], config: Config) -> Spool:
    """Returns the actions, each keyed by the user of its match. The ambiguous are set aside."""
    listed, assigned = rows["listed"], rows["actions"].like()
    actions = assigned.like(with_foreign(listed, rows["actions"], config))
    no_user = pl.col("user_id").is_null()
    ids = pl.concat(
        frame.filter(is_doubtful)["request_id"].unique()
        for spool, is_doubtful in ((listed, no_user), (actions, no_user | pl.col("foreign")))
        for frame in spool
    )
    is_loose = pl.col("request_id").is_in(ids.implode()).fill_null(False)
    for frame in actions:
        assigned.add(frame.filter(~is_loose).drop("foreign"))
    actions = actions.like(frame.filter(is_loose) for frame in actions)
    if not len(actions):
        return assigned
    loose = listed.like(frame.select(_SHOWN).filter(is_loose) for frame in listed)
    shown = loose.like(_shown_in_frames(loose, config))
    for near, seekers in _meetings(shown, actions, config, by_request=True):
        foreign, own = (seekers.filter(foreign=side).drop("foreign") for side in (True, False))
        followed, others = follow_logins(near, foreign, config)
        assigned.add(followed)
        for alike, found in _searches(near, stack([others, own]), config, by_request=True):
            keyed = _keyed_by_match(alike, near, found)
            assigned.add(keyed.filter(ambiguous=False).drop("ambiguous"))
            rows["rejected"].add(set_aside(keyed.filter(ambiguous=True), Reason.AMBIGUOUS))
    return assigned


def _keyed_by_match(actions: pl.DataFrame, shown: pl.DataFrame, found: Matches) -> pl.DataFrame:
    match = matched_rows(shown, found)
    own, tier = pl.col("tier").fill_null(Tier.NONE), pl.lit(pl.Series(found.tier))
    wins = (tier >= Tier.EARLY) & (tier >= own)
    rivalled = (own == Tier.WITHIN) & match["user_id"].is_null()
    return actions.with_columns(
        user_hash=pl.when(wins).then(match["user_hash"]).otherwise("user_hash"),
        tier=pl.max_horizontal(own, tier).cast(pl.Int8),
        ambiguous=wins & (rivalled | pl.Series(found.several_users)),
    )


def _shown(listed: pl.DataFrame, config: Config) -> pl.DataFrame:
    """Returns every showing, with a `unit` that is the same in whichever frame it is formed."""
    units, _ = form_units(listed.select(_SHOWN).drop_nulls("time"), config)
    shown = showings(units, np.arange(len(units.items)))
    names = mix(_lists_of(units.units), hashes(units.units["time"]))
    return shown.with_columns(unit=names[ints(shown["unit"])]).drop("row", "position")


def _shown_in_frames(listed: Spool, config: Config) -> Iterator[pl.DataFrame]:
    """Yields the showings of rows that have request ids."""
    for (alike,) in partitions(("user_hash", "request_id"), listed):
        outline = []
        if not alike.is_whole:
            # As candidates, these rows say where units begin, and show nothing.
            marks = partial(_marks_pauses, pause=config.units.max_pause)
            rows = alike.narrowed(marks)
            outline = [rows.filter(marks(rows)).with_columns(candidate=True)]
        yield from (_shown(stack([*outline, frame]), config) for frame in alike)


def _marks_pauses(listed: pl.DataFrame, pause: int) -> Mask:
    """Marks a list's first and last row in each stretch of time that is too short for a pause."""
    time = ints(listed["time"])
    stretches = group_ids(_lists_of(listed), time // (pause + 1))
    order = order_by(stretches, time)
    starts, marks = run_starts(stretches[order]), np.zeros(len(listed), np.bool_)
    marks[order[starts | np.roll(starts, -1)]] = True
    return marks


def _lists_of(rows: pl.DataFrame) -> Ints:
    """Returns a key that the rows of one user, domain and request id share."""
    return mix(mix(ints(rows["user_hash"]), hashes(rows["domain"])), hashes(rows["request_id"]))


def _meetings(
    shown: Spool, actions: Spool, config: Config, *, by_request: bool
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yields the actions in frames, each after showings that include all that decide for it."""

    def decides(seekers: pl.DataFrame, near: pl.DataFrame) -> Mask:
        searches = _searches(near, seekers, config, by_request=by_request)
        if by_request:
            searches += login_searches(near, seekers.filter("foreign"), config)
        return np.asarray(np.any([found.decisive for _, found in searches], axis=0))

    keys = ("request_id" if by_request else "user_hash", "item_id")
    for near, alike in partitions(keys, shown, actions) if len(actions) else ():
        for seekers in filter(len, alike):
            yield near.narrowed(partial(decides, seekers)), seekers


def _searches(
    shown: pl.DataFrame, actions: pl.DataFrame, config: Config, *, by_request: bool
) -> list[tuple[pl.DataFrame, Matches]]:
    """Returns each kind of action with its matches, in a window that spans any before it."""
    early = config.matching.early_action
    searches = []
    for (name,), alike in actions.group_by("action"):
        window = total_window(config, name) if name in config.actions else 0
        found = search(shown, alike, by_request=by_request, window=window, early=early)
        searches.append((alike, found))
    return searches
