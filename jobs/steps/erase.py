"""Erases the users whose erasure is pending. Any step of it can be done twice."""

import logging
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import partial
from itertools import compress

import polars as pl

from ctxunits.jobs.steps.mend import measured_again, mended_contents
from ctxunits.jobs.steps.pack import pack_days
from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.lake import erasure, names
from ctxunits.pipelines.lake.contents import Contents, read_contents
from ctxunits.pipelines.lake.erasure import Users
from ctxunits.pipelines.lake.links import StoredLinks, erase_from_links
from ctxunits.pipelines.lake.records import DayRecord, ForgottenUsers, Records
from ctxunits.pipelines.lake.units_table import UnitsFile
from ctxunits.pipelines.planning.cleaning import unnamed_files
from ctxunits.pipelines.planning.observe import observe_lake
from ctxunits.pipelines.planning.planner import days_reached, plan_forgetting, refuse_other_shape
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.stages.links import FORGOTTEN_USER, first_links
from ctxunits.pipelines.stages.nesting import table_schema
from ctxunits.pipelines.stages.rows import hashes_of
from ctxunits.schemas.errors import ConfigError, InputError, QualityError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Erased:
    units: int = 0
    days: list[date] = field(default_factory=list)
    """The days that were published anew, or lost their last example."""
    found: Users = frozenset()


def can_erase(work: Workspace) -> bool:
    """Whether an erasure is pending, and the units and links that it goes through are sound."""
    return bool(work.contents.forgotten.pending) and not _damaged(work, work.contents)


def note_late_logins(work: Workspace, records: Records, made: Mapping[date, DayRecord]) -> bool:
    """Marks for erasure the devices whose login, in these new days, is a forgotten user's.

    `forget` could not know of them. Returns whether there are any that the lake holds rows of.
    """
    forgotten = work.contents.forgotten
    new = [file for record in made.values() for file in record.link_files]
    if not (new and forgotten.user_hashes):
        return False
    used = StoredLinks(work.lake, new).of_users([hash_id(FORGOTTEN_USER)])["device"]
    stored = StoredLinks(work.lake, [*records.links(max(made), without=made), *new])
    logins = first_links(stored.of_devices(used.filter(~used.is_in(list(forgotten.user_hashes)))))
    if not (devices := frozenset(logins.filter(user_id=FORGOTTEN_USER)["device"])):
        return False
    near, others = _may_hold(work.contents, records, devices)
    paths = {*(file.path for file in near), *others} - work.contents.damage.keys()
    traces = work.engine.map(partial(erasure.find_traces, work.lake, devices), sorted(paths))
    if held := devices & {user for found in traces for user in found.users}:
        _log.warning("erasing further devices on which forgotten users logged in: %d", len(held))
        work.publisher.write_forgotten(forgotten.adding(held))
    return bool(held)


def erase_pending(work: Workspace) -> Erased:
    """Takes those users out of the tables and records, and then out of the shards."""
    forgotten, publisher = work.contents.forgotten, work.publisher
    if not (users := forgotten.pending):
        return Erased()
    contents = mended_contents(work)
    if refusal := refuse_other_shape(observe_lake(work.config, contents), work.config):
        raise ConfigError(refusal)
    if damaged := _damaged(work, contents):
        raise InputError(
            f"{work.lake.url(damaged)}: {contents.damage[damaged]}; run `ctxunits build`, which "
            "mends that and then finishes the erasure"
        )

    records = contents.records
    devices, heirs, linked = _linked(work, records, users)
    if not devices <= users:
        publisher.write_forgotten(forgotten := forgotten.adding(devices))
    users |= devices
    files = [file for record in records.committed.values() for file in record.units]
    near, others = _may_hold(contents, records, users | heirs)
    publisher.remove([path for path in others if path in contents.damage])
    others = [path for path in others if path not in contents.damage]
    paths = [*(file.path for file in near), *others]
    traces = work.engine.map(partial(erasure.find_traces, work.lake, users), paths)
    holding = [file for file, found in zip(near, traces, strict=False) if found.users]
    days = forgotten.days | {file.day for file in holding}
    requests = frozenset(request for found in traces for request in found.requests)
    # Rows that name no user have made units of their own, which lie anywhere in their day's files.
    around = [f for f in files if {f.day + timedelta(step) for step in (-1, 0, 1)} & days]
    nameless = work.engine.map(partial(erasure.has_nameless, work.lake, requests), around)
    holding = list({*holding, *compress(around, nameless)})
    days |= {file.day for file in holding}
    publisher.write_forgotten(forgotten.model_copy(update={"days": days}))

    # The units still tell whose each request was, so they go last.
    publisher.discard_pages(records.latest)
    work.engine.map(partial(erasure.erase_from_rows, work.lake, users, requests), others)
    if links := [p for p in contents.files if p.startswith("links") and names.DATA.fullmatch(p)]:
        sound = [path for path in links if path in contents.sizes and path not in contents.damage]
        publisher.remove({*links} - {*sound})
        work.engine.map(partial(erase_from_links, work.lake, users), sound)
    left = work.engine.map(partial(erasure.erase_from_units, work.lake, users, requests), holding)
    instead = dict(zip(holding, left, strict=True))
    for day in {file.day for file in holding}:
        kept = filter(None, (instead.get(file, file) for file in records.committed[day].units))
        record = measured_again(work, records.committed[day], list(kept))
        record = record.model_copy(update={"version": uuid.uuid4().hex})
        records = replace(records, committed={**records.committed, day: record})
    records = records.changed(partial(erasure.without_names, users))
    publisher.commit(records, table_schema(work.config), may_go=days)

    moved = _replace_shards(work, records, users | heirs, days)
    publisher.write_forgotten(ForgottenUsers(user_hashes=forgotten.user_hashes))
    return Erased(
        sum(file.units for file in holding) - sum(file.units for file in left if file),
        sorted({*moved, *(contents.published - work.contents.published)}),
        linked.union(*(found.users for found in traces)),
    )


