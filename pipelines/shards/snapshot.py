"""The published days of a lake, at the versions that they had when it was opened."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.shards.columns import Stack
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.index import ExampleIndex, day_number
from ctxunits.pipelines.shards.manifest import BlockEntry, DayCounts, Manifest, ShardEntry
from ctxunits.pipelines.shards.reader import decode_span, read_index, read_span
from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.features import Feature, FeatureSchema

Day = str | date
Days = Day | tuple[Day | None, Day | None] | Iterable[Day]
"""One day, a tuple of the first and the last, or a list."""


@dataclass(frozen=True)
class Block:
    manifest: Manifest
    shard: ShardEntry
    entry: BlockEntry
    days: tuple[str, ...]
    """The days to take from it. It may hold others, which another set now serves."""

    def serves(self, days: Array) -> Array:
        """Which of those day numbers are to be taken from it."""
        return np.isin(days, [day_number(day) for day in self.days])


class Snapshot:
    """`versions` names each day's shard set. `schema` is by default the union of theirs."""

    def __init__(
        self, store: ShardStore, versions: Mapping[str, str], schema: FeatureSchema | None = None
    ) -> None:
        self.store = store
        self.versions = dict(sorted(versions.items()))
        names = dict.fromkeys(reversed(self.versions.values()))
        self._manifests = {name: store.manifest(name) for name in names}
        newest_first = list(self._manifests.values())
        self.rules: ExampleRules = newest_first[0].rules
        self.domains = sorted({name for m in newest_first for s in m.shards for name in s.domains})
        self.schema = schema or _union(newest_first, self.domains)
        for manifest in newest_first:
            self._check_agrees(manifest)
        self.days: dict[str, DayCounts] = {
            day: self._manifests[name].counts(day) for day, name in self.versions.items()
        }

    @classmethod
    def open(
        cls,
        lake: str | os.PathLike[str],
        days: Days | None = None,
        *,
        versions: Mapping[str, str] | None = None,
        schema: FeatureSchema | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> Self:
        """Those days, or all, as published now or as in `versions`."""
        store = ShardStore(lake, storage_options)
        chosen = choose_days(store.lake, sorted(versions or store.published_days()), days)
        if not versions:
            versions = {day: pointer.shard_set for day, pointer in store.pointers(chosen).items()}
        return cls(store, {day: versions[day] for day in chosen}, schema)

    def mature_days(self, actions: Iterable[str | None] = (None,)) -> list[str]:
        """The days on which most labels of these actions are unmasked. None is the first."""
        wanted = [action or self.schema.actions[0] for action in actions]
        return [
            day
            for day, counts in self.days.items()
            if all(2 * self._unmasked(day, action) > counts.shown for action in wanted)
        ]

    def blocks(self) -> list[Block]:
        """Those with examples of the snapshot's days, from the sets of the earliest days on."""
        blocks = []
        for manifest in reversed(self._manifests.values()):
            for shard in manifest.shards:
                for entry in shard.blocks:
                    days = tuple(d for d in entry.days if self.versions.get(d) == manifest.name)
                    if days:
                        blocks.append(Block(manifest, shard, entry, days))
        return blocks

    def index(self, block: Block) -> ExampleIndex:
        """It lists the examples of all the block's days: see `Block.serves`."""
        with self._while_kept(block):
            return read_index(self.store, block.shard, block.entry)

    def fetch(self, block: Block) -> bytes:
        """The block's stored bytes, for a caller that fetches ahead of decoding."""
        with self._while_kept(block):
            return read_span(self.store, block.shard, block.entry.data)

    def timelines(self, block: Block, fetched: bytes | None = None) -> Timelines:
        """The block with the snapshot's actions. Targets of other days become history only."""
        timelines = decode_span(fetched or self.fetch(block))
        units, items = timelines.units, timelines.items
        if block.days != block.entry.days:
            served = block.serves(Stack([units]).numbers("day", np.int32, -1))
            days = pc.if_else(served, units["day"], None)
            units = units.drop_columns("day").append_column("day", days)
        stored = block.manifest.schema.actions
        if stored != self.schema.actions and "closed" in items.schema.names:
            was = Stack([items]).numbers("closed", np.int16)
            closed = np.zeros_like(was)
            for bit, action in enumerate(self.schema.actions):
                if action in stored:
                    closed |= (was >> stored.index(action) & 1) << bit
            items = items.drop_columns("closed").append_column("closed", pa.array(closed))
        return Timelines(units, items)

    def gatherer(self, block: Block) -> Gatherer:
        return Gatherer(self.timelines(block), self.schema, self.rules)

    def request_times(self) -> Array:
        """The time of every request, sorted."""
        times = [np.empty(0, np.int64)]
        for block in self.blocks():
            index = self.index(block)
            times.append(index.time[index.first & block.serves(index.day)])
        return np.sort(np.concatenate(times))

    def _unmasked(self, day: str, action: str) -> int:
        counts, stored = self.days[day], self._manifests[self.versions[day]].schema.actions
        counted = {stored[0]: counts.unmasked, **counts.others}
        if action in counted or action not in stored:
            return counted.get(action, 0)
        alone, bit = Snapshot(self.store, {day: self.versions[day]}), stored.index(action)
        gatherers = map(alone.gatherer, alone.blocks())
        labels = (
            g.items.closed[g.examples.shown_rows[g.examples.shown_rows >= 0]] for g in gatherers
        )
        return sum(int((closed >> bit & 1).sum()) for closed in labels)

    @contextmanager
    def _while_kept(self, block: Block) -> Iterator[None]:
        """If the whole set is gone, that explains a failed read better than its own error."""
        try:
            yield
        except InputError:
            self.store.require_set(block.manifest.name)
            raise

    def _check_agrees(self, manifest: Manifest) -> None:
        wanted = {feature.name: _meaning(feature) for feature in self.schema.features}
        changed = [
            f"feature `{feature.name}`"
            for feature in manifest.schema.features
            if wanted.get(feature.name, _meaning(feature)) != _meaning(feature)
        ]
        changed += [
            f"`{key}`"
            for key, value in vars(self.rules).items()
            if vars(manifest.rules)[key] != value
        ]
        if changed:
            days = [day for day, name in self.versions.items() if name == manifest.name]
            raise InputError(
                f"{self.store.lake}: {', '.join(changed)} changed since {days[0]} to {days[-1]} "
                "were built; rebuild those days or leave them out"
            )


def _meaning(feature: Feature) -> tuple[object, ...]:
    return feature.scope, feature.kind, feature.width, feature.weighted, feature.outcome


def _union(newest_first: list[Manifest], domains: list[str]) -> FeatureSchema:
    features: dict[str, Feature] = {}
    for manifest in newest_first:
        for feature in manifest.schema.features:
            features.setdefault(feature.name, feature)
    actions = dict.fromkeys(name for m in newest_first for name in m.schema.actions)
    return replace(
        newest_first[0].schema,
        features=tuple(features.values()),
        actions=tuple(actions),
        domains=tuple(domains),
    )


def choose_days(lake: str, published: list[str], days: Days | None) -> list[str]:
    """A range takes the days that it finds. A day that is asked for by name must be there."""
    if not published:
        raise InputError(f"{lake}: no day is published; run `ctxunits build` first")
    if days is None:
        return published
    known = f"the published days run from {published[0]} to {published[-1]}"
    if isinstance(days, tuple) and len(days) == 2:
        first, last = _iso(days[0] or date.min), _iso(days[1] or date.max)
        if chosen := [day for day in published if first <= day <= last]:
            return chosen
        raise InputError(f"{lake}: no day from {first} to {last} is published; {known}")
    chosen = sorted({_iso(day) for day in ([days] if isinstance(days, Day) else days)})
    if not chosen:
        raise ConfigError("days: the list is empty")
    if absent := [day for day in chosen if day not in published]:
        raise InputError(f"{lake}: {absent[0]} is not published; {known}")
    return chosen


def _iso(day: Day | None) -> str:
    try:
        return date.fromisoformat(str(day)).isoformat()
    except ValueError:
        raise ConfigError(f"days: {day!r} is not a day like 2026-03-01") from None
