"""The stage that is keyed by user: from a bucket's rows to its units, ledger and rejected rows."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.pipelines.stages.adoption import adopt, loans_in, login_times, split_lent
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
from ctxunits.pipelines.stages.links import as_links, links_by_day
from ctxunits.pipelines.stages.lookups import Lookup, join_tables
from ctxunits.pipelines.stages.matching import match_actions
from ctxunits.pipelines.stages.nesting import memory_schema, nest
from ctxunits.pipelines.stages.rows import OF_USERS, Rows, stack
from ctxunits.pipelines.stages.screening import (
    drop_forgotten,
    drop_strays,
    drop_timeless,
    limit_users,
)
from ctxunits.pipelines.stages.units import Units, form_units
from ctxunits.pipelines.stages.vectors import shared_columns, with_bytes
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.sources import DEFAULT_DOMAIN
from ctxunits.schemas.tables import KEPT, MISPLACED, OTHER_USER, READ

_LISTED_AT_ONCE = 2**18
"""Rejected rows. With the names of their files they take several times their own size."""


@dataclass(frozen=True)
class ContextUnits:
    units: pa.Table
    """In `memory_schema`, by day and then by `user_hash`."""
    ledger: pl.DataFrame
    links: pl.DataFrame
    """Those that the lake keeps of the bucket's devices, each with its `day`."""


class Assembled(NamedTuple):
    units: Units
    kept: list[pl.DataFrame]
    """The rows of every kind that count."""
    actions: pl.DataFrame
    """Those of them that are matched actions."""
    rejected: list[pl.DataFrame]


def make_context_units(
    pieces: Iterable[Rows],
    origins: Origins,
    coverage: Coverage,
    days: Collection[date] | None = None,
    lookups: Sequence[Lookup] = (),
    forgotten: Collection[int] = (),
    keep_rejected: Callable[[pl.DataFrame], None] = lambda _: None,
) -> ContextUnits:
    """Makes the units of these days, or of all, from all of their users' rows near those days.

    Rejected rows go to `keep_rejected` piece by piece, so a flood never gathers in memory.
    """
    config, ledger = origins.config, Ledger(origins)

    def reject(rejected: pl.DataFrame) -> None:
        if len(rejected):
            ledger.count_rejected(rejected)
            for some in rejected.iter_slices(_LISTED_AT_ONCE):
                keep_rejected(list_rejected(some, origins))

    rows = lent = Rows()
    for piece in pieces:
        if config.has_links:
            piece, more = split_lent(piece)
            lent = Rows.concat([limit_users(lent, config, more_to_come=True), more])
        rows = limit_users(rows, config, more_to_come=True)
        reject(rows.rejected)
        piece = drop_strays(piece, origins.strays, config.timezone)
        ledger.count(READ, *piece.parts.values())
        piece = drop_timeless(drop_forgotten(piece, forgotten))
        rows = Rows.concat([replace(rows, rejected=rows.rejected.clear()), piece])
        del piece
    rows = limit_users(rows, config)
    if len(rows.rejected) > _LISTED_AT_ONCE:  # The end of a flood goes before the work begins.
        reject(rows.rejected)
        rows = replace(rows, rejected=rows.rejected.clear())

    units, kept, acted, rejected = assemble_units(rows, config, coverage)
    reject(stack([rows.rejected, *rejected]))
    ledger.count(KEPT, rows.requests, *kept)
    ledger.count(MISPLACED, acted.filter("misplaced"))
    ledger.count(OTHER_USER, acted.filter("other_user"))

    def finish(units: Units) -> pa.Table:
        joined = _join_sharing_vectors(_arrange(units, config, days), lookups, config)
        return nest(joined, config, memory_schema(config))

    table = finish(units)
    if any(len(lent.parts[name]) for name in OF_USERS):
        table = pa.concat_tables([table, _adopted(lent, origins, finish)]).combine_chunks()
        table = table.sort_by([(key, "ascending") for key in ("day", "user_hash", "known")])
    links = links_by_day(as_links(lent.links), config.timezone)
    return ContextUnits(table, ledger.entries, links)


def _adopted(lent: Rows, origins: Origins, finish: Callable[[Units], pa.Table]) -> pa.Table:
    """Makes the devices' units again from their lent rows, and returns the users' copies."""
    config = origins.config
    loans = stack([loans_in(lent.parts[name]) for name in OF_USERS if len(lent.parts[name])])
    loans, own = loans.unique(), replace(lent, links=Rows().links)
    rows = limit_users(drop_strays(own, origins.strays, config.timezone), config)
    made = assemble_units(rows, config).units
    login = login_times(made.units["user_hash"], made.units["time"], loans)
    made = replace(made, units=made.units.with_columns(login=login))
    return adopt(finish(made.take(np.flatnonzero(login.is_not_null()))), loans)


def assemble_units(
    rows: Rows,
    config: Config,
    coverage: Coverage | None = None,
    resume: Callable[[Units], Units] = lambda lists: lists,
    rekey: Callable[[Units, pl.DataFrame], pl.DataFrame] = lambda _, actions: actions,
) -> Assembled:
    """Runs the stages from rows to units, in the one order that builds and requests share.

    Args:
        coverage: What the logs cover. A history has no labels, and so does without.
        resume: Joins the lists that were just formed with those that were stored earlier.
        rekey: Keys the actions by the lists that they answer, where no shuffle has done so.
    """
    formed, unlisted = form_units(rows.listed, config)
    resumed = resume(formed)
    matched = match_actions(resumed, rekey(resumed, rows.actions), config)
    lists, loose, rejected = matched.units, rows.events, [unlisted, matched.rejected]
    if len(matched.unmatched):
        unmatched, orphans = keep_unmatched(matched.unmatched, config)
        loose, rejected = stack([loose, unmatched]), [*rejected, orphans]
    events = []
    if len(loose):
        alone, repeats = event_units(loose, config)
        events, rejected = [alone], [*rejected, repeats]
    if coverage is not None:
        acted = [own.items.select("user_hash", "time") for own in events]
        acted.insert(0, matched.kept.select("user_hash", time="made"))
        lists = measure_delays(lists, stack(acted), config, coverage)
        lists = mask_open_labels(lists, config, coverage)
    units = time_outcomes(Units.concat([lists, *events]) if events else lists, config)
    kept = [formed.items, formed.candidates, matched.kept, *(own.items for own in events)]
    return Assembled(units, kept, matched.kept, rejected)


def _arrange(units: Units, config: Config, days: Collection[date] | None) -> Units:
    """Says which day each unit belongs to and whether it is a target, and puts them in order."""
    domain = pl.col("domain").fill_null(DEFAULT_DOMAIN)
    described = units.units.with_columns(
        days_of(units.units.get_column("login", default=units.units["time"]), config.timezone),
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


def _join_sharing_vectors(units: Units, lookups: Sequence[Lookup], config: Config) -> Units:
    """Joins the tables with their vectors as bytes, which a join does not copy to each row."""
    if not (columns := shared_columns(config)):
        return join_tables(units, lookups, config)

    def read(lookup: Lookup, key: str, ids: pl.Series) -> pl.DataFrame:
        return with_bytes(lookup.read(key, ids), columns)

    frames = (with_bytes(rows, columns) for rows in (units.units, units.items, units.candidates))
    sharing = [replace(lookup, read=partial(read, lookup)) for lookup in lookups]
    return join_tables(Units(*frames), sharing, config)
