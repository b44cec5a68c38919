"""One writer at a time changes a lake. Readers never wait."""

import fcntl
import json
import logging
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePosixPath

from ctxunits.pipelines.lake.files import Lake
from ctxunits.schemas.errors import ConfigError, CtxunitsError, StoreError

LEASE_SECONDS = 60.0
"""Off a local disk: how long a writer may be silent before it is taken for dead."""

Confirm = Callable[[], None]
"""Raises unless the lock is still held. Call it just before a write that others can see."""

_LEASES = "locks"
_log = logging.getLogger(__name__)


def lock(lake: Lake) -> AbstractContextManager[Confirm]:
    """Waits for the lake's lock. A writer that is killed loses it."""
    return _file_lock(lake) if lake.is_local else _lease(lake)


@contextmanager
def _file_lock(lake: Lake) -> Iterator[Confirm]:
    path = Path(lake.store.name_of(".lock"))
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
    # On HDFS a file is gone for a moment as it is replaced, which its owner must not see.
    done, renewing = threading.Event(), threading.Lock()

    def write(beat: bytes) -> None:
        try:
            with renewing:
                lake.store.write(path, beat)
        except StoreError as error:
            _log.warning("the lake's lease was not %s: %s", "renewed" if beat else "ended", error)

    def renew() -> None:
        while not done.wait(LEASE_SECONDS / 6):
            write(_heartbeat())

    def confirm() -> None:
        with renewing:
            leases = _leases(lake)
        if leases[-1:] != [path]:
            raise CtxunitsError(f"{lake.url(path)}: another writer took over the lake; run again")

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield confirm
    finally:
        done.set()
        renewer.join()
        # The lease stays, empty, so that its number is never given out again.
        write(b"")


def _leases(lake: Lake) -> list[str]:
    return sorted(path for path in lake.find(_LEASES) if re.fullmatch(rf"{_LEASES}/\d{{12}}", path))


def _take_lease(lake: Lake) -> str:
    seen, since = None, time.monotonic()
    while True:
        leases = _leases(lake)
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
        if not lake.create(path, _heartbeat()) or _leases(lake)[-1:] != [path]:
            continue
        # Some servers ignore the condition, and would let every writer in. A new lake finds out.
        if not leases and lake.create(path, _heartbeat()):
            lake.remove([path])
            raise ConfigError(
                f"{lake.url('')}: this store ignores conditional puts, so it cannot hold a lake"
            )
        lake.remove(leases)
        return path


def _heartbeat() -> bytes:
    return json.dumps({"host": socket.gethostname(), "beat": uuid.uuid4().hex}).encode()
