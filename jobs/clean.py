"""`clean`: removes the files that nothing has named for the retention time."""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.lake.exports import read_kept_tables
from ctxunits.pipelines.lake.files import HALF_WRITTEN, UNIQUE_NAME
from ctxunits.pipelines.lake.inventory import read_inventory
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import HOUR

Listing = dict[str, tuple[int, datetime]]

_NAMED_BY_RECORDS = ("counts/", "rejected/", "snapshots/")


@dataclass(frozen=True)
class Cleaned:
    paths: list[str]
    size: int


def clean(config: Config, retention: int | None = None, *, dry_run: bool = False) -> Cleaned:
    """`retention` is in milliseconds, and by default `lake.retention`.

    It counts from when a shard set lost its last day, or a file of units left the table, so a
    training run has that long to finish on the version that it began with.
    """
    retention = config.lake.retention if retention is None else retention
    cutoff = datetime.now(UTC) - timedelta(milliseconds=retention)
    with open_workspace(config, writing=not dry_run) as work:
        files = work.lake.find()
        unused = _unused_sets(work, files, cutoff)
        unused |= {path for path in _unnamed_files(work, files) if files[path][1] <= cutoff}
        work.confirm_lock()
        vacuumed = work.table.vacuum(math.ceil(retention / HOUR), dry_run=dry_run)
        if not dry_run:
            # Manifests go first, so that a reader is told that its version is gone.
            work.lake.remove(sorted(unused, key=lambda path: not path.endswith("manifest.json")))
            work.lake.remove_empty_folders()
    removed = sorted(unused.union(vacuumed) & files.keys())
    return Cleaned(removed, sum(files[path][0] for path in removed))


def _unused_sets(work: Workspace, files: Listing, cutoff: datetime) -> set[str]:
    """The files of the sets that serve no day, and have not been touched since the cutoff."""
    sets = defaultdict(list)
    for path in (path for path in files if path.startswith("shards/")):
        sets[path.split("/")[1]].append(path)
    for pointer in work.lake.store.pointers().values():
        sets.pop(pointer.shard_set, None)
    old = (paths for paths in sets.values() if all(files[path][1] <= cutoff for path in paths))
    return {path for paths in old for path in paths}


def _unnamed_files(work: Workspace, files: Listing) -> set[str]:
    """What earlier builds of a day left behind, and what failed tasks and killed jobs did."""
    lake, records = work.lake, work.records
    named = {p for r in (*records.served.values(), *records.stopped.values()) for p in r.paths}
    named |= {p for facts in read_inventory(lake).values() for p in facts.snapshot + facts.rejected}
    named |= {path for table in read_kept_tables(lake).values() for path in table.snapshot.paths}
    served = {pointer.shard_set for pointer in lake.store.pointers().values()}
    named |= {shard.path for name in served for shard in lake.store.manifest(name).shards}
    return {
        path
        for path in files.keys() - named
        if (path.startswith(_NAMED_BY_RECORDS) and UNIQUE_NAME.search(path))
        or HALF_WRITTEN.search(path)
        or (path.startswith("shards/") and path.endswith(".tar") and path.split("/")[1] in served)
    }
