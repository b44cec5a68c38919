"""The published days of a lake, at the versions that they had when it was opened."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from typing import Any, Self

import numpy as np
import pyarrow as pa

from ctxunits.pipelines.shards.chains import Block, StoredBlock, find_blocks
from ctxunits.pipelines.shards.columns import Stack
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.index import ExampleIndex, day_number
from ctxunits.pipelines.shards.join import Joined, join
from ctxunits.pipelines.shards.manifest import DayCounts, Manifest
from ctxunits.pipelines.shards.reader import (
    READERS,
    Fetched,
    decode_index,
    decode_part,
    fetch,
    joinable,
    read_span,
)
from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.features import Feature, FeatureSchema

Day = str | date
Days = Day | tuple[Day | None, Day | None] | Iterable[Day]
"""One day, a tuple of the first and the last, or a list."""


class Snapshot:
    """Some published days, read at fixed versions.

    `versions` names each day's shard set. `schema` is by default the union of theirs.
    """

    def __init__(
        self, store: ShardStore, versions: Mapping[str, str], schema: FeatureSchema | None = None
    ) -> None:
        self.store = store
        self.versions = dict(sorted(versions.items()))
        names = dict.fromkeys(reversed(self.versions.values()))
        self._manifests = read_manifests(store, names)
        newest_first = list(self._manifests.values())
        earlier = {link.shard_set for manifest in newest_first for link in manifest.history}
        self._manifests |= read_manifests(store, sorted(earlier - names.keys()))
        self.rules: ExampleRules = newest_first[0].rules
        shards = (shard for manifest in self._manifests.values() for shard in manifest.shards)
        self.domains = sorted({name for shard in shards for name in shard.domains})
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

    def has_masked_labels(self, day: str, actions: Iterable[str]) -> bool:
        return any(self._unmasked(day, action) < self.days[day].shown for action in actions)

    def blocks(self) -> list[Block]:
        """The blocks that hold each example of the snapshot's days once."""
        return find_blocks(self.versions, self._manifests)

    def index(self, block: Block, fetched: Sequence[Fetched] = ()) -> ExampleIndex:
        """A row for each of the block's examples, in the order of `Gatherer.indexed`."""
        indexes = []
        for place, part in enumerate(block.parts):
            if not part.days:
                continue
            with self._while_kept(part):
                span = fetched[place].example_index if fetched else None
                index = decode_index(span or read_span(self.store, part.shard, part.entry.index))
            if part.days != part.entry.days:
                index = index.take(np.isin(index.day, [*map(day_number, part.days)]))
            indexes.append(index)
        return ExampleIndex.end_to_end(indexes)

    def fetch(self, part: StoredBlock) -> Fetched:
        """The stored bytes of one of a block's parts, for a caller that fetches ahead."""
        with self._while_kept(part):
            return fetch(self.store, part)

    def joined(self, block: Block, fetched: Sequence[Fetched] = ()) -> Joined:
        """The block's units as timelines, with the snapshot's actions."""
        parts = [
            self._with_actions(decode_part(part, data), part.manifest.schema.actions)
            for part, data in zip(block.parts, fetched or map(self.fetch, block.parts), strict=True)
        ]
        if not block.is_joined:
            return Joined.of(parts)
        return join([*map(joinable, block.parts, parts)], self.rules)

    def timelines(self, block: Block) -> Timelines:
        """The same as one pair of tables."""
        return self.joined(block).timelines()

    def gatherer(self, block: Block) -> Gatherer:
        return Gatherer(self.joined(block), self.schema, self.rules)

    def request_times(self) -> Array:
        """The time of every request, sorted."""
        times = (index.time[index.first] for index in map(self.index, self.blocks()))
        return np.sort(np.concatenate([np.empty(0, np.int64), *times]))

    def _with_actions(self, timelines: Timelines, stored: tuple[str, ...]) -> Timelines:
        """Moves the bits of `closed` from the places of the stored actions to the snapshot's."""
        items = timelines.items
        if stored == self.schema.actions or "closed" not in items.schema.names:
            return timelines
        was = Stack([items]).numbers("closed", np.int16)
        closed = np.zeros_like(was)
        for bit, action in enumerate(self.schema.actions):
            if action in stored:
                closed |= (was >> stored.index(action) & 1) << bit
        items = items.drop_columns("closed").append_column("closed", pa.array(closed))
        return Timelines(timelines.units, items)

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
    def _while_kept(self, part: StoredBlock) -> Iterator[None]:
        """Reports a failed read as a set that is gone, if it is: that explains it better."""
        try:
            yield
        except InputError:
            self.store.require_set(part.manifest.name)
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


def read_manifests(store: ShardStore, names: Iterable[str]) -> dict[str, Manifest]:
    """The manifests of these sets. They are read side by side, as a store answers slowly."""
    with ThreadPoolExecutor(READERS) as pool:
        return {manifest.name: manifest for manifest in pool.map(store.manifest, names)}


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
    """The published days that are asked for. One that is named, not ranged over, must be there."""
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
