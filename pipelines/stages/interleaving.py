"""Interleaves each user's units, of all days and domains, into the timelines that shards hold."""

from collections.abc import Collection, Iterator
from datetime import date

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.shards.runs import rows_of
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.pipelines.stages.days import timeline_reach
from ctxunits.pipelines.stages.grouping import (
    Ints,
    Mask,
    break_ties,
    group_ids,
    hashes,
    ints,
    order_by,
    ranks_of,
    run_starts,
    tied_places,
)
from ctxunits.pipelines.stages.nesting import LISTS, lengths_of, whole
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ACTION, ADOPTED, AGAIN, FEATURE, KNOWN, MADE, MASKED, WEIGHTS

_FOREVER = 2**62


def example_rules(config: Config) -> ExampleRules:
    history, targets = config.history, config.targets
    return ExampleRules(
        history.max_units,
        history.lookback,
        history.domain_caps,
        targets.page_pause,
        targets.max_items,
    )


def timeline_order(units: pa.Table) -> Ints:
    """The order of the units: by user, when each became known, domain, request id and item id."""
    users, known = _users(units), ints(units["known"].to_numpy())
    ranks = ranks_of(ints(units["user_hash"].to_numpy()))
    order = order_by(ranks, users, known).copy()
    starts = run_starts(users[order], known[order])
    tied = tied_places(starts)
    if len(tied):
        keys = ("domain", "request_id", "time", "event", "items", ADOPTED)
        rivals = units.select([key for key in keys if key in units.column_names]).take(order[tied])
        settled = break_ties(np.arange(len(tied)), starts[tied], pl.DataFrame(rivals), _ties(units))
        order[tied] = order[tied][settled]
    return order


def _users(units: pa.Table) -> Ints:
    """A number for each unit's user. The id settles it where two users share a hash."""
    return group_ids(ints(units["user_hash"].to_numpy()), hashes(pl.Series(units["user_id"])))


def _ties(units: pa.Table) -> list[pl.Expr]:
    members = units.schema.field("items").type.value_type.names
    items = pl.col("items")
    least_item = items.list.eval(pl.element().struct.field("item_id")).list.min()
    not_taken = (
        items.list.first().struct.field(name).is_null()
        for name in sorted(members)
        if name.startswith(ACTION)
    )
    domain, request, time, event = map(pl.col, ("domain", "request_id", "time", "event"))
    keys = [domain, request, least_item, time, event, *not_taken]
    if ADOPTED not in units.column_names:
        return keys
    # Only an adopted unit has items from before its own time. Those of one login keep their order.
    lead = items.list.eval(pl.element().struct.field("time")).list.min() - time
    return [lead.clip(upper_bound=0), *keys, pl.col(ADOPTED)]


def same_units(first: pa.Table, second: pa.Table) -> bool:
    """Whether two tables of one schema hold the same units, in whatever order."""
    if len(first) != len(second):
        return False
    one, other = (_flat(units.take(timeline_order(units))) for units in (first, second))
    return all(map(pl.DataFrame.equals, one, other))


def _flat(units: pa.Table) -> Iterator[pl.DataFrame]:
    """The units as flat frames, which Polars compares many times faster than lists of structs."""
    lengths = (pl.Series(name, lengths_of(units[name])) for name in LISTS)
    yield pl.DataFrame(units.drop_columns([*LISTS])).with_columns(lengths)
    for name in LISTS:
        yield pl.DataFrame(_members(units[name]))


def _members(lists: pa.ChunkedArray) -> pa.Table:
    return pa.Table.from_struct_array(whole(pc.list_flatten(lists)))


