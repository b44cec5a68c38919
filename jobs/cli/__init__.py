"""The command line. Each command imports its job when it runs, so `--help` is quick."""

import sys
from typing import Annotated

import typer

from ctxunits.jobs.cli import comparisons, examples, lake, logs, models, reports, serving, upkeep
from ctxunits.schemas.errors import CtxunitsError

app = typer.Typer(
    help="Exposure logs to context units, packed shards and trained ranking models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for group in (logs, lake, upkeep, examples, reports, models, comparisons, serving):
    app.add_typer(group.commands)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"ctxunits {version('ctxunits')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except CtxunitsError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
