"""A request's candidates as the last unit of a timeline."""

from collections.abc import Sequence
from datetime import date

import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.pipelines.features.featurizing import encode_timelines
from ctxunits.pipelines.online.request_reader import Candidates, is_constant
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.pipelines.stages.interleaving import dotted
from ctxunits.pipelines.stages.lookups import IndexedTable
from ctxunits.pipelines.stages.rows import Rows
from ctxunits.pipelines.stages.units import feature_columns, form_units
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import FEATURE

ANY_DAY = date(1970, 1, 1)
"""A unit with a day is a target, whichever day that is."""

_DAY = pa.array([ANY_DAY])
_TEXT = pa.large_string()


def as_timeline(
    candidates: Candidates, tables: Sequence[IndexedTable], config: Config
) -> tuple[Timelines, list[str]]:
    """Returns one unit, joined and encoded, and the features of which it lacks a value.

    Its candidates stand as shown, but are hidden.
    """
    context = feature_columns(config, candidates.rows, "context", "user")
    lead, rows = _settle(candidates, context, config)
    user = {"user_id": pl.Series([candidates.user_id], dtype=pl.String)}
    user |= {name: lead[name] for name in context}
    items = {
        name: rows[name] for name in ("item_id", "time", *feature_columns(config, rows, "item"))
    }
    for table in tables:
        columns = user if table.key == "user_id" else items
        columns |= table.join(columns, np.full(len(columns[table.key]), candidates.time))
    ids = pa.array([candidates.request_id, candidates.domain], _TEXT)
    numbers = pa.array([candidates.time, len(rows)], pa.int64())
    unit = {"request_id": ids[:1], "domain": ids[1:], "day": _DAY}
    unit |= {"time": numbers[:1], "known": numbers[:1], "rows": numbers[1:]}
    present = {name for name, column in (user | items).items() if not column.has_nulls()}
    asked = (name for name, feature in config.features.declared.items() if not feature.outcome)
    missing = [name for name in asked if FEATURE + name not in present]
    logged = Timelines(_to_table(user, unit), _to_table(items, {}))
    return encode_timelines(logged, config), missing


def _to_table(columns: dict[str, pl.Series], more: dict[str, pa.Array]) -> pa.Table:
    """Converts column by column, since converting a whole frame waits for Polars' threads."""
    return dotted(pa.table({name: column.to_arrow() for name, column in columns.items()} | more))


def _settle(
    candidates: Candidates, context: list[str], config: Config
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the row that gives the unit its context, and the one that counts of each item."""
    rows = candidates.rows
    items = len(rows["item_id"].to_arrow().unique())
    if items == len(rows) and all(is_constant(rows[name]) for name in ("time", *context)):
        return rows.head(1), rows
    source = next(iter(config.sources_of("exposures")))
    units, _ = form_units(Rows.of_source(config, source, 0, rows, Rows().rejected).listed, config)
    if len(units.units) > 1 or len(units.items) < items:
        raise InputError("request.candidates: their times are too far apart for one request")
    return units.units, units.items