def make_timelines(
    units: pa.Table, days: Collection[date], config: Config, since: int | None = None
) -> Timelines:
    """The timelines of the users with a target on one of these days, as far as those need them.

    With `since`, they are those of all users, as far as any target from that time on would.
    """
    on_days = pc.is_in(units["day"], pa.array(list(days), pa.date32()))
    is_target = pc.and_(on_days, units["target"]).to_numpy()
    order = timeline_order(units)
    if not is_target.all():
        order = order[_in_reach(units, order, is_target[order], config, since)]
    is_target = is_target[order]

    shown, scored = (lengths_of(units[name]) for name in LISTS)
    # Candidates follow all shown items in `_rows`. A history has no use for them.
    starts = [shown.cumsum() - shown, shown.sum() + scored.cumsum() - scored]
    lengths = np.column_stack([shown[order], scored[order] * is_target])
    rows = rows_of(np.column_stack(starts)[order].ravel(), lengths.ravel())

    dropped = ["day", "target", "items", "candidates", *{ADOPTED} & {*units.column_names}]
    described = (
        units.drop_columns(dropped)
        .take(order)
        .append_column("day", pc.if_else(is_target, whole(units["day"]).take(order), None))
        .append_column("rows", pa.array(lengths.sum(axis=1)))
    )
    return Timelines(dotted(described), dotted(_rows(units, config).take(rows)))


def tails(units: pa.Table, config: Config, since: int) -> pa.Table:
    """Returns in timeline order the units that can matter to a target from this time on."""
    order = timeline_order(units)
    return units.take(order[_in_reach(units, order, np.zeros(len(order), np.bool_), config, since)])


def _in_reach(
    units: pa.Table, order: Ints, is_target: Mask, config: Config, since: int | None
) -> Mask:
    """Which units of `order` are targets, or can be in one's history or in its activity counts."""
    time, known = (units[name].to_numpy()[order] for name in ("time", "known"))
    starts = np.flatnonzero(run_starts(_users(units)[order]))
    lengths = np.diff(starts, append=len(order))
    first = np.minimum.reduceat(np.where(is_target, time, _FOREVER), starts)
    last = np.maximum.reduceat(np.where(is_target, time, -_FOREVER), starts)
    if since is not None:
        first[:], last[:] = since, _FOREVER
    earlier = np.add.reduceat(known < first.repeat(lengths), starts, dtype=np.int64)
    # Past a domain's cap, a history goes on through any number of units.
    most = len(order) if config.history.domain_caps else config.history.max_units
    oldest = np.minimum(starts + np.maximum(earlier - most, 0), len(order) - 1)
    reach = np.minimum(known[oldest], first) - (timeline_reach(config) - config.history.lookback)
    is_history: Mask = (reach.repeat(lengths) <= known) & (known < last.repeat(lengths))
    return is_target | is_history


def _rows(units: pa.Table, config: Config) -> pa.Table:
    """Every shown item, then every candidate."""
    shown, scored = (_members(units[name]) for name in LISTS)
    closed = np.zeros(len(shown), np.int16)
    for bit, action in enumerate(config.action_names):
        is_closed = pc.invert(shown[MASKED + action].fill_null(True)).to_numpy()
        closed |= is_closed.astype(np.int16) << bit
    shown = shown.select([n for n in shown.column_names if not n.startswith((MASKED, AGAIN, MADE))])
    shown = shown.append_column("closed", pa.array(closed))
    if len(scored) == 0:
        return shown
    flagged = (
        shown.append_column("candidate", pa.repeat(False, len(shown))),
        scored.append_column("candidate", pa.repeat(True, len(scored))).append_column(
            "closed", pa.array(np.zeros(len(scored), np.int16))
        ),
    )
    return pa.concat_tables(flagged, promote_options="default")


def dotted(table: pa.Table) -> pa.Table:
    """Renames `feature_NAME` to `feature.NAME`, as shards have it. Spark takes a dot for a path."""
    prefixes = (FEATURE, WEIGHTS, ACTION, KNOWN)
    names = (n.replace("_", ".", 1) if n.startswith(prefixes) else n for n in table.column_names)
    return table.rename_columns(list(names))
