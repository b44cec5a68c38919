"""Gives each action to the shown item that it answers, among the units of its own user."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.days import total_window
from ctxunits.pipelines.stages.grouping import Ints, hashes, ints, mix, order_by, run_starts
from ctxunits.pipelines.stages.labels import outcome_time
from ctxunits.pipelines.stages.rows import set_aside, stack
from ctxunits.pipelines.stages.search import Tier, search
from ctxunits.pipelines.stages.units import Units
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ACTION, LABEL, Reason

MADE = "made_"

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
    items = units.items
    near = shown_rows(units, _sieve(items, actions))
    made: dict[str, pl.Series] = {}
    kept, unmatched = [], []
    is_declared = pl.col("action").is_in(list(config.actions)).fill_null(False)
    rejected = [set_aside(actions.filter(~is_declared), Reason.UNKNOWN_ACTION)]
    for name, action in config.actions.items():
        rows = near
        if action.after:
            rows = near.with_columns(time=made[action.after].gather(near["row"])).drop_nulls("time")
        matched, missed = _match(rows, actions.filter(action=name), action.window, config)
        first = pl.Series(run_starts(ints(matched["row"])))
        rejected.append(set_aside(matched.filter(~first), Reason.DUPLICATE))
        matched = matched.filter(first)
        kept.append(matched)
        unmatched.append(missed)

        known, made[name] = (_spread(matched, column, len(items)) for column in ("known", "made"))
        if ACTION + name in items.columns:  # Serving brings stored units back, with what they hold.
            known, made[name] = items.select(
                known=pl.min_horizontal(known, ACTION + name),
                made=pl.min_horizontal(made[name], MADE + name),
            )
        if LABEL + name in items.columns:
            in_row = pl.when(pl.col(LABEL + name))
            stated = in_row.then(outcome_time(items, total_window(config, name)))
            known, made[name] = items.select(
                known=pl.min_horizontal(known, stated),
                made=pl.min_horizontal(made[name], in_row.then("time")),
            )
        items = items.with_columns(known.alias(ACTION + name))
    return Matched(replace(units, items=items), stack(kept), stack(unmatched), stack(rejected))


def shown_rows(units: Units, rows: Ints) -> pl.DataFrame:
    """These items with the ids of their units, and their places in `row`."""
    ids = units.units.select("user_hash", "user_id", "request_id", "domain")
    own = units.items.select("item_id", "time", "position")[rows]
    return own.with_columns(*ids[units.unit_of("items")[rows]], row=rows)


def _sieve(items: pl.DataFrame, actions: pl.DataFrame) -> Ints:
    """The items that some action might answer. Most are never acted on, and need no sorting."""
    size = min(_LARGEST_SIEVE, 2 ** (64 * len(actions)).bit_length())

    def slots(rows: pl.DataFrame) -> Ints:
        return ints(mix(ints(rows["user_hash"]), hashes(rows["item_id"])) & (size - 1))

    wanted = np.zeros(size, np.bool_)
    wanted[slots(actions)] = True
    return np.flatnonzero(wanted[slots(items)])


def _match(
    rows: pl.DataFrame, actions: pl.DataFrame, window: int, config: Config
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The matched actions, by item and then by when they became known; and the others."""
    rules = config.matching
    found = search(rows, actions, by_request=False, window=window, early=rules.early_action)
    actions = actions.with_columns(tier=pl.max_horizontal("tier", pl.Series(found.tier)))
    is_matched = found.tier >= Tier.EARLY
    shown = rows[found.row[is_matched]]
    made = pl.max_horizontal("time", shown["time"])
    by_request = pl.col("request_id").is_not_null() & shown["request_id"].is_not_null()
    matched = actions.filter(is_matched).with_columns(
        row=shown["row"],
        made=made,
        known=pl.when(by_request).then(made).otherwise(made + rules.known_delay),
        misplaced=(pl.col("position") != shown["position"]).fill_null(False),
    )
    ranks = (ints(matched[key]) for key in ("known", "time", "source"))
    order = order_by(found.row[is_matched], *ranks)
    return matched[order], actions.filter(~is_matched)


def _spread(matched: pl.DataFrame, column: str, items: int) -> pl.Series:
    return pl.repeat(None, items, dtype=pl.Int64, eager=True).scatter(
        matched["row"], matched[column]
    )
