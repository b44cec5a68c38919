"""`forget`: erases users from everything in the lake, and keeps later builds from reading them."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date

from ctxunits.jobs.engines import Engine
from ctxunits.jobs.load_store import load_stores
from ctxunits.jobs.report import write_missing_pages
from ctxunits.jobs.steps.erase import Erased, erase_pending
from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.planning.observe import observe_lake
from ctxunits.pipelines.planning.planner import refuse_other_shape
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError


@dataclass(frozen=True)
class Forgotten:
    units: int
    """How many units were erased from the table."""
    days: list[date]
    """The days that were published anew, or lost their last example."""
    not_found: list[str]
    """The ids of which the lake held nothing. Later builds leave them out all the same."""


def forget(
    config: Config,
    users: str | int | Iterable[str | int],
    *,
    engine: str | Engine = "local",
    master: str | None = None,
    store: str | None = None,
) -> Forgotten:
    """Erases one user, or several. It needs no logs, and the next job finishes it if it is cut off.

    Old versions of the table go, and so does every shard set that held or counted one of the users,
    which stops any training run that is reading it. They also leave the history stores: this
    `store`, and those that `load_stores` finds.
    """
    ids = {str(user).strip() for user in ([users] if isinstance(users, str | int) else users)}
    if not ids or "" in ids:
        raise ConfigError("--user: name at least one user, by the id in the logs")

    def erase(work: Workspace) -> Erased:
        if refusal := refuse_other_shape(observe_lake(config, work.contents), config):
            raise ConfigError(refusal)
        work.publisher.write_forgotten(work.contents.forgotten.adding(map(hash_id, ids)))
        erased = erase_pending(work)
        write_missing_pages(config, work.lake, work.contents.records)
        return erased

    with open_workspace(config, engine, master) as work:
        erased = work.run(erase)
    load_stores(config, store)
    absent = sorted(user for user in ids if hash_id(user) not in erased.found)
    return Forgotten(erased.units, erased.days, absent)
