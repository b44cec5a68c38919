"""Rows as they wait in memory, on the disk or in a shuffle: in order of a key, and with no repeats.

The rows of a list stand together in a log, and repeat its user, request, time and context. Held
once, those leave about a third of the bytes, and only one row of each list needs sorting.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.runs import rows_of
from ctxunits.pipelines.stages.grouping import Ints, Mask, group_offsets, ints, run_starts, take
from ctxunits.pipelines.stages.logins import HEAD_COLUMNS, request_heads
from ctxunits.pipelines.stages.rows import WORTH_RUNS, Key, Rows, bucket_of, keys_of, size_of, stack

_KEY, _LENGTH = "run key", "run length"

_SHARE_BYTES = 2**19
"""Handling a share takes about a millisecond whatever its size, as half a megabyte does."""
_MOST_MERGED_BYTES = 2**27
_PIECE_ROWS = 2**21
"""More than a bucket has, unless a user floods it."""


@dataclass(frozen=True)
class _Runs:
    """Runs of rows with one key and time. `shared` has a row for each, and `own` has the rest."""

    part: str
    shared: pl.DataFrame
    own: pl.DataFrame

    @classmethod
    def of(cls, part: str, rows: pl.DataFrame, key: Key) -> Self:
        keys = keys_of(rows, key)
        if len(rows) < WORTH_RUNS:
            added = [pl.Series(_KEY, keys), pl.Series(_LENGTH, np.ones_like(keys))]
            return cls(part, rows.hstack(added), pl.DataFrame())
        is_start = run_starts(keys, ints(rows["time"]))
        starts, continues = np.flatnonzero(is_start), pl.Series(~is_start[1:])
        shared = pl.DataFrame([column for column in rows if _repeats(column, continues)])
        lengths = np.diff(starts, append=len(rows))
        added = [pl.Series(_KEY, keys[starts]), pl.Series(_LENGTH, lengths)]
        return cls(part, take(shared, starts).hstack(added), rows.drop(shared.columns))

    def in_order(self) -> Self:
        order, lengths = np.argsort(ints(self.shared[_KEY])), ints(self.shared[_LENGTH])
        rows = rows_of((lengths.cumsum() - lengths)[order], lengths[order])
        own = take(self.own, rows) if self.own.width else pl.DataFrame()
        return replace(self, shared=take(self.shared, order), own=own)

    def split(self, buckets: int) -> Iterator[tuple[int, Self]]:
        offsets = group_offsets(bucket_of(ints(self.shared[_KEY]), buckets), buckets)
        rows = np.append(0, ints(self.shared[_LENGTH]).cumsum())[offsets]
        for bucket in np.flatnonzero(np.diff(offsets)).tolist():
            shared, own = (slice(*ends[bucket : bucket + 2].tolist()) for ends in (offsets, rows))
            yield bucket, type(self)(self.part, self.shared[shared], self.own[own])

    def heads(self) -> Self:
        """Returns a row for each request of a run, with only what `request_heads` keeps."""
        wanted = pl.selectors.by_name(*HEAD_COLUMNS, _KEY, _LENGTH, require_all=False)
        shared, own = self.shared, self.own.select(wanted)
        if own.width:
            shared = type(self)(self.part, shared.select(wanted), own).expand()
        heads = request_heads(shared).with_columns(
            pl.col("user_hash").alias(_KEY), pl.lit(1, pl.Int64).alias(_LENGTH)
        )
        return type(self)(self.part, heads, pl.DataFrame())

    def divide(self, requests: Ints) -> tuple["_Runs", "_Runs"]:
        """The runs with a row of one of these requests, by their sorted keys; and the others."""
        lengths = ints(self.shared[_LENGTH])
        is_shared = "request_id" in self.shared.columns
        keys = hash_ids((self.shared if is_shared else self.own)["request_id"].to_arrow())
        chosen = requests[requests.searchsorted(keys).clip(max=len(requests) - 1)] == keys
        if not is_shared:
            chosen = np.logical_or.reduceat(chosen, lengths.cumsum() - lengths)

        def part(runs: Mask) -> "_Runs":
            own = self.own.filter(runs.repeat(lengths)) if self.own.width else self.own
            return _Runs(self.part, self.shared.filter(runs), own)

        return part(chosen), part(~chosen)

    def expand(self) -> pl.DataFrame:
        rows = np.repeat(np.arange(len(self.shared)), ints(self.shared[_LENGTH]))
        return take(self.shared.drop(_KEY, _LENGTH), rows).hstack(self.own.get_columns())


@dataclass(frozen=True)
class ShuffleBlock:
    key: Key
    runs: list[_Runs]

    @classmethod
    def of(cls, rows: Rows, key: Key = "user") -> Self:
        parts = (_Runs.of(part, frame, key) for part, frame in rows.parts.items() if len(frame))
        return cls(key, [runs.in_order() for runs in parts])

    def __len__(self) -> int:
        return sum(int(runs.shared[_LENGTH].sum()) for runs in self.runs)

    @cached_property
    def size(self) -> int:
        return sum(size_of(runs.shared) + size_of(runs.own) for runs in self.runs)

    def heads(self) -> Self:
        """Returns just enough of the lists and actions to tell who had which request when."""
        wanted = (runs for runs in self.runs if runs.part in ("listed", "actions"))
        return type(self)(
            self.key, [heads for runs in wanted if len((heads := runs.heads()).shared)]
        )

    def divide(self, requests: Ints) -> tuple[Self, Self]:
        """A block with the listed rows and actions of these requests, and one with the rest."""
        chosen, rest = [], []
        for runs in self.runs:
            if runs.part in ("listed", "actions"):
                some, runs = runs.divide(requests)
                chosen.append(some)
            rest.append(runs)
        first, second = ([runs for runs in part if len(runs.shared)] for part in (chosen, rest))
        return type(self)(self.key, first), type(self)(self.key, second)

    def encode(self) -> bytes:
        """As compressed Arrow, to be spilled or shuffled."""
        encoded = [(runs.part, _encode(runs.shared), _encode(runs.own)) for runs in self.runs]
        return pickle.dumps((self.key, encoded))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        key, encoded = pickle.loads(data)
        return cls(key, [_Runs(part, *map(pl.read_ipc_stream, pair)) for part, *pair in encoded])


def deal(
    blocks: Iterable[ShuffleBlock], key: Key, buckets: int
) -> Iterator[tuple[int, ShuffleBlock]]:
    """Shares of the blocks, each with its bucket. Blocks that are too small are merged first."""
    keyed = (
        block if block.key == key else ShuffleBlock.of(unpack([block]), key) for block in blocks
    )
    enough = min(buckets * _SHARE_BYTES, _MOST_MERGED_BYTES)
    for group in _gathered(keyed, lambda block: block.size, enough):
        merged = group[0].runs if len(group) == 1 else map(_Runs.in_order, _joined(group))
        shares: dict[int, list[_Runs]] = defaultdict(list)
        for bucket, share in (share for runs in merged for share in runs.split(buckets)):
            shares[bucket].append(share)
        yield from ((bucket, ShuffleBlock(key, runs)) for bucket, runs in shares.items())


def unpack(blocks: Iterable[ShuffleBlock]) -> Rows:
    """The rows of all these blocks, in no set order."""
    frames: dict[str, list[pl.DataFrame]] = defaultdict(list)
    for runs in _joined(blocks):
        frames[runs.part].append(runs.expand())
    return Rows(**{part: stack(of_part).rechunk() for part, of_part in frames.items()})


def unpack_in_pieces(blocks: Iterable[ShuffleBlock]) -> Iterator[Rows]:
    """The same, in one piece unless there are more rows than a bucket should have."""
    return map(unpack, _gathered(blocks, len, _PIECE_ROWS))


def _gathered(
    blocks: Iterable[ShuffleBlock], measure: Callable[[ShuffleBlock], int], enough: int
) -> Iterator[list[ShuffleBlock]]:
    group, size = [], 0
    for block in blocks:
        if (own := measure(block)) >= enough:
            yield [block]
            continue
        group.append(block)
        size += own
        if size >= enough:
            yield group
            group, size = [], 0
    if group:
        yield group


def _joined(blocks: Iterable[ShuffleBlock]) -> Iterator[_Runs]:
    """The runs that have the same columns, end to end."""
    alike: dict[tuple[str, ...], list[_Runs]] = defaultdict(list)
    for runs in (runs for block in blocks for runs in block.runs):
        alike[runs.part, *runs.shared.columns, *runs.own.columns].append(runs)
    for (part, *_), same in alike.items():
        shared = pl.concat([runs.shared for runs in same], rechunk=True)
        yield _Runs(part, shared, pl.concat([runs.own for runs in same], rechunk=True))


def _repeats(column: pl.Series, continues: pl.Series) -> bool:
    """Whether it changes only where a run starts. Floats can differ and be equal, as 0 and -0."""
    if column.dtype.is_float() or column.dtype == pl.List(pl.Float32):
        return False
    return not any(
        (values.slice(1).ne_missing(values.head(-1)) & continues.head(len(values) - 1)).any()
        for values in (column.head(1000), column)
    )


def _encode(frame: pl.DataFrame) -> bytes:
    frame.write_ipc_stream(buffer := io.BytesIO(), compression="lz4")
    return buffer.getvalue()
