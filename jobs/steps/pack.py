"""Packs days from the units table into shard sets, checks them, and publishes each by a pointer."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa

from ctxunits.jobs.engines.base import choose_buckets
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.features import ItemCounts, counts_reach, counts_schema, featurize
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.fingerprints import fingerprint, shape
from ctxunits.pipelines.lake.staleness import history_days, provenance
from ctxunits.pipelines.lake.units_table import UnitsFile, most_readers, read_units, within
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
from ctxunits.schemas.errors import CtxunitsError

SET_DAYS = 31
"""The most days that one shard set spans."""
_MOST_AT_ONCE = 4
"""Buckets whose units one task holds."""

_counts: dict[str, ItemCounts] = {}
"""The item statistics of the set being packed. A process reads them once for all its tasks."""
_counts_lock = threading.Lock()


def pack_days(work: Workspace, days: Sequence[date]) -> list[Pointer]:
    """Pointers for the days whose shards are sound. The others are recorded as stopped."""
    pointers = []
    for span in spans_of(days):
        manifest, faults = _pack_set(work, span)
        for day in span:
            record = work.records.served[day]
            found = faults + miscounts(record.metrics, manifest.counts(day.isoformat()))
            if found:
                judged = record.verdict.with_faults(found).to_json()
                work.records.rewrite(record.model_copy(update={"judged": judged}), stopped=True)
                continue
            made_from = {"as_of": record.as_of, **provenance(work.config, work.records, day)}
            pointers.append(Pointer(day.isoformat(), manifest.name, work.table.version, made_from))
    return pointers


def publish_days(work: Workspace, pointers: Sequence[Pointer]) -> list[date]:
    """Each day appears whole, in one write."""
    days = [date.fromisoformat(pointer.day) for pointer in pointers]
    for day, pointer in zip(days, pointers, strict=True):
        if work.records.served[day].version != pointer.build["units"]:
            raise CtxunitsError(f"{day}: its units changed after it was packed; pack it again")
    for shard_set in {pointer.shard_set for pointer in pointers}:
        work.lake.store.require_set(shard_set)
    replaced = work.lake.store.pointers(pointer.day for pointer in pointers).values()
    for shard_set in {pointer.shard_set for pointer in replaced}:
        # `clean` counts a set's retention from its newest file.
        work.lake.store.write(f"shards/{shard_set}/replaced", b"")
    for pointer in pointers:
        work.confirm_lock()
        work.lake.store.publish(pointer)
    return days


def spans_of(days: Sequence[date]) -> Iterator[list[date]]:
    """The days of each shard set."""
    remaining = sorted(days)
    while remaining:
        span = [day for day in remaining if (day - remaining[0]).days < SET_DAYS]
        yield span
        remaining = remaining[len(span) :]


def _pack_set(work: Workspace, days: list[date]) -> tuple[Manifest, list[str]]:
    config, files, zone = work.config, work.table.files(), work.config.timezone
    oldest = history_days(config, days[0])[0]
    meaning = work.records.served[days[0]].inputs.meaning
    records = [
        record
        for day, record in sorted(work.records.served.items())
        if oldest <= day <= days[-1] and not record.inputs.conflicts(meaning)
    ]
    first_counted = day_of(day_start(days[0], zone) - counts_reach(config), zone)
    buckets = work.buckets or choose_buckets(2 * sum(r.memory for r in records), work.engine)
    read = [file for record in records for file in files.get(record.day, ())]
    # A long look-back has more buckets than a day has row groups. Then several are read at once.
    readers = most_readers(sum(file.units for file in read) / len(records))
    tasks = max(buckets // _MOST_AT_ONCE, min(buckets, max(readers, work.engine.slots)))
    task = _PackTask(
        config,
        new_set_name(),
        days,
        read,
        work.held,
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
