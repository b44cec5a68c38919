"""Traces one request from the logs to its units. It writes nothing, and needs no built lake."""

from dataclasses import dataclass, field
from datetime import date, datetime
from functools import partial

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.jobs.explain.fates import Fate, Record, Traced
from ctxunits.jobs.explain.raw_rows import RawRow, find_rows, is_filtered
from ctxunits.jobs.explain.surroundings import rows_around
from ctxunits.jobs.steps.read_logs import Logs
from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.units_table import UnitsFile, read_units
from ctxunits.pipelines.planning.scan import Scan
from ctxunits.pipelines.stages.days import day_of, days_of, milliseconds
from ctxunits.pipelines.stages.links import with_stand_in
from ctxunits.pipelines.stages.nesting import table_schema, without_adopted
from ctxunits.pipelines.stages.rows import stack
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import InputError


@dataclass(frozen=True)
class Explanation:
    config: Config
    request_id: str
    stored: list[Record]
    """The lake's units of the request, as rows of the units table."""
    rows: list[RawRow] = field(default_factory=list)
    """Every row of the logs that names the request."""
    units: list[Record] = field(default_factory=list)
    """The units that the logs give now, without what item and user tables add."""
    set_aside: list[Fate] = field(default_factory=list)
    actions: list[Fate] = field(default_factory=list)


def explain(
    config: Config, request: str | int, day: date | None = None, as_of: datetime | None = None
) -> Explanation:
    """Returns what a build makes of a request, on one day or on all. Ids may have been reused.

    It reads the logs near that day, or near the days on which the lake has the request. With
    neither, it looks through them all.
    """
    request = str(request).strip()
    with open_workspace(config, writing=False) as work:
        stored = _stored_units(work, request, day)
        logs = Logs.open(work, milliseconds(as_of, config))
        scans = _scans_near(logs, [day] if day else [unit["day"] for unit in stored])
        found = work.engine.map(partial(find_rows, request), scans)
        raw = [row for of_file in found for row in of_file.raw]
        if not raw:
            if not stored:
                raise _not_found(work, request, scans, day)
            return Explanation(config, request, stored)

        named = stack([of_file.mapped for of_file in found])
        dated = {*days_of(named["time"], config.timezone).drop_nulls()}
        dated = dated or {s.file.day or day_of(s.as_of, config.timezone) for s in scans}
        rows = rows_around(logs, request, named, [day] if day else sorted(dated))
        forgotten = with_stand_in(work.contents.forgotten.user_hashes, config)
        traced = Traced(request, rows, logs.index.origins, logs.index.coverage, forgotten)
    units = [u for u in traced.units if day in (None, day_of(u["time"], config.timezone))]
    return Explanation(config, request, stored, raw, units, traced.set_aside(), traced.actions())


def _stored_units(work: Workspace, request: str, day: date | None) -> list[Record]:
    records = work.contents.records.committed
    files = [file for own in records if day in (None, own) for file in records[own].units]
    read = partial(_units_in, work.lake, table_schema(work.config), request)
    units = (unit for of_file in work.engine.map(read, files) for unit in of_file)
    return sorted(units, key=lambda unit: (unit["time"], unit["domain"], unit["user_id"] or ""))


def _units_in(lake: Lake, schema: pa.Schema, request: str, file: UnitsFile) -> list[Record]:
    with lake.open_parquet(file.path) as parquet:
        ids = pl.DataFrame(parquet.read(["request_id", "user_hash"], use_threads=False))
    if not (keys := ids.filter(request_id=request)["user_hash"].to_list()):
        return []
    units = without_adopted(read_units(lake, [file], schema, (min(keys), max(keys))))
    return list(units.filter(pc.field("request_id") == request).to_pylist())


def _scans_near(logs: Logs, days: list[date]) -> list[Scan]:
    """Returns the log files that may have rows near these days, or all if there are none."""
    index, config = logs.index, logs.index.config
    keys = {facts.key for facts in index.logs_near(days)}
    numbers = {scan.number for scan in index.unread(days)}
    return [
        scan
        for key, scan in index.scans.items()
        if not config.sources[scan.source].is_table
        and (not days or key in keys or scan.number in numbers)
    ]


def _not_found(work: Workspace, request: str, scans: list[Scan], day: date | None) -> InputError:
    filtered = work.engine.map(partial(is_filtered, request), scans)
    for scan in (scan for scan, found in zip(scans, filtered, strict=True) if found):
        return InputError(
            f"{scan.file.path}: it has the request {request}, but sources.{scan.source}.where "
            "leaves out its rows"
        )
    where = f" near {day}" if day else ""
    return InputError(f"{work.config.file}: no log{where} has a row of the request {request}")
