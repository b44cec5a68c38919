"""The command that compares models."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

commands = typer.Typer()


@commands.command()
def compare(
    file: Annotated[Path, Argument(help="A YAML file of the entries to train, and the seeds.")],
    out: Annotated[Path, Option(help="The folder for runs, table and plot. It resumes there.")],
    workers: Annotated[int, Option(min=1, help="Trainings at once, of one thread each.")] = 1,
    part: Annotated[
        Literal["valid", "test"], Option(help="What the table shows. Choose settings on valid.")
    ] = "test",
) -> None:
    """Train several models or settings over the same seeds, and write a table and a plot."""
    from ctxunits.jobs import compare as job
    from ctxunits.model.comparison import as_markdown

    rows = job.compare(file, out, workers=workers, part=part)
    print(as_markdown(rows))
    print(f"Table: {out / 'comparison.csv'}\nPlot:  {out / 'comparison.png'}")
