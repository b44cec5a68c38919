"""The steps of a scheduled day, as plain functions whose arguments and results are JSON.

Schedulers parse their definitions every few seconds, so each step imports its job when it runs.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar
from zoneinfo import ZoneInfo

from ctxunits.jobs.submit import submit
from ctxunits.schemas.config import Config as Config  # DAGs import only jobs
from ctxunits.schemas.config.base import DAY, SECOND
from ctxunits.schemas.errors import (
    ConfigError,
    CtxunitsError,
    InputError,
    MissingColumn,
    QualityError,
)

Result = TypeVar("Result")

FINAL_ERRORS = (ConfigError, MissingColumn, QualityError)
"""Trying again would only repeat these."""


class DayRun(TypedDict):
    """What one run builds. Its steps share the as-of time, so they see the same rows."""

    day: str
    days: list[str]
    """The day, and the recent ones that are still unpublished though their logs have come."""
    as_of: str
    override: str | None


class Outcome(TypedDict):
    built: list[str]
    stopped: dict[str, str]
    unusable: list[str]
    lacking_columns: list[str]
    warnings: dict[str, list[str]]
    """Those that a day did not have when it was last built."""
    staged: list[dict[str, Any]]


def day_of_run(
    config: Config, asked: str | None, interval_start: datetime | None, started: datetime
) -> date:
    """The day asked for, else that of the run's interval, else the day before it was started."""
    zone = ZoneInfo(config.timezone)
    if asked:
        return date.fromisoformat(asked)
    if interval_start:
        return datetime.fromtimestamp(interval_start.timestamp(), zone).date()
    return datetime.fromtimestamp(started.timestamp(), zone).date() - timedelta(days=1)


def waiting_for(config: Config, day: date) -> list[str]:
    """What must still come before the day is built."""
    from ctxunits.pipelines.sources import missing_sources
    from ctxunits.pipelines.stages.days import day_end

    due = day_end(day, config.timezone) + config.airflow.settle
    settled = datetime.fromtimestamp(due // SECOND, UTC)
    return missing_sources(config, day) if datetime.now(UTC) >= settled else [str(settled)]


def plan_run(config: Config, day: date, first: date, override: str | None) -> DayRun:
    """No day before `first` is caught up on. An override is for its own day, so nor is any then."""
    from ctxunits.pipelines.shards.store import ShardStore

    published = ShardStore(config.output).published_days()
    reach = 0 if override else min(config.lake.freeze_after // DAY, (day - first).days)
    recent = (day - timedelta(days=back) for back in range(reach, 0, -1))
    late = [one for one in recent if str(one) not in published and not waiting_for(config, one)]
    days, now = [str(one) for one in (*late, day)], datetime.now(UTC).isoformat()
    return DayRun(day=str(day), days=days, as_of=now, override=override)


def build_until(config: Config, run: DayRun, step: Literal["units", "pack"]) -> Outcome:
    """Builds up to `step`, along with recent days that late logs or labels have made stale."""
    return _on_engine(_build, config, run, step)


def require_files(run: DayRun, outcome: Outcome) -> None:
    """A file of the run's day may still be on its way, so this failure may be worth a retry."""
    if run["day"] in outcome["unusable"]:
        kind = MissingColumn if run["day"] in outcome["lacking_columns"] else InputError
        raise kind(outcome["stopped"][run["day"]])


def require_passed(run: DayRun, packed: Outcome) -> None:
    if cause := packed["stopped"].get(run["day"]):
        raise QualityError(f"{run['day']} was stopped: {cause}")


def publish(config: Config, run: DayRun, packed: Outcome) -> list[str]:
    """If another writer has outdated what was packed, as a backfill can, it is packed again."""
    from ctxunits.jobs import build

    try:
        days = build.publish(config, packed["staged"])
    except CtxunitsError:
        packed = build_until(config, run | {"as_of": datetime.now(UTC).isoformat()}, "pack")
        require_passed(run, packed)
        days = build.publish(config, packed["staged"])
    return [str(day) for day in days]


def load_store(config: Config) -> int:
    """Takes the newly built days to the history stores, if any. Returns the users written."""
    from ctxunits.jobs.load_store import load_stores

    return sum(loaded.users for loaded in load_stores(config))


def retrain(config: Config) -> dict[str, Any] | None:
    """The comparison of the old and the new model, or None if no day has matured since."""
    from ctxunits.jobs import train
    from ctxunits.model.training.splits import ImmatureError

    try:
        return train.retrain(config, Path(config.file).parent / config.airflow.runs)
    except ImmatureError:
        return None


def compact(config: Config) -> None:
    _on_engine(_compact, config)


def clean(config: Config) -> None:
    from ctxunits.jobs.clean import clean

    clean(config)


def report_link(config: Config, day: date | None) -> str:
    """The day's report or, if the gate has not seen the day, the index."""
    from ctxunits.pipelines.shards.filesystem import Filesystem

    reports, page = f"{config.output.rstrip('/')}/reports", "index.html"
    # A lake that cannot be reached may be the very failure that the link goes out with.
    with suppress(CtxunitsError):
        filesystem = Filesystem(reports)
        if day and filesystem.look_for(f"{filesystem.root}/{day}.html"):
            page = f"{day}.html"
    return f"{(config.airflow.report_url or reports).rstrip('/')}/{page}"


def _on_engine(job: Callable[..., Result], config: Config, *arguments: object) -> Result:
    if config.airflow.engine == "spark":
        return submit(config.airflow.spark_submit, job, config, *arguments)
    return job(config, *arguments)


def _build(config: Config, run: DayRun, step: Literal["units", "pack"]) -> Outcome:
    from ctxunits.jobs.build import StoppedDays, build

    try:
        result = build(
            config,
            map(date.fromisoformat, run["days"]),
            engine=config.airflow.engine,
            as_of=datetime.fromisoformat(run["as_of"]),
            override=run["override"],
            refresh=True,
            until=step,
        )
    except StoppedDays as error:
        result = error.result
    return Outcome(
        built=list(map(str, result.built)),
        stopped={str(day): cause for day, cause in result.stopped.items()},
        unusable=list(map(str, result.unusable)),
        lacking_columns=list(map(str, result.lacking_columns)),
        warnings={str(day): found for day, found in result.new_warnings.items()},
        staged=result.staged,
    )


def _compact(config: Config) -> None:
    from ctxunits.jobs.compact import compact

    # Merging the running month each week would write every user's history again each time.
    compact(config, engine=config.airflow.engine, running_month=config.lake.standalone)