def _damaged(work: Workspace, contents: Contents) -> str:
    """Returns a lost or damaged file without which an erasure could miss some units, if any."""
    records = contents.records
    units = (file.path for record in records.committed.values() for file in record.units)
    links = (file.path for file in records.links() if work.config.has_links)
    return next((path for path in (*units, *links) if path in contents.damage), "")


def _may_hold(
    contents: Contents, records: Records, users: Users
) -> tuple[list[UnitsFile], list[str]]:
    """Returns the files of units that may hold the users, and those of rejected rows and tables."""
    files = (file for record in records.committed.values() for file in record.units)
    others = (path for path in contents.files if path.startswith(("rejected", "snap")))
    return (
        [file for file in files if any(file.overlaps((user, user)) for user in users)],
        list(filter(names.DATA.fullmatch, others)),
    )


def _linked(work: Workspace, records: Records, users: Users) -> tuple[Users, Users, Users]:
    """Returns the devices that the users were the first to log in on, and two sets of users.

    Those are the ones who adopted units of an id among `users`, and the ones that some link names.
    """
    files = [file for file in records.links() if file.path not in work.contents.damage]
    stored = StoredLinks(work.lake, files)
    links = stored.of_users(users)
    logins = first_links(pl.concat([links, stored.of_devices(pl.Series(list(users)))]))
    pairs = list(zip(logins["device"], hashes_of(logins["user_id"]).tolist(), strict=True))
    return (
        frozenset(device for device, user in pairs if user in users),
        frozenset(user for device, user in pairs if device in users),
        users.intersection(hashes_of(links["user_id"]).tolist()),
    )


def _replace_shards(
    work: Workspace, records: Records, users: Users, days: frozenset[date]
) -> list[date]:
    """Packs anew the days whose sets held or counted the users, and removes the leftovers."""
    sets = sorted({of[1] for of in map(names.OF_SET.fullmatch, work.lake.find("shards")) if of})
    held = work.engine.map(partial(erasure.inspect_set, work.lake.store, users), sets)
    tainted = {
        name
        for name, of_set in zip(sets, held, strict=True)
        if of_set is None or days_reached(map(date.fromisoformat, of_set), days, work.config)
    }
    outdated = plan_forgetting(observe_lake(work.config, work.contents), tainted)
    packed = pack_days(work, records, outdated, standalone=True)
    for day, fault in packed.faults.items():
        raise QualityError(f"{day} could not be packed again: {fault}")
    moved = work.publisher.publish(packed.pointers)
    now = read_contents(work.lake)
    # Other sets keep their retention time, and copies of tables may be named elsewhere.
    work.publisher.remove(
        [
            path
            for path in unnamed_files(now, ())
            if not path.startswith(("rejected", "snapshots", "shards"))
            or names.HALF_WRITTEN.fullmatch(path)
            or (path.startswith("shards") and path.split("/")[1] in {*tainted, *now.manifests})
        ]
    )
    return moved
