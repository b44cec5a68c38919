"""`verify`: reads a whole lake back, and names what is lost or damaged."""

from functools import partial

from ctxunits.jobs.engines import Engine
from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.lake import names
from ctxunits.pipelines.lake.contents import Damage, check_file
from ctxunits.pipelines.planning.cleaning import table_files
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import InputError


def verify(
    config: Config, *, engine: str | Engine = "local", master: str | None = None
) -> list[str]:
    """Checks every file that is in use, and returns a line for each that is lost or damaged.

    Damage is noted in the lake, so that the next `build` makes again what it can.
    """
    with open_workspace(config, engine, master, writing=False) as work:
        if not work.contents.files:
            raise InputError(f"{config.output}: no day is built; run `ctxunits build` first")
        damage = _check(work, _files_in_use(work))
    if damage:
        # A writer may have removed or replaced those files meanwhile.
        with open_workspace(config, engine, master) as work:
            damage = _check(work, _files_in_use(work) & damage.keys())
            work.publisher.contents = work.contents.with_damage(damage)
            work.publisher.finish()
    return [f"{work.lake.url(path)}: {cause}" for path, cause in sorted(damage.items())]


def _files_in_use(work: Workspace) -> set[str]:
    contents = work.contents
    documents = contents.files.keys() & names.DOCUMENTS
    manifests = map(names.manifest_path, contents.manifests)
    return {*contents.sizes, *table_files(work.lake), *documents, *manifests}


def _check(work: Workspace, paths: set[str]) -> Damage:
    """Returns what is wrong with these files, and with the pointers, records and manifests."""
    contents = work.contents
    files = [contents.shards.get(p, p) for p in sorted(paths) if not p.endswith("manifest.json")]
    found = work.engine.map(partial(check_file, work.lake), files)
    seen = {p: why for p, why in contents.damage.items() if p in paths or p.endswith(".json")}
    damage = {path: cause for some in (*found, seen) for path, cause in some.items()}
    if contents.unlisted_days and not any(p.startswith(("units/_", "records")) for p in damage):
        damage["units/_delta_log"] = f"it differs from the record of {contents.unlisted_days[0]}"
    return damage
