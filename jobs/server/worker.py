"""A worker's process. It takes messages on its standard input, and ends when that closes."""

import gc
import io
import logging
import os
import pickle
import select
import signal
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctxunits.jobs.process import starting_up
from ctxunits.jobs.server.messages import LENGTH_BYTES, Failure, Load, Ready, Start, frame
from ctxunits.schemas.errors import CtxunitsError, StoreError

if TYPE_CHECKING:
    from ctxunits.jobs.server.answers import Answers

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"

_LOADER_NICENESS = 10
_RETRY_SECONDS = 30

_log = logging.getLogger(__name__)


class _Front:
    """The pipes to the front. Whatever a library prints goes to the log instead."""

    def __init__(self) -> None:
        self._calls, self._replies = io.FileIO(0), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    def has_message(self) -> bool:
        return bool(select.select([self._calls], [], [], 0)[0])

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(LENGTH_BYTES))))

    def send(self, message: object) -> None:
        self._replies.write(frame(message))
        self._replies.flush()

    def _read(self, size: int) -> bytearray:
        # With no buffer, since `has_message` would not see what lies in one.
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._calls.readinto(rest)):
                raise EOFError
            rest = rest[count:]
        return data


def main() -> None:
    # These may go to the whole group of processes, and the front first finishes what it has taken.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format=LOG_FORMAT)
    front = _Front()
    try:
        order = front.receive()
        try:
            if isinstance(order, Load):
                _load(order)
                return front.send(None)
            answers, ready = _start(order)
        except CtxunitsError as error:
            may_pass = isinstance(error, StoreError)
            return front.send(Failure(str(error), error.exit_code, may_pass))
        front.send(ready)
        _serve(front, answers)
    except (EOFError, BrokenPipeError):
        pass


def _load(order: Load) -> None:
    os.nice(_LOADER_NICENESS)
    with starting_up():
        from ctxunits.jobs.load_store import load_store

    load_store(order.config, order.store)


def _start(order: Start) -> "tuple[Answers, Ready]":
    with starting_up():
        from ctxunits.jobs.server.answers import Answers, version_of
        from ctxunits.jobs.serving.models import load_model
        from ctxunits.pipelines.history_store.key_values import open_store
        from ctxunits.pipelines.history_store.loading import load
        from ctxunits.pipelines.online.lake_view import LakeView

    model, version = load_model(order.model, order.device), version_of(Path(order.model))
    if order.loads_store:
        LakeView(order.lake, model.config)  # So that no store is made in what is no lake.
        with closing(open_store(order.store)) as store:
            load(store, order.lake, model.config)
    answers = Answers(model, version, order.lake, order.store)
    gc.freeze()  # Or a collection that goes through all of torch would stall some request.
    return answers, Ready(version, model.config, answers.history.lake.until)


def _serve(front: _Front, answers: "Answers") -> None:
    is_due = threading.Event()
    threading.Thread(target=_refresh, args=(answers, is_due), daemon=True).start()
    while True:
        while answers.unfolded and not front.has_message():
            answers.fold_one()
        if (call := front.receive()).kind == "refresh":
            is_due.set()
        else:
            front.send(answers.to(call))


def _refresh(answers: "Answers", is_due: threading.Event) -> None:
    """Reads each new version of the lake beside the requests, which go on with the last."""
    while is_due.wait():
        is_due.clear()
        try:
            answers.refresh()
        except Exception as error:  # If this thread ended, the worker would stay behind for good.
            cause = error if isinstance(error, CtxunitsError) else type(error).__name__
            _log.error("keeping the lake's earlier version: %s", cause)
            time.sleep(_RETRY_SECONDS)
            is_due.set()


if __name__ == "__main__":
    main()
    sys.stderr.flush()
    os._exit(0)  # Every write is durable by now, and tearing torch down takes a second.
