"""A request's candidates as the last unit of a timeline."""

from collections.abc import Sequence
from datetime import date

import polars as pl
import pyarrow as pa

from ctxunits.jobs.serving.requests import Candidates
from ctxunits.jobs.serving.tables import Table, columns_of
from ctxunits.pipelines.features.timelines import encode_timelines
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.pipelines.stages.rows import Rows
from ctxunits.pipelines.stages.timelines import dotted
from ctxunits.pipelines.stages.units import feature_columns, form_units
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import InputError

ANY_DAY = date(1970, 1, 1)
"""A unit with a day is a target, whichever day that is."""

_DAY = pa.array([ANY_DAY])
_TEXT = pa.large_string()


def as_timeline(candidates: Candidates, tables: Sequence[Table], config: Config) -> Timelines:
    """One unit, joined and encoded. Its candidates stand as if shown, which the gather hides."""
    context = feature_columns(config, candidates.rows, "context", "user")
    lead, rows = _settle(candidates, context, config)
    ids = pa.array([candidates.user_id, candidates.request_id, candidates.domain], _TEXT)
    numbers = pa.array([candidates.time, len(rows)], pa.int64())
    unit = {"user_id": ids[:1], "request_id": ids[1:2], "domain": ids[2:], "day": _DAY}
    unit |= {"time": numbers[:1], "known": numbers[:1], "rows": numbers[1:]}
    unit |= columns_of(lead, context)
    items = columns_of(rows, ["item_id", "time", *feature_columns(config, rows, "item")])
    for table in tables:
        columns = unit if table.key == "user_id" else items
        columns |= table.join(columns, candidates.time)
    return encode_timelines(Timelines(dotted(pa.table(unit)), dotted(pa.table(items))), config)


def _settle(
    candidates: Candidates, context: list[str], config: Config
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The row that gives the unit its context, and the one that counts of each item."""
    rows = candidates.rows
    items = rows["item_id"].n_unique()
    if items == len(rows) and all(rows[name].n_unique() == 1 for name in ("time", *context)):
        return rows.head(1), rows
    source = next(iter(config.sources_of("exposures")))
    units, _ = form_units(Rows.of_source(config, source, 0, rows, Rows().rejected).listed, config)
    if len(units.units) > 1 or len(units.items) < items:
        raise InputError("request.candidates: their times are too far apart for one request")
    return units.units, units.items
