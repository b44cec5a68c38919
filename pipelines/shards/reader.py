"""The one reader of shards. It uses no byte before its checksum has passed."""

from ctxunits.pipelines.shards.archive import checksum, unpack_members
from ctxunits.pipelines.shards.codec import decode_block
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.index import INDEX, REQUESTS, ExampleIndex, may_hold
from ctxunits.pipelines.shards.manifest import BlockEntry, ShardEntry, Span
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.errors import DamagedFile


def read_block(store: ShardStore, shard: ShardEntry, block: BlockEntry) -> Timelines:
    return decode_span(read_span(store, shard, block.data))


def decode_span(data: bytes) -> Timelines:
    return decode_block(unpack_members(data))


def read_index(store: ShardStore, shard: ShardEntry, block: BlockEntry) -> ExampleIndex:
    return ExampleIndex.decode(unpack_members(read_span(store, shard, block.index))[INDEX])


def may_hold_request(
    store: ShardStore, shard: ShardEntry, block: BlockEntry, request_id: str
) -> bool:
    """Never false if the block has a target with that id, and seldom true if it has none."""
    bloom = unpack_members(read_span(store, shard, block.requests))[REQUESTS]
    return may_hold(bloom, hash_id(request_id))


def read_span(store: ShardStore, shard: ShardEntry, span: Span) -> bytes:
    data = store.read(shard.path, span.offset, span.offset + span.size)
    if len(data) < span.size:
        raise DamagedFile(store.lake, shard.path, f"cut short of its {shard.size:,} bytes")
    if checksum(data) != span.checksum:
        cause = f"damaged: the {span.size:,} bytes from {span.offset:,} fail their checksum"
        raise DamagedFile(store.lake, shard.path, cause)
    return data
