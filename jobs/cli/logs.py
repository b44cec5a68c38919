"""Commands that map logs."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ctxunits.jobs.cli.answers import AsJson, JsonCommand, answering
from ctxunits.schemas.errors import ConfigError

commands = typer.Typer()


@commands.command()
def init(
    logs: Annotated[list[str], Argument(help="Log files, folders, globs or URLs.")],
    preset: Annotated[
        str | None,
        Option(
            help="A known layout: algolia, ga4, segment, snowplow, metarank, ubi, ebnerd, "
            "kuairand, mind or taac. By default it is recognised; none drafts from the rows."
        ),
    ] = None,
    out: Annotated[Path, Option(help="Where to write the config.")] = Path("pipeline.yaml"),
    force: Annotated[bool, Option("--force", help="Overwrite the config if it exists.")] = False,
) -> None:
    """Write a commented pipeline.yaml for some logs, from a preset or from their rows."""
    from ctxunits.jobs.init import write_config

    written = write_config(logs, preset, out, force)
    if written.preset:
        print(f"Wrote {written.path} from the preset {written.preset}.")
    elif not written.missing:
        print(f"Wrote {written.path}. The evidence stands beside each choice: go over them.")
    for remark in written.remarks:
        print(f"  {remark}")
    if written.missing:
        missing = "; ".join(written.missing)
        raise ConfigError(f"{written.path}: it was written, but is not ready; see {missing}")
    print(f"Next: ctxunits check {shlex.quote(str(written.path))}")


@commands.command(cls=JsonCommand)
def check(
    config: Annotated[Path, Argument(help="The pipeline.yaml to try.")], as_json: AsJson = False
) -> None:
    """Try the mapping on a sample of users, and write nothing."""
    from ctxunits.jobs.check import check, describe, document_of
    from ctxunits.jobs.config import load_config

    with answering(as_json) as answer:
        found = check(load_config(config))
        if as_json:
            answer |= document_of(found)
        else:
            print(describe(found))


@commands.command()
def schema() -> None:
    """Print the JSON Schema of pipeline.yaml, which gives editors completion."""
    from ctxunits.schemas.config import Config

    print(json.dumps(Config.model_json_schema(), indent=1))
