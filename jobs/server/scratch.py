"""A server's temporary folder, for its copy of a bundle and for what its workers unpack."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX, _LOCK, _FILES = "ctxunits-serve-", "lock", "files"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Gives an empty folder, and removes those that killed servers have left.

    A server holds its folder's lock for as long as it lives, and takes it before it makes `_FILES`.
    """
    for files in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_FILES}"):
        folder = files.parent
        with suppress(OSError):  # It is locked, or another server has just removed it.
            if folder.lstat().st_uid == os.getuid():
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as own, FileLock(Path(own, _LOCK)):
        Path(own, _FILES).mkdir()
        yield Path(own, _FILES)
