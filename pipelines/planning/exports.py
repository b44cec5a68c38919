"""Keeps what each export of an item or user table changed, so that its versions outlive it."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl
from pydantic import BaseModel, ConfigDict

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.names import TABLES
from ctxunits.pipelines.lake.records import Export, TableCopy
from ctxunits.pipelines.lake.table_copies import read_rows, write_copy
from ctxunits.pipelines.planning import fingerprints
from ctxunits.pipelines.sources import READERS, SourceFile
from ctxunits.pipelines.stages.rows import hash_range
from ctxunits.pipelines.stages.versions import changed_versions, holds_history, timing_of
from ctxunits.schemas.config import Config

_ROWS_AT_ONCE = 2_000_000
"""How many rows of an export one task compares with the versions that are kept."""

MapTasks = Callable[[Callable[[int], list[str]], Sequence[int]], Iterable[list[str]]]


class KeptTable(BaseModel):
    """Every export of one table that the lake has seen."""

    model_config = ConfigDict(frozen=True)

    snapshot: TableCopy
    version: str
    """A fingerprint of the paths and versions of the newest export's files."""
    mapping: str
    """A fingerprint of how they were read."""
    meaning: dict[str, str]
    """A fingerprint of each part of the config that decides what the kept rows say."""
    is_history: bool
    """Whether the newest export holds earlier versions too, and not just the latest."""


def read_kept_tables(lake: Lake) -> dict[str, KeptTable]:
    def parse(content: dict[str, Any]) -> dict[str, KeptTable]:
        return {name: KeptTable.model_validate(table) for name, table in content["tables"].items()}

    return lake.read_json(TABLES, parse) or {}


def document_of(tables: Mapping[str, KeptTable]) -> dict[str, Any]:
    return {"tables": {name: table.model_dump(mode="json") for name, table in tables.items()}}


def add_export(
    lake: Lake,
    config: Config,
    name: str,
    copies: Mapping[SourceFile, Sequence[str]],
    kept: KeptTable | None = None,
    *,
    same_meaning: bool = False,
    map_tasks: MapTasks = map,
) -> KeptTable:
    """Returns the table with its present export added. It writes only files that nothing names.

    `copies` says where the lake has put the rows of each file of that export.
    """
    source, meaning = config.sources[name], _meaning(config, name)
    version = fingerprints.fingerprint(
        sorted((file.path, file.version, file.identity) for file in copies)
    )
    mapping, features = fingerprints.mapping(config, name), (*config.features_of(source.role),)
    exports = _still_valid(kept, meaning, same_meaning) if kept else ()
    is_same_export = kept is not None and kept.version == version
    if kept and exports and is_same_export and kept.mapping == mapping:
        is_history = kept.is_history
    else:
        paths = tuple(path for paths in copies.values() for path in paths)
        stamps = read_columns(lake, paths, "hash", "time")
        is_history = holds_history(stamps, "hash")
        last = kept.snapshot.exports[-1].time if kept else None
        when = last if last is not None and is_same_export else export_time(copies, stamps, last)
        if exports:
            old = TableCopy(source=name, features=features, exports=exports)
            new = TableCopy(source=name, features=features, files=paths)
            parts = len(stamps) // _ROWS_AT_ONCE + 1
            task = partial(_write_changes, lake, source.table_key, old, new, parts)
            paths = tuple(path for written in map_tasks(task, range(parts)) for path in written)
        exports += (Export(time=when, files=paths),)
    snapshot = TableCopy(
        source=name,
        features=features,
        exports=exports,
        timing=timing_of(source, is_history),
        static=source.static or (),
    )
    return KeptTable(
        snapshot=snapshot,
        version=version,
        mapping=mapping,
        meaning=(kept.meaning if kept else {}) | meaning,
        is_history=is_history,
    )


def export_time(files: Iterable[SourceFile], rows: pl.DataFrame, previous: int | None) -> int:
    """Returns when an export was whole: when its last file was written, or its last row stamped.

    Files that claim to be no newer than the previous export count from now, when they are seen.
    """
    now = int(time.time() * 1000)
    written = max((READERS[f.format].written_at(f) for f in files), default=now)
    if previous is not None and written <= previous:
        return now
    stamps = rows.get_column("time", default=pl.Series(dtype=pl.Int64)).to_numpy()
    return int(stamps[stamps <= now].max(initial=min(written, now)))


def read_columns(lake: Lake, paths: Iterable[str], *names: str) -> pl.DataFrame:
    """Returns those of these columns that the lake's copies of a table have."""
    frames = [pl.DataFrame()]
    for path in paths:
        with lake.open_parquet(path) as parquet:
            present = [name for name in names if name in parquet.schema_arrow.names]
            frames.append(pl.DataFrame(parquet.read(present, use_threads=False)))
    return pl.concat(frames, how="diagonal")


def _write_changes(
    lake: Lake, key: str, old: TableCopy, new: TableCopy, parts: int, part: int
) -> list[str]:
    kept, rows = (read_rows(lake, one, key, hash_range(part, parts)) for one in (old, new))
    changed = changed_versions(kept, rows, key)
    return [write_copy(lake, changed)] if len(changed) else []


def _meaning(config: Config, name: str) -> dict[str, str]:
    features = {f"features.{feature}" for feature in config.features_of(config.sources[name].role)}
    return {
        key: value
        for key, value in fingerprints.meaning(config).items()
        if key in features or f"{key}.".startswith(f"sources.{name}.")
    }


def _still_valid(
    kept: KeptTable, meaning: Mapping[str, str], same_meaning: bool
) -> tuple[Export, ...]:
    """The kept exports, without the features that the config now reads in another way."""
    changed = {
        key.rsplit(".", 1)[-1]
        for key, value in kept.meaning.items()
        if meaning.get(key, value) != value and not (same_meaning and key.startswith("sources."))
    }
    if any(f"features.{name}" not in meaning for name in changed):
        return ()  # The ids, the times or the choice of rows have changed.
    return tuple(
        export.model_copy(update={"outdated": tuple(sorted({*export.outdated, *changed}))})
        for export in kept.snapshot.exports
    )
