"""Behaviour with no list around it, as units of one item."""

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.grouping import group_ids, hashes, ints, mix
from ctxunits.pipelines.stages.rows import set_aside, with_user_hash
from ctxunits.pipelines.stages.search import Tier
from ctxunits.pipelines.stages.units import Units, feature_columns, least_of
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ACTION, Reason


def keep_unmatched(unmatched: pl.DataFrame, config: Config) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Parts the unmatched actions that their source keeps as events from those set aside."""
    domains = pl.Series([s.unmatched_domain for s in config.sources.values()], dtype=pl.String)
    unmatched = unmatched.with_columns(domain=domains.gather(unmatched["source"]))
    with_own_user = unmatched["user_hash"] == with_user_hash(unmatched)["user_hash"]
    is_kept = pl.col("domain").is_not_null() & pl.col("user_id").is_not_null() & with_own_user
    reason = (
        pl.when(pl.col("tier") > Tier.NONE)
        .then(pl.lit(Reason.OUTSIDE_WINDOW.value))
        .otherwise(pl.lit(Reason.ORPHAN.value))
    )
    kept = unmatched.filter(is_kept).drop("position", "tier", "other_user")
    return kept, set_aside(unmatched.filter(~is_kept), reason)


def event_units(events: pl.DataFrame, config: Config) -> tuple[Units, pl.DataFrame]:
    """Returns a unit for each event, with its action as feedback; and the repeats, set aside."""
    context = feature_columns(config, events, "context", "user")
    of_item = feature_columns(config, events, "item")
    what = mix(hashes(events["item_id"]), mix(hashes(events["domain"]), hashes(events["action"])))
    groups = group_ids(mix(ints(events["user_hash"]), ints(events["time"])), what)
    is_first = np.zeros(len(events), np.bool_)
    values = [*of_item, *context, "source"]
    is_first[least_of(events, np.arange(len(events)), groups, values)] = True
    kept = events.filter(is_first)

    known = pl.col("time") + config.matching.known_delay
    units = kept.select("user_hash", "user_id", "domain", "time", *context).with_columns(
        request_id=pl.lit(None, pl.String),
        known=known,
        event=True,
        items=pl.lit(1, pl.Int64),
        candidates=pl.lit(0, pl.Int64),
    )
    feedback = (
        pl.when(pl.col("action") == action).then(known).alias(ACTION + action)
        for action in config.action_names
    )
    items = kept.select("source", "user_hash", "item_id", "time", *of_item, *feedback)
    repeats = set_aside(events.filter(~is_first), Reason.DUPLICATE)
    return Units(units, items, items.clear()), repeats
