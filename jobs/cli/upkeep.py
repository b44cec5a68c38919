"""Commands that maintain the lake."""

from pathlib import Path
from typing import Annotated

import typer

from ctxunits.jobs.cli.lake import ConfigFile, DryRun, Engine, EngineName, Master, show_progress
from ctxunits.jobs.cli.serving import Store
from ctxunits.jobs.process import starting_up
from ctxunits.schemas.errors import ConfigError, InputError

commands = typer.Typer()


@commands.command()
def compact(
    config: ConfigFile,
    engine: Engine = EngineName.LOCAL,
    master: Master = None,
    dry_run: DryRun = False,
) -> None:
    """Merge each month's shard sets into one with the same examples."""
    with starting_up():
        from ctxunits.jobs.compact import compact
        from ctxunits.jobs.config import load_config
        from ctxunits.pipelines.stages.days import describe_days

    show_progress()
    days = compact(load_config(config), engine=engine.value, master=master, dry_run=dry_run)
    print(f"{'would merge' if dry_run else 'merged'}: {describe_days(days) or 'nothing'}")


@commands.command()
def forget(
    config: ConfigFile,
    user: Annotated[
        list[str] | None, typer.Option(help="A user's id in the logs. May be repeated.")
    ] = None,
    users_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A UTF-8 file with an id on each line.")
    ] = None,
    engine: Engine = EngineName.LOCAL,
    master: Master = None,
    store: Store = None,
) -> None:
    """Erase users from the lake and its history stores, for good. The logs are not touched."""
    from ctxunits.jobs.config import load_config
    from ctxunits.jobs.forget import forget
    from ctxunits.pipelines.stages.days import describe_days

    show_progress()
    ids = [*(user or ()), *(_read_ids(users_file) if users_file else ())]
    erased = forget(load_config(config), ids, engine=engine.value, master=master, store=store)
    print(f"erased {erased.units:,} units; days rewritten: {describe_days(erased.days) or 'none'}")
    for absent in erased.not_found:
        print(f"not found in the lake: {absent}")


@commands.command()
def clean(
    config: ConfigFile,
    retention: Annotated[
        str | None, typer.Option(help="Such as 12h or 0. By default, lake.retention.")
    ] = None,
    dry_run: DryRun = False,
) -> None:
    """Remove the files that nothing has named for the retention time."""
    from ctxunits.jobs.clean import clean
    from ctxunits.jobs.config import load_config
    from ctxunits.schemas.config.base import parse_duration

    show_progress()
    try:
        age = None if retention is None else parse_duration(retention)
    except ValueError as error:
        raise ConfigError(f"--retention: {error}") from None
    cleaned = clean(load_config(config), age, dry_run=dry_run)
    for path in cleaned.paths if dry_run else ():
        print(path)
    did = "would remove" if dry_run else "removed"
    print(f"{did} {len(cleaned.paths):,} files of {cleaned.size / 1e6:,.1f} MB")


@commands.command()
def verify(
    path: Annotated[Path, typer.Argument(help="A pipeline.yaml, a run's folder or a bundle.")],
    engine: Engine = EngineName.LOCAL,
    master: Master = None,
) -> None:
    """Read a whole lake, run or bundle back, and name every file that is lost or damaged."""
    if path.is_dir() or path.suffix == ".pt2":
        from ctxunits.model.verify import verify_model

        faults, advice = verify_model(path), ""
    else:
        from ctxunits.jobs.config import load_config
        from ctxunits.jobs.verify import verify

        faults = verify(load_config(path), engine=engine.value, master=master)
        advice = "; `ctxunits build` makes again what it can"
    print("\n".join(faults) or "every file is sound")
    if faults:
        raise InputError(f"{path}: files lost or damaged: {len(faults):,}{advice}")


def _read_ids(file: Path) -> list[str]:
    try:
        return list(filter(str.strip, file.read_text("utf-8-sig").splitlines()))
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--users-file: {file}: {error}") from None
