"""Commands that build the lake, and say what state it is in."""

import logging
from datetime import date, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ctxunits.jobs.cli.answers import AsJson, JsonCommand, answering, output_to_stderr
from ctxunits.jobs.process import starting_up
from ctxunits.pipelines.quality.validator import shared_validator
from ctxunits.schemas.errors import ConfigError

if TYPE_CHECKING:
    from ctxunits.jobs.build import BuildResult

commands = typer.Typer()


class EngineName(StrEnum):
    LOCAL = "local"
    SPARK = "spark"


def _to_day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a day; write it as in 2026-03-01") from None


def _to_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not a time; write it as in 2026-03-01T08:00 or 2026-03-01T08:00+09:00"
        ) from None


def day_option(name: str, meaning: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        name, parser=_to_day, metavar="YYYY-MM-DD", help=meaning
    )
    return option


ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The pipeline.yaml.")]
Engine = Annotated[EngineName, typer.Option(help="Where the work runs.")]
Master = Annotated[
    str | None, typer.Option(help="A Spark master, or sc://host:15002 for Spark Connect.")
]
AsOf = Annotated[
    datetime | None,
    typer.Option(
        parser=_to_time, metavar="TIME", help="Ignore rows after this ISO time. By default, now."
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List what would be done, and do nothing.")]


@commands.command(cls=JsonCommand)
def build(
    config: ConfigFile,
    day: Annotated[date | None, day_option("--day", "This day.")] = None,
    first: Annotated[
        date | None, day_option("--from", "The first day. With no --to, all from it on.")
    ] = None,
    last: Annotated[date | None, day_option("--to", "The last day of a range.")] = None,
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
    allow_loss: Annotated[
        bool, typer.Option("--allow-loss", help="Let the days shrink, or be withdrawn.")
    ] = False,
    buckets: Annotated[
        int | None, typer.Option(min=1, help="How many tasks share the users. By default, by size.")
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Build and publish days: by default, all that have rows and are not up to date."""
    with answering(as_json) as answer:
        if not dry_run:
            shared_validator()  # Its start is the longest step of a small build.
        with starting_up():
            from ctxunits.jobs.build import StoppedDays, build
            from ctxunits.jobs.config import load_config

        show_progress()
        days, stop = _chosen_days(day, first, last), None
        try:
            result = build(
                load_config(config),
                days,
                since=None if last else first,
                engine=engine.value,
                master=master,
                as_of=as_of,
                buckets=buckets,
                override=override,
                rebuild=rebuild,
                refresh=refresh,
                same_meaning=same_meaning,
                allow_loss=allow_loss,
                dry_run=dry_run,
            )
        except StoppedDays as error:
            result, stop = error.result, error
        if as_json:
            answer |= vars(result) | {"dry_run": dry_run}
            del answer["staged"]
        else:
            _print_result(result, dry_run)
        if stop:
            raise stop


def _print_result(result: "BuildResult", dry_run: bool) -> None:
    from ctxunits.pipelines.stages.days import describe_days

    if dry_run:
        for stale, why in result.built.items():
            print(f"would build the units of {stale}: {why}")
    outcomes = {
        "would publish" if dry_run else "published": result.published,
        "up to date": result.unchanged,
        "withdrawn": result.withdrawn,
        "stopped": list(result.stopped),
    }
    for outcome, listed in outcomes.items():
        if listed:
            print(f"{outcome}: {describe_days(listed)}")
    for late in sorted(result.waiting.keys() - result.stopped.keys()):
        print(f"{late} is {result.waiting[late]}")
    if result.remarks:
        print(result.remarks)


@commands.command(cls=JsonCommand)
def status(
    config: ConfigFile,
    as_of: AsOf = None,
    last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the newest N days.")
    ] = None,
    as_json: AsJson = False,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Print gauges in Prometheus's text format.")
    ] = False,
) -> None:
    """Show each day as missing, stopped, immature, stale, published or frozen, and why."""
    with starting_up():
        from ctxunits.jobs.config import load_config
        from ctxunits.jobs.monitoring import figures

    with answering(as_json) as answer, output_to_stderr():
        if as_json and prometheus:
            raise ConfigError("--prometheus: give either it or --json")
        pipeline = load_config(config)
        days = figures(pipeline, as_of, last)
        answer |= {"lake": pipeline.output, "days": days}
    if prometheus:
        from ctxunits.jobs.prometheus import prometheus_text

        typer.echo(prometheus_text(pipeline.output, days), nl=False)
    elif not as_json and not days:
        print("There is no day yet: no log that can be read has a row up to the as-of time.")
    elif not as_json:
        print(f"{'day':10}  {'state':9}  {'requests':>13}  why")
        for day in days:
            print(f"{day.day}  {day.state:9}  {day.requests:13,}  {day.why}".rstrip())


def _chosen_days(day: date | None, first: date | None, last: date | None) -> list[date] | None:
    if day and (first or last):
        raise ConfigError("--day: give either it or --from and --to")
    if first and last and first <= last:
        return [first + timedelta(step) for step in range((last - first).days + 1)]
    if last:
        raise ConfigError("--to: give --from as well, with the earlier day")
    return [day] if day else None


def show_progress() -> None:
    log = logging.getLogger("ctxunits")
    log.setLevel(logging.INFO)
    log.handlers = [logging.StreamHandler()]
