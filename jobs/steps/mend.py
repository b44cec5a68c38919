"""Makes again, from a day's units, its record or its item counts where those are lost."""

import logging
import uuid
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import partial

import pyarrow as pa

from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.features import count_items
from ctxunits.pipelines.lake import names
from ctxunits.pipelines.lake.contents import Contents
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.item_counts import ByItem, paths_of, write_by_item
from ctxunits.pipelines.lake.links import DayLinks, LinksFile
from ctxunits.pipelines.lake.records import DayRecord, Inputs, read_ledger
from ctxunits.pipelines.lake.units_table import UnitsFile, read_units
from ctxunits.pipelines.planning.observe import observe_lake
from ctxunits.pipelines.planning.planner import plan_mending
from ctxunits.pipelines.quality.day import DayMetrics, summarize
from ctxunits.pipelines.quality.metrics import METRICS, measure
from ctxunits.pipelines.quality.verdict import EMPTY, Verdict
from ctxunits.pipelines.stages.nesting import memory_schema
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ADOPTED

_OF_LOGS = ("logged", "uncovered", "table_age")
"""The metrics that do not come from a day's units."""

_log = logging.getLogger(__name__)


def mended_contents(work: Workspace) -> Contents:
    """Returns the lake as it will be once those records are committed."""
    contents, records = work.contents, work.contents.records
    if not contents.damage and contents.table.files.keys() <= records.committed.keys():
        return contents
    for day, why in plan_mending(observe_lake(work.config, contents)).items():
        _log.warning("%s; making it again from the day's units", work.lake.url(why))
        if old := records.committed.get(day):
            record = measured_again(work, old, old.units)
        else:
            record = measured_again(work, _blank(day, contents), contents.table.files[day])
            verdict = Verdict(day, (), {EMPTY: {"": record.targets}})
            record = record.model_copy(update={"judged": verdict.to_json()})
        records = replace(records, committed={**records.committed, day: record})
    return replace(contents, records=records)


def measured_again(work: Workspace, record: DayRecord, files: Sequence[UnitsFile]) -> DayRecord:
    """Returns the record with these files of units, and with their metrics and item counts."""
    schema = memory_schema(work.config)
    if record.links and not work.config.has_links:  # Its adopted units must still not count.
        schema = schema.append(pa.field(ADOPTED, pa.string()))
    results = work.engine.map(partial(_measure, work.lake, work.config, schema), files)
    metrics = pa.concat_tables([METRICS.empty_table(), *(found for found, _, _ in results)])
    measured = summarize(record.day, record.as_of, metrics, read_ledger([record]))
    measured.metrics.update({k: v for k, v in record.metrics.metrics.items() if k in _OF_LOGS})
    changes = {
        "units": tuple(files),
        "counts": tuple(paths_of(part for _, part, _ in results)),
        "count_rows": sum(part.rows for _, part, _ in results),
        "memory": sum(size for _, _, size in results),
        "measured": measured.to_json(),
    }
    return record.model_copy(update=changes)


def _measure(
    lake: Lake, config: Config, schema: pa.Schema, file: UnitsFile
) -> tuple[pa.Table, ByItem, int]:
    units = read_units(lake, [file], schema)
    counts = write_by_item(lake, file.day, count_items(units, config))
    return measure(units, config), counts, units.nbytes


def _blank(day: date, contents: Contents) -> DayRecord:
    """A record that was built from nothing known, so the logs replace it unless it is frozen."""
    pointer = contents.pointers.get(day)
    as_of = pointer.build["as_of"] if pointer else 0
    paths = (path for path in contents.files if path.startswith(f"links/{day}/"))
    links = tuple(map(LinksFile, filter(names.DATA.fullmatch, paths)))
    return DayRecord(
        day=day,
        as_of=as_of,
        links=DayLinks(files=links) if links else None,
        inputs=Inputs(meaning={}, settings="", files={}, watermarks={}),
        version=uuid.uuid4().hex,
        measured=DayMetrics(day, as_of, {}, {}).to_json(),
    )
