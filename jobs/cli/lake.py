"""Commands that build and maintain the lake."""

import logging
from datetime import date, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ctxunits.jobs.process import starting_up
from ctxunits.pipelines.quality.validator import shared_validator
from ctxunits.schemas.errors import ConfigError

commands = typer.Typer()


class EngineName(StrEnum):
    LOCAL = "local"
    SPARK = "spark"


def _day_option(name: str, meaning: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        name, parser=date.fromisoformat, metavar="YYYY-MM-DD", help=meaning
    )
    return option


ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The pipeline.yaml.")]
Engine = Annotated[EngineName, typer.Option(help="Where the work runs.")]
Master = Annotated[str | None, typer.Option(help="The Spark master, such as spark://host:7077.")]
AsOf = Annotated[
    datetime | None,
    typer.Option(
        parser=datetime.fromisoformat,
        metavar="TIME",
        help="Ignore rows after this ISO time. By default, now.",
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List what would be done, and do nothing.")]


@commands.command()
def build(
    config: ConfigFile,
    day: Annotated[date | None, _day_option("--day", "This day.")] = None,
    first: Annotated[date | None, _day_option("--from", "The first day of a range.")] = None,
    last: Annotated[date | None, _day_option("--to", "The last day of a range.")] = None,
    engine: Engine = EngineName.LOCAL,
    master: Master = None,
    as_of: AsOf = None,
    override: Annotated[
        str | None, typer.Option(metavar="REASON", help="Publish despite the quality gate.")
    ] = None,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Build the days even if frozen or up to date.")
    ] = False,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Also publish later days that have gone stale.")
    ] = False,
    same_meaning: Annotated[
        bool, typer.Option("--same-meaning", help="A source's new mapping means what its old did.")
    ] = False,
    buckets: Annotated[
        int | None, typer.Option(min=1, help="How many tasks share the users. By default, by size.")
    ] = None,
    dry_run: DryRun = False,
) -> None:
    """Build and publish days: by default, all that have rows and are not up to date."""
    if not dry_run:
        shared_validator()  # Its start is the longest step of a small build.
    with starting_up():
        from ctxunits.jobs.build import StoppedDays, build
        from ctxunits.jobs.config import load_config
        from ctxunits.pipelines.stages.days import describe_days

    _show_progress()
    days, stop = _chosen_days(day, first, last), None
    try:
        result = build(
            load_config(config),
            days,
            engine=engine.value,
            master=master,
            as_of=as_of,
            buckets=buckets,
            override=override,
            rebuild=rebuild,
            refresh=refresh,
            same_meaning=same_meaning,
            dry_run=dry_run,
        )
    except StoppedDays as error:
        result, stop = error.result, error
    if dry_run:
        for stale, why in result.built.items():
            print(f"would build the units of {stale}: {why}")
    outcomes = {
        "would publish" if dry_run else "published": result.published,
        "up to date": result.unchanged,
        "stopped": list(result.stopped),
    }
    for outcome, listed in outcomes.items():
        if listed:
            print(f"{outcome}: {describe_days(listed)}")
    if result.remarks:
        print(result.remarks)
    if stop:
        raise stop


@commands.command()
def status(config: ConfigFile, as_of: AsOf = None) -> None:
    """Show each day as missing, stopped, immature, stale, published or frozen, and why."""
    with starting_up():
        from ctxunits.jobs.config import load_config
        from ctxunits.jobs.status import status

    days = status(load_config(config), as_of)
    print(f"{'day':10}  {'state':9}  {'requests':>13}  why")
    for day in days:
        print(f"{day.day}  {day.state:9}  {day.requests:13,}  {day.why}".rstrip())


@commands.command()
def compact(
    config: ConfigFile,
    engine: Engine = EngineName.LOCAL,
    master: Master = None,
    dry_run: DryRun = False,
) -> None:
    """Merge each month's shard sets into one with the same examples."""
    with starting_up():
        from ctxunits.jobs.compact import compact
        from ctxunits.jobs.config import load_config
        from ctxunits.pipelines.stages.days import describe_days

    _show_progress()
    days = compact(load_config(config), engine=engine.value, master=master, dry_run=dry_run)
    print(f"{'would merge' if dry_run else 'merged'}: {describe_days(days) or 'nothing'}")


@commands.command()
def forget(
    config: ConfigFile,
    user: Annotated[list[str], typer.Option(help="A user's id in the logs. May be repeated.")],
    engine: Engine = EngineName.LOCAL,
    master: Master = None,
) -> None:
    """Erase users from the lake, for good. The logs themselves are not touched."""
    from ctxunits.jobs.config import load_config
    from ctxunits.jobs.forget import forget
    from ctxunits.pipelines.stages.days import describe_days

    _show_progress()
    erased = forget(load_config(config), user, engine=engine.value, master=master)
    print(f"erased {erased.units:,} units; days rewritten: {describe_days(erased.days) or 'none'}")


@commands.command()
def clean(
    config: ConfigFile,
    retention: Annotated[
        str | None, typer.Option(help="Such as 12h or 0. By default, lake.retention.")
    ] = None,
    dry_run: DryRun = False,
) -> None:
    """Remove the files that nothing has named for the retention time."""
    from ctxunits.jobs.clean import clean
    from ctxunits.jobs.config import load_config
    from ctxunits.schemas.config.base import parse_duration

    _show_progress()
    try:
        age = None if retention is None else parse_duration(retention)
    except ValueError as error:
        raise ConfigError(f"--retention: {error}") from None
    cleaned = clean(load_config(config), age, dry_run=dry_run)
    for path in cleaned.paths if dry_run else ():
        print(path)
    did = "would remove" if dry_run else "removed"
    print(f"{did} {len(cleaned.paths):,} files of {cleaned.size / 1e6:,.1f} MB")


def _chosen_days(day: date | None, first: date | None, last: date | None) -> list[date] | None:
    if day and (first or last):
        raise ConfigError("--day: give either it or --from and --to")
    if first and last and first <= last:
        return [first + timedelta(step) for step in range((last - first).days + 1)]
    if first or last:
        raise ConfigError("--from and --to: give both, with the earlier day first")
    return [day] if day else None


def _show_progress() -> None:
    log = logging.getLogger("ctxunits")
    log.setLevel(logging.INFO)
    log.handlers = [logging.StreamHandler()]
