"""`clean`: removes the files that nothing has named for the retention time."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from ctxunits.jobs.steps.workspace import open_workspace
from ctxunits.pipelines.planning.cleaning import plan_cleaning, table_files
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import HOUR
from ctxunits.schemas.errors import InputError


@dataclass(frozen=True)
class Cleaned:
    paths: list[str]
    size: int


def clean(config: Config, retention: int | None = None, *, dry_run: bool = False) -> Cleaned:
    """Removes what has been out of use for `retention` milliseconds, or for `lake.retention`.

    That counts from when a shard set lost its last day, or a file of units left the table, so a
    training run has that long to finish on the version that it began with.
    """
    retention = config.lake.retention if retention is None else retention
    with open_workspace(config, writing=not dry_run) as work:
        cutoff, contents = datetime.now(UTC) - timedelta(milliseconds=retention), work.contents
        if unknown := [path for path in contents.damage if path.endswith(".json")]:
            raise InputError(
                f"{work.lake.url(unknown[0])}: {contents.damage[unknown[0]]}; it may name files "
                "that are in use, so run `ctxunits build` first"
            )
        expired = set(contents.table.expired_files(math.ceil(retention / HOUR)))
        paths = plan_cleaning(contents, table_files(work.lake), expired, cutoff)
        if not dry_run:
            work.publisher.remove(paths)
    return Cleaned(paths, sum(contents.files[path].size for path in paths))
