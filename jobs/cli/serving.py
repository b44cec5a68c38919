"""Commands that export and score."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ctxunits.schemas.errors import ConfigError

commands = typer.Typer()

_DAY = ["%Y-%m-%d"]
Device = Literal["cpu", "cuda"]


@commands.command()
def export(
    run: Annotated[Path, Argument(help="The folder that `train` wrote.")],
    out: Annotated[Path | None, Option(help="The bundle. By default RUN/bundle.pt2.")] = None,
    device: Annotated[Device, Option(help="Where the bundle will run.")] = "cpu",
    path: Annotated[
        Literal["mean", "first", "second"] | None,
        Option(help="Of a model with two paths: which scores. By default, as in training."),
    ] = None,
    config: Annotated[
        Path | None, Option(help="The pipeline.yaml, if its lake has moved since training.")
    ] = None,
) -> None:
    """Compile a trained model into one bundle, and check it against the network."""
    from ctxunits.jobs.serving.export import export as export_run

    print(export_run(run, out, device=device, path=path, config=config))


@commands.command()
def score(
    model: Annotated[Path, Argument(help="A bundle, or a run's folder.")],
    out: Annotated[Path, Option(help="The Parquet file to write.")],
    lake: Annotated[
        str | None, Option(help="The lake's folder or URL, or its pipeline.yaml.")
    ] = None,
    requests: Annotated[
        Path | None, Option(help="Raw requests as JSON Lines. Without it, the lake's shards.")
    ] = None,
    day: Annotated[datetime | None, Option(formats=_DAY, help="Only this day's shards.")] = None,
    first: Annotated[datetime | None, Option("--from", formats=_DAY, help="The first day.")] = None,
    last: Annotated[datetime | None, Option("--to", formats=_DAY, help="The last day.")] = None,
    device: Annotated[Device, Option(help="For a run. A bundle has its own.")] = "cpu",
) -> None:
    """Write each candidate's probabilities to Parquet, from shards or from raw requests."""
    if day and (first or last):
        raise ConfigError("--day: give it, or --from and --to, but not both")
    if requests is not None and (day or first or last):
        raise ConfigError("--requests: days choose among shards, and do not apply to it")
    from ctxunits.jobs.config import load_config
    from ctxunits.jobs.serving import batches

    if lake is not None and Path(lake).is_file():
        lake = load_config(lake).output
    if requests is not None:
        rows = batches.score_requests(model, requests, out, lake, device=device)
    elif lake is not None:
        days = day.date() if day else (first and first.date(), last and last.date())
        rows = batches.score_shards(model, lake, out, days, device=device)
    else:
        raise ConfigError("name what to score: --lake for its shards, or --requests")
    print(f"{out}: {rows:,} candidates")
