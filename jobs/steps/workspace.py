"""What the steps of a job share: the config, the lake as it stands, and an engine."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import pyarrow as pa

from ctxunits.jobs.engines import Engine, open_engine
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.lock import Confirm, lock
from ctxunits.pipelines.lake.records import Records
from ctxunits.pipelines.lake.units_table import UnitsTable
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import CtxunitsError


@dataclass(frozen=True)
class Workspace:
    config: Config
    lake: Lake
    records: Records
    table: UnitsTable
    engine: Engine
    confirm_lock: Confirm
    buckets: int | None = None
    """By default it follows from the size of the data."""
    held: dict[str, pa.Table] = field(default_factory=dict)
    """Files of units that this job wrote, and still has in memory."""


@contextmanager
def open_workspace(
    config: Config,
    engine: str | Engine = "local",
    master: str | None = None,
    buckets: int | None = None,
    *,
    writing: bool = True,
) -> Iterator[Workspace]:
    """A job that is `writing` waits for the lake's lock, and holds it to the end."""
    lake = Lake(config.output)
    try:
        with ExitStack() as stack:
            running = stack.enter_context(open_engine(config, engine, master))
            confirm = stack.enter_context(lock(lake)) if writing else lambda: None
            records, table = Records.load(lake), UnitsTable(lake)
            yield Workspace(config, lake, records, table, running, confirm, buckets)
    except OSError as error:
        raise CtxunitsError(
            f"{error.filename or config.output}: {error.strerror or error}; every day is either as "
            "it was or whole, so run again once that is mended"
        ) from error
