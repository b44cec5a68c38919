"""Turns the rows of the stale days into files of units, which nothing names yet."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import polars as pl
import pyarrow as pa

from ctxunits.jobs.engines import Dataset
from ctxunits.jobs.engines.user_shuffles import shuffle_to_users
from ctxunits.jobs.steps.parts import Day, MemoryBudget, Part, by_day
from ctxunits.jobs.steps.read_logs import Logs
from ctxunits.jobs.steps.record import Bucket, record_days
from ctxunits.jobs.steps.sizing import choose_unit_buckets, joined_size
from ctxunits.jobs.steps.statistics import keep_counts
from ctxunits.jobs.steps.table_versions import Tables
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.features import count_items
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.links import DayLinks, LinksFile, StoredLinks, stamp_of, write_links
from ctxunits.pipelines.lake.records import DayRecord, Records, TableCopy
from ctxunits.pipelines.lake.table_copies import lookup_of
from ctxunits.pipelines.lake.units_table import (
    UnitsFile,
    file_shares,
    memory_of,
    read_units,
    write_units,
)
from ctxunits.pipelines.planning.source_index import SourceIndex
from ctxunits.pipelines.planning.states import States
from ctxunits.pipelines.quality.metrics import measure
from ctxunits.pipelines.stages.context_units import make_context_units
from ctxunits.pipelines.stages.coverage import Coverage
from ctxunits.pipelines.stages.days import day_start
from ctxunits.pipelines.stages.interleaving import same_units
from ctxunits.pipelines.stages.ledger import Origins
from ctxunits.pipelines.stages.links import AssignOwners, with_stand_in
from ctxunits.pipelines.stages.lookups import Lookup
from ctxunits.pipelines.stages.rows import Rows, hash_range
from ctxunits.pipelines.stages.silences import FOREVER
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import REJECTED

_DATED = REJECTED.append(pa.field("day", pa.date32()))


def make_units(
    work: Workspace, logs: Logs, records: Records, tables: Tables, days: list[date], states: States
) -> dict[date, DayRecord]:
    """Makes the units of these days, and returns the record of each, as yet with no verdict."""
    if not days:
        return {}
    config, rows, index = work.config, logs.rows_near(days), logs.index
    if failed := index.unreadable.keys() & {facts.key for facts in index.logs_near(days)}:
        # Such a file could be read before, and has not changed.
        raise InputError(index.unreadable[min(failed)].error)
    comparable = {
        day: records.committed[day]
        for day in days
        if states[day].is_committed and not (states[day].old_meaning or states[day].damaged_units)
    }
    made: list[Bucket] = []
    if rows is not None:
        count = sum(sum((facts.rows or {}).values()) for facts in index.logs_near(days))
        joined = joined_size(work.lake, config, tables.snapshots[max(days)], count)
        buckets = work.buckets or choose_unit_buckets(rows.size + joined, len(days), work.engine)
        forgotten = with_stand_in(work.contents.forgotten.user_hashes, config)
        task = _UnitsTask(
            work.lake,
            index.origins,
            index.coverage.within(day_start(min(days), config.timezone), FOREVER),
            tables.snapshots,
            {day: record.units for day, record in comparable.items()},
            forgotten,
            buckets,
            spare_memory=work.engine.spare_memory // buckets,
        )
        links = records.links(max(days), without=days)
        made = with_users_settled(work, index, rows, links, days, buckets).reduce(buckets, task)
    for bucket in made:
        work.in_memory.update(bucket.in_memory)
        work.written.update(file.path for files in bucket.units.values() for file in files)
    new = record_days(work, index, tables, days, made, comparable)
    return _with_links(new, made, records) if config.has_links else new


def with_users_settled(
    work: Workspace,
    index: SourceIndex,
    rows: Dataset,
    links: Sequence[LinksFile],
    days: Sequence[date],
    buckets: int,
) -> Dataset:
    """Returns the rows near these days, each keyed by the user whose units it is part of."""
    config, stored = work.config, StoredLinks(work.lake, links)
    forgotten = with_stand_in(work.contents.forgotten.user_hashes, config)
    owners = AssignOwners(config, stored.of_devices, index.origins.strays, forgotten)
    return shuffle_to_users(rows, config, index.logs_near(days), buckets, forgotten, owners)


def _with_links(
    new: Mapping[date, DayRecord], buckets: Sequence[Bucket], records: Records
) -> dict[date, DayRecord]:
    """Returns the records with their own links, and the stamp of the earlier ones that they met."""
    linked, made = {}, list[LinksFile]()
    for day in sorted(new):
        files = tuple(bucket.links[day] for bucket in buckets if day in bucket.links)
        links = DayLinks(files=files, earlier=stamp_of([*records.links(day, without=new), *made]))
        linked[day] = new[day].model_copy(update={"links": links})
        made += files
    return linked


@dataclass(frozen=True)
class _UnitsTask:
    lake: Lake
    origins: Origins
    coverage: Coverage
    snapshots: Mapping[date, Sequence[TableCopy]]
    """Of each day that is to be built."""
    present: Mapping[date, Sequence[UnitsFile]]
    forgotten: frozenset[int]
    buckets: int
    spare_memory: int

    def __call__(self, bucket: int, pieces: Iterable[Rows]) -> Bucket:
        config, days, budget = (
            self.origins.config,
            list(self.snapshots),
            MemoryBudget(self.lake, self.spare_memory),
        )
        rejected: list[tuple[Day, Part]] = []

        def keep(rows: pl.DataFrame) -> None:
            wanted = rows.filter(pl.col("day").is_in(days).fill_null(True))
            rejected.extend(budget.keep_rejected(wanted.to_arrow().cast(_DATED)))

        made = make_context_units(
            pieces, self.origins, self.coverage, days, self._lookups(), self.forgotten, keep
        )
        is_held = budget.holds(made.units)
        counts = keep_counts(budget, count_items(made.units, config))
        result = Bucket(measure(made.units, config), made.ledger, counts, rejected)
        for (day,), links in made.links.partition_by("day", as_dict=True).items():
            if day in days:
                result.links[day] = write_links(self.lake, day, links)
        hashes = hash_range(bucket, self.buckets)
        for day, units in by_day(made.units):
            assert day is not None
            shares = {write_units(self.lake, day, share): share for share in file_shares(units)}
            result.units[day], result.memory[day] = list(shares), memory_of(units, made.units)
            if is_held:
                result.in_memory.update((file.path, share) for file, share in shares.items())
            present = self.present.get(day)
            if not present or not same_units(
                units, read_units(self.lake, present, units.schema, hashes)
            ):
                result.changed.add(day)
        return result

    def _lookups(self) -> list[Lookup]:
        days_of: dict[TableCopy, list[date]] = defaultdict(list)
        for day, snapshots in self.snapshots.items():
            for snapshot in snapshots:
                days_of[snapshot].append(day)
        sources = list(self.origins.config.sources)
        return [
            lookup_of(self.lake, snapshot, days_of[snapshot])
            for snapshot in sorted(days_of, key=lambda snapshot: sources.index(snapshot.source))
        ]
