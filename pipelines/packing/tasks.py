"""The tasks that write shards. Each reads its own range of users, so nothing is shuffled."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import pyarrow as pa

from ctxunits.pipelines.features import featurize
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.units_table import UnitsFile, read_units, within
from ctxunits.pipelines.packing.bases import fold_chain, make_base
from ctxunits.pipelines.packing.layers import make_layers
from ctxunits.pipelines.packing.reuse import Chain
from ctxunits.pipelines.packing.statistics import AllCounts, Answers
from ctxunits.pipelines.shards.blocks import BLOCK_BYTES, NewBlock, standalone_blocks
from ctxunits.pipelines.shards.manifest import Hashes, Manifest, ShardEntry
from ctxunits.pipelines.shards.verify import verify_shard
from ctxunits.pipelines.shards.writer import write_blocks
from ctxunits.pipelines.stages.interleaving import make_timelines
from ctxunits.pipelines.stages.nesting import conform, memory_schema
from ctxunits.schemas.config import Config


class Written(NamedTuple):
    """Shards of one set, and what their check found."""

    shard_set: str
    shards: list[ShardEntry]
    faults: list[str]


@dataclass(frozen=True)
class Sources:
    """The files of units from which some days are packed."""

    config: Config
    days: Sequence[date]
    """Those whose targets are wanted."""
    files: Sequence[UnitsFile]
    in_memory: Mapping[str, pa.Table]

    def units(
        self, lake: Lake, hashes: Hashes, day: date | None = None, schema: pa.Schema | None = None
    ) -> pa.Table:
        """The units of a range of users, on one day or on all, with these columns or with all."""
        schema = schema or memory_schema(self.config)
        files = [f for f in self.files if f.overlaps(hashes) and day in (None, f.day)]
        at_hand = (
            conform(within(self.in_memory[file.path], hashes), schema)
            for file in files
            if file.path in self.in_memory
        )
        stored = [file for file in files if file.path not in self.in_memory]
        of_days = read_units(lake, (f for f in stored if f.day in self.days), schema, hashes)
        others = (file for file in stored if file.day not in self.days)
        earlier = read_units(lake, others, schema, hashes, as_history=True)
        return pa.concat_tables([earlier, of_days, *at_hand])


@dataclass(frozen=True)
class StandaloneTask:
    """Packs some buckets of users into a set that stands alone, which may be a base."""

    sources: Sources
    statistics: AllCounts | Answers
    into: Manifest

    def __call__(self, buckets: Sequence[Hashes]) -> list[Written]:
        config, into, lake = self.sources.config, self.into, Lake(self.sources.config.output)
        units = self.sources.units(lake, (buckets[0][0], buckets[-1][1]))
        since = into.start if into.kind == "base" else None
        written = []
        for hashes in buckets:
            timelines = make_timelines(within(units, hashes), self.sources.days, config, since)
            if not len(timelines.units):
                continue
            timelines = featurize(timelines, config, self.statistics.of_users(lake, hashes))
            if into.kind == "base":
                blocks = make_base(timelines, config, into.start, hashes, into.ranges)
            else:
                blocks = standalone_blocks(timelines, into.schema.actions, into.rules, BLOCK_BYTES)
            written.append(_write(lake, into, blocks))
        return written


@dataclass(frozen=True)
class LayersTask:
    """Packs a bucket of users into the layers of the days that follow a chain."""

    sources: Sources
    statistics: AllCounts | Answers
    chain: Chain
    into: Mapping[date, Manifest]

    def __call__(self, hashes: Hashes) -> list[Written]:
        sources, lake = self.sources, Lake(self.sources.config.output)
        layers = make_layers(
            lake.store,
            sources.config,
            self.chain,
            {day: sources.units(lake, hashes, day) for day in self.into},
            sources.days,
            self.statistics.of_users(lake, hashes),
            hashes,
            max(layer.ranges for layer in self.into.values()),
        )
        return [_write(lake, self.into[day], blocks) for day, blocks in layers]


@dataclass(frozen=True)
class FoldTask:
    """Folds a bucket of users from a base and its layers into a new base."""

    config: Config
    chain: Chain
    into: Manifest

    def __call__(self, hashes: Hashes) -> list[Written]:
        lake = Lake(self.config.output)
        return [_write(lake, self.into, fold_chain(lake.store, self.config, self.chain, hashes))]


def _write(lake: Lake, into: Manifest, blocks: Iterable[NewBlock]) -> Written:
    store, is_layer = lake.store, into.kind == "layer"
    shards = write_blocks(store, into.name, blocks, into.schema)
    checks = (verify_shard(store, into.schema, into.rules, s, is_layer) for s in shards)
    return Written(into.name, shards, [fault for faults in checks for fault in faults])
