"""Gives each action to the shown item that it answers, among the units of its own user."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.grouping import Ints, Mask, hashes, ints, mix, order_by, run_starts
from ctxunits.pipelines.stages.rows import set_aside, stack
from ctxunits.pipelines.stages.search import Tier, search
from ctxunits.pipelines.stages.showings import times_of, with_times
from ctxunits.pipelines.stages.units import Units
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ACTION, AGAIN, MADE, Reason

VIA = "via"
"""A column of actions: the device in whose name one is matched, across a link."""
RIVAL = "rival"
"""A column of actions. Of those that share a number there, only the best match stands."""

_LARGEST_SIEVE = 2**24


@dataclass(frozen=True)
class Matched:
    units: Units
    """With `action_NAME` for each item: when that action became known."""
    kept: pl.DataFrame
    """The actions that count, with when they count as `made`, and whether they are `misplaced`."""
    unmatched: pl.DataFrame
    rejected: pl.DataFrame


def match_actions(units: Units, actions: pl.DataFrame, config: Config) -> Matched:
    """Matches one kind of action after another, since a window may run from an earlier kind."""
    items, wanted = units.items, _sieve(units.items, actions)
    near = showings(units, wanted)
    kept, unmatched = [], []
    is_declared = pl.col("action").is_in(list(config.actions)).fill_null(False)
    rejected = [set_aside(actions.filter(~is_declared), Reason.UNKNOWN_ACTION)]
    for name, action in config.actions.items():
        starts = near
        if action.after:
            starts = _described(units, times_of(items, MADE + action.after))
        matched, missed = _match(starts, actions.filter(action=name), action.window, config)
        if name in config.followed_actions:
            items = with_times(items, MADE + name, matched.select("row", time="made"))
        first = pl.Series(run_starts(ints(matched["row"])))
        rejected.append(set_aside(matched.filter(~first), Reason.DUPLICATE))
        matched = matched.filter(first)
        kept.append(matched)
        unmatched.append(missed)

        known = pl.repeat(None, len(items), dtype=pl.Int64, eager=True)
        known.scatter(matched["row"], matched["known"])
        earlier = [pl.col(ACTION + name)] * (ACTION + name in items.columns)
        items = items.with_columns(pl.min_horizontal(known, *earlier).alias(ACTION + name))
    return Matched(replace(units, items=items), stack(kept), stack(unmatched), stack(rejected))


def showings(units: Units, rows: Ints) -> pl.DataFrame:
    """Returns each showing of these items: its `time`, item's `row` and `unit` with its ids."""
    times = pl.DataFrame({"row": rows, "time": units.items["time"].gather(rows)})
    if AGAIN in units.items.columns:
        again = times_of(units.items.select(AGAIN)[rows], AGAIN)
        times = pl.concat([times, again.with_columns(row=rows[ints(again["row"])])])
    return _described(units, times)


def _described(units: Units, times: pl.DataFrame) -> pl.DataFrame:
    rows = ints(times["row"])
    unit = units.unit_of("items")[rows]
    ids = units.units.select("user_hash", "user_id", "request_id", "domain")[unit]
    return times.with_columns(*units.items.select("item_id", "position")[rows], *ids, unit=unit)


def _sieve(items: pl.DataFrame, actions: pl.DataFrame) -> Ints:
    """Returns the items that some action might answer, so that the rest need no sorting."""
    size = min(_LARGEST_SIEVE, 2 ** (64 * len(actions)).bit_length())

    def slots(rows: pl.DataFrame) -> Ints:
        return ints(mix(ints(rows["user_hash"]), hashes(rows["item_id"])) & (size - 1))

    wanted = np.zeros(size, np.bool_)
    wanted[slots(actions)] = True
    return np.flatnonzero(wanted[slots(items)])


def _match(
    rows: pl.DataFrame, actions: pl.DataFrame, window: int, config: Config
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the matched actions, by item and then by when they became known; and the others."""
    rules, other_user = config.matching, pl.col("other_user").fill_null(False)
    stand_in = pl.col(VIA) if VIA in actions.columns else None
    seekers = actions.with_columns(pl.when(~other_user).then("user_id").otherwise(stand_in))
    found = search(rows, seekers, by_request=False, window=window, early=rules.early_action)
    actions = actions.with_columns(tier=pl.max_horizontal("tier", pl.Series(found.tier)))
    is_matched = found.tier >= Tier.EARLY
    if RIVAL in actions.columns:
        is_matched[is_matched] = _is_best(actions.filter(is_matched), rows[found.row[is_matched]])
    shown = rows[found.row[is_matched]]
    made = pl.max_horizontal("time", shown["time"])
    by_request = pl.col("request_id").is_not_null() & shown["request_id"].is_not_null()
    # Until then a request of the action's own user may still come, and would take it back.
    settled = made + other_user * rules.early_action
    matched = actions.filter(is_matched).with_columns(
        row=shown["row"],
        made=made,
        known=pl.when(by_request).then(settled).otherwise(made + rules.known_delay),
        misplaced=(pl.col("position") != shown["position"]).fill_null(False),
    )
    ranks = (ints(matched[key]) for key in ("known", "time", "source"))
    return matched[order_by(ints(matched["row"]), *ranks)], actions.filter(~is_matched)


def _is_best(actions: pl.DataFrame, shown: pl.DataFrame) -> Mask:
    """Marks among each action's rivals the one that a search of all their showings would find."""
    age = actions["time"] - shown["time"]
    ranked = shown.select(actions[RIVAL], "domain", "request_id", "user_id").with_row_index()
    ranked = ranked.sort(age >= 0, -age.abs(), "domain", "request_id", "user_id")
    is_best = np.zeros(len(actions), np.bool_)
    is_best[ranked.unique(RIVAL, keep="last")["index"]] = True
    return is_best
