"""`forget`: erases users from everything in the lake, and keeps later builds from reading them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

import pyarrow as pa

from ctxunits.jobs.engines import Engine
from ctxunits.jobs.report import write_reports
from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.lake.erasure import (
    ErasedFile,
    erase_from_rows,
    erase_from_shard,
    erase_from_units,
    shard_holds,
    units_hold,
)
from ctxunits.pipelines.lake.records import DayRecord, read_forgotten, read_ledger, write_forgotten
from ctxunits.pipelines.quality.day import summarize
from ctxunits.pipelines.quality.metrics import METRICS
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.store import new_set_name
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError, InputError


@dataclass(frozen=True)
class Forgotten:
    units: int
    """How many units were erased from the table."""
    days: list[date]
    """The days that were published anew, or lost their last example."""


def forget(
    config: Config,
    users: Iterable[str],
    *,
    engine: str | Engine = "local",
    master: str | None = None,
) -> Forgotten:
    """It needs no logs. If it is interrupted, run it again with the same users.

    Old versions of the table go, and so does every shard set that held one of the users, which
    stops any training run that is reading it.
    """
    ids = frozenset(user.strip() for user in users)
    if not ids or "" in ids:
        raise ConfigError("--user: name at least one user, by the id in the logs")
    with open_workspace(config, engine, master) as work:
        lake = work.lake
        write_forgotten(lake, read_forgotten(lake) | set(map(hash_id, ids)))
        units = _erase_units(work, ids)
        days = _erase_shards(work, ids)
        others = [path for folder in ("rejected", "snapshots") for path in lake.find(folder)]
        work.engine.map(partial(erase_from_rows, lake, ids), others)
        for stopped, records in ((False, work.records.served), (True, work.records.stopped)):
            for record in list(records.values()):
                if (blanked := _without_names(record, ids)) != record:
                    work.records.rewrite(blanked, stopped=stopped)
        work.table.vacuum(0)
        if work.table.version < 0:  # A first build died before its commit.
            lake.remove(lake.find("units"))
        for folder in ("units", "records", "stopped", "reports"):
            lake.remove(path for path in lake.find(folder) if path.endswith(".partial"))
        if work.records.latest:
            write_reports(config, work.records.latest)
    return Forgotten(units, days)


def _erase_units(work: Workspace, ids: frozenset[str]) -> int:
    """A day keeps its version: no other user's unit changes, so nothing goes stale."""
    config, lake, served = work.config, work.lake, work.records.served
    schema, files, hashes = work.table.schema, work.table.files(), list(map(hash_id, ids))
    erase = partial(erase_from_units, lake, config, schema, ids)
    near = [f for day in files for f in files[day] if any(f.overlaps((h, h)) for h in hashes)]
    holds = work.engine.map(partial(units_hold, lake, ids), near)
    # A run that died after its commit left records that still name the old files.
    days = {file.day for file, held in zip(near, holds, strict=True) if held} | {
        day for day in served if {*served[day].units} != {f.path for f in files.get(day, ())}
    }
    tasks = [file for day in sorted(days) for file in files.get(day, ())]
    erased: dict[date, list[ErasedFile]] = {day: [] for day in days}
    for file, result in zip(tasks, work.engine.map(erase, tasks), strict=True):
        erased[file.day].append(result)
    kept = {day: [result.file for result in erased[day] if result.file] for day in days}
    work.confirm_lock()
    work.table.replace_days(kept, schema)
    for day in days & served.keys():
        record, measured = served[day], [result.metrics for result in erased[day]]
        metrics = pa.concat_tables([METRICS.empty_table(), *measured])
        changes = {
            "units": tuple(file.path for file in kept[day]),
            "counts": tuple(result.counts for result in erased[day]),
            "measured": summarize(day, record.as_of, metrics, read_ledger([record])).to_json(),
        }
        work.records.rewrite(record.model_copy(update=changes), stopped=False)
    return sum(file.units for file in tasks) - sum(f.units for day in days for f in kept[day])


def _erase_shards(work: Workspace, ids: frozenset[str]) -> list[date]:
    store, moved = work.lake.store, []
    pointers = store.pointers().values()
    for name in store.set_names():
        served = [pointer for pointer in pointers if pointer.shard_set == name]
        try:
            manifest = store.manifest(name)
            holds = work.engine.map(partial(shard_holds, store, ids), manifest.shards)
        except InputError:
            if served:
                raise
            store.remove_set(name)  # It was never finished, and could hold anyone.
            continue
        if not any(holds):
            listed = {shard.path for shard in manifest.shards}
            files = work.lake.find(f"shards/{name}")
            work.lake.remove(
                p for p in files if p.endswith((".tar", ".partial")) and p not in listed
            )
            continue
        if served:
            erased = replace(manifest, name=new_set_name())
            erase = partial(erase_from_shard, store, erased, ids)
            shards = work.engine.map(erase, list(zip(manifest.shards, holds, strict=True)))
            erased = replace(erased, shards=tuple(shard for some in shards for shard in some))
            store.write_manifest(erased)
            for pointer in served:
                work.confirm_lock()
                if erased.counts(pointer.day).examples:
                    version = work.table.version
                    store.publish(replace(pointer, shard_set=erased.name, delta_version=version))
                else:
                    store.unpublish(pointer.day)
                moved.append(date.fromisoformat(pointer.day))
        store.remove_set(name)
    return sorted(moved)


def _without_names(record: DayRecord, ids: frozenset[str]) -> DayRecord:
    """A record names the heaviest users, and expectations on rows quote values that failed."""
    metrics = dict(record.measured["metrics"])
    if "user_units" in metrics:
        heaviest = metrics["user_units"][""].items()
        metrics["user_units"] = {"": {user: units for user, units in heaviest if user not in ids}}

    def unquoted(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: unquoted(v) for k, v in value.items() if "partial_unexpected" not in k}
        if isinstance(value, list):
            return [unquoted(v) for v in value if not (isinstance(v, str) and v in ids)]
        return value

    changes = {
        "measured": record.measured | {"metrics": metrics},
        "judged": record.judged | {"results": unquoted(record.judged["results"])},
    }
    return record.model_copy(update=changes)
