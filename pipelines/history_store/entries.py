"""What a key of the store holds, and how it is changed when several processes write.

A value is the XXH3-64 of the rest, the length of a JSON header, that header, and the sections that
it lists. Each of those begins at a multiple of 8, so an array is read where it lies.

| Key      | Is of                                           |
| -------- | ----------------------------------------------- |
| `u:HASH` | A user or a device, by the hash of its id       |
| `r:HASH` | A request id                                    |
| `items`  | The rows of item tables that the lake lacks     |
| `state`  | How far the store is loaded                     |
| `head`   | Nothing. It changes whenever the last two do    |
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from ctxunits.pipelines.history_store.key_values import STAMP_BYTES, Change, KeyValues
from ctxunits.pipelines.online.history_arrays import HistoryArrays
from ctxunits.pipelines.shards.hashing import SEED
from ctxunits.pipelines.stages.links import NO_LINKS
from ctxunits.schemas.errors import StoreError

FORMAT_VERSION = 1
HEAD, STATE, ITEMS = "head", "state", "items"
WAITING = 2**52
"""The rank of an entry that has or needs rows which the lake lacks. Redis holds it exactly."""
AT_ONCE = 64
"""How many entries are read or written together."""

Element = TypeVar("Element")

_UNITS, _LINKS, _NEW_LINKS, _ENCODED, _ROWS = "units", "links", "new links", "encoded", "rows/"
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
_ON_THIS_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


def user_key(user: str | int) -> str:
    """Returns the key of a user or a device, from its id or from that id's hash."""
    return f"u:{(_hash(user) if isinstance(user, str) else user) % 2**64:016x}"


def request_key(request_id: str) -> str:
    return f"r:{_hash(request_id):016x}"


def hash_in(key: str) -> int:
    return int.from_bytes(bytes.fromhex(key[2:]), signed=True)


def _hash(text: str) -> int:
    return xxhash.xxh64_intdigest(text.encode(), int(SEED))


class Encoding(NamedTuple):
    """What an encoded history was made from. It serves only while all of that still holds."""

    features: list[str]
    """A fingerprint of each feature and action in it."""
    lake: str | None = None
    """The lake's version, if rows were folded in. Its tables gave them their features."""
    items: int = 0
    """The number of the last call that had brought rows of item tables."""
    newest: int = 0
    """The time of the newest row."""


@dataclass(frozen=True)
class Entry:
    """The value of one key. Its sections are parsed only when they are asked for."""

    user_id: str | None = None
    is_forgotten: bool = False
    newest: int = 0
    """The time of its newest unit or link from the lake, or 0 if none is in the look-back."""
    linked: Mapping[str, int] = field(default_factory=dict)
    """The keys of the devices and requests whose rows bear on it, and when each last did."""
    owners: Mapping[str, int] = field(default_factory=dict)
    """Of a request: the keys of those who made it, and when."""
    encoding: Encoding | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)
    sections: Mapping[str, bytes | memoryview] = field(default_factory=dict)
    stamp: bytes = b""
    """That of the stored value from which it comes. Empty if there was none."""

    @property
    def units(self) -> pa.Table | None:
        """Its rows of the units table, as far as a history can need them."""
        return _table(self.sections[_UNITS]) if _UNITS in self.sections else None

    @property
    def lake_links(self) -> pl.DataFrame:
        return self._frame(_LINKS)

    @property
    def new_links(self) -> pl.DataFrame:
        return self._frame(_NEW_LINKS)

    @property
    def links(self) -> pl.DataFrame:
        """A device's links, from the lake and from events."""
        return pl.concat([self.lake_links, self.new_links]) if self.has_links else NO_LINKS

    @property
    def has_links(self) -> bool:
        return _LINKS in self.sections or _NEW_LINKS in self.sections

    @property
    def sources(self) -> list[str]:
        """The sources of which it has rows."""
        return [name.removeprefix(_ROWS) for name in self.sections if name.startswith(_ROWS)]

    @property
    def is_waiting(self) -> bool:
        """Whether events bear on it that the lake has yet to catch up with."""
        return bool(self.linked or self.sources or _NEW_LINKS in self.sections)

    def rows(self, source: str) -> pl.DataFrame:
        return self._frame(_ROWS + source)

    def history(self) -> HistoryArrays:
        """Returns the encoded history, which it has if it has an `encoding`."""
        header, sections = _unpack(memoryview(self.sections[_ENCODED]))
        return HistoryArrays.from_arrays(
            {
                name: np.frombuffer(data, kind).reshape(shape)
                for (name, data), (kind, shape) in zip(
                    sections.items(), header["types"], strict=True
                )
            }
        )

    def with_units(self, units: pa.Table | None) -> Self:
        return self._with({_UNITS: _table_bytes(units, _COMPRESSED) if units else None})

    def with_links(self, lake: pl.DataFrame, new: pl.DataFrame) -> Self:
        return self._with({_LINKS: _frame_bytes(lake), _NEW_LINKS: _frame_bytes(new)})

    def with_rows(self, rows: Mapping[str, pl.DataFrame]) -> Self:
        """Returns the entry with these rows in place of those that it has of their sources."""
        return self._with({_ROWS + name: _frame_bytes(frame) for name, frame in rows.items()})

    def with_history(self, history: HistoryArrays, encoding: Encoding) -> Self:
        arrays = history.arrays()
        types = [(array.dtype.str, array.shape) for array in arrays.values()]
        packed = _pack({"types": types}, {name: a.tobytes() for name, a in arrays.items()})
        return replace(self._with({_ENCODED: packed}), encoding=encoding)

    def outdated(self) -> Self:
        """Returns the entry without its encoded history, which the next fold makes again."""
        return self._with({})

    def change(self, key: str) -> Change:
        """Returns what writes the entry under this key, unless another has been written since."""
        names = ("user_id", "is_forgotten", "newest", "linked", "owners", "encoding", "notes")
        header = {name: getattr(self, name) for name in names if getattr(self, name)}
        if not self.sections and not header.keys() - {"user_id"}:
            return Change(key, self.stamp, None)
        # Each write has a stamp of its own, so a fold notices even one that changed nothing.
        header |= {"format_version": FORMAT_VERSION, "write": os.urandom(8).hex()}
        packed = _pack(header, self.sections)
        # A request ranks below 0, so that each kind's old entries are one range of ranks.
        rank = WAITING if self.is_waiting else -max(self.owners.values(), default=-self.newest)
        value = xxhash.xxh3_64_digest(packed) + packed
        return Change(key, self.stamp, value, rank if key.startswith(("u:", "r:")) else None)

    def _with(self, changes: Mapping[str, bytes | None]) -> Self:
        merged = {**self.sections, _ENCODED: None, **changes}
        sections = {name: data for name, data in merged.items() if data is not None}
        return replace(self, sections=sections, encoding=None)

    def _frame(self, name: str) -> pl.DataFrame:
        return pl.DataFrame(_table(self.sections[name])) if name in self.sections else NO_LINKS


