"""The command line. Each command imports its job when it runs, so `--help` is quick."""

import sys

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


def main() -> None:
    try:
        app()
    except CtxunitsError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
