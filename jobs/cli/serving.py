"""Commands that export, score and serve."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ctxunits.jobs.cli.lake import ConfigFile
from ctxunits.jobs.process import starting_up
from ctxunits.schemas.errors import ConfigError

commands = typer.Typer()

_DAY = ["%Y-%m-%d"]
Device = Literal["cpu", "cuda"]
Store = Annotated[
    str | None,
    Option(
        metavar="URL|FILE",
        help="The history store: redis://HOST:PORT/DATABASE, or a file. By default CTXUNITS_STORE, "
        "or serving.store, or else the lake's embedded one.",
    ),
]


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


@commands.command()
def serve(
    model: Annotated[
        Path, Argument(help="A bundle or a run's folder. It is watched, so runs/current will do.")
    ],
    lake: Annotated[str, Option(help="The lake's folder or URL, or its pipeline.yaml.")],
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None,
        Option(
            envvar="CTXUNITS_TOKEN",
            help="What callers send as `Authorization: Bearer`. Prefer the variable, which no "
            "list of processes shows.",
        ),
    ] = None,
    store: Store = None,
    workers: Annotated[
        int | None,
        Option(min=1, help="Processes that score. By default one for two cores, up to 4."),
    ] = None,
    max_wait: Annotated[
        float, Option(min=0, help="Seconds of queued work past which a request gets a 503.")
    ] = 0.5,
    poll: Annotated[
        float, Option(min=0.05, help="Seconds between looks at the model and the lake.")
    ] = 2.0,
    device: Annotated[Device, Option(help="For a run. A bundle has its own.")] = "cpu",
) -> None:
    """Rank live requests over HTTP, with histories that take new events at once."""
    from ctxunits.jobs.config import load_config
    from ctxunits.jobs.load_store import named_store
    from ctxunits.jobs.server.settings import Settings, default_workers

    try:
        from ctxunits.jobs.server.serve import serve as run_server
    except ModuleNotFoundError as error:
        raise ConfigError(f"serve needs {error.name}: `pip install 'ctxunits[serve]'`") from None

    config = load_config(lake) if Path(lake).is_file() else None
    lake = config.output if config else lake
    store, workers = named_store(lake, config, store), workers or default_workers()
    token = token and token.strip()  # A secret's file often ends in a line break.
    run_server(Settings(model, lake, store, host, port, token, workers, max_wait, poll, device))


@commands.command()
def load_store(config: ConfigFile, store: Store = None) -> None:
    """Bring a history store up to date with the lake. A running server does so by itself."""
    with starting_up():
        from ctxunits.jobs.config import load_config
        from ctxunits.jobs.load_store import load_store
        from ctxunits.pipelines.stages.days import describe_days

    days, users = load_store(load_config(config), store)
    print(f"days read: {describe_days(days) or 'none'}; users written: {users:,}")
