"""Rows as they wait in memory, on the disk or in a shuffle: in order of a key, and with no repeats.

The rows of a list stand together in a log, and repeat its user, request, time and context. Held
once, those leave about a third of the bytes, and only one row of each list needs sorting.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.grouping import ints, offsets_of, ranges, run_starts
from ctxunits.pipelines.stages.rows import Key, Rows, bucket_of, keys_of, size_of, stack

_KEY, _LENGTH = "run key", "run length"


@dataclass(frozen=True)
class _Runs:
    """Runs of rows with one key and time. `shared` has a row for each, and `own` has the rest."""

    shared: pl.DataFrame
    own: pl.DataFrame

    @classmethod
    def of(cls, rows: pl.DataFrame, key: Key) -> Self:
        keys = keys_of(rows, key)
        is_start = run_starts(keys, ints(rows["time"]))
        starts, continues = np.flatnonzero(is_start), pl.Series(~is_start[1:])
        order = np.argsort(keys[starts])
        starts, lengths = starts[order], np.diff(starts, append=len(rows))[order]
        shared = [column for column in rows if _repeats(column, continues)]
        own = rows.drop(column.name for column in shared)
        added = [pl.Series(_KEY, keys[starts]), pl.Series(_LENGTH, lengths)]
        return cls(
            pl.DataFrame(shared)[starts].hstack(added),
            own[ranges(starts, lengths)] if own.width else own.clear(),
        )

    def split(self, buckets: int) -> dict[int, Self]:
        offsets = offsets_of(bucket_of(ints(self.shared[_KEY]), buckets), buckets)
        row_offsets = np.append(0, ints(self.shared[_LENGTH]).cumsum())[offsets]
        bounds = zip(pairwise(offsets.tolist()), pairwise(row_offsets.tolist()), strict=True)
        return {
            bucket: type(self)(self.shared[start:stop], self.own[slice(*rows)])
            for bucket, ((start, stop), rows) in enumerate(bounds)
            if start < stop
        }


@dataclass(frozen=True)
class Parcel:
    key: Key
    parts: dict[str, _Runs]

    @classmethod
    def of(cls, rows: Rows, key: Key = "user") -> Self:
        return cls(key, {name: _Runs.of(f, key) for name, f in rows.parts.items() if len(f)})

    @property
    def size(self) -> int:
        return sum(size_of(runs.shared) + size_of(runs.own) for runs in self.parts.values())

    def split(self, key: Key, buckets: int) -> dict[int, Self]:
        """The share of each bucket that has one. By the parcel's own key, nothing is copied."""
        parcel = self if key == self.key else self.of(unpack([self]), key)
        shares: dict[int, dict[str, _Runs]] = defaultdict(dict)
        for name, runs in parcel.parts.items():
            for bucket, share in runs.split(buckets).items():
                shares[bucket][name] = share
        return {bucket: type(self)(key, parts) for bucket, parts in shares.items()}

    def encode(self) -> bytes:
        """As compressed Arrow, to be spilled or shuffled."""
        parts = {name: (_encode(r.shared), _encode(r.own)) for name, r in self.parts.items()}
        return pickle.dumps((self.key, parts))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        key, parts = pickle.loads(data)
        return cls(key, {name: _Runs(*map(pl.read_ipc_stream, of)) for name, of in parts.items()})


def unpack(parcels: Iterable[Parcel]) -> Rows:
    """The rows of all these parcels, in no set order."""
    alike: dict[str, dict[tuple[str, ...], list[_Runs]]] = defaultdict(lambda: defaultdict(list))
    for parcel in parcels:
        for name, runs in parcel.parts.items():
            alike[name][(*runs.shared.columns, _KEY, *runs.own.columns)].append(runs)
    frames = {name: stack(list(map(_expand, of.values()))) for name, of in alike.items()}
    return Rows(**{name: frame.rechunk() for name, frame in frames.items()})


def _expand(runs: Sequence[_Runs]) -> pl.DataFrame:
    shared = pl.concat([one.shared for one in runs], rechunk=True)
    rows = np.repeat(np.arange(len(shared), dtype=np.uint32), ints(shared[_LENGTH]))
    own = pl.concat([one.own for one in runs], rechunk=True)
    return shared.drop(_KEY, _LENGTH)[rows].hstack(own.get_columns())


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
