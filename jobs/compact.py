"""`compact`: merges daily shard sets, each of which repeats its users' histories."""

import logging
from collections import defaultdict
from datetime import date

from ctxunits.jobs.engines import Engine
from ctxunits.jobs.report import write_missing_pages
from ctxunits.jobs.steps.pack import pack_days, publish_days
from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.lake.fingerprints import meaning
from ctxunits.pipelines.lake.staleness import history_days, provenance
from ctxunits.pipelines.shards.manifest import Pointer
from ctxunits.pipelines.stages.days import describe_days
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import QualityError

_log = logging.getLogger(__name__)


def compact(
    config: Config,
    *,
    engine: str | Engine = "local",
    master: str | None = None,
    dry_run: bool = False,
) -> list[date]:
    """Packs each calendar month into one set with the same examples, and returns the days moved.

    It reads only the units table, so the logs may be gone. The old sets stay until `clean`.
    """
    with open_workspace(config, engine, master, writing=not dry_run) as work:
        months: dict[date, dict[date, str]] = defaultdict(dict)
        for day, pointer in repeatable_days(work).items():
            months[day.replace(day=1)][day] = pointer.shard_set
        split = [list(sets) for sets in months.values() if len(set(sets.values())) > 1]
        if dry_run:
            return [day for days in split for day in days]
        moved = []
        for days in split:
            _log.info("packing %s", describe_days(days))
            moved += publish_days(work, pack_days(work, days))
        write_missing_pages(config, work.records)
        if faulty := sorted({day for days in split for day in days}.difference(moved)):
            cause = work.records.stopped[faulty[0]].verdict.cause
            raise QualityError(f"{describe_days(faulty)} could not be merged: {cause}")
        return moved


def repeatable_days(work: Workspace) -> dict[date, Pointer]:
    """The published days that would get the very same examples if they were packed now."""
    config, served, files = work.config, work.records.served, work.table.files()
    now = meaning(config)
    unsound = {
        day
        for day, record in served.items()
        if record.inputs.conflicts(now) or {f.path for f in files.get(day, ())} != {*record.units}
    }
    pointers = {date.fromisoformat(day): p for day, p in work.lake.store.pointers().items()}
    return {
        day: pointer
        for day, pointer in pointers.items()
        if day in served
        and unsound.isdisjoint(history_days(config, day))
        and provenance(config, work.records, day).items() <= pointer.build.items()
    }
