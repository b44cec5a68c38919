"""Turns the rows of the stale days into files of units, which nothing names yet."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.jobs.engines.base import Dataset, choose_buckets
from ctxunits.jobs.steps.plan import Plan
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.features import count_items, counts_schema
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.inventory import FileFacts
from ctxunits.pipelines.lake.records import Snapshot
from ctxunits.pipelines.lake.snapshots import read_snapshot
from ctxunits.pipelines.lake.survey import is_timeless
from ctxunits.pipelines.lake.units_table import UnitsFile, read_units, write_units
from ctxunits.pipelines.quality.metrics import measure
from ctxunits.pipelines.stages.context_units import make_context_units
from ctxunits.pipelines.stages.labels import Watermarks
from ctxunits.pipelines.stages.ledger import Origins
from ctxunits.pipelines.stages.lookups import Lookup
from ctxunits.pipelines.stages.owners import assign_owners, rate_own_matches
from ctxunits.pipelines.stages.rows import Rows, hash_range
from ctxunits.pipelines.stages.timelines import same_units
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import REJECTED

_FEW_BUCKETS = 2
_COUNTS_AT_ONCE = 64


@dataclass
class Bucket:
    """What one task wrote and measured."""

    metrics: pa.Table
    ledger: pl.DataFrame
    rejected: dict[date | None, list[str]]
    units: dict[date, UnitsFile] = field(default_factory=dict)
    memory: dict[date, int] = field(default_factory=dict)
    counts: dict[date, str] = field(default_factory=dict)
    changed: set[date] = field(default_factory=set)
    """The days on which these units differ from those in the table."""
    held: dict[str, pa.Table] = field(default_factory=dict)


def make_units(work: Workspace, plan: Plan) -> list[Bucket]:
    config, survey, rows = work.config, plan.survey, plan.rows
    if rows is None or not plan.stale:
        return []
    buckets = work.buckets or choose_buckets(rows.size, work.engine)
    scans = survey.scans.values()
    files = work.table.files()
    task = _UnitsTask(
        work.lake,
        Origins(config, [scan.file.path for scan in scans], [scan.file.day for scan in scans]),
        survey.watermarks,
        {day: choose_snapshots(work, plan, day) for day in plan.stale},
        {day: files.get(day, []) for day in plan.stale if _is_comparable(work, plan, day)},
        survey.forgotten,
        buckets,
        room=work.engine.spare_memory // buckets,
    )
    made = find_owners(rows, config, survey.logs_near(plan.stale), buckets).reduce(buckets, task)
    _merge_counts(work, made)
    return made


def _merge_counts(work: Workspace, buckets: list[Bucket]) -> None:
    """Every bucket counts the same popular items, and every process that packs reads all counts."""
    days = sorted(set().union(*(bucket.counts for bucket in buckets)))
    if len(buckets) <= _FEW_BUCKETS or not days:
        return
    parts = [[b.counts.pop(day) for b in buckets if day in b.counts] for day in days]
    task = partial(_sum_counts, work.lake, counts_schema(work.config.action_names))
    buckets[0].counts = dict(zip(days, work.engine.map(task, parts), strict=True))
    work.lake.remove(path for paths in parts for path in paths)


def _sum_counts(lake: Lake, schema: pa.Schema, paths: list[str]) -> str:
    sums = pl.DataFrame(schema.empty_table())
    for start in range(0, len(paths), _COUNTS_AT_ONCE):
        more = pl.DataFrame(lake.read_parquet(paths[start : start + _COUNTS_AT_ONCE], schema))
        sums = pl.concat([sums, more]).group_by("day", "item", "period").sum()
    return lake.write_parquet(f"counts/{sums['day'][0]}", sums.to_arrow().cast(schema))[0]


def find_owners(rows: Dataset, config: Config, files: Iterable[FileFacts], buckets: int) -> Dataset:
    """The shuffles that come before the one by user. Logs that name every user need none."""
    lacking = {(config.sources[f.source].role, name) for f in files for name in f.lacking}
    has_actions = bool(config.sources_of("actions"))
    if has_actions and {("exposures", "request_id"), ("exposures", "user_id")} <= lacking:
        rows = rows.regroup("user", buckets, partial(rate_own_matches, config=config))
    if config.sources_of("requests") or (
        has_actions and lacking & {("exposures", "user_id"), ("actions", "user_id")}
    ):
        rows = rows.regroup("request", buckets, partial(assign_owners, config=config))
    return rows


def choose_snapshots(work: Workspace, plan: Plan, day: date) -> tuple[Snapshot, ...]:
    """A table with no time gives a day only the features that it had not given it before."""
    record, near = work.records.served.get(day), plan.survey.files_near(day)
    earlier = record.snapshots if record and _is_comparable(work, plan, day) else ()
    chosen: list[Snapshot] = []
    for name, source in work.config.sources_of("items", "users").items():
        kept = [snapshot for snapshot in earlier if snapshot.source == name and is_timeless(source)]
        taken = {feature for snapshot in kept for feature in snapshot.features}
        features = tuple(f for f in work.config.features_of(source.role) if f not in taken)
        files = tuple(path for facts in near if facts.source == name for path in facts.snapshot)
        chosen += kept + [Snapshot(source=name, features=features, files=files)] * bool(features)
    return tuple(chosen)


def _is_comparable(work: Workspace, plan: Plan, day: date) -> bool:
    record = work.records.served.get(day)
    return record is not None and not record.inputs.conflicts(plan.survey.meaning)


@dataclass(frozen=True)
class _UnitsTask:
    lake: Lake
    origins: Origins
    watermarks: Watermarks
    snapshots: Mapping[date, Sequence[Snapshot]]
    """Of each day that is to be built."""
    present: Mapping[date, Sequence[UnitsFile]]
    forgotten: frozenset[int]
    buckets: int
    room: int
    """The most bytes of units that a task keeps in memory for packing."""

    def __call__(self, bucket: int, pieces: Iterable[Rows]) -> Bucket:
        config, days, lookups = self.origins.config, list(self.snapshots), self._lookups()
        rejected: dict[date | None, list[str]] = defaultdict(list)
        keep = partial(self._keep_rejected, rejected)
        made = make_context_units(
            pieces, self.origins, self.watermarks, days, lookups, self.forgotten, keep
        )
        result = Bucket(measure(made.units, config), made.ledger, dict(rejected))
        hold = made.units.nbytes <= self.room
        for day, units in _by_day(made.units).items():
            file = result.units[day] = write_units(self.lake, day, units)
            result.memory[day] = units.nbytes
            if hold:
                result.held[file.path] = units
            present = self.present.get(day, ())
            hashes = hash_range(bucket, self.buckets)
            if not same_units(units, read_units(self.lake, present, units.schema, hashes)):
                result.changed.add(day)
        for day, counts in _by_day(count_items(made.units, config).sort_by("day")).items():
            result.counts[day] = self.lake.write_parquet(f"counts/{day}", counts)[0]
        return result

    def _keep_rejected(self, paths: dict[date | None, list[str]], rejected: pl.DataFrame) -> None:
        rejected = rejected.sort("day", maintain_order=True)
        table, start = rejected.drop("day").to_arrow().cast(REJECTED), 0
        for length, day in rejected["day"].rle().struct.unnest().iter_rows():
            if day is None or day in self.snapshots:
                folder, rows = f"rejected/{day or 'undated'}", table.slice(start, length)
                paths[day].append(self.lake.write_parquet(folder, rows)[0])
            start += length

    def _lookups(self) -> list[Lookup]:
        days_of: dict[Snapshot, list[date]] = defaultdict(list)
        for day, snapshots in self.snapshots.items():
            for snapshot in snapshots:
                days_of[snapshot].append(day)
        sources = list(self.origins.config.sources)
        return [
            Lookup(snapshot.source, days_of[snapshot], partial(read_snapshot, self.lake, snapshot))
            for snapshot in sorted(days_of, key=lambda snapshot: sources.index(snapshot.source))
        ]


def _by_day(table: pa.Table) -> dict[date, pa.Table]:
    """A table that is in order of day, cut at each new day."""
    days, starts, lengths = np.unique(table["day"].to_numpy(), True, return_counts=True)
    return {day.item(): table.slice(*run) for day, *run in zip(days, starts, lengths, strict=True)}
