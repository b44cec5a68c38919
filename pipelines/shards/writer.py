"""The one writer of shards: it puts blocks in tars."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace

import pyarrow.compute as pc

from ctxunits.pipelines.shards.archive import END_OF_ARCHIVE, checksum, pack_members
from ctxunits.pipelines.shards.blocks import NewBlock
from ctxunits.pipelines.shards.codec import HISTORY_PREFIX, as_history, encode_block
from ctxunits.pipelines.shards.derived import stored_schema
from ctxunits.pipelines.shards.index import INDEX, REQUESTS, request_filter
from ctxunits.pipelines.shards.manifest import BlockEntry, DayCounts, ShardEntry, Span
from ctxunits.pipelines.shards.outline import encode_outlines
from ctxunits.pipelines.shards.shared_vectors import unshared_size
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.features import FeatureSchema

SHARD_BYTES = 128 << 20


def write_blocks(
    store: ShardStore,
    shard_set: str,
    blocks: Iterable[NewBlock],
    schema: FeatureSchema,
    shard_bytes: int = SHARD_BYTES,
) -> list[ShardEntry]:
    """Writes the blocks in their order, in as many shards as their size needs.

    Every call names its files anew, so a retried task leaves only files that no manifest lists.
    """
    entries = []
    shard = _Shard(shard_set, stored_schema(schema))
    for block in blocks:
        if shard.size >= shard_bytes and shard.may_end_before(block):
            entries.append(shard.write(store))
            shard = _Shard(shard_set, stored_schema(schema))
        shard.add(block)
    if shard.size:
        entries.append(shard.write(store))
    return entries


class _Shard:
    def __init__(self, shard_set: str, schema: FeatureSchema) -> None:
        self.size = 0
        self._name, self._schema = uuid.uuid4().hex, schema
        self._path = f"shards/{shard_set}/{self._name}.tar"
        self._spans: list[bytes] = []
        self._blocks: list[BlockEntry] = []
        self._outlines: list[Timelines] = []
        self._days: dict[str, DayCounts] = {}
        self._domains: set[str] = set()
        self._newest: list[int] = []
        self._memory = 0

    def may_end_before(self, block: NewBlock) -> bool:
        """Whether the block may open the next shard: a user's outline must stay in one piece."""
        return block.outline is None or block.hashes != self._blocks[-1].hashes

    def add(self, block: NewBlock) -> None:
        number, units = len(self._blocks), block.timelines.units
        index = self._append(number, {INDEX: block.index.encode()})
        requests = self._append(number, {REQUESTS: request_filter(units)})
        data, history = self._append(number, encode_block(block.timelines, self._schema)), None
        if block.history is not None:
            members = encode_block(as_history(block.history), self._schema)
            history = self._append(number, {HISTORY_PREFIX + n: m for n, m in members.items()})
        days = tuple(block.days)
        self._blocks.append(
            BlockEntry(index, requests, data, days, block.hashes, block.repeated, history)
        )
        if block.outline is not None:
            self._outlines.append(block.outline)
        for day, counts in block.days.items():
            self._days[day] = self._days.get(day, DayCounts()) + counts
        self._domains.update(units["domain"].unique().to_pylist())
        self._newest.append(pc.max(units["known"]).as_py())
        self._memory += unshared_size(units) + block.timelines.items.nbytes

    def write(self, store: ShardStore) -> ShardEntry:
        """Writes the tar. Its outline joins the last block's sample, so every sample is a block."""
        last, outline = self._blocks[-1], None
        if self._outlines:
            self._append(len(self._blocks) - 1, encode_outlines(self._outlines))
            outline = self._close()
        elif last.history:
            self._blocks[-1] = replace(last, history=self._close())
        else:
            self._blocks[-1] = replace(last, data=self._close())
        store.write(self._path, b"".join(self._spans))
        return ShardEntry(
            self._path,
            self.size,
            tuple(self._blocks),
            dict(sorted(self._days.items())),
            tuple(sorted(self._domains)),
            outline,
            max(self._newest),
            self._memory,
        )

    def _append(self, block: int, members: Mapping[str, bytes]) -> Span:
        return self._append_bytes(pack_members(f"{self._name}-{block:05}", members))

    def _append_bytes(self, span: bytes) -> Span:
        self._spans.append(span)
        self.size += len(span)
        return Span(self.size - len(span), len(span), checksum(span))

    def _close(self) -> Span:
        """Ends the archive within the last span, and returns that."""
        last = self._spans.pop()
        self.size -= len(last)
        return self._append_bytes(last + END_OF_ARCHIVE)
