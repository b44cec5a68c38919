"""Reads parts of remote files, and fetches each byte once however often a process reads it.

A build looks at a log before it reads it, and many buckets read the same table. So what has been
fetched waits in a temporary file, which has no name and so cannot outlive the process.
"""

import io
import os
import tempfile
import threading
import weakref
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter

from ctxunits.pipelines.shards.filesystem import Filesystem
from ctxunits.schemas.errors import InputError, StoreError

Range = tuple[int, int]

_KEPT_BYTES = 2**29
"""Past this, a new temporary file is begun. The old one goes when its last reader has moved on."""
_REQUEST_BYTES = 2**23
_AT_ONCE = 8
_LONGEST_GAP = 2**19
"""Fetching this many bytes that nobody wants takes about as long as another request."""
_SPARE = 0.2
"""The most that such gaps may add to the bytes that are wanted."""


class _Fetched:
    """The ranges that are kept of one version of a file, each with its place in the cache."""

    def __init__(self) -> None:
        self.places: dict[Range, int] = {}
        self.fetching = threading.Lock()
        self._sorted: list[Range] = []
        """No two overlap, so their stops are in order as well."""
        self._sorting = threading.Lock()

    def add(self, kept: Range, place: int) -> None:
        with self._sorting:
            self.places[kept] = place
            insort(self._sorted, kept)

    def overlapping(self, start: int, stop: int) -> list[Range]:
        with self._sorting:
            first = bisect_right(self._sorted, start, key=itemgetter(1))
            return self._sorted[first : bisect_left(self._sorted, stop, key=itemgetter(0))]

    def lacking(self, start: int, stop: int) -> list[Range]:
        ends = [start, *(end for kept in self.overlapping(start, stop) for end in kept), stop]
        return [gap for gap in zip(ends[::2], ends[1::2], strict=True) if gap[0] < gap[1]]


class _Cache:
    def __init__(self) -> None:
        try:
            self.descriptor, name = tempfile.mkstemp(prefix="ctxunits-")
        except OSError as error:
            raise _no_room(error) from error
        os.unlink(name)  # noqa: PTH108
        weakref.finalize(self, os.close, self.descriptor)
        self.files = defaultdict[object, _Fetched](_Fetched)
        self.size, self.process, self._growing = 0, os.getpid(), threading.Lock()

    def keep(self, data: bytes) -> int:
        with self._growing:
            place, self.size = self.size, self.size + len(data)
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(self.descriptor, memoryview(data)[written:], place + written)
        except OSError as error:
            raise _no_room(error) from error
        return place


_newest: list[_Cache] = []
_choosing = threading.Lock()


def _cached(key: object) -> tuple[_Cache, _Fetched]:
    with _choosing:
        if not _newest or _newest[0].size > _KEPT_BYTES or _newest[0].process != os.getpid():
            _newest[:] = [_Cache()]
        return _newest[0], _newest[0].files[key]


def _no_room(error: OSError) -> StoreError:
    return StoreError(f"fetched bytes cannot be kept: {error}; set TMPDIR to a folder with room")


class RemoteFile(io.RawIOBase):
    """A file that fetches just what is read or, if it is read `in_order`, more and more ahead."""

    def __init__(self, filesystem: Filesystem, name: str, *, in_order: bool = False) -> None:
        self._filesystem, self._name, self._in_order = filesystem, name, in_order
        entry = filesystem.entry(name)
        self.size, self._version, self._place = entry.size, entry.version, 0
        self._key = (filesystem.url_of(name), entry.size, entry.version or object())
        self._cache, self._fetched = _cached(self._key)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self.size)[whence]
        return self._place

    def read(self, size: int | None = -1) -> bytes:
        start = min(self._place, self.size)
        self._place = self.size if size is None or size < 0 else min(start + size, self.size)
        return self.read_range(start, self._place)

    def read_range(self, start: int, stop: int) -> bytes:
        if self._fetched.lacking(start, stop):
            ahead = min(start, _AT_ONCE * _REQUEST_BYTES) if self._in_order else 0
            self.fetch([(start, max(stop, start + ahead))])
        parts = []
        for kept in self._fetched.overlapping(start, stop):
            first, last = max(start, kept[0]), min(stop, kept[1])
            place = self._fetched.places[kept] + first - kept[0]
            parts.append(os.pread(self._cache.descriptor, last - first, place))
        return b"".join(parts)

    def fetch(self, ranges: Iterable[Range]) -> None:
        """Fetches ranges that will be read, several at once, and near ones in one request."""
        ranges = _joined([(start, min(stop, self.size)) for start, stop in ranges])
        if not any(self._fetched.lacking(*wanted) for wanted in ranges):
            return
        self._cache, self._fetched = _cached(self._key)
        with self._fetched.fetching, ThreadPoolExecutor(_AT_ONCE) as pool:
            requests = [
                (first, min(first + _REQUEST_BYTES, stop))
                for wanted in ranges
                for start, stop in self._fetched.lacking(*wanted)
                for first in range(start, stop, _REQUEST_BYTES)
            ]
            list(pool.map(self._request, requests))

    def _request(self, wanted: Range) -> None:
        data = self._filesystem.read(self._name, *wanted)
        if len(data) != wanted[1] - wanted[0]:
            raise self._changed()
        self._fetched.add(wanted, self._cache.keep(data))

    def require_unchanged(self) -> None:
        """Raises if the file was replaced since it was opened, so that it was read as a blend."""
        now = self._filesystem.entry(self._name)
        if (now.size, now.version) != (self.size, self._version):
            raise self._changed()

    def _changed(self) -> InputError:
        self._cache.files.pop(self._key, None)
        return InputError(f"{self._filesystem.url_of(self._name)}: it changed while it was read")


def _joined(ranges: list[Range]) -> list[Range]:
    """Returns the ranges in order, with the shortest gaps between them filled."""
    ranges = sorted(ranges)
    spare = _SPARE * sum(stop - start for start, stop in ranges)
    gaps = sorted((ranges[at][0] - ranges[at - 1][1], at) for at in range(1, len(ranges)))
    filled = {at for gap, at in gaps if gap <= _LONGEST_GAP and (spare := spare - gap) >= 0}
    joined: list[Range] = []
    for at, (start, stop) in enumerate(ranges):
        if at in filled:
            start, before = joined.pop()
            stop = max(stop, before)
        joined.append((start, stop))
    return joined
