"""`compact`: merges the shard sets of each month into one that stands alone."""

import logging
from datetime import date

from ctxunits.jobs.engines import Engine
from ctxunits.jobs.report import write_missing_pages
from ctxunits.jobs.steps.erase import erase_pending
from ctxunits.jobs.steps.pack import pack_days
from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.planning.observe import observe_lake
from ctxunits.pipelines.planning.planner import plan_compaction
from ctxunits.pipelines.stages.days import describe_days
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import QualityError

_log = logging.getLogger(__name__)


def compact(
    config: Config,
    *,
    engine: str | Engine = "local",
    master: str | None = None,
    running_month: bool = True,
    dry_run: bool = False,
) -> list[date]:
    """Packs each calendar month into one set with the same examples, and returns the days moved.

    It reads only the units table, so the logs may be gone. The old sets stay until `clean`.
    Without `running_month`, the month of the newest day keeps its layers, unless it is the first.
    """
    moved: list[date] = []

    def months(work: Workspace) -> list[list[date]]:
        return plan_compaction(observe_lake(config, work.contents), config, running_month)

    def merge(work: Workspace) -> dict[date, str]:
        erase_pending(work)
        faults: dict[date, str] = {}
        for days in months(work):
            _log.info("packing %s", describe_days(days))
            packed = pack_days(work, work.contents.records, days, standalone=True)
            moved.extend(work.publisher.publish(packed.pointers))
            faults |= packed.faults
        write_missing_pages(config, work.lake, work.contents.records)
        return faults

    with open_workspace(config, engine, master, writing=not dry_run) as work:
        if dry_run:
            return [day for days in months(work) for day in days]
        if faults := work.run(merge):
            raise QualityError(
                f"{describe_days(faults)} could not be merged: {faults[min(faults)]}"
            )
    return moved
