"""The embedded store: one SQLite file, which the processes of one host share."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from ctxunits.pipelines.history_store.key_values import STAMP_BYTES, Change
from ctxunits.schemas.errors import StoreError

_BUSY_SECONDS = 30
_SETUP = """
    PRAGMA page_size = 16384;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA secure_delete = ON;
    PRAGMA journal_size_limit = 67108864;
    CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, rank INTEGER, stamp BLOB, value BLOB);
    CREATE INDEX IF NOT EXISTS ranks ON entries (rank, key);
"""


class SqliteStore:
    """`KeyValues` in a file, for one thread at a time. What it overwrites or removes is zeroed."""

    def __init__(self, file: Path) -> None:
        self.name = str(file)
        with self._asking():
            file.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                file, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            # SQLite does not wait for another process that is making a new file a WAL one.
            with FileLock(f"{file}.opening"):
                self._db.executescript(_SETUP)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._asking():
            return [self._column("value", key) for key in keys]

    def swap(self, changes: Sequence[Change]) -> list[bool]:
        with self._asking(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            return list(map(self._change, changes))

    def keys(self, least: int, most: int) -> list[str]:
        with self._asking():
            found = self._db.execute(
                "SELECT key FROM entries WHERE rank BETWEEN ? AND ?", (least, most)
            )
            return [key for (key,) in found]

    @contextmanager
    def loading(self) -> Iterator[Callable[[], None]]:
        with FileLock(f"{self.name}.loading"):
            yield lambda: None

    def purge(self) -> None:
        with self._asking():
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._db.close()

    def _column(self, name: str, key: str) -> bytes | None:
        found = self._db.execute(f"SELECT {name} FROM entries WHERE key = ?", (key,)).fetchall()
        return found[0][0] if found else None

    def _change(self, change: Change) -> bool:
        key, stamp, value, rank = change
        if stamp is not None and stamp != (self._column("stamp", key) or b""):
            return False
        if value is None:
            self._db.execute("DELETE FROM entries WHERE key = ?", (key,))
        else:
            row = key, rank, value[:STAMP_BYTES], value
            self._db.execute("REPLACE INTO entries VALUES (?, ?, ?, ?)", row)
        return True

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"{self.name}: the history store failed: {error}") from error
