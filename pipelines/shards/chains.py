"""Which stored blocks are read together: a base and its layers, a range of users at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ctxunits.pipelines.shards.columns import NEVER
from ctxunits.pipelines.shards.manifest import (
    BlockEntry,
    Hashes,
    Link,
    Manifest,
    ShardEntry,
    share_of,
)


@dataclass(frozen=True)
class StoredBlock:
    """One sample of a shard, and what is to be taken from it."""

    manifest: Manifest
    shard: ShardEntry
    entry: BlockEntry
    days: tuple[str, ...] = ()
    """The days whose targets count. Its other units are only history."""
    until: int = NEVER
    """Its units count if their time is before this."""


@dataclass(frozen=True)
class Block:
    """All that some examples need: a block that stands alone, or one range of several sets."""

    parts: tuple[StoredBlock, ...]
    """Oldest first. The last has targets."""
    is_joined: bool = False

    @property
    def days(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(day for part in self.parts for day in part.days))

    def of_days(self, days: Collection[str]) -> "Block":
        """The block with only these days' targets, and without the layers that follow them."""
        parts = [replace(p, days=tuple(day for day in p.days if day in days)) for p in self.parts]
        while not parts[-1].days:
            parts.pop()
        return replace(self, parts=tuple(parts))


def find_blocks(versions: Mapping[str, str], manifests: Mapping[str, Manifest]) -> list[Block]:
    """The blocks that hold each example of these days once. `versions` names each day's set.

    Days of one chain share their blocks, so that none of its units is decoded twice.
    """
    waiting: dict[str, list[str]] = defaultdict(list)
    for day, name in sorted(versions.items(), reverse=True):
        waiting[name].append(day)
    joined: list[Block] = []
    for manifest in (manifests[name] for name in list(waiting)):
        if manifest.kind == "layer" and manifest.name in waiting:
            served = _take_chain(manifest, manifests, waiting)
            joined[:0] = _join_ranges(manifest, manifests, served)
    alone = (
        Block((part,))
        for name, days in reversed(waiting.items())
        for part in stored_blocks(manifests[name], days)
        if part.days
    )
    return [*alone, *joined]


def stored_blocks(
    manifest: Manifest, days: Sequence[str] = (), until: int = NEVER
) -> Iterator[StoredBlock]:
    """Every block of a set, each with those of these days that it has targets of."""
    for shard in manifest.shards:
        for entry in shard.blocks:
            own = tuple(day for day in entry.days if day in days)
            yield StoredBlock(manifest, shard, entry, own, until)


def overlap(first: Hashes, second: Hashes) -> bool:
    return first[0] <= second[1] and second[0] <= first[1]


def _take_chain(
    last: Manifest, manifests: Mapping[str, Manifest], waiting: dict[str, list[str]]
) -> dict[str, list[str]]:
    """Removes from `waiting` the days that can be read along with a layer's, and returns them."""
    served = {last.name: waiting.pop(last.name)}
    for place, link in enumerate(last.history):
        manifest, days = manifests[link.shard_set], waiting.get(link.shard_set)
        if days is None:
            continue
        if manifest.kind == "layer":
            agrees = manifest.history == last.history[:place] and manifest.ranges == last.ranges
        else:
            agrees = max(days) <= link.day and all(
                share_of(part.entry.hashes) * last.ranges <= 1 for part in stored_blocks(manifest)
            )
        if agrees:
            served[manifest.name] = waiting.pop(manifest.name)
    return served


def _join_ranges(
    last: Manifest, manifests: Mapping[str, Manifest], served: Mapping[str, list[str]]
) -> Iterator[Block]:
    since = min(manifests[name].start for name in served) - last.rules.lookback_ms
    links = (*last.history, Link(last.name, served[last.name][0], NEVER))
    width, ranges = 2**64 // last.ranges, defaultdict(list)
    for link in links:
        days = served.get(link.shard_set, ())
        for part in stored_blocks(manifests[link.shard_set], days, link.until):
            if part.shard.newest >= since:
                low, high = ((bound + 2**63) // width for bound in part.entry.hashes)
                for number in range(low, high + 1):
                    ranges[number].append(part)
    for _, parts in sorted(ranges.items()):
        while parts and not parts[-1].days:
            parts.pop()
        if parts:
            yield Block(tuple(parts), is_joined=True)
