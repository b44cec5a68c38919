"""Packs days into shard sets, as layers upon a base or standing alone, and checks them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from typing import NamedTuple, TypeVar

import numpy as np

from ctxunits.jobs.engines.base import choose_buckets
from ctxunits.jobs.steps.statistics import item_statistics
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.features import counts_reach
from ctxunits.pipelines.lake.records import DayRecord, Records
from ctxunits.pipelines.lake.units_table import most_readers
from ctxunits.pipelines.packing.reuse import (
    MOST_LAYERS,
    UNSETTLED_LAYERS,
    Chain,
    choose_ranges,
    find_chain,
)
from ctxunits.pipelines.packing.tasks import (
    FoldTask,
    LayersTask,
    Sources,
    StandaloneTask,
    Written,
)
from ctxunits.pipelines.planning.fingerprints import fingerprint, shape
from ctxunits.pipelines.planning.provenance import history_start, provenance
from ctxunits.pipelines.quality.gate import miscounts
from ctxunits.pipelines.shards.manifest import Manifest, Pointer
from ctxunits.pipelines.shards.store import new_set_name
from ctxunits.pipelines.stages.days import day_of, day_start
from ctxunits.pipelines.stages.interleaving import example_rules
from ctxunits.pipelines.stages.rows import hash_range
from ctxunits.schemas.config.base import DAY

SET_DAYS = 31
"""The most days that one shard set spans."""
_MOST_AT_ONCE = 4
"""Buckets whose units one task holds."""

_FEW_DAYS = 7
"""A build that brings more new days than this is a backfill."""
_OUTLINE_SHARE = 6
"""Outlines take about a sixth of the memory that packing their units would."""

Item = TypeVar("Item")

_log = logging.getLogger(__name__)


class _NewSet(NamedTuple):
    manifest: Manifest
    faults: list[str]


@dataclass(frozen=True)
class Packed:
    pointers: list[Pointer] = field(default_factory=list)
    """Of the days whose shards are sound. Nothing names their sets until they are published."""
    faults: dict[date, str] = field(default_factory=dict)
    """What is wrong with the shards of each other day."""


def pack_days(
    work: Workspace, records: Records, days: Sequence[date], *, standalone: bool = False
) -> Packed:
    """Packs these days from the units that `records` name, which need not be committed yet.

    A few days become layers upon the published sets. A backfill stands alone, and so do days for
    which no sound base is left.
    """
    packed, made_from = Packed(), provenance(work.config, records, days)
    for day, (manifest, faults) in _Packer(work, records).pack(days, standalone).items():
        record = records.committed[day]
        if faults:
            packed.faults[day] = faults[0]
            continue
        build = {"as_of": record.as_of, **made_from[day]}
        history = [link.shard_set for link in manifest.history]
        packed.pointers.append(Pointer(str(day), manifest.name, build=build, history=history))
    return packed


def spans_of(days: Sequence[date]) -> Iterator[list[date]]:
    """Parts the days into those that are packed together."""
    remaining = sorted(days)
    while remaining:
        span = [day for day in remaining if (day - remaining[0]).days < SET_DAYS]
        yield span
        remaining = remaining[len(span) :]


class _Packer:
    """Writes shard sets, each of which the next may build upon."""

    def __init__(self, work: Workspace, records: Records) -> None:
        self._work, self._config, self._zone = work, work.config, work.config.timezone
        self._records, contents = records, work.contents
        self._with_units = sorted(day for day, record in records.committed.items() if record.units)
        self._published = contents.published
        self._reusable = [
            m for m in contents.manifests.values() if m.name not in contents.damaged_sets
        ]

    def pack(self, days: Sequence[date], standalone: bool) -> dict[date, _NewSet]:
        """The set of each day. Once one span has had to stand alone, so do those after it."""
        config, packed = self._config, dict[date, _NewSet]()
        newest = max([*days, *(self._published if standalone else ())], default=date.min)
        standalone |= config.lake.standalone
        for span in spans_of(days):
            if not standalone and (chain := self._chain_before(span, days)):
                packed |= self._layers(span, chain)
                continue
            standalone = True
            # An older set is no base, since the days just after it have stopped changing.
            is_recent = (newest - span[-1]).days * DAY <= config.lake.freeze_after
            made = self._standalone(span, is_base=is_recent and not config.lake.standalone)
            packed |= dict.fromkeys(span, made)
        return packed

    def _chain_before(self, span: list[date], days: Sequence[date]) -> Chain | None:
        """The stored sets on which these days can be layers, unless that would be a backfill."""
        earlier = self._days(history_start(self._config, span[0]), span[0] - timedelta(1))
        offered = {date.fromisoformat(day) for m in self._reusable for day in m.stamps}
        stamps = self._stamps(offered.intersection(earlier))
        chain = find_chain(self._reusable, stamps, earlier, self._zone)
        if chain is None:
            return None
        layers = self._days(chain.last_day + timedelta(1), span[-1])
        new = {*layers, *days} - self._published
        is_backfill = len(new) > _FEW_DAYS or len(layers) > max(_FEW_DAYS, len(earlier))
        return None if is_backfill or len(layers) > 2 * SET_DAYS else chain

    def _standalone(self, days: list[date], *, is_base: bool) -> _NewSet:
        work, held = self._work, self._days(history_start(self._config, days[0]), days[-1])
        into = self._manifest(days[0])
        if is_base:
            cuts = self._days(days[0] - timedelta(1), days[-1])
            into = replace(
                into,
                kind="base",
                start=day_start(days[0], self._zone),
                ranges=choose_ranges(self._layer_memory(days)),
                stamps={str(day): stamp for day, stamp in self._stamps(cuts).items()},
            )
        sources = self._sources(days, held)
        buckets = work.buckets or choose_buckets(2 * self._memory(held), work.engine)
        # A long look-back has more buckets than a day has row groups. A task then reads several.
        readers = most_readers(sum(file.units for file in sources.files) / len(held))
        tasks = max(buckets // _MOST_AT_ONCE, min(buckets, max(readers, work.engine.slots)))
        shares = (share.tolist() for share in np.array_split(range(buckets), tasks))
        ranges = [[hash_range(bucket, buckets) for bucket in share] for share in shares]
        with item_statistics(work, sources, self._counted(days)) as statistics:
            results = self._run(StandaloneTask(sources, statistics, into), ranges)
        return self._finish(into, results, days=days)

    def _layers(self, days: list[date], chain: Chain) -> dict[date, _NewSet]:
        """Writes a layer for each day after the chain. Those not among `days` are history only."""
        faults: list[str] = []
        if len(chain.links) > MOST_LAYERS:
            base, faults = self._fold(chain[:-UNSETTLED_LAYERS])
            cut = chain[:-UNSETTLED_LAYERS].last_day
            chain = Chain.of(base, cut, self._zone) + chain[-UNSETTLED_LAYERS:]
        written = self._days(chain.last_day + timedelta(1), days[-1])
        ranges, into, whole = choose_ranges(self._layer_memory(days), chain), {}, chain
        for day, stamp in self._stamps(written).items():
            into[day] = replace(
                self._manifest(day),
                kind="layer",
                history=whole.links,
                start=day_start(day, self._zone),
                ranges=ranges,
                stamps={str(day): stamp},
            )
            whole += Chain.of(into[day], day, self._zone)
        size = 2 * self._memory(written) + chain.memory // _OUTLINE_SHARE
        buckets = self._work.buckets or min(choose_buckets(size, self._work.engine), ranges)
        sources = self._sources(days, written)
        with item_statistics(self._work, sources, self._counted(days)) as statistics:
            task = LayersTask(sources, statistics, chain, into)
            results = self._run(task, [hash_range(bucket, buckets) for bucket in range(buckets)])
        packed = {}
        for day, layer in into.items():
            # A fault in one layer spoils the histories of all the later ones.
            packed[day] = self._finish(layer, results, faults, [day] * (day in days))
            faults = packed[day].faults
        return {day: packed[day] for day in days}

    def _fold(self, chain: Chain) -> _NewSet:
        day = chain.last_day
        _log.info("folding the layers up to %s into a base", day)
        stamps = {str(day): self._stamps([day])[day]}
        into = replace(self._manifest(day), kind="base", start=chain.links[-1].until, stamps=stamps)
        buckets = chain.manifests[-1].ranges
        ranges = [hash_range(bucket, buckets) for bucket in range(buckets)]
        return self._finish(into, self._run(FoldTask(self._config, chain, into), ranges))

    def _run(self, task: Callable[[Item], list[Written]], items: Sequence[Item]) -> list[Written]:
        return [one for some in self._work.engine.map(task, items) for one in some]

    def _finish(
        self,
        into: Manifest,
        results: list[Written],
        faults: Sequence[str] = (),
        days: Sequence[date] = (),
    ) -> _NewSet:
        """Writes the set's manifest, and checks its counts of the `days` that it is to serve."""
        own = [result for result in results if result.shard_set == into.name]
        manifest = replace(into, shards=tuple(shard for result in own for shard in result.shards))
        self._work.lake.store.write_manifest(manifest)
        faults = [*faults, *(fault for result in own for fault in result.faults)]
        for day in days:
            faults += miscounts(self._records.committed[day].metrics, manifest.counts(str(day)))
        if not faults:
            self._reusable.append(manifest)
        return _NewSet(manifest, faults)

    def _manifest(self, day: date) -> Manifest:
        """The manifest of a new set that begins on that day, as yet with no shards."""
        config = self._config
        schema = config.features.to_schema(config.action_names)
        made_under = fingerprint(self._records.committed[day].inputs.meaning, shape(config))
        return Manifest(new_set_name(), schema, example_rules(config), made_under, ())

    def _sources(self, days: list[date], read: list[date]) -> Sources:
        files = [file for day in read for file in self._records.committed[day].units]
        return Sources(self._config, days, files, self._work.in_memory)

    def _counted(self, days: list[date]) -> list[DayRecord]:
        """The days whose units count in the item statistics of these."""
        first = day_of(day_start(days[0], self._zone) - counts_reach(self._config), self._zone)
        return [self._records.committed[day] for day in self._days(first, days[-1])]

    def _stamps(self, days: Iterable[date]) -> dict[date, str]:
        """A fingerprint of all that each day's stored units, with their features, are made from."""
        made_from = provenance(self._config, self._records, days)
        return {day: fingerprint(parts, self._zone) for day, parts in made_from.items()}

    def _days(self, first: date, last: date) -> list[date]:
        """The days in that range that have units."""
        return [day for day in self._with_units if first <= day <= last]

    def _layer_memory(self, days: list[date]) -> float:
        """The bytes of an average day's blocks. Like its files, they repeat a table's vectors."""
        files = (file for day in days for file in self._records.committed[day].units)
        return max(self._memory(days), sum(file.size for file in files)) / len(days)

    def _memory(self, days: Iterable[date]) -> int:
        return sum(self._records.committed[day].memory for day in days)
