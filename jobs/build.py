"""`build`: from logs to published days."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, replace
from datetime import date, datetime
from functools import partial
from typing import Any, Literal

from ctxunits.jobs.engines import Engine
from ctxunits.jobs.report import write_missing_pages
from ctxunits.jobs.steps.erase import can_erase, erase_pending, note_late_logins
from ctxunits.jobs.steps.judge import judge_days
from ctxunits.jobs.steps.mend import mended_contents
from ctxunits.jobs.steps.pack import pack_days
from ctxunits.jobs.steps.read_logs import Logs
from ctxunits.jobs.steps.result import BuildResult, StoppedDays, UnusableFile, preview, result_of
from ctxunits.jobs.steps.table_versions import choose_tables
from ctxunits.jobs.steps.units import make_units
from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.lake import names
from ctxunits.pipelines.lake.contents import Contents
from ctxunits.pipelines.planning import fingerprints
from ctxunits.pipelines.planning.exports import document_of
from ctxunits.pipelines.planning.file_facts import inventory_of
from ctxunits.pipelines.planning.observe import with_lake
from ctxunits.pipelines.planning.planner import BuildRequest, Plan, plan_build, plan_packing
from ctxunits.pipelines.planning.states import States
from ctxunits.pipelines.shards.manifest import Pointer
from ctxunits.pipelines.sources.listing import find_exposures
from ctxunits.pipelines.stages.days import day_of, describe_days, milliseconds
from ctxunits.pipelines.stages.nesting import table_schema
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError, InputError

__all__ = ["BuildResult", "StoppedDays", "build", "publish"]

Step = Literal["units", "pack", "publish"]

_log = logging.getLogger(__name__)


def build(
    config: Config,
    days: Iterable[date] | None = None,
    *,
    since: date | None = None,
    engine: str | Engine = "local",
    master: str | None = None,
    as_of: datetime | None = None,
    buckets: int | None = None,
    override: str | None = None,
    rebuild: bool = False,
    refresh: bool = False,
    same_meaning: bool = False,
    allow_loss: bool = False,
    until: Step = "publish",
    dry_run: bool = False,
) -> BuildResult:
    """Builds and publishes these days, or all that have rows, and does nothing that is up to date.

    Published days before them that have gone stale are published anew. Raises `StoppedDays` if a
    day is held back, once the others are done.

    Args:
        since: With no `days`, the first day to build.
        as_of: Later rows are ignored.
        override: A reason to publish the days despite the quality gate.
        rebuild: Builds the days even if they are frozen or up to date.
        refresh: Also publishes anew the stale days after them.
        same_meaning: Vouches that a source's changed mapping means what the old one did.
        allow_loss: Lets the days be replaced by far smaller versions, or withdrawn.
        until: Stops after an earlier step, for a scheduler that shows each one.
    """
    asked, now = None if days is None else frozenset(days), milliseconds(as_of, config)
    request = BuildRequest(now, asked, since, override, rebuild, refresh, same_meaning, allow_loss)
    with open_workspace(config, engine, master, buckets, writing=not dry_run) as work:
        if dry_run:
            _, _, states, plan = _plan(work, work.contents, request, quickly=True)
            return preview(plan, states, request)
        result = work.run(partial(_build, request=request, until=until))
    if result.stopped:
        raise (UnusableFile if result.unusable else StoppedDays)(result)
    return result


def publish(config: Config, staged: Iterable[dict[str, Any]]) -> list[date]:
    """Publishes what `build(..., until="pack")` left in its result's `staged`."""
    with open_workspace(config) as work:
        published = work.publisher.publish(Pointer(**pointer) for pointer in staged)
        write_missing_pages(config, work.lake, work.contents.records)
        work.publisher.finish()
    return published


def _build(work: Workspace, request: BuildRequest, until: Step) -> BuildResult:
    """Carries out a build. Until the publisher's turn, nothing is written that the lake names."""
    if can_erase(work):
        erase_pending(work)
    config, publisher, before = work.config, work.publisher, work.contents
    logs, contents, states, plan = _plan(work, mended_contents(work), request)

    _report("building the units of", plan.make)
    tables = choose_tables(work, logs.index, contents.records, plan, request)
    made = make_units(work, logs, contents.records, tables, list(plan.make), states)
    # Days of an old meaning cannot be packed, so while they last the erasure waits for the end.
    if note_late_logins(work, contents.records, made) and not plan.must_rebuild:
        work.in_memory.clear()
        return _build(work, request, until)
    judged = judge_days(work, contents.records, made, states, plan, request)
    records = judged.records

    states = with_lake(states, config, replace(contents, records=records))
    outdated = plan_packing(states, plan.wanted, config, plan.asked if request.rebuild else ())
    _report("packing", outdated := {} if until == "units" else outdated)
    packed = pack_days(work, records, list(outdated))

    has_failed = records.stopped.keys() & made.keys() or plan.blocked or plan.lost or packed.faults
    if request.same_meaning and has_failed:
        # The new mapping may be at fault, so no day that has not just passed is said to have it.
        passed = set(judged.days) - records.stopped.keys()
        unvouched = (records.committed.keys() & before.records.committed.keys()) - passed
        kept = {day: before.records.committed[day] for day in unvouched}
        records = replace(records, committed={**records.committed, **kept})
    publisher.commit(records, table_schema(config), judged.may_go)
    if tables.kept is not None:
        publisher.write(names.TABLES, document_of(tables.kept))
    if logs.index.facts != logs.index.cached:
        publisher.write(names.INVENTORY, inventory_of(logs.index.facts.values()))
    published = publisher.publish(packed.pointers if until == "publish" else [])
    publisher.remove(work.written - work.contents.sizes.keys())
    if can_erase(work):
        erase_pending(work)
    write_missing_pages(config, work.lake, work.contents.records)
    return replace(
        result_of(plan, states, request, judged, packed, logs.index.unreadable.values()),
        published=published,
        staged=list(map(asdict, packed.pointers if until == "pack" else [])),
        withdrawn=sorted(before.published - work.contents.published),
    )


def _plan(
    work: Workspace, contents: Contents, request: BuildRequest, *, quickly: bool = False
) -> tuple[Logs, Contents, States, Plan]:
    """Observes the logs and the lake, and returns them with the plan, unless that is a refusal."""
    config, logs = work.config, Logs.open(work, request.as_of)
    if request.same_meaning:
        vouched = partial(fingerprints.under_new_mapping, logs.index.meaning)
        contents = replace(contents, records=contents.records.changed(vouched))
    states = logs.observe(contents, request, quickly=quickly)
    plan = plan_build(states, request, config)
    if plan.refusal:
        raise ConfigError(plan.refusal)
    if not plan.asked and request.days is None:
        find_exposures(config)  # A path that matches nothing is the likeliest cause.
    is_stuck = all(states[day].waiting or states[day].expired for day in plan.asked)
    if is_stuck and request.days is None and (why := logs.index.why_never_complete()):
        raise InputError(f"{config.file}: {why}")
    if not plan.asked and request.days is None and not quickly:
        if not states and (awaited := logs.index.awaited(day_of(request.as_of, config.timezone))):
            raise InputError(f"no day is complete yet; waiting for {', '.join(awaited)}")
        exposures = config.sources_of("exposures").values()
        paths = ", ".join(path for source in exposures for path in source.path)
        span = f"from {request.since} " if request.since else ""
        raise InputError(
            f"{paths}: no row has a time {span}up to the as-of time, so there is no day"
        )
    return logs, contents, states, plan


def _report(doing: str, days: Iterable[date]) -> None:
    if described := describe_days(days):
        _log.info("%s %s", doing, described)
