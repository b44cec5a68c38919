"""One writer at a time changes a lake. Readers never wait."""

import fcntl
import json
import logging
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePosixPath

from ctxunits.pipelines.lake.files import Lake
from ctxunits.schemas.errors import CtxunitsError

LEASE_SECONDS = 60.0
"""On an object store: how long a writer may be silent before it is taken for dead."""

Confirm = Callable[[], None]
"""Raises unless the lock is still held. Call it just before a write that others can see."""

_LEASES = "locks"
_log = logging.getLogger(__name__)


def lock(lake: Lake) -> AbstractContextManager[Confirm]:
    """Waits for the lake's lock. A writer that is killed loses it."""
    return _file_lock(lake) if lake.is_local else _lease(lake)


@contextmanager
def _file_lock(lake: Lake) -> Iterator[Confirm]:
    path = Path(lake.locate(".lock")[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _log.info("waiting for another writer of %s", lake.url(""))
            fcntl.flock(file, fcntl.LOCK_EX)
        yield lambda: None


@contextmanager
def _lease(lake: Lake) -> Iterator[Confirm]:
    """Leases are numbered, and the highest holds. A conditional put gives each number one owner."""
    path = _take_lease(lake)
    done = threading.Event()

    def renew() -> None:
        while not done.wait(LEASE_SECONDS / 6):
            try:
                lake.store.write(path, _heartbeat())
            except CtxunitsError as error:
                _log.warning("%s: not renewed: %s", lake.url(path), error)

    def confirm() -> None:
        if max(lake.find(_LEASES), default=None) != path:
            raise CtxunitsError(f"{lake.url(path)}: another writer took over the lake; run again")

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield confirm
    finally:
        done.set()
        renewer.join()
        # The lease stays, empty, so that its number is never given out again.
        lake.store.write(path, b"")


def _take_lease(lake: Lake) -> str:
    seen, since = None, time.monotonic()
    while True:
        leases = sorted(lake.find(_LEASES))
        if (beat := lake.read(leases[-1]) if leases else b"") is None:
            continue
        if beat and seen is None:
            _log.info("waiting for another writer of %s: %s", lake.url(""), beat.decode())
        if beat != seen:
            seen, since = beat, time.monotonic()
        # Silence is timed on this machine's clock, so clocks need not agree.
        if beat and time.monotonic() - since < LEASE_SECONDS:
            time.sleep(LEASE_SECONDS / 30)
            continue
        number = int(PurePosixPath(leases[-1]).name) + 1 if leases else 0
        path = f"{_LEASES}/{number:012}"
        filesystem, name = lake.locate(path)
        try:
            filesystem.pipe_file(name, _heartbeat(), mode="create")
        except FileExistsError:
            continue
        if max(lake.find(_LEASES)) == path:
            lake.remove(leases)
            return path


def _heartbeat() -> bytes:
    return json.dumps({"host": socket.gethostname(), "beat": uuid.uuid4().hex}).encode()
