"""Commands that train and judge models."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

commands = typer.Typer()


@commands.command()
def simulate(
    folder: Annotated[Path, Argument(help="Where to write the logs and their pipeline.yaml.")],
    workload: Annotated[
        Literal["small", "standard"], Option(help="The settings that the other options change.")
    ] = "small",
    days: Annotated[int | None, Option(help="How many days.")] = None,
    start: Annotated[datetime | None, Option(formats=["%Y-%m-%d"], help="The first day.")] = None,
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


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
