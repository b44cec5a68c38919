"""Decides which stored sets a build may take its history from. It reads no file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Self

from ctxunits.pipelines.shards.chains import StoredBlock, overlap, stored_blocks
from ctxunits.pipelines.shards.manifest import Hashes, Link, Manifest, ShardEntry
from ctxunits.pipelines.stages.days import day_end

MOST_LAYERS = 33
"""So many layers before the days being packed are folded into a new base."""
UNSETTLED_LAYERS = 3
"""The newest of those stay layers, so that a late file seldom falls within the new base."""
RANGE_BYTES = 384 << 20
"""The most that one range of a base and its layers should take in memory, as a loader holds it.

Each block has its own catalog, so finer ranges cost more. A day of 50,000 requests took 2.1 MB
and 15 ms to decode in one range, 2.7 MB and 20 ms in four, and 3.4 MB and 39 ms in sixteen.
"""


@dataclass(frozen=True)
class Chain:
    """A base and then layers, which together hold all that later days need of the earlier ones."""

    links: tuple[Link, ...]
    manifests: tuple[Manifest, ...]

    @classmethod
    def of(cls, manifest: Manifest, day: date, timezone: str) -> Self:
        """The chain of one set, which gives its units up to that day."""
        return cls((Link(manifest.name, day.isoformat(), day_end(day, timezone)),), (manifest,))

    def __add__(self, later: "Chain") -> "Chain":
        return Chain(self.links + later.links, self.manifests + later.manifests)

    def __getitem__(self, places: slice) -> "Chain":
        return Chain(self.links[places], self.manifests[places])

    @property
    def last_day(self) -> date:
        return date.fromisoformat(self.links[-1].day)

    @property
    def memory(self) -> int:
        return sum(manifest.memory for manifest in self.manifests)

    def shards(self, hashes: Hashes, since: int) -> list[tuple[ShardEntry, int]]:
        """Its shards with units of these users that became known since then, each with `until`."""
        return [
            (shard, link.until)
            for link, manifest in zip(self.links, self.manifests, strict=True)
            for shard in manifest.shards
            if shard.newest >= since and any(overlap(b.hashes, hashes) for b in shard.blocks)
        ]

    def blocks(self, hashes: Hashes) -> list[StoredBlock]:
        """Its blocks that may have units of these users, oldest first."""
        return [
            part
            for link, manifest in zip(self.links, self.manifests, strict=True)
            for part in stored_blocks(manifest, until=link.until)
            if overlap(part.entry.hashes, hashes)
        ]


def find_chain(
    manifests: Iterable[Manifest],
    stamps: Mapping[date, str],
    earlier: Sequence[date],
    timezone: str,
) -> Chain | None:
    """The chain that covers the most of the `earlier` days, with the fewest layers, if any does.

    `earlier` are the days with units that a history can reach, in order. A set counts for a day if
    its stamp for that day is the one in `stamps`, so nothing that it was made from has changed.
    """
    sound: dict[str, dict[date, Manifest]] = {"base": {}, "layer": {}}
    # Of two that would do, one that has targets wins, since an epoch then reads it only once.
    for manifest in sorted(manifests, key=lambda m: (any(s.days for s in m.shards), m.name)):
        for day in map(date.fromisoformat, manifest.stamps):
            if stamps.get(day) == manifest.stamps[day.isoformat()]:
                sound[manifest.kind][day] = manifest
    if not earlier or not (cuts := [day for day in sound["base"] if day <= earlier[-1]]):
        return None
    chain = Chain.of(sound["base"][max(cuts)], max(cuts), timezone)
    for day in (day for day in earlier if day > max(cuts)):
        if day not in sound["layer"]:
            break
        chain += Chain.of(sound["layer"][day], day, timezone)
    return chain


def choose_ranges(day_memory: float, chain: Chain | None = None) -> int:
    """Into how many ranges to cut a layer, so that each still fits when the chain is longest.

    It keeps to the layer before if it nearly would, since only like layers are read together.
    """
    base_memory = chain.manifests[0].memory if chain else 0
    wanted = max(1, (base_memory + MOST_LAYERS * day_memory) / RANGE_BYTES)
    if chain and len(chain.links) > 1 and 1 / 3 < wanted / chain.manifests[-1].ranges < 3 / 2:
        return chain.manifests[-1].ranges
    return power_of_two(wanted)


def power_of_two(least: float) -> int:
    """The smallest that is no less. Ranges of such counts nest within each other."""
    return 1 << math.ceil(math.log2(max(least, 1)))
