"""Commands that show examples."""

import sys
from datetime import date
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ctxunits.jobs.cli.lake import AsOf, day_option
from ctxunits.jobs.process import starting_up

commands = typer.Typer()


@commands.command()
def dump(
    config: Annotated[Path, Argument(help="The pipeline.yaml.")],
    day: Annotated[str | None, Option(metavar="YYYY-MM-DD", help="Only this day.")] = None,
    request: Annotated[str | None, Option(metavar="ID", help="Only this request.")] = None,
    table: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write Parquet there instead: a flat row for each candidate."),
    ] = None,
) -> None:
    """Print published examples as JSON lines, with the log's own ids."""
    with starting_up():
        from ctxunits.jobs.config import load_config
        from ctxunits.jobs.dump import dump_lines, dump_table

    if table is not None:
        print(f"{table}: {dump_table(load_config(config), table, day, request):,} candidates")
        return
    for lines in dump_lines(load_config(config).output, day, request):
        sys.stdout.buffer.write(lines.encode())


@commands.command()
def explain(
    config: Annotated[Path, Argument(help="The pipeline.yaml.")],
    request: Annotated[str, Option(metavar="ID", help="The request, by the id in the logs.")],
    day: Annotated[date | None, day_option("--day", "Only this day.")] = None,
    as_of: AsOf = None,
) -> None:
    """Show a request's raw rows, the unit that they made, and why each action matched or not."""
    with starting_up():
        from ctxunits.jobs.config import load_config
        from ctxunits.jobs.explain import describe, explain

    print(describe(explain(load_config(config), request, day, as_of)))
