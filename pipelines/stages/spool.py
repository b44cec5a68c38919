"""Rows that a stage goes through more than once, and that wait on the disk if they are a flood."""

import io
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from itertools import islice
from typing import IO

import polars as pl

from ctxunits.pipelines.stages.grouping import Mask, hashes, mix
from ctxunits.pipelines.stages.rows import Rows, bucket_of, stack

_FRAME_ROWS = 2**19
"""A stage holds a few frames of a flood at once, and works on each in several times its size."""


class Spool:
    """Frames of like rows. It gives at least one, and with no file it gives them all as one."""

    def __init__(self, empty: pl.DataFrame, file: IO[bytes] | None = None) -> None:
        self._empty, self._file = empty, file
        self._held: list[pl.DataFrame] = []
        self._written: list[tuple[int, int]] = []
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    @property
    def is_whole(self) -> bool:
        """Whether all its rows come in one frame."""
        return self._file is None or self._rows <= _FRAME_ROWS

    def add(self, *frames: pl.DataFrame) -> None:
        self._rows += sum(map(len, frames))
        if self._file is None:
            self._held += frames
            return
        for part in (part for frame in frames for part in frame.iter_slices(_FRAME_ROWS)):
            part.write_ipc_stream(data := io.BytesIO(), compression="lz4")
            self._written.append((self._file.seek(0, io.SEEK_END), data.tell()))
            self._file.write(data.getbuffer())

    def like(self, frames: Iterable[pl.DataFrame] = ()) -> "Spool":
        """Returns a new spool in the same place, with these frames, which may have any columns."""
        spool = Spool(self._empty, self._file)
        for frame in frames:
            spool._empty = frame.clear()
            spool.add(frame)
        return spool

    def __iter__(self) -> Iterator[pl.DataFrame]:
        if self._file is None or not self._written:
            yield stack([*self._held, self._empty])
            return
        group, rows = list[pl.DataFrame](), 0
        for place, length in self._written:
            self._file.seek(place)
            frame = pl.read_ipc_stream(self._file.read(length))
            if rows + len(frame) > _FRAME_ROWS:
                yield stack(group).rechunk()
                group, rows = [], 0
            group.append(frame)
            rows += len(frame)
        yield stack(group).rechunk()

    def narrowed(self, matters: Callable[[pl.DataFrame], Mask]) -> pl.DataFrame:
        """Returns at least the rows that matter, dropping others before each further frame."""
        return reduce(lambda kept, frame: stack([kept.filter(matters(kept)), frame]), self)


@contextmanager
def spooled(pieces: Iterable[Rows]) -> Iterator[dict[str, Spool]]:
    """Gives a spool of each part of a bucket's rows. Only a flood comes in several pieces."""
    pieces = iter(pieces)
    waiting = list(islice(pieces, 2))
    with tempfile.TemporaryFile(prefix="ctxunits-") if waiting[1:] else nullcontext() as file:
        spools = {part: Spool(empty, file) for part, empty in Rows().parts.items()}
        while waiting:
            for part, spool in spools.items():
                spool.add(waiting[0].parts[part])
            del waiting[0]
            waiting = waiting or list(islice(pieces, 1))
        yield spools


def unspooled(spools: Mapping[str, Spool]) -> Iterator[Rows]:
    """Returns the rows of a spool for each part, in one piece unless they are a flood."""
    if all(spool.is_whole for spool in spools.values()):
        return iter([Rows(**{part: next(iter(spool)) for part, spool in spools.items()})])
    return (Rows(**{part: frame}) for part, spool in spools.items() for frame in spool)


def partitions(keys: Sequence[str], *spools: Spool) -> Iterator[Sequence[Spool]]:
    """Deals the spools out alike, so that rows which agree in these columns come together.

    A partition is one frame, unless a single value of the keys floods it.
    """
    if all(spool.is_whole for spool in spools):
        yield spools
        return
    count = 1 + 5 * max(map(len, spools)) // (4 * _FRAME_ROWS)
    dealt = [[spool.like() for spool in spools] for _ in range(count)]
    for side, spool in enumerate(spools):
        for frame in spool:
            numbers = bucket_of(reduce(mix, (hashes(frame[key]) for key in keys)), count)
            numbered = frame.with_columns(partition=numbers)
            shares = numbered.partition_by("partition", as_dict=True, include_key=False)
            for (number,), share in shares.items():
                dealt[number][side].add(share)
    yield from dealt
