"""The one reader of shards. It uses no byte before its checksum has passed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from ctxunits.pipelines.shards.archive import checksum, unpack_members
from ctxunits.pipelines.shards.blocks import drop_first
from ctxunits.pipelines.shards.chains import StoredBlock
from ctxunits.pipelines.shards.codec import decode_block
from ctxunits.pipelines.shards.columns import Stack
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.index import INDEX, REQUESTS, ExampleIndex, day_number, may_hold
from ctxunits.pipelines.shards.join import Part
from ctxunits.pipelines.shards.manifest import BlockEntry, ShardEntry, Span
from ctxunits.pipelines.shards.outline import decode_outline
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.errors import DamagedFile

READERS = 8
"""How many small reads wait at once. On an object store they are mostly waiting."""


class Fetched(NamedTuple):
    """Spans of a block that have passed their checksums. One read as history needs no index."""

    example_index: bytes | None
    data: bytes


def read_block(store: ShardStore, shard: ShardEntry, block: BlockEntry) -> Timelines:
    return decode_block(unpack_members(read_span(store, shard, block.data)))


def read_index(store: ShardStore, shard: ShardEntry, block: BlockEntry) -> ExampleIndex:
    return decode_index(read_span(store, shard, block.index))


def decode_index(span: bytes) -> ExampleIndex:
    return ExampleIndex.decode(unpack_members(span)[INDEX])


def read_outlines(store: ShardStore, shards: Sequence[tuple[ShardEntry, int]]) -> list[Part]:
    """The outlines of shards of bases and layers, each up to a time. They are fetched together."""

    def read(shard: ShardEntry) -> bytes:
        assert shard.outline is not None
        return read_span(store, shard, shard.outline)

    with ThreadPoolExecutor(READERS) as pool:
        spans = [(pool.submit(read, shard), until) for shard, until in shards]
        return [decode_outline(unpack_members(span.result()), until) for span, until in spans]


def fetch(store: ShardStore, part: StoredBlock) -> Fetched:
    """The stored bytes that are needed of a block, in one request."""
    entry = part.entry
    if not part.days:
        return Fetched(None, read_span(store, part.shard, entry.history or entry.data))
    return Fetched(*read_spans(store, part.shard, [entry.index, entry.data]))


def decode_part(part: StoredBlock, fetched: Fetched) -> Timelines:
    """The block's timelines. Targets of other days than the part's become history only."""
    timelines = decode_block(unpack_members(fetched.data), history_only=not part.days)
    if not part.days or part.days == part.entry.days:
        return timelines
    units = timelines.units
    served = np.isin(Stack([units]).numbers("day", np.int32, -1), [*map(day_number, part.days)])
    days = pc.if_else(served, units["day"], None)
    return Timelines(units.drop_columns("day").append_column("day", days), timelines.items)


def joinable(stored: StoredBlock, timelines: Timelines) -> Part:
    """A decoded block of a base or a layer, as its own units with its targets wanted."""
    timelines = drop_first(timelines, stored.entry.repeated)
    wanted = bool(stored.days) and timelines.units["day"].is_valid().to_numpy()
    return Part.of(timelines, stored.until, wanted)


def may_hold_request(
    store: ShardStore, shard: ShardEntry, block: BlockEntry, request_id: str
) -> bool:
    """Whether the block may have a target with that id. It seldom says so in vain."""
    bloom = unpack_members(read_span(store, shard, block.requests))[REQUESTS]
    return may_hold(bloom, hash_id(request_id))


def read_span(store: ShardStore, shard: ShardEntry, span: Span) -> bytes:
    return read_spans(store, shard, [span])[0]


def read_spans(store: ShardStore, shard: ShardEntry, spans: Sequence[Span]) -> list[bytes]:
    """The bytes of these ascending spans, read in one request with whatever lies between."""
    start = spans[0].offset
    data = store.read(shard.path, start, spans[-1].offset + spans[-1].size)
    return [
        _checked(store, shard, s, data[s.offset - start : s.offset - start + s.size]) for s in spans
    ]


def _checked(store: ShardStore, shard: ShardEntry, span: Span, data: bytes) -> bytes:
    if len(data) < span.size:
        raise DamagedFile(store.lake, shard.path, f"cut short of its {shard.size:,} bytes")
    if checksum(data) != span.checksum:
        cause = f"damaged: the {span.size:,} bytes from {span.offset:,} fail their checksum"
        raise DamagedFile(store.lake, shard.path, cause)
    return data
