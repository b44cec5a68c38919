"""Commands that report on quality."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

commands = typer.Typer()


@commands.command()
def report(
    config: Annotated[Path, Argument(help="The pipeline.yaml.")],
    day: Annotated[datetime | None, Option(formats=["%Y-%m-%d"], help="Only this day.")] = None,
) -> None:
    """Write the HTML quality report, and print where it is."""
    from ctxunits.jobs import report as job
    from ctxunits.jobs.config import load_config

    print(job.report(load_config(config), day.date() if day else None))
