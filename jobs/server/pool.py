"""The front's workers: one queue before them, and a new one for each that dies."""

import asyncio
import logging
import os
import pickle
import shutil
import statistics
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from ctxunits.jobs.server.messages import (
    LENGTH_BYTES,
    Answer,
    Call,
    Failure,
    Ready,
    Start,
    frame,
    refusal,
)
from ctxunits.jobs.server.metrics import Metrics
from ctxunits.jobs.server.settings import Settings, cores

MOST_WAITING = 256
"""Calls in the queue, however quick they are."""
PATIENCE_SECONDS = 20
"""How long a queued call waits, as for the only worker to start again."""
DEADLINE_SECONDS = 120
"""A worker that takes longer over one call is stuck, and is replaced."""
_SHORT_SPIN = {"GOMP_SPINCOUNT": "3000"}
"""With OpenMP's 300,000, a thread on a busy machine spins on the core that its partner needs."""

_FEWEST_WAITING = 2
_PAUSE_SECONDS = 5
_PIPE_BUFFER = 2**22

_log = logging.getLogger(__name__)


class FailedError(Exception):
    """A process could not start, or could not load the store."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Child:
    """A process that runs `worker`, with a temporary folder that goes when it ends."""

    def __init__(self, process: asyncio.subprocess.Process, folder: str) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self.process, self._calls, self._replies = process, process.stdin, process.stdout
        self.is_ended = False
        """Whether it takes no more calls."""
        # Torch unpacks a bundle there, and removes it only if the process ends in the usual way.
        self._end = asyncio.create_task(process.wait())
        self._end.add_done_callback(lambda _: shutil.rmtree(folder, ignore_errors=True))

    @classmethod
    async def start(cls, order: object, threads: int, scratch: Path) -> tuple[Self, Any]:
        """Returns a new process and its reply to the order, or raises `FailedError`."""
        shares = dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), str(threads))
        spin = {} if "OMP_WAIT_POLICY" in os.environ else _SHORT_SPIN
        folder = tempfile.mkdtemp(dir=scratch)
        child = cls(
            await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "ctxunits.jobs.server.worker"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=spin | shares | dict(os.environ) | {"TMPDIR": folder},
                limit=_PIPE_BUFFER,
            ),
            folder,
        )
        try:
            reply = await child.ask(order)
        except EOFError:
            reply = Failure(f"its process ended with the status {await child.process.wait()}")
        except asyncio.CancelledError:
            await child.kill()
            raise
        if isinstance(reply, Failure):
            await child.kill()
            raise FailedError(reply)
        return child, reply

    def tell(self, message: object) -> None:
        if not self._calls.is_closing():
            self._calls.write(frame(message))

    async def ask(self, message: object) -> Any:
        """Returns the reply, or raises `EOFError` if the process ends first."""
        self.tell(message)
        length = int.from_bytes(await self._replies.readexactly(LENGTH_BYTES))
        return pickle.loads(await self._replies.readexactly(length))

    def retire(self) -> None:
        """Lets it end, after the call that it is on."""
        self.is_ended = True
        self._calls.close()

    async def kill(self) -> None:
        self.retire()
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()


class Pool:
    def __init__(self, settings: Settings, metrics: Metrics, scratch: Path) -> None:
        self._settings, self._metrics, self._scratch = settings, metrics, scratch
        self._idle: asyncio.Queue[Child] = asyncio.Queue()
        self._serving: set[Child] = set()
        self._keepers: list[asyncio.Task[None]] = []
        self._retired: list[Child] = []
        self._seconds: deque[float] = deque([0.01], maxlen=33)
        self._waiting = self._refreshes = 0
        self.ready: Ready
        """What the workers said of the model that they serve, once `take_up` has worked."""
        self.store_failed = False
        metrics.workers.set_function(lambda: len(self._serving))
        metrics.waiting.set_function(lambda: self._waiting)

    @property
    def is_ready(self) -> bool:
        return bool(self._serving) and not self.store_failed

    @property
    def is_overloaded(self) -> bool:
        """Whether one more call would wait too long, going by how long the last ones took."""
        workers = self._settings.workers
        if self._waiting < _FEWEST_WAITING * workers:
            return False
        wait = self._waiting * statistics.median(self._seconds) / workers
        return self._waiting >= MOST_WAITING or wait > self._settings.max_wait

    async def take_up(self, model: str) -> None:
        """Starts workers on a model. The earlier ones serve until all of those are warm."""
        settings = self._settings
        order = Start(model, settings.device, settings.lake, settings.store, loads_store=True)
        starts = [asyncio.create_task(self._start(order)) for _ in range(settings.workers)]
        try:
            started = await asyncio.gather(*starts)
        except BaseException:
            for start in starts:
                start.cancel()
            for left in await asyncio.gather(*starts, return_exceptions=True):
                if isinstance(left, tuple):
                    await left[0].kill()
            raise
        self._retire_all()
        self.ready, again = started[0][1], order._replace(loads_store=False)
        for child, _ in started:
            self._add(child)
        self._keepers = [asyncio.create_task(self._keep(child, again)) for child, _ in started]
        self._metrics.took_up(self.ready)

    def refresh(self) -> None:
        self._refreshes += 1
        for child in self._serving:
            child.tell(Call("refresh"))

    async def answer(self, call: Call) -> Answer:
        """Has a worker answer. If that one dies, another is asked: each call can be made twice."""
        for _ in range(2):
            try:
                child = await self._next_idle()
            except TimeoutError:
                return refusal(503, "no worker became free; try again")
            start = time.perf_counter()
            try:
                async with asyncio.timeout(DEADLINE_SECONDS):
                    answer: Answer = await child.ask(call)
            except EOFError:
                await child.kill()
                continue
            except TimeoutError:
                await child.kill()
                return refusal(503, f"no answer within {DEADLINE_SECONDS} s; send less at once")
            except asyncio.CancelledError:  # Its reply would go to the next caller.
                await child.kill()
                raise
            self._seconds.append(time.perf_counter() - start)
            self._idle.put_nowait(child)
            if answer.status in (200, 503):
                self.store_failed = answer.status == 503
            return answer
        return refusal(503, "two workers ended while answering; try again")

    async def close(self) -> None:
        keepers = self._keepers
        self._retire_all()
        await asyncio.gather(*keepers, return_exceptions=True)
        await asyncio.gather(*(child.kill() for child in self._retired))

    async def _start(self, order: Start) -> tuple[Child, Ready]:
        return await Child.start(order, max(cores() // self._settings.workers, 1), self._scratch)

    def _add(self, child: Child) -> None:
        self._serving.add(child)
        self._idle.put_nowait(child)

    def _retire_all(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        for child in self._serving:
            child.retire()
        running = (child for child in self._retired if child.process.returncode is None)
        self._retired, self._serving = [*running, *self._serving], set()

    async def _next_idle(self) -> Child:
        self._waiting += 1
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while (child := await self._idle.get()).is_ended:
                    pass
                return child
        finally:
            self._waiting -= 1

    async def _keep(self, child: Child, order: Start) -> None:
        """Starts a worker again whenever it ends."""
        while True:
            status = await child.process.wait()
            child.retire()
            self._serving.discard(child)
            self._metrics.restarts.inc()
            _log.error("a worker ended with the status %d; starting another", status)
            while child.is_ended:
                refreshes = self._refreshes
                try:
                    child, _ = await self._start(order)
                except FailedError as error:
                    _log.error("a worker did not start: %s", error.failure.message)
                    await asyncio.sleep(_PAUSE_SECONDS)
            self._add(child)
            if refreshes != self._refreshes:
                child.tell(Call("refresh"))
