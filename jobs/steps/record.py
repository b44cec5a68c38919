"""Puts together the record of each day from what the tasks that made its units hand back."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date

import polars as pl
import pyarrow as pa

from ctxunits.jobs.steps.parts import Day, Part, store_rejected
from ctxunits.jobs.steps.statistics import store_counts
from ctxunits.jobs.steps.table_versions import Tables
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.lake.item_counts import ByItem, paths_of
from ctxunits.pipelines.lake.links import LinksFile
from ctxunits.pipelines.lake.records import DayRecord
from ctxunits.pipelines.lake.units_table import UnitsFile
from ctxunits.pipelines.planning.source_index import SourceIndex
from ctxunits.pipelines.quality.day import summarize
from ctxunits.pipelines.quality.metrics import METRICS
from ctxunits.pipelines.stages.ledger import ENTRIES
from ctxunits.schemas.tables import LEDGER


@dataclass(frozen=True)
class Bucket:
    """What one task wrote and measured."""

    metrics: pa.Table
    ledger: pl.DataFrame
    counts: list[tuple[date, ByItem]]
    rejected: list[tuple[Day, Part]]
    units: dict[date, list[UnitsFile]] = field(default_factory=dict)
    links: dict[date, LinksFile] = field(default_factory=dict)
    memory: dict[date, int] = field(default_factory=dict)
    changed: set[date] = field(default_factory=set)
    """The days on which these units differ from those in the table."""
    in_memory: dict[str, pa.Table] = field(default_factory=dict)


def record_days(
    work: Workspace,
    index: SourceIndex,
    tables: Tables,
    days: list[date],
    buckets: list[Bucket],
    earlier: Mapping[date, DayRecord],
) -> dict[date, DayRecord]:
    """Returns each day's record. One whose units came out as `earlier` keeps its version."""
    counts = store_counts(work, (part for bucket in buckets for part in bucket.counts))
    rejected = store_rejected(work, (part for bucket in buckets for part in bucket.rejected))
    metrics = pa.concat_tables([METRICS.empty_table(), *(bucket.metrics for bucket in buckets)])
    ledger = _whole_ledger(index, buckets)
    dated, records = ledger.select(LEDGER.names).to_arrow().cast(LEDGER), {}
    for day in days:
        near, old = index.files_near(day), earlier.get(day)
        files = tuple(file for bucket in buckets for file in bucket.units.get(day, ()))
        measured = tables.with_ages(summarize(day, index.as_of, metrics, dated))
        measured.metrics.update(index.log_metrics(day))
        is_same = (
            old is not None
            and sum(file.units for file in files) == sum(file.units for file in old.units)
            and not any(day in bucket.changed for bucket in buckets)
        )
        of_tables = (path for facts in near for path in facts.rejected)
        records[day] = DayRecord(
            day=day,
            as_of=index.as_of,
            inputs=index.inputs(day),
            version=old.version if old and is_same else uuid.uuid4().hex,
            memory=sum(bucket.memory.get(day, 0) for bucket in buckets),
            units=old.units if old and is_same else files,
            counts=tuple(paths_of(counts.get(day, ()))),
            count_rows=sum(part.rows for part in counts.get(day, ())),
            rejected=(*rejected.get(day, ()), *rejected.get(None, ()), *of_tables),
            snapshots=tables.snapshots[day],
            undated=_undated(ledger, [facts.path for facts in near]),
            logged=index.logged(day),
            measured=measured.to_json(),
        )
    return records


def _whole_ledger(index: SourceIndex, buckets: list[Bucket]) -> pl.DataFrame:
    """The tasks' entries, and those of the rows that went no further than the reader."""
    of_reader = [
        (day, facts.path, facts.source, entry, rows)
        for facts in index.files
        for day, entry, rows in facts.counted
    ]
    counted = pl.DataFrame(of_reader, ENTRIES, orient="row")
    return pl.concat([counted, *(bucket.ledger for bucket in buckets)])


def _undated(ledger: pl.DataFrame, paths: list[str]) -> dict[str, dict[str, int]]:
    entries: dict[str, Counter[str]] = defaultdict(Counter)
    undated = ledger.filter(pl.col("day").is_null() & pl.col("file").is_in(paths))
    for source, entry, rows in undated.select("source", "entry", "rows").sort(pl.all()).iter_rows():
        entries[source][entry] += rows
    return {source: dict(counts) for source, counts in entries.items()}
