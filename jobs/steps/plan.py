"""Decides which days to build, reading only the log files that are new or have changed."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from ctxunits.jobs.engines import Dataset
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.lake.inventory import FileFacts
from ctxunits.pipelines.lake.records import DayRecord
from ctxunits.pipelines.lake.scan import Scan
from ctxunits.pipelines.lake.staleness import Staleness, history_days, is_of_source
from ctxunits.pipelines.lake.survey import Survey
from ctxunits.pipelines.quality.baseline import lead_in
from ctxunits.pipelines.quality.validator import shared_validator
from ctxunits.pipelines.sources import verify_columns
from ctxunits.pipelines.stages.days import day_end, day_of, days_between
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import InputError


@dataclass(frozen=True)
class Request:
    """What the caller of `build` asked for."""

    days: frozenset[date] | None
    as_of: int
    override: str | None = None
    rebuild: bool = False
    refresh: bool = False
    same_meaning: bool = False


@dataclass(frozen=True)
class Plan:
    request: Request
    survey: Survey
    wanted: list[date]
    """The days that are to be published."""
    needed: set[date]
    """Those, the days whose units can reach their examples, and the gate's lead-in to them."""
    stale: dict[date, str]
    """The days whose units must be built, each with the reason."""
    rows: Dataset | None
    """The rows that those days depend on."""

    @property
    def asked(self) -> list[date]:
        return self.wanted if self.request.days is None else sorted(self.request.days)


def plan_build(work: Workspace, request: Request) -> Plan:
    """Finds the stale days, and reads the logs near them."""
    survey = Survey(work.config, work.lake, request.as_of)
    if request.same_meaning:
        for record in _under_new_mapping(work, survey):
            work.records.rewrite(record, stopped=False)
    days = _named_days(work, request)
    rows, read = None, set[int]()
    # What one file holds can show a new day, for which another must be read after all.
    while unread := _worth_reading(work, survey, request, days):
        rows = _read(work, survey, unread, rows)
        read |= {scan.number for scan in unread}
    wanted, needed, stale = _choose_days(work, survey, request, days)
    near = (survey.scans[facts.key] for facts in survey.logs_near(stale))
    rows = _read(work, survey, [scan for scan in near if scan.number not in read], rows)
    survey.save()
    return Plan(request, survey, wanted, needed, stale, rows)


def preview_build(work: Workspace, request: Request) -> Plan:
    """The same with nothing written."""
    survey, days = survey_logs(work, request), _named_days(work, request)
    if request.same_meaning:
        work.records.served |= {record.day: record for record in _under_new_mapping(work, survey)}
    return Plan(request, survey, *_choose_days(work, survey, request, days), None)


def survey_logs(work: Workspace, request: Request) -> Survey:
    """A quick look, which takes a new file that is named for a day at its word."""
    survey = Survey(work.config, work.lake, request.as_of)
    unread = survey.unread(_span(work, _named_days(work, request)))
    survey.learn(facts for scan in unread for facts in _guess(survey, scan))
    return survey


def milliseconds(moment: datetime | None, config: Config) -> int:
    """By default, now. A time that names no zone is in the pipeline's."""
    moment = moment or datetime.now(UTC)
    return round(
        moment.replace(tzinfo=moment.tzinfo or ZoneInfo(config.timezone)).timestamp() * 1e3
    )


def _under_new_mapping(work: Workspace, survey: Survey) -> list[DayRecord]:
    """The records of the days that were built under another mapping, as if under this one."""
    records = []
    for record in work.records.served.values():
        if keys := list(filter(is_of_source, record.inputs.conflicts(survey.meaning))):
            meaning = record.inputs.meaning | {key: survey.meaning[key] for key in keys}
            inputs = record.inputs.model_copy(update={"meaning": meaning})
            records.append(record.model_copy(update={"inputs": inputs}))
    return records


