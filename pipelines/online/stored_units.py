"""Continues a user's stored units with rows that came after they were built."""

from itertools import pairwise

import numpy as np
import polars as pl
import polars.selectors as cs
import pyarrow as pa

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.days import longest_window
from ctxunits.pipelines.stages.grouping import Ints, Mask, group_ids, hashes, ints, mix, order_by
from ctxunits.pipelines.stages.nesting import LISTS, lengths_of, whole
from ctxunits.pipelines.stages.rows import Rows
from ctxunits.pipelines.stages.units import Units
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ACTION, AGAIN, KNOWN, MADE


def open_lists(units: pa.Table, rows: Rows, config: Config) -> Mask:
    """Marks the lists within reach of these rows that have one's request id or item acted on."""
    reach = config.units.max_span + max(longest_window(config), config.units.max_pause)
    times = np.concatenate([ints(part["time"]) for part in (rows.listed, rows.actions)])
    is_near: Mask = units["time"].to_numpy() >= times.min(initial=2**62) - reach
    is_open = np.isin(hash_ids(units["request_id"]), hash_ids(rows.listed["request_id"].to_arrow()))
    lists, acted = whole(units["items"]), hash_ids(rows.actions["item_id"].to_arrow())
    is_acted = np.isin(hash_ids(lists.flatten().field("item_id")), acted)
    is_open[lists.value_parent_indices().to_numpy()[is_acted]] = True
    is_event: Mask = units["event"].to_numpy()
    return is_near & is_open & ~is_event


def repeated_events(units: pa.Table, rows: Rows, config: Config) -> Mask:
    """Marks the events whose own row is among these, which replaces them.

    An action that was kept as an event may by now have found its list.
    """
    times = np.concatenate([ints(part["time"]) for part in (rows.events, rows.actions)])
    is_repeated: Mask = units["event"].to_numpy() & np.isin(units["time"].to_numpy(), times)
    if not is_repeated.any():
        return is_repeated
    domains = pl.Series([s.unmatched_domain for s in config.sources.values()], dtype=pl.String)
    actions = rows.actions.with_columns(domain=domains.gather(rows.actions["source"]))
    names = config.action_names
    sent = {
        (row["item_id"], row["time"], row["domain"], row["action"] in names and row["action"])
        for row in (*rows.events.to_dicts(), *actions.to_dicts())
    }
    places = np.flatnonzero(is_repeated)
    for place, unit in zip(places, units.take(places).to_pylist(), strict=True):
        (item,) = unit["items"]
        action = next((name for name in names if item[ACTION + name] is not None), False)
        is_repeated[place] = (item["item_id"], unit["time"], unit["domain"], action) in sent
    return is_repeated


def resume(stored: pa.Table, formed: Units, config: Config) -> Units:
    """Returns the stored lists and the new ones, merged where they are parts of one list."""
    if not len(stored):
        return formed
    units = Units.concat([_unnest(stored, config), formed])
    firsts = _first_parts(units, config)
    return units if (firsts == np.arange(len(firsts))).all() else _merge(units, firsts, config)


def _unnest(stored: pa.Table, config: Config) -> Units:
    units = pl.DataFrame(stored.drop_columns([*LISTS])).with_columns(
        items=lengths_of(stored["items"]), candidates=pl.lit(0, pl.Int64)
    )
    items = pl.DataFrame(pa.Table.from_struct_array(whole(stored["items"]).flatten()))
    unit = np.repeat(np.arange(len(units)), ints(units["items"]))
    is_named = pl.lit(units["request_id"].is_not_null().gather(unit))
    items = items.with_columns(
        (pl.coalesce(MADE + a, _when_made(a, is_named, config)) for a in config.followed_actions),
        user_hash=units["user_hash"].gather(unit),
        outcome_time=pl.coalesce(cs.starts_with(KNOWN), pl.lit(None, pl.Int64)),
    )
    return Units(units, items, items.select("item_id", "time").clear())


def _when_made(action: str, has_request: pl.Expr, config: Config) -> pl.Expr:
    """Says when an action was made, in a unit of format 1, which has only when it was known."""
    known = time = pl.col(ACTION + action)
    if sources := [s for s in config.sources_of("actions").values() if s.action in (action, None)]:
        by_request = has_request & any("request_id" in source.columns for source in sources)
        time = pl.when(by_request).then(known).otherwise(known - config.matching.known_delay)
    return pl.when(known.is_not_null()).then(pl.concat_list(time if sources else "time"))


def _first_parts(units: Units, config: Config) -> Ints:
    """Returns for each unit the earliest of its request from which no long pause parts it."""
    starts, request = ints(units.units["time"]), hashes(units.units["request_id"])
    request = mix(hashes(units.units["domain"]), np.where(request == 0, starts, request))
    requests = group_ids(hashes(units.units["user_id"]), request)
    ends, firsts = starts.copy(), np.arange(len(starts))
    np.maximum.at(ends, units.unit_of("items"), ints(units.items[AGAIN].list.last()))
    for part in LISTS:
        np.maximum.at(ends, units.unit_of(part), ints(getattr(units, part)["time"]))
    for before, unit in pairwise(order_by(requests, starts)):
        is_close = starts[unit] <= ends[before] + config.units.max_pause
        if is_close and requests[unit] == requests[before]:
            firsts[unit], ends[unit] = firsts[before], max(ends[unit], ends[before])
    return firsts


def _merge(units: Units, firsts: Ints, config: Config) -> Units:
    """Moves the items of each unit to its first part, in which each counts once, as first shown."""
    unit = firsts[units.unit_of("items")]
    last = ints(units.units["time"])[unit] + config.units.max_span
    lists, known = cs.by_name(AGAIN) | cs.starts_with(MADE), cs.starts_with(ACTION)
    shown = pl.col("time").append(pl.col(AGAIN).explode())
    items = (
        units.items.with_columns(unit=unit, last=last)
        .filter(pl.col("time") <= pl.col("last"))
        .sort("time", "position", nulls_last=True, maintain_order=True)
        .group_by("unit", "item_id")
        .agg(
            (cs.exclude("unit", "item_id") - lists - known).first(),
            known.min(),
            cs.starts_with(MADE).explode().drop_nulls().unique().sort(),
            shown.filter(shown <= pl.first("last")).unique().sort().slice(1).alias(AGAIN),
        )
        .with_columns(pl.when(lists.list.len() > 0).then(lists).name.keep())
        .sort("unit", "position", "time", "item_id", nulls_last=True)
    )
    own = items.group_by("unit", maintain_order=True).agg(known=pl.min("time"), items=pl.len())
    merged = units.units[own["unit"]].with_columns(
        own["known"], own["items"].cast(pl.Int64), candidates=pl.lit(0, pl.Int64)
    )
    return Units(merged, items, units.candidates.clear())
