"""What the steps of a job share: the config, the lake, an engine and the publisher."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import pyarrow as pa

from ctxunits.jobs.engines import Engine, open_engine
from ctxunits.pipelines.lake.contents import Contents, read_contents
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.lock import lock
from ctxunits.pipelines.lake.publisher import Publisher
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import CtxunitsError, DamagedFile

Result = TypeVar("Result")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    config: Config
    lake: Lake
    engine: Engine
    publisher: Publisher
    buckets: int | None = None
    """By default it follows from the size of the data."""
    in_memory: dict[str, pa.Table] = field(default_factory=dict)
    """Files of units that this job wrote, and need not read."""
    written: set[str] = field(default_factory=set)
    """All the files of units that it wrote. Those that no record names in the end are removed."""

    @property
    def contents(self) -> Contents:
        return self.publisher.contents

    def run(self, job: Callable[["Workspace"], Result]) -> Result:
        """Runs a job. If it comes upon a damaged file, it runs again and plans to mend that."""
        while True:
            try:
                result = job(self)
            except DamagedFile as error:
                if error.path in self.contents.damage:
                    raise
                _log.warning("%s", error)
                self.publisher.contents = self.contents.with_damage({error.path: error.cause})
            else:
                self.publisher.finish()
                return result


@contextmanager
def open_workspace(
    config: Config,
    engine: str | Engine = "local",
    master: str | None = None,
    buckets: int | None = None,
    *,
    writing: bool = True,
) -> Iterator[Workspace]:
    """Opens the lake. A job that is `writing` waits for its lock, and holds it to the end."""
    lake = Lake(config.output)
    try:
        with ExitStack() as stack:
            running = stack.enter_context(open_engine(config, engine, master))
            confirm = stack.enter_context(lock(lake)) if writing else _refuse_to_write
            publisher = Publisher(lake, read_contents(lake), confirm)
            yield Workspace(config, lake, running, publisher, buckets)
    except OSError as error:
        raise CtxunitsError(
            f"{error.filename or config.output}: {error.strerror or error}; every day is either as "
            "it was or whole, so run again once that is mended"
        ) from error


def _refuse_to_write() -> None:
    raise RuntimeError("this job does not hold the lake's lock")