def _named_days(work: Workspace, request: Request) -> set[date] | None:
    """The days asked for, plus recent or immature published ones, so that their labels mature."""
    if request.days is None:
        return None
    today = day_of(request.as_of, work.config.timezone)
    newest = max(request.days, default=today)
    oldest = newest - timedelta(milliseconds=work.config.lake.freeze_after)
    last = today if request.refresh else newest
    recent = (
        str(day)
        for day, record in work.records.served.items()
        if day <= last and (oldest <= day or record.open_labels)
    )
    # An earlier as-of time takes back only the days that were named.
    return set(request.days) | {
        date.fromisoformat(day)
        for day, pointer in work.lake.store.pointers(recent).items()
        if pointer.build["as_of"] <= request.as_of
    }


def _span(work: Workspace, days: Collection[date] | None) -> tuple[date, date] | None:
    if not days:
        return None
    oldest = history_days(work.config, min(days))[0]
    return min([oldest, *lead_in(oldest, work.config.quality)]), max(days)


def _worth_reading(
    work: Workspace, survey: Survey, request: Request, days: set[date] | None
) -> list[Scan]:
    """The new and changed files, but for those that only frozen days could use."""
    unread = survey.unread(_span(work, days))
    if request.rebuild or not unread:
        return unread
    staleness = Staleness(survey, work.records, work.table.files())
    known = {*staleness.days, *(days or ()), *(scan.file.day for scan in survey.scans.values())}
    settled = {day for day in work.records.served if staleness.is_frozen(day)}
    live = known - {day for day in settled if not staleness.units(day)}
    needed = {near for day in live if day for near in days_between(*survey.file_days((day, day)))}
    return [
        scan
        for scan in unread
        if scan.file.day in needed or not scan.file.day or work.config.sources[scan.source].is_table
    ]


def _read(
    work: Workspace, survey: Survey, scans: list[Scan], rows: Dataset | None
) -> Dataset | None:
    if not scans:
        return rows
    if rows is None:
        shared_validator()  # It starts to load now, while the logs are read.
        verify_columns(work.config)
    rows, facts = work.engine.scan(scans, rows)
    survey.learn(facts)
    return rows


def _guess(survey: Survey, scan: Scan) -> list[FileFacts]:
    config, file = survey.config, scan.file
    stored = survey.stored.get(scan.facts().key)
    if file.format == "catalog":
        return [stored or scan.facts()]
    if config.sources[scan.source].is_table:
        return [scan.facts()]
    if file.day is None:
        return [facts for _, facts in scan.read()]
    if file.day > day_of(survey.as_of, config.timezone):
        return []
    newest = min(survey.as_of, day_end(file.day, config.timezone))
    return [scan.facts(days=[file.day], newest_kept=newest)]


def _choose_days(
    work: Workspace, survey: Survey, request: Request, named: set[date] | None
) -> tuple[list[date], set[date], dict[date, str]]:
    config, staleness = work.config, Staleness(survey, work.records, work.table.files())
    today = day_of(request.as_of, config.timezone)
    wanted = {day for day in staleness.days if day <= today} if named is None else named
    asked = wanted if request.days is None else request.days
    staleness.refuse_mixed_meanings(asked if request.rebuild else ())
    staleness.refuse_losing_days(asked if request.rebuild and not request.override else ())

    history = {other for day in wanted for other in history_days(config, day)} & staleness.days
    history |= wanted
    before = {other for day in history for other in lead_in(day, config.quality)} & staleness.days
    needed, published = history | before, set(work.lake.store.published_days())
    stale, follows_change = {}, False
    for day in sorted(needed):
        why = staleness.units(day, follows_change=follows_change)
        if day in asked and request.rebuild:
            why = "asked to rebuild"
        elif day in asked and request.override and day in work.records.stopped:
            why = "asked to override the gate"
        if why:
            stale[day] = why
        if not follows_change:
            follows_change = bool(why or staleness.verdict(day, is_published=str(day) in published))
    return sorted(wanted), needed, stale


def require_rows(plan: Plan) -> None:
    if not plan.wanted and plan.request.days is None:
        exposures = plan.survey.config.sources_of("exposures").values()
        paths = ", ".join(path for source in exposures for path in source.path)
        raise InputError(f"{paths}: no row has a time up to the as-of time, so there is no day")
