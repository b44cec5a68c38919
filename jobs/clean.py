"""`clean`: removes the files that nothing has named for the retention time."""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.lake.inventory import read_inventory
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import HOUR

_FOLDERS = ("counts", "rejected", "snapshots")
_JSON_FOLDERS = ("days", "records", "stopped", "reports")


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
        unused = _unused_sets(work, cutoff) | _unused_files(work, cutoff)
        units = work.lake.find("units")
        work.confirm_lock()
        vacuumed = work.table.vacuum(math.ceil(retention / HOUR), dry_run=dry_run)
        if not dry_run:
            # Manifests go first, so that a reader is told that its version is gone.
            work.lake.remove(sorted(unused, key=lambda path: not path.endswith("manifest.json")))
            work.lake.remove_empty_folders()
        unused |= {path: units[path][0] for path in vacuumed if path in units}
    return Cleaned(sorted(unused), sum(unused.values()))


def _unused_sets(work: Workspace, cutoff: datetime) -> dict[str, int]:
    """Whole sets with no day, and what failed tasks left in the others."""
    store = work.lake.store
    served = {pointer.shard_set for pointer in store.pointers().values()}
    sets: dict[str, dict[str, tuple[int, datetime]]] = defaultdict(dict)
    for path, details in work.lake.find("shards").items():
        sets[path.split("/")[1]][path] = details
    unused = {}
    for name, files in sets.items():
        if name in served:
            listed = {shard.path for shard in store.manifest(name).shards}
            strays = (path for path in files if path.endswith((".tar", ".partial")))
            unused |= {p: files[p][0] for p in strays if p not in listed and files[p][1] <= cutoff}
        elif all(written <= cutoff for _, written in files.values()):
            unused |= {path: size for path, (size, _) in files.items()}
    return unused


def _unused_files(work: Workspace, cutoff: datetime) -> dict[str, int]:
    lake, records = work.lake, work.records
    named = {p for r in (*records.served.values(), *records.stopped.values()) for p in r.paths}
    named |= {p for facts in read_inventory(lake).values() for p in facts.snapshot + facts.rejected}
    files = {path: details for folder in _FOLDERS for path, details in lake.find(folder).items()}
    for folder in (*_JSON_FOLDERS, "units"):
        files |= {p: details for p, details in lake.find(folder).items() if p.endswith(".partial")}
    return {
        path: size
        for path, (size, written) in files.items()
        if path not in named and written <= cutoff
    }
