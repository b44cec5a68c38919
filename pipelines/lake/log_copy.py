"""A local copy of a remote table's log, on which delta-rs works.

delta-rs has clients of its own, which find other credentials than fsspec's do and know fewer
stores. With the copy, every byte of a lake goes through one client.
"""

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from deltalake.exceptions import CommitFailedError

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.names import DATA, DELTA_LOG, LOG, UNITS

_COMMIT = re.compile(rf"{LOG}/\d{{20}}\.json")
_CHECKPOINT = ".checkpoint.parquet"
_LOG_RETENTION = timedelta(days=30)
"""Delta's own default."""


class LogCopy:
    def __init__(self, lake: Lake) -> None:
        self._lake, self._root = lake, Path(tempfile.mkdtemp(prefix="ctxunits-"))
        weakref.finalize(self, _remove, self._root, os.getpid())
        self.table = str(self._root / UNITS)
        (self._root / LOG).mkdir(parents=True)
        self._stored: set[str] = set()

    def fetch(self) -> None:
        """Copies the newest checkpoint, and the commits from there on."""
        paths = _numbered(self._lake.find(LOG))
        start = _newest_checkpoint(paths)
        wanted = (path for path in paths if path >= start)
        for path, data in self._lake.read_each(wanted, self._lake.store.read).items():
            (self._root / path).write_bytes(data)
            self._stored.add(path)

    def store(self) -> None:
        """Writes what delta-rs has added to the lake. A commit never replaces another."""
        paths = _numbered(f"{LOG}/{file.name}" for file in (self._root / LOG).iterdir())
        new = [path for path in paths if path not in self._stored]
        for path in filter(_COMMIT.fullmatch, new):
            if not self._lake.create(path, (self._root / path).read_bytes()):
                raise CommitFailedError(f"{path} exists")
        if checkpoints := [path for path in new if path.endswith(_CHECKPOINT)]:
            for path in (checkpoints[-1], f"{LOG}/_last_checkpoint"):
                self._lake.store.write(path, (self._root / path).read_bytes())
            self._expire()
        self._stored.update(new)

    def _expire(self) -> None:
        """Removes the part of the log that an old checkpoint sums up."""
        files, cutoff = self._lake.find(LOG), datetime.now(UTC) - _LOG_RETENTION
        start = _newest_checkpoint(path for path in files if files[path].written < cutoff)
        self._lake.remove(path for path in _numbered(files) if path < start)

    def imitate_data_files(self) -> None:
        """Makes an empty file of the same age for each data file, which is all `vacuum` needs."""
        for path, entry in self._lake.find(UNITS).items():
            if DATA.fullmatch(path):
                (file := self._root / path).parent.mkdir(exist_ok=True)
                file.touch()
                os.utime(file, (entry.written.timestamp(), entry.written.timestamp()))


def _numbered(paths: Iterable[str]) -> list[str]:
    return sorted(p for p in paths if DELTA_LOG.fullmatch(p) and not p.endswith("_last_checkpoint"))


def _newest_checkpoint(paths: Iterable[str]) -> str:
    """Returns its path up to the version, which sorts before every file of that version."""
    return max((p.removesuffix(_CHECKPOINT) for p in paths if p.endswith(_CHECKPOINT)), default="")


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker inherits the copy, and must leave it.
        shutil.rmtree(folder, ignore_errors=True)
