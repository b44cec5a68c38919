"""`forget`: erases users from everything in the lake, and keeps later builds from reading them."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

import pyarrow as pa

from ctxunits.jobs.compact import repeatable_days
from ctxunits.jobs.engines import Engine
from ctxunits.jobs.report import write_missing_pages
from ctxunits.jobs.steps.pack import pack_days, publish_days
from ctxunits.jobs.steps.workspace import Workspace, open_workspace
from ctxunits.pipelines.features import counts_reach
from ctxunits.pipelines.lake.erasure import (
    ErasedFile,
    erase_from_rows,
    erase_from_shard,
    erase_from_units,
    shard_holds,
    units_hold,
)
from ctxunits.pipelines.lake.files import HALF_WRITTEN, UNIQUE_NAME
from ctxunits.pipelines.lake.records import (
    DayRecord,
    discard_pages,
    read_forgotten,
    read_ledger,
    write_forgotten,
)
from ctxunits.pipelines.quality.day import summarize
from ctxunits.pipelines.quality.metrics import METRICS
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.store import new_set_name
from ctxunits.pipelines.stages.days import day_end, day_of, days_between
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError, InputError

_UNFINISHED = "forgetting.json"
_OF_LOGS = ("logged", "uncovered", "table_age")
"""The metrics that do not come from a day's units."""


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

    Old versions of the table go, and so does every shard set that held or counted one of the users,
    which stops any training run that is reading it.
    """
    ids = frozenset(user.strip() for user in users)
    if not ids or "" in ids:
        raise ConfigError("--user: name at least one user, by the id in the logs")
    with open_workspace(config, engine, master) as work:
        lake = work.lake
        write_forgotten(lake, read_forgotten(lake) | set(map(hash_id, ids)))
        discard_pages(lake, work.records.latest)
        days = _days_of(work, ids)
        counting = _note_counting_days(work, days)
        units = _erase_units(work, ids, days)
        moved = sorted({*_count_again(work, counting), *_erase_shards(work, ids)})
        others = [path for folder in ("rejected", "snapshots") for path in lake.find(folder)]
        tables = list(filter(UNIQUE_NAME.search, others))
        work.engine.map(partial(erase_from_rows, lake, ids), tables)
        for stopped, records in ((False, work.records.served), (True, work.records.stopped)):
            for record in list(records.values()):
                if (blanked := _without_names(record, ids)) != record:
                    work.records.rewrite(blanked, stopped=stopped)
        work.table.vacuum(0)
        if work.table.version < 0:  # A first build died before its commit.
            lake.remove(lake.find("units"))
        counts = {path for record in work.records.served.values() for path in record.counts}
        lake.remove(filter(UNIQUE_NAME.search, lake.find("counts").keys() - counts))
        lake.remove([*filter(HALF_WRITTEN.search, lake.find()), _UNFINISHED])
        write_missing_pages(config, work.records)
    return Forgotten(units, moved)


def _days_of(work: Workspace, ids: frozenset[str]) -> set[date]:
    """The days on which the table has units of the users."""
    lake, served = work.lake, work.records.served
    files, hashes = work.table.files(), list(map(hash_id, ids))
    near = [f for day in files for f in files[day] if any(f.overlaps((h, h)) for h in hashes)]
    holds = work.engine.map(partial(units_hold, lake, ids), near)
    # A run that died after its commit left records that still name the old files.
    return {file.day for file, held in zip(near, holds, strict=True) if held} | {
        day for day in served if {*served[day].units} != {f.path for f in files.get(day, ())}
    }


def _note_counting_days(work: Workspace, days: set[date]) -> set[str]:
    """The days whose item statistics count these. Only this note tells once the units are gone."""
    counting = set((work.lake.read_json(_UNFINISHED) or {}).get("days", ()))
    zone, reach = work.config.timezone, counts_reach(work.config)
    for day in days if reach else ():
        counting.update(map(str, days_between(day, day_of(day_end(day, zone) + reach, zone))))
    work.lake.write_json(_UNFINISHED, {"days": sorted(counting)})
    return counting


def _erase_units(work: Workspace, ids: frozenset[str], days: set[date]) -> int:
    """A day keeps its version: no other user's unit changes, so nothing goes stale."""
    served, schema, files = work.records.served, work.table.schema, work.table.files()
    erase = partial(erase_from_units, work.lake, work.config, schema, ids)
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
        left = summarize(day, record.as_of, metrics, read_ledger([record]))
        left.metrics.update({k: v for k, v in record.metrics.metrics.items() if k in _OF_LOGS})
        changes = {
            "units": tuple(file.path for file in kept[day]),
            "counts": tuple(result.counts for result in erased[day]),
            "measured": left.to_json(),
        }
        work.records.rewrite(record.model_copy(update=changes), stopped=False)
    return sum(file.units for file in tasks) - sum(f.units for day in days for f in kept[day])


def _count_again(work: Workspace, counting: set[str]) -> list[date]:
    """Packs anew the sets that have any of these days, as far as nothing else would change."""
    store, sets = work.lake.store, set()
    for name in store.set_names():
        with suppress(InputError):  # `_erase_shards` deals with a set that has no manifest.
            if any(not counting.isdisjoint(shard.days) for shard in store.manifest(name).shards):
                sets.add(name)
    days = [day for day, pointer in repeatable_days(work).items() if pointer.shard_set in sets]
    emptied = [day for day in days if not work.records.served[day].targets]
    moved = publish_days(work, pack_days(work, [day for day in days if day not in emptied]))
    for day in emptied:
        store.unpublish(day.isoformat())
    for name in sets - {pointer.shard_set for pointer in store.pointers().values()}:
        store.remove_set(name)
    return moved + emptied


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
            work.lake.remove(p for p in files if p.endswith(".tar") and p not in listed)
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
            return list(map(unquoted, value))
        return None if isinstance(value, str) and value in ids else value

    changes = {
        "measured": record.measured | {"metrics": metrics},
        "judged": record.judged | {"results": unquoted(record.judged["results"])},
    }
    return record.model_copy(update=changes)
