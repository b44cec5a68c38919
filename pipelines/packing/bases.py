"""Makes the blocks of a base for a range of users: from units, or from the last base and layers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ctxunits.pipelines.packing.ranges import activity_window, make_outliner, ranges_within
from ctxunits.pipelines.packing.reuse import Chain, power_of_two
from ctxunits.pipelines.shards.blocks import BLOCK_BYTES, NewBlock, base_blocks
from ctxunits.pipelines.shards.chains import StoredBlock
from ctxunits.pipelines.shards.history import UnitArrays
from ctxunits.pipelines.shards.join import Part, join
from ctxunits.pipelines.shards.manifest import Hashes, share_of
from ctxunits.pipelines.shards.reader import decode_part, fetch, joinable
from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.shards.shared_vectors import unshared_size
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.pipelines.stages.interleaving import example_rules
from ctxunits.schemas.config import Config
from ctxunits.schemas.features import MISSING_ID

_RANGE_BYTES = BLOCK_BYTES * 3 // 2
"""The most for a range of a base. Their number is a power of two, so most are well below it."""


def make_base(
    timelines: Timelines, config: Config, start: int, hashes: Hashes, ranges: int
) -> Iterator[NewBlock]:
    """Blocks with all the units from `start` on, and each user's tail at that time.

    There are as many ranges as their size needs, and at least `ranges` over all users.
    """
    units = UnitArrays(timelines, example_rules(config))
    kept = units.tails(start, activity_window(config))
    size = timelines.items.nbytes * units.rows[kept].sum() / len(timelines.items)
    size += unshared_size(timelines.units) * len(kept) / len(timelines.units)
    count = max(ranges, power_of_two(size / share_of(hashes) / _RANGE_BYTES))
    return _blocks(timelines, config, kept, ranges_within(hashes, count))


def fold_chain(
    store: ShardStore, config: Config, chain: Chain, hashes: Hashes
) -> Iterator[NewBlock]:
    """Blocks with each user's tail at the chain's end. They have no targets.

    The layers' blocks stay decoded, while the base's finer ones pass through one by one.
    """
    rules, start = example_rules(config), chain.links[-1].until
    count = power_of_two(max(chain.memory / _RANGE_BYTES, 1 / share_of(hashes)))
    decoded: dict[tuple[str, int], Part] = {}
    for low, high in ranges_within(hashes, count):
        stored = {(one.shard.path, one.entry.data.offset): one for one in chain.blocks((low, high))}
        decoded = {key: decoded.get(key) or _read(store, one) for key, one in stored.items()}
        if not decoded:
            continue
        joined = join([_wanting(part, low, high) for part in decoded.values()])
        joined = joined.take(UnitArrays(joined, rules).tails(start, activity_window(config)))
        if len(joined):
            tails = joined.timelines()
            units = tails.units.append_column("day", pa.nulls(len(joined), pa.date32()))
            units = units.append_column("user_hash", pa.array(joined.units.hashes("user_id")))
            kept = np.arange(len(joined))
            yield from _blocks(Timelines(units, tails.items), config, kept, [(low, high)])


def _read(store: ShardStore, stored: StoredBlock) -> Part:
    return joinable(stored, decode_part(stored, fetch(store, stored)))


def _wanting(part: Part, low: int, high: int) -> Part:
    """The part with all units of a range of users wanted."""
    inside = (low <= part.users) & (part.users <= high) & (part.users != MISSING_ID)
    return replace(part, wanted=np.repeat(inside, part.lengths))


def _blocks(
    timelines: Timelines, config: Config, kept: Array, ranges: list[Hashes]
) -> Iterator[NewBlock]:
    times, known = (timelines.units[name].to_numpy() for name in ("time", "known"))
    outliner = make_outliner(times, known, config)
    return base_blocks(
        timelines, config.action_names, example_rules(config), kept, ranges, outliner, BLOCK_BYTES
    )
