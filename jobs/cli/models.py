"""Commands that train and judge models."""

import json
import os
import shlex
import shutil
import sys
import tempfile
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from ctxunits.jobs.cli import evaluations
from ctxunits.jobs.process import starting_up
from ctxunits.schemas.training import Kernels

commands = typer.Typer()

DAY = ["%Y-%m-%d"]
ConfigFile = Annotated[Path, Argument(help="The pipeline.yaml whose lake to read.")]
FirstDay = Annotated[datetime | None, Option("--from", formats=DAY, help="The first day to use.")]
LastDay = Annotated[datetime | None, Option("--to", formats=DAY, help="The last day to use.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default CUDA, if there is a GPU.")]
KernelChoice = Annotated[Kernels | None, Option(help="auto is Triton on CUDA, torch elsewhere.")]


@commands.command()
def demo(
    folder: Annotated[
        Path | None, Argument(help="Where to put it all. By default a new temporary folder.")
    ] = None,
) -> None:
    """Simulate logs, build and validate them, and train a small UniCon."""
    from ctxunits.jobs import demo

    result = demo.demo(folder or tempfile.mkdtemp(prefix="ctxunits-demo-"))
    evaluations.print_parts(result.metrics)
    auc = result.metrics["test"]["auc"]
    print(f"Test AUC {auc:.3f}; knowing each user's hidden taste would give {result.best_auc:.3f}")
    print(f"Config: {result.config}")
    print(f"Report: {result.report}")
    print(f"Run:    {result.run}")
    print("\nTo serve it, and then to ask it from another terminal:")
    # As it was called, since `make demo` runs it from an environment that is not on the PATH.
    is_on_path = shutil.which("ctxunits") == sys.argv[0] or Path(sys.argv[0]).name != "ctxunits"
    program = "ctxunits" if is_on_path else shlex.quote(str(Path(sys.argv[0]).absolute()))
    print(program + result.serve_command.removeprefix("ctxunits"))
    print(result.curl_command)


@commands.command()
def simulate(
    folder: Annotated[Path, Argument(help="Where to write the logs and their pipeline.yaml.")],
    workload: Annotated[
        Literal["small", "cafes", "standard"],
        Option(help="The settings that the other options change."),
    ] = "small",
    days: Annotated[int | None, Option(help="How many days.")] = None,
    start: Annotated[datetime | None, Option(formats=DAY, help="The first day.")] = None,
    requests: Annotated[int | None, Option(help="Requests a day.")] = None,
    users: Annotated[int | None, Option(help="How many users.")] = None,
    items: Annotated[int | None, Option(help="Items in the catalogue.")] = None,
    pool: Annotated[int | None, Option(help="Candidates of each request.")] = None,
    candidates: Annotated[bool | None, Option(help="Whether candidates are logged.")] = None,
    lost_exposures: Annotated[float | None, Option(help="Share of shown items not logged.")] = None,
    max_units: Annotated[int | None, Option(help="History length in the config.")] = None,
    seed: Annotated[int, Option(help="The same seed gives the same logs.")] = 0,
) -> None:
    """Write simulated logs and their pipeline.yaml."""
    from ctxunits.pipelines import simulator

    changes = _given(
        days=days,
        start=start and start.date(),
        requests=requests,
        users=users,
        items=items,
        pool=pool,
        log_candidates=candidates,
        lost_exposures=lost_exposures,
        max_units=max_units,
        seed=seed,
    )
    logs = simulator.simulate(folder, replace(simulator.WORKLOADS[workload], **changes))
    counts = ", ".join(f"{name} {rows:,}" for name, rows in logs.rows.items())
    print(f"{logs.days[0]} to {logs.days[-1]}, rows: {counts}")
    print(f"Next: ctxunits build {logs.config}")


@commands.command()
def train(
    config: ConfigFile,
    out: Annotated[Path, Option(help="The run's folder. A run that was stopped there resumes.")],
    model: Annotated[str | None, Option(help="The network: unicon, say, or module:NAME.")] = None,
    size: Annotated[str | None, Option(help="Its size, such as tiny or large.")] = None,
    seed: Annotated[int | None, Option(help="Decides the first weights and batch order.")] = None,
    epochs: Annotated[int | None, Option(help="The most passes over the training days.")] = None,
    max_steps: Annotated[int | None, Option(help="The most optimiser steps.")] = None,
    first: FirstDay = None,
    last: LastDay = None,
    start_from: Annotated[
        Path | None, Option(help="An earlier run, to continue on the days that it has not seen.")
    ] = None,
    device: Device = None,
    kernels: KernelChoice = None,
) -> None:
    """Train a model. Options here override the config's training section."""
    with starting_up():
        from ctxunits.jobs import train
        from ctxunits.jobs.config import load_config

    changes = _given(
        model=model,
        size=size,
        seed=seed,
        epochs=epochs,
        max_steps=max_steps,
        device=device,
        kernels=kernels,
    )
    days = _iso(first), _iso(last)
    metrics = train.train(load_config(config), out, days=days, start_from=start_from, **changes)
    if _is_first_rank():
        evaluations.print_parts(metrics)
        print(f"Metrics: {out / 'metrics.json'}")


@commands.command()
def evaluate(
    config: ConfigFile,
    run: Annotated[Path, Argument(help="A run's folder, or that of one of its checkpoints.")],
    day: Annotated[datetime | None, Option(formats=DAY, help="The one day to use.")] = None,
    first: FirstDay = None,
    last: LastDay = None,
    against: Annotated[
        Path | None, Option(metavar="RUN", help="Also give the paired difference from this run.")
    ] = None,
    importance: Annotated[
        bool, Option("--importance", help="Also rank the features by shuffling each.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    device: Device = None,
    kernels: KernelChoice = None,
) -> None:
    """Measure a checkpoint on any days, by domain and history length. By default, its test part."""
    from ctxunits.jobs.config import load_config
    from ctxunits.model import training

    if day and (first or last):
        raise typer.BadParameter("give either --day, or --from and --to")
    days = (_iso(day or first), _iso(day or last)) if day or first or last else None
    options = _given(device=device, kernels=kernels)
    pipeline = load_config(config)
    names = pipeline.features.column_names(pipeline.action_names)
    report = training.evaluate(
        pipeline.output,
        run,
        days,
        against=against,
        importance=importance,
        column_names=names,
        **options,
    )
    if not _is_first_rank():
        return
    if report["overlaps_training"]:
        typer.echo("note: these days are not all later than the training part", err=True)
    if against and report["against"]["other"]["overlaps_training"]:
        typer.echo(f"note: these days are not all later than {against}'s training part", err=True)
    if as_json:
        print(json.dumps(report, indent=2, ensure_ascii=False))
        return
    evaluations.print_evaluation(report)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _iso(day: datetime | None) -> str | None:
    return day.date().isoformat() if day else None


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
