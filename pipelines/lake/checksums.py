"""Checksums inside a Parquet file, so that any part of it can be read and checked alone.

They stand between the data and the footer, where other readers do not look:

    data | a checksum for each chunk of the data | its size | a checksum of the rest | footer
"""

import io
from collections.abc import Callable

import numpy as np
from xxhash import xxh3_64_intdigest as digest

_CHUNK = 2**18
_TAIL = 2**15
"""Read at once, which takes in most footers."""


class BadChecksum(Exception):
    """The bytes are not those that were written."""


def with_checksums(parquet: bytes) -> bytes:
    """Returns the file with its checksums put in."""
    whole = memoryview(parquet)
    size = len(whole) - _footer_size(whole)
    data, footer = whole[:size], bytes(whole[size:])
    sums = [digest(data[start : start + _CHUNK]) for start in range(0, size, _CHUNK)]
    table = np.array([*sums, size], "<u8").tobytes()
    return b"".join([data, table, digest(table + footer).to_bytes(8, "little"), footer])


class CheckedFile(io.RawIOBase):
    """A file that fetches the chunks that are read, and gives only what has passed."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._bytes, self._fetch = np.empty(size, np.uint8).data, fetch
        self._fetched_from, self._place = size, 0
        self._fetch_tail(size - _TAIL if size > _CHUNK else 0)
        footer = self._fetch_tail(size - _footer_size(self._bytes) - 16) + 16
        data = int.from_bytes(self._bytes[footer - 16 : footer - 8], "little")
        self._fetch_tail(data)
        table, stored = bytes(self._bytes[data : footer - 8]), self._bytes[footer - 8 : footer]
        if digest(table + self._bytes[footer:]) != int.from_bytes(stored, "little"):
            raise BadChecksum("its footer fails its checksum")
        self._data_size, self._sums = data, np.frombuffer(table, "<u8")[:-1].tolist()
        self.footer = bytes(self._bytes[footer:])
        self._unchecked = set(range(len(self._sums)))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, len(self._bytes))[whence]
        return self._place

    def read(self, size: int | None = -1) -> bytes:
        start, end = self._place, len(self._bytes)
        self._place = end if size is None or size < 0 else min(start + size, end)
        if self._unchecked.intersection(_chunks(start, self._place)):
            self._check(start, self._place)
        return bytes(self._bytes[start : self._place])

    def _check(self, start: int, stop: int) -> None:
        chunks = sorted(self._unchecked.intersection(_chunks(start, stop)))
        self._load(chunks[0] * _CHUNK, min((chunks[-1] + 1) * _CHUNK, self._fetched_from))
        for chunk in chunks:
            first = chunk * _CHUNK
            data = self._bytes[first : min(first + _CHUNK, self._data_size)]
            if digest(data) != self._sums[chunk]:
                raise BadChecksum(f"the bytes from {first:,} fail their checksum")
        self._unchecked.difference_update(chunks)

    def _fetch_tail(self, start: int) -> int:
        start = max(start, 0)
        self._load(start, self._fetched_from)
        self._fetched_from = min(start, self._fetched_from)
        return start

    def _load(self, start: int, stop: int) -> None:
        if start < stop:
            self._bytes[start:stop] = self._fetch(start, stop)


def _chunks(start: int, stop: int) -> range:
    return range(start // _CHUNK, -(-stop // _CHUNK))


def _footer_size(parquet: memoryview) -> int:
    return int.from_bytes(parquet[-8:-4], "little") + 8
