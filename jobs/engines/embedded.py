"""The default engine: threads in this process, a few buckets at a time, and no JVM."""

import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import polars as pl

from ctxunits.jobs.engines.base import Dataset, Item, Result, Stage, Task
from ctxunits.jobs.engines.shuffle_blocks import ShuffleBlock, deal, unpack_in_pieces
from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.planning.scan import Scan
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.rows import Key, Rows

_MOST_THREADS = 8
"""Each holds a bucket in memory. Polars spreads its own part of a task over every core."""
_LARGE, _LEAN = 2.5, 8
"""A build is large if its `size` is `_LARGE` times the memory. Holding a part of it
gains little, so it then holds only one `_LEAN`th as much."""


class EmbeddedEngine:
    """Rows past `memory` bytes wait on the disk, in files that no crash can leave behind."""

    def __init__(self, threads: int | None = None, memory: int = 2**30) -> None:
        self.slots = threads or min(pl.thread_pool_size(), _MOST_THREADS)
        self._memory, self._store = memory, _BlockStore(memory)

    @property
    def spare_memory(self) -> int:
        return self._store.memory

    def scan(self, scans: Sequence[Scan], more: Dataset | None) -> tuple[Dataset, list[FileFacts]]:
        assert more is None or isinstance(more, _Pieces)

        def read(scan: Scan) -> list[tuple[_Piece, int, FileFacts]]:
            return [
                (self._store.put(ShuffleBlock.of(r)), r.load, facts) for r, facts in scan.read()
            ]

        found = [batch for of_file in self.map(read, scans) for batch in of_file]
        pieces, size = [piece for piece, _, _ in found], sum(size for _, size, _ in found)
        if more is not None:
            pieces, size = more.pieces + pieces, more.size + size
        if size > _LARGE * self._memory:
            pieces = self.map(self._store.spill, pieces)
            self._store.memory = self._memory // _LEAN
        return _Pieces(self, self._store, pieces, size), [facts for _, _, facts in found]

    def map(self, task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        if min(self.slots, len(items)) <= 1:
            return list(map(task, items))
        pool = ThreadPoolExecutor(self.slots)
        try:
            return list(pool.map(task, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        self._store.clear()
        self._store.memory = self._memory


@dataclass
class _Piece:
    size: int
    held: ShuffleBlock | tuple[int, int] | None
    """The block, or its place and length in the spill file."""

    @property
    def is_spilled(self) -> bool:
        return isinstance(self.held, tuple)


class _BlockStore:
    """Holds rows until they are taken, in memory as far as they fit."""

    def __init__(self, memory: int) -> None:
        self.memory, self._used = memory, 0
        self._file: int | None = None
        self._end = 0
        self._lock = threading.Lock()

    def put(self, block: ShuffleBlock, *, spill: bool = False) -> _Piece:
        size = block.size
        with self._lock:
            if self._used + size <= self.memory and not spill:
                self._used += size
                return _Piece(size, block)
        data = block.encode()
        with self._lock:
            if self._file is None:
                self._file, name = tempfile.mkstemp(prefix="ctxunits-")
                Path(name).unlink()
            place, self._end = self._end, self._end + len(data)
        written = 0
        while written < len(data):
            written += os.pwrite(self._file, memoryview(data)[written:], place + written)
        return _Piece(size, (place, len(data)))

    def spill(self, piece: _Piece) -> _Piece:
        return piece if piece.is_spilled else self.put(self.take(piece), spill=True)

    def take(self, piece: _Piece) -> ShuffleBlock:
        block = self.peek(piece)
        with self._lock:
            self._used -= 0 if piece.is_spilled else piece.size
        piece.held = None
        return block

    def peek(self, piece: _Piece) -> ShuffleBlock:
        if isinstance(held := piece.held, ShuffleBlock):
            return held
        assert held is not None
        assert self._file is not None
        return ShuffleBlock.decode(os.pread(self._file, held[1], held[0]))

    def clear(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._used, self._file, self._end = 0, None, 0


@dataclass(frozen=True)
class _Pieces:
    engine: EmbeddedEngine
    store: _BlockStore
    pieces: list[_Piece]
    size: int

    def heads(self) -> Dataset:
        def copy(piece: _Piece) -> _Piece:
            return self.store.put(self.store.peek(piece).heads())

        return replace(self, pieces=self.engine.map(copy, self.pieces))

    def regroup(
        self, key: Key, buckets: int, stage: Stage, requests: Ints | None = None
    ) -> Dataset:
        def run(_: int, pieces: Iterable[Rows]) -> list[_Piece]:
            return [self.store.put(ShuffleBlock.of(rows)) for rows in stage(pieces)]

        if requests is None:
            return replace(self, pieces=[*chain.from_iterable(self._by_bucket(key, buckets, run))])
        divided = self.engine.map(
            lambda piece: list(map(self.store.put, self.store.take(piece).divide(requests))),
            self.pieces,
        )
        chosen, rest = ([pair[side] for pair in divided] for side in (0, 1))
        staged = replace(self, pieces=chosen)._by_bucket(key, buckets, run)
        return replace(self, pieces=[*rest, *chain.from_iterable(staged)])

    def reduce(self, buckets: int, task: Task[Result]) -> list[Result]:
        return self._by_bucket("user", buckets, task)

    def _by_bucket(self, key: Key, buckets: int, task: Task[Result]) -> list[Result]:
        def split(pieces: list[_Piece]) -> list[tuple[int, _Piece]]:
            # A share in memory keeps its whole piece alive, so either all spill or none does.
            spill = any(piece.is_spilled for piece in pieces)
            dealt = deal(map(self.store.take, pieces), key, buckets)
            return [(bucket, self.store.put(share, spill=spill)) for bucket, share in dealt]

        def run(bucket: int) -> Result:
            return task(bucket, unpack_in_pieces(map(self.store.take, shares[bucket])))

        slots, shares = self.engine.slots, defaultdict[int, list[_Piece]](list)
        for is_spilled in (False, True):
            pieces = [piece for piece in self.pieces if piece.is_spilled == is_spilled]
            for dealt in self.engine.map(split, [pieces[slot::slots] for slot in range(slots)]):
                for bucket, share in dealt:
                    shares[bucket].append(share)
        return self.engine.map(run, sorted(shares))
