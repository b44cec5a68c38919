"""What a history store asks of its database, and how an address names one."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

import xxhash

from ctxunits.schemas.errors import ConfigError

STAMP_BYTES = 8
"""A value begins with a stamp of this length, which changes whenever the value does."""


class Change(NamedTuple):
    key: str
    stamp: bytes | None
    """That of the value which it replaces: empty if there must be none, and None for any."""
    value: bytes | None
    """None removes the key."""
    rank: int | None = None
    """The number by which `keys` finds it, if it should."""


class KeyValues(Protocol):
    """Values by key. A failure of the database raises `StoreError`, which holds no secret."""

    name: str
    """The store, for messages."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def swap(self, changes: Sequence[Change]) -> list[bool]:
        """Makes those changes whose stamps still hold, all at once and durably, and says which."""

    def keys(self, least: int, most: int) -> list[str]:
        """Returns the keys whose rank lies within these bounds."""

    def loading(self) -> AbstractContextManager[Callable[[], None]]:
        """Waits for other loaders. It gives a check that raises if the lock has been lost."""

    def purge(self) -> None:
        """Removes what it can of earlier values from the disk."""

    def close(self) -> None: ...


def default_store(lake: str) -> str:
    """Returns the embedded store's file: in a local lake, and else in the user's home."""
    if "://" not in lake.removeprefix("file://"):
        return os.fspath(Path(lake.removeprefix("file://"), "serving", "history.sqlite"))
    name = xxhash.xxh3_64_hexdigest(lake.rstrip("/").encode())
    return os.fspath(Path.home() / ".ctxunits" / name / "history.sqlite")


def open_store(address: str) -> KeyValues:
    """Opens a Redis or Valkey by its URL, or else an SQLite file, which is made if need be."""
    scheme, is_url, rest = address.partition("://")
    if not is_url and not re.fullmatch(r"[^/]+:\d+(/\d*)?", address):
        from ctxunits.pipelines.history_store.sqlite_store import SqliteStore

        return SqliteStore(Path(address))
    if not is_url or scheme.lower() not in ("redis", "rediss"):
        raise ConfigError("store: name a file, or a URL that begins with redis:// or rediss://")
    try:
        from ctxunits.pipelines.history_store.redis_store import RedisStore
    except ModuleNotFoundError:
        raise ConfigError("store: Redis needs `pip install 'ctxunits[serve]'`") from None
    return RedisStore(f"{scheme.lower()}://{rest}")
