"""Takes up a new model, or a new version of the lake, while the earlier one goes on serving."""

import asyncio
import logging
import shutil
import time
import uuid
from pathlib import Path

from ctxunits.jobs.server.messages import Failure, Load
from ctxunits.jobs.server.metrics import Metrics
from ctxunits.jobs.server.pool import Child, FailedError, Pool
from ctxunits.jobs.server.settings import Settings
from ctxunits.pipelines.lake.names import COMMITTED, FORGOTTEN, TABLES
from ctxunits.pipelines.shards.filesystem import Filesystem
from ctxunits.schemas.errors import CtxunitsError

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 60

_log = logging.getLogger(__name__)


class Watcher:
    """Looks at the model's path and at the lake's records, by their sizes and times alone."""

    def __init__(self, settings: Settings, pool: Pool, metrics: Metrics, scratch: Path) -> None:
        self._settings, self._pool, self._metrics, self._scratch = settings, pool, metrics, scratch
        self._files = Filesystem(settings.lake)
        self._model: object = None
        self._lake: object = None
        self._refused: object = None
        """The model and the lake that last did not go together."""

    async def start(self) -> None:
        """Starts the first workers, or raises `FailedError`."""
        await self._take_up(*self._look())

    async def watch(self) -> None:
        seen, pause, not_before = (self._model, self._lake), _FIRST_PAUSE_SECONDS, 0.0
        while True:
            await asyncio.sleep(self._settings.poll)
            try:
                # What is still being written has changed since the last look.
                before, seen = seen, await asyncio.to_thread(self._look)
                if before == seen and time.monotonic() >= not_before:
                    await self._catch_up(*seen)
                    pause = _FIRST_PAUSE_SECONDS
            except (FailedError, CtxunitsError, OSError) as error:
                cause = error.failure.message if isinstance(error, FailedError) else error
                _log.error("going on with the earlier model and lake: %s", cause)
                not_before = time.monotonic() + pause
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _catch_up(self, model: object, lake: object) -> None:
        if model not in (None, self._model) and (model, lake) != self._refused:
            try:
                await self._take_up(model, lake)
            except FailedError as error:
                self._metrics.changes.labels("model", "failed").inc()
                if error.failure.may_pass:
                    raise
                self._refused = model, lake
                _log.error("going on with the earlier model: %s", error.failure.message)
            else:
                self._metrics.changes.labels("model", "taken").inc()
                _log.info("serving the model %s", self._pool.ready.version)
        if lake != self._lake or self._pool.store_failed:
            config = self._pool.ready.config.model_copy(update={"output": self._settings.lake})
            order = Load(config, self._settings.store)
            try:
                loader, _ = await Child.start(order, threads=1, scratch=self._scratch)
            except FailedError:
                self._metrics.changes.labels("lake", "failed").inc()
                raise
            await loader.kill()
            self._lake, self._pool.store_failed = lake, False
            self._pool.refresh()
            self._metrics.changes.labels("lake", "taken").inc()
            _log.info("the history store is up to date with the lake")

    async def _take_up(self, model: object, lake: object) -> None:
        """Starts workers on a copy of a bundle, so that one can restart whatever becomes of it."""
        given, earlier = self._settings.model, list(self._scratch.glob("*.pt2"))
        path = given.resolve()
        try:
            if not path.is_dir():
                path = self._scratch / f"{uuid.uuid4().hex}.pt2"
                await asyncio.to_thread(shutil.copyfile, given, path)
            await self._pool.take_up(str(path))
        except (FailedError, OSError) as error:
            if path.parent == self._scratch:
                path.unlink(missing_ok=True)
            failure = (
                error.failure
                if isinstance(error, FailedError)
                else Failure(f"{given}: {error.strerror}", exit_code=2)
            )
            message = failure.message.replace(str(path), str(given))
            raise FailedError(failure._replace(message=message)) from None
        self._model, self._lake = model, lake
        for copy in earlier:
            copy.unlink()

    def _look(self) -> tuple[object, object]:
        files, root = self._files, self._files.root
        found = dict(files.files_in(f"{root}/{COMMITTED}"))
        found |= {n: one for n in (FORGOTTEN, TABLES) if (one := files.look_for(f"{root}/{n}"))}
        lake = {name: (entry.size, entry.version) for name, entry in found.items()}
        return _stamp_of(self._settings.model), lake


def _stamp_of(model: Path) -> object:
    """Returns what changes when a bundle is written, a run saves, or a link to either moves."""
    checkpoints = model / "checkpoints"
    try:
        found = (checkpoints if checkpoints.is_dir() else model).stat()
    except OSError:
        return None
    return model.resolve(), found.st_ino, found.st_size, found.st_mtime_ns
