"""The stage that is keyed by user: from a bucket's rows to its units, ledger and rejected rows."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.pipelines.stages.coverage import Coverage
from ctxunits.pipelines.stages.days import days_of
from ctxunits.pipelines.stages.events import event_units, keep_unmatched
from ctxunits.pipelines.stages.grouping import ints, order_by, ranks_of
from ctxunits.pipelines.stages.labels import (
    mask_open_labels,
    measure_delays,
    time_outcomes,
)
from ctxunits.pipelines.stages.ledger import Ledger, Origins, list_rejected
from ctxunits.pipelines.stages.lookups import Lookup, join_tables
from ctxunits.pipelines.stages.matching import match_actions
from ctxunits.pipelines.stages.nesting import nest
from ctxunits.pipelines.stages.rows import Rows, stack
from ctxunits.pipelines.stages.screening import (
    drop_forgotten,
    drop_strays,
    drop_timeless,
    limit_users,
)
from ctxunits.pipelines.stages.units import Units, form_units
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.sources import DEFAULT_DOMAIN
from ctxunits.schemas.tables import KEPT, MISPLACED, OTHER_USER, READ


@dataclass(frozen=True)
class ContextUnits:
    units: pa.Table
    """In the schema of the units table, by day and then by `user_hash`."""
    ledger: pl.DataFrame


def make_context_units(
    pieces: Iterable[Rows],
    origins: Origins,
    coverage: Coverage,
    days: Collection[date] | None = None,
    lookups: Sequence[Lookup] = (),
    forgotten: Collection[int] = (),
    keep_rejected: Callable[[pl.DataFrame], None] = lambda _: None,
) -> ContextUnits:
    """The units of these days, or of all. `pieces` hold all of a user's rows near those days.

    Rejected rows go to `keep_rejected` piece by piece, so a flood never gathers in memory.
    """
    config, ledger = origins.config, Ledger(origins)

    def reject(rejected: pl.DataFrame) -> None:
        if len(rejected):
            ledger.count_rejected(rejected)
            keep_rejected(list_rejected(rejected, origins))

    rows = Rows()
    for piece in pieces:
        rows = limit_users(rows, config, more_to_come=True)
        reject(rows.rejected)
        piece = drop_strays(piece, origins.strays, config.timezone)
        ledger.count(READ, *piece.parts.values())
        piece = drop_timeless(drop_forgotten(piece, forgotten))
        rows = Rows.concat([replace(rows, rejected=rows.rejected.clear()), piece])
    rows = limit_users(rows, config)

    lists, unlisted = form_units(rows.listed, config)
    matched = match_actions(lists, rows.actions, config)
    unmatched, orphans = keep_unmatched(matched.unmatched, config)
    events, repeats = event_units(stack([rows.events, unmatched]), config)

    reject(stack([rows.rejected, unlisted, matched.rejected, orphans, repeats]))
    ledger.count(KEPT, rows.requests, lists.items, lists.candidates, matched.kept, events.items)
    ledger.count(MISPLACED, matched.kept.filter("misplaced"))
    ledger.count(OTHER_USER, matched.kept.filter("other_user"))

    acted = [
        matched.kept.select("user_hash", time="made"),
        events.items.select("user_hash", "time"),
    ]
    lists = measure_delays(matched.units, stack(acted), config, coverage)
    lists = mask_open_labels(lists, config, coverage)
    units = _arrange(time_outcomes(Units.concat([lists, events]), config), config, days)
    units = join_tables(units, lookups, config)
    return ContextUnits(nest(units, config), ledger.entries)


def _arrange(units: Units, config: Config, days: Collection[date] | None) -> Units:
    """Says which day each unit belongs to and whether it is a target, and puts them in order."""
    domain = pl.col("domain").fill_null(DEFAULT_DOMAIN)
    described = units.units.with_columns(
        days_of(units.units["time"], config.timezone),
        domain,
        target=~pl.col("event") & ~domain.is_in(config.targets.history_only),
    )
    day = ints(described["day"])
    by_user = order_by(ranks_of(ints(described["user_hash"])), ints(described["known"]))
    order = by_user[order_by(ranks_of(day[by_user]))]
    if days is not None:
        order = order[np.isin(day[order], ints(pl.Series(list(days), dtype=pl.Date)))]
    origin = ("source", "file", "user_hash")
    items, candidates = (f.drop(origin, strict=False) for f in (units.items, units.candidates))
    return Units(described, items, candidates).take(order)