class Entries:
    """The entries of a store."""

    def __init__(self, store: KeyValues) -> None:
        self.store = store

    def read(self, keys: Sequence[str]) -> list[Entry]:
        """Returns each key's entry, which is a blank one if the store has none."""
        return list(map(self._parse, keys, self.store.get(keys)))

    def one(self, key: str) -> Entry:
        return self.read([key])[0]

    def update(self, keys: Iterable[str], change: Callable[[str, Entry], Entry]) -> None:
        """Changes each key's entry, and does so again if another process changed it meanwhile.

        Nothing is written where `change` returns the very entry that it was given.
        """
        for some in batched(keys):
            self.update_together(some, lambda old: {k: change(k, one) for k, one in old.items()})

    def update_together(
        self, keys: Sequence[str], change: Callable[[dict[str, Entry]], dict[str, Entry]]
    ) -> None:
        while keys:
            old = dict(zip(keys, self.read(keys), strict=True))
            changes = [new.change(key) for key, new in change(old).items() if new is not old[key]]
            changes = [one for one in changes if one.value is not None or one.stamp]
            if any(one.key in (STATE, ITEMS) for one in changes):
                changes.append(Entry(notes={"changed": True}).change(HEAD)._replace(stamp=None))
            done = self.store.swap(changes) if changes else []
            keys = [one.key for one, is_done in zip(changes, done, strict=True) if not is_done]

    def _parse(self, key: str, value: bytes | None) -> Entry:
        if value is None:
            return Entry()
        stamp, packed = value[:STAMP_BYTES], memoryview(value)[STAMP_BYTES:]
        if xxhash.xxh3_64_digest(packed) != stamp:
            raise StoreError(
                f"{self.store.name}: the entry {key} is damaged; empty the store, and it is "
                "loaded again from the lake"
            )
        header, sections = _unpack(packed)
        if (version := header.pop("format_version")) > FORMAT_VERSION:
            raise StoreError(
                f"{self.store.name}: format version {version}, but this release reads up to "
                f"{FORMAT_VERSION}"
            )
        del header["write"]
        encoding = Encoding(*header.pop("encoding")) if "encoding" in header else None
        return Entry(**header, encoding=encoding, sections=sections, stamp=stamp)


def batched(elements: Iterable[Element], size: int = AT_ONCE) -> Iterator[list[Element]]:
    elements = iter(elements)
    return iter(lambda: list(islice(elements, size)), [])


def _pack(header: dict[str, Any], sections: Mapping[str, bytes | memoryview]) -> bytes:
    sizes = {name: len(data) for name, data in sections.items()}
    text = json.dumps(header | {"sections": sizes}, separators=(",", ":")).encode()
    parts = (len(text).to_bytes(8, "little"), text, *sections.values())
    return b"".join(piece for part in parts for piece in (part, bytes(-len(part) % 8)))


def _unpack(packed: memoryview) -> tuple[dict[str, Any], dict[str, memoryview]]:
    end = 8 + int.from_bytes(packed[:8], "little")
    header, sections = json.loads(bytes(packed[8:end])), {}
    for name, size in header.pop("sections").items():
        start = end + -end % 8
        sections[name] = packed[start : (end := start + size)]
    return header, sections


def _table(data: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(data), options=_ON_THIS_THREAD).read_all()


def _table_bytes(table: pa.Table, options: pa.ipc.IpcWriteOptions | None = None) -> bytes:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema, options=options) as out:
        out.write_table(table.combine_chunks())
    return bytes(sink.getvalue())


def _frame_bytes(frame: pl.DataFrame) -> bytes | None:
    return _table_bytes(frame.to_arrow()) if len(frame) else None
