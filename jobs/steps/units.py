"""Turns the rows of the stale days into files of units, which nothing names yet."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import cast

import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.jobs.engines.base import Dataset, choose_buckets
from ctxunits.jobs.steps.parts import Day, Part, Room, by_day, store_counts, store_rejected
from ctxunits.jobs.steps.plan import Plan
from ctxunits.jobs.steps.tables import Tables, choose_tables
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.features import count_items
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.inventory import FileFacts
from ctxunits.pipelines.lake.records import Snapshot
from ctxunits.pipelines.lake.snapshots import lookup_of
from ctxunits.pipelines.lake.units_table import UnitsFile, read_units, write_units
from ctxunits.pipelines.quality.metrics import measure
from ctxunits.pipelines.stages.context_units import make_context_units
from ctxunits.pipelines.stages.coverage import Coverage
from ctxunits.pipelines.stages.days import day_start
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.ledger import Origins
from ctxunits.pipelines.stages.logins import foreign_requests, may_have_logins
from ctxunits.pipelines.stages.lookups import Lookup
from ctxunits.pipelines.stages.owners import assign_owners, rate_own_matches
from ctxunits.pipelines.stages.rows import Rows, hash_range
from ctxunits.pipelines.stages.silences import FOREVER
from ctxunits.pipelines.stages.timelines import same_units
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import REJECTED

_DATED = REJECTED.append(pa.field("day", pa.date32()))
_MOST_FOREIGN = 2**23
"""The most keys of requests that pass through the driver. Past it, all rows are shuffled."""


@dataclass(frozen=True)
class Bucket:
    """What one task wrote and measured."""

    metrics: pa.Table
    ledger: pl.DataFrame
    counts: list[tuple[Day, Part]]
    rejected: list[tuple[Day, Part]]
    units: dict[date, UnitsFile] = field(default_factory=dict)
    memory: dict[date, int] = field(default_factory=dict)
    changed: set[date] = field(default_factory=set)
    """The days on which these units differ from those in the table."""
    held: dict[str, pa.Table] = field(default_factory=dict)


@dataclass(frozen=True)
class Made:
    tables: Tables
    buckets: list[Bucket] = field(default_factory=list)
    counts: dict[Day, list[str]] = field(default_factory=dict)
    rejected: dict[Day, list[str]] = field(default_factory=dict)


def make_units(work: Workspace, plan: Plan) -> Made:
    config, survey, rows = work.config, plan.survey, plan.rows
    tables = choose_tables(work, plan)
    if rows is None or not plan.stale:
        return Made(tables)
    buckets = work.buckets or choose_buckets(rows.size, work.engine)
    scans = survey.scans.values()
    files = work.table.files()
    task = _UnitsTask(
        work.lake,
        Origins(config, [scan.file.path for scan in scans], [scan.file.day for scan in scans]),
        survey.coverage.within(day_start(min(plan.stale), config.timezone), FOREVER),
        tables.snapshots,
        {day: files.get(day, []) for day in plan.stale if _is_comparable(work, plan, day)},
        survey.forgotten,
        buckets,
        room=work.engine.spare_memory // buckets,
    )
    made = find_owners(rows, config, survey.logs_near(plan.stale), buckets).reduce(buckets, task)
    return Made(
        tables,
        [replace(bucket, counts=[], rejected=[]) for bucket in made],
        store_counts(work, (part for bucket in made for part in bucket.counts)),
        store_rejected(work, (part for bucket in made for part in bucket.rejected)),
    )


def find_owners(rows: Dataset, config: Config, files: Iterable[FileFacts], buckets: int) -> Dataset:
    """The shuffles that come before the one by user. Logs with one user to a request need none."""
    lacking = {(config.sources[f.source].role, name) for f in files for name in f.lacking}
    has_actions, assign = bool(config.sources_of("actions")), partial(assign_owners, config=config)
    if has_actions and {("exposures", "request_id"), ("exposures", "user_id")} <= lacking:
        rows = rows.regroup("user", buckets, partial(rate_own_matches, config=config))
    if config.sources_of("requests") or (
        has_actions and lacking & {("exposures", "user_id"), ("actions", "user_id")}
    ):
        return rows.regroup("request", buckets, assign)
    if not may_have_logins(config):
        return rows
    # Few actions lack a request of their own user, so only their requests are shuffled.
    task = partial(foreign_requests, config, _MOST_FOREIGN // buckets)
    found = rows.heads().reduce(buckets, task)
    if any(keys is None for keys in found):
        return rows.regroup("request", buckets, assign)
    requests = np.unique(np.concatenate([np.empty(0, np.int64), *cast(list[Ints], found)]))
    return rows.regroup("request", buckets, assign, requests) if len(requests) else rows


def _is_comparable(work: Workspace, plan: Plan, day: date) -> bool:
    record = work.records.served.get(day)
    return record is not None and not record.inputs.conflicts(plan.survey.meaning)


@dataclass(frozen=True)
class _UnitsTask:
    lake: Lake
    origins: Origins
    coverage: Coverage
    snapshots: Mapping[date, Sequence[Snapshot]]
    """Of each day that is to be built."""
    present: Mapping[date, Sequence[UnitsFile]]
    forgotten: frozenset[int]
    buckets: int
    room: int

    def __call__(self, bucket: int, pieces: Iterable[Rows]) -> Bucket:
        config, days, room = self.origins.config, list(self.snapshots), Room(self.lake, self.room)
        rejected: list[tuple[Day, Part]] = []

        def keep(rows: pl.DataFrame) -> None:
            wanted = rows.filter(pl.col("day").is_in(days).fill_null(True))
            rejected.extend(room.keep("rejected", wanted.to_arrow().cast(_DATED)))

        made = make_context_units(
            pieces, self.origins, self.coverage, days, self._lookups(), self.forgotten, keep
        )
        is_held = room.holds(made.units)
        counts = room.keep("counts", count_items(made.units, config))
        result = Bucket(measure(made.units, config), made.ledger, counts, rejected)
        hashes = hash_range(bucket, self.buckets)
        for day, units in by_day(made.units):
            assert day is not None
            file = result.units[day] = write_units(self.lake, day, units)
            result.memory[day] = units.nbytes
            if is_held:
                result.held[file.path] = units
            present = self.present.get(day)
            if not present or not same_units(
                units, read_units(self.lake, present, units.schema, hashes)
            ):
                result.changed.add(day)
        return result

    def _lookups(self) -> list[Lookup]:
        days_of: dict[Snapshot, list[date]] = defaultdict(list)
        for day, snapshots in self.snapshots.items():
            for snapshot in snapshots:
                days_of[snapshot].append(day)
        sources = list(self.origins.config.sources)
        return [
            lookup_of(self.lake, self.origins.config, snapshot, days_of[snapshot])
            for snapshot in sorted(days_of, key=lambda snapshot: sources.index(snapshot.source))
        ]
