"""Packs days from the units table into shard sets, and checks them."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

import numpy as np
import pyarrow as pa

from ctxunits.jobs.engines.base import choose_buckets
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.features import ItemCounts, counts_reach, counts_schema, featurize
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import Records
from ctxunits.pipelines.lake.units_table import UnitsFile, most_readers, read_units, within
from ctxunits.pipelines.planning.fingerprints import fingerprint, shape
from ctxunits.pipelines.planning.provenance import history_start, provenance
from ctxunits.pipelines.quality.gate import miscounts
from ctxunits.pipelines.shards.manifest import Manifest, Pointer, ShardEntry
from ctxunits.pipelines.shards.store import new_set_name
from ctxunits.pipelines.shards.verify import verify_shard
from ctxunits.pipelines.shards.writer import write_shards
from ctxunits.pipelines.stages.days import day_of, day_start
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.nesting import table_schema
from ctxunits.pipelines.stages.rows import hash_range
from ctxunits.pipelines.stages.timelines import example_rules, make_timelines
from ctxunits.schemas.config import Config

SET_DAYS = 31
"""The most days that one shard set spans."""
_MOST_AT_ONCE = 4
"""Buckets whose units one task holds."""

_counts: dict[str, ItemCounts] = {}
"""The item statistics of the set being packed. A process reads them once for all its tasks."""
_counts_lock = threading.Lock()


@dataclass(frozen=True)
class Packed:
    pointers: list[Pointer] = field(default_factory=list)
    """Of the days whose shards are sound. Nothing names their sets until they are published."""
    faults: dict[date, str] = field(default_factory=dict)
    """What is wrong with the shards of each other day."""


def pack_days(
    work: Workspace, records: Records, days: Sequence[date], *, standalone: bool = False
) -> Packed:
    """Packs these days from the units that `records` name, which need not be committed yet."""
    packed, made_from = Packed(), provenance(work.config, records, days)
    for span in spans_of(days):
        manifest, faults = _pack_set(work, records, span)
        for day in span:
            record = records.committed[day]
            if found := faults + miscounts(record.metrics, manifest.counts(day.isoformat())):
                packed.faults[day] = found[0]
                continue
            build = {"as_of": record.as_of, **made_from[day]}
            packed.pointers.append(Pointer(day.isoformat(), manifest.name, build=build))
    return packed


def spans_of(days: Sequence[date]) -> Iterator[list[date]]:
    """The days of each shard set."""
    remaining = sorted(days)
    while remaining:
        span = [day for day in remaining if (day - remaining[0]).days < SET_DAYS]
        yield span
        remaining = remaining[len(span) :]


def _pack_set(
    work: Workspace, lake_records: Records, days: list[date]
) -> tuple[Manifest, list[str]]:
    config, zone, committed = work.config, work.config.timezone, lake_records.committed
    oldest, meaning = history_start(config, days[0]), committed[days[0]].inputs.meaning
    records = [record for day, record in sorted(committed.items()) if oldest <= day <= days[-1]]
    first_counted = day_of(day_start(days[0], zone) - counts_reach(config), zone)
    buckets = work.buckets or choose_buckets(2 * sum(r.memory for r in records), work.engine)
    read = [file for record in records for file in record.units]
    # A long look-back has more buckets than a day has row groups. Then several are read at once.
    readers = most_readers(sum(file.units for file in read) / len(records))
    tasks = max(buckets // _MOST_AT_ONCE, min(buckets, max(readers, work.engine.slots)))
    task = _PackTask(
        config,
        new_set_name(),
        days,
        read,
        work.in_memory,
        tuple(path for record in records if record.day >= first_counted for path in record.counts),
        buckets,
    )
    results = work.engine.map(task, np.array_split(range(buckets), tasks))
    with _counts_lock:
        _counts.clear()
    manifest = Manifest(
        task.shard_set,
        config.features.to_schema(config.action_names),
        example_rules(config),
        fingerprint(meaning, shape(config)),
        tuple(shard for shards, _ in results for shard in shards),
    )
    work.lake.store.write_manifest(manifest)
    return manifest, [fault for _, faults in results for fault in faults]


@dataclass(frozen=True)
class _PackTask:
    """Each task reads its own range of users from the table's files, so nothing is shuffled."""

    config: Config
    shard_set: str
    days: Sequence[date]
    files: Sequence[UnitsFile]
    held: Mapping[str, pa.Table]
    counts: tuple[str, ...]
    buckets: int

    def __call__(self, buckets: Ints) -> tuple[list[ShardEntry], list[str]]:
        config, lake = self.config, Lake(self.config.output)
        schema, rules = config.features.to_schema(config.action_names), example_rules(config)
        ranges = [hash_range(bucket, self.buckets) for bucket in buckets.tolist()]
        units = self._units(lake, (ranges[0][0], ranges[-1][1]))
        shards = []
        for hashes in ranges:
            timelines = make_timelines(within(units, hashes), self.days, config)
            if len(timelines.units):
                timelines = featurize(timelines, config, self._item_counts(lake))
                shards += write_shards(lake.store, self.shard_set, timelines, schema, rules)
        return shards, [
            f for shard in shards for f in verify_shard(lake.store, schema, rules, shard)
        ]

    def _units(self, lake: Lake, hashes: tuple[int, int]) -> pa.Table:
        files = [file for file in self.files if file.overlaps(hashes)]
        held = (within(self.held[file.path], hashes) for file in files if file.path in self.held)
        stored = [file for file in files if file.path not in self.held]
        schema = table_schema(self.config)
        of_days = read_units(lake, (f for f in stored if f.day in self.days), schema, hashes)
        others = (file for file in stored if file.day not in self.days)
        earlier = read_units(lake, others, schema, hashes, as_history=True)
        return pa.concat_tables([earlier, of_days, *held])

    def _item_counts(self, lake: Lake) -> ItemCounts:
        with _counts_lock:
            if self.shard_set not in _counts:
                rows = lake.read_parquet(self.counts, counts_schema(self.config.action_names))
                _counts.clear()
                _counts[self.shard_set] = ItemCounts.of(rows, self.config)
            return _counts[self.shard_set]
