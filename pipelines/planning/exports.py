"""Keeps what each export of an item or user table changed, so that its versions outlive it."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import date
from functools import partial
from typing import Any, Self

import polars as pl
from pydantic import BaseModel, ConfigDict

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.names import TABLES
from ctxunits.pipelines.lake.records import Export, TableCopy
from ctxunits.pipelines.lake.table_copies import count_rows, read_rows, write_copy
from ctxunits.pipelines.planning import fingerprints
from ctxunits.pipelines.sources import READERS, SourceFile
from ctxunits.pipelines.stages.rows import hash_range
from ctxunits.pipelines.stages.versions import TIMES, changed_versions, holds_history, timing_of
from ctxunits.schemas.config import Config

_ROWS_AT_ONCE = 2_000_000
"""How many rows of an export one task compares with the versions that are kept."""

_Written = dict[int, str]
"""The file that a task wrote for each export in which it found a change, by number."""
MapTasks = Callable[[Callable[[int], _Written], Sequence[int]], Iterable[_Written]]


class KeptTable(BaseModel):
    """Every export of one table that the lake has seen."""

    model_config = ConfigDict(frozen=True)

    snapshot: TableCopy
    meaning: dict[str, str]
    """A fingerprint of each part of the config that decides what the kept rows say."""
    mapping: str = ""
    """A fingerprint of how the newest export of an overwritten table was read."""
    is_history: bool = False
    """Whether that export holds earlier versions too, and not just the latest."""
    daily_files: dict[str, tuple[date, str]] | None = None
    """Of a daily table, by path: each file's day, and a fingerprint of it and how it was read."""

    def without(self, lost: Collection[str]) -> Self:
        """Returns the table without these copies, so that its present files are compared anew."""
        days = {one.day for one in self.snapshot.exports if any(p in lost for p in one.files)}
        if not days:
            return self
        exports = tuple(
            export.model_copy(update={"files": tuple(p for p in export.files if p not in lost)})
            for export in self.snapshot.exports
        )
        files = self.daily_files and {
            path: (day, seen if day < min(filter(None, days)) else "")
            for path, (day, seen) in self.daily_files.items()
            if day not in days
        }
        snapshot = self.snapshot.model_copy(update={"exports": exports})
        return self.model_copy(update={"snapshot": snapshot, "mapping": "", "daily_files": files})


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
    source, version = config.sources[name], version_of(copies)
    mapping = fingerprints.mapping(config, name)
    snapshot, meaning = still_valid(config, name, kept, same_meaning)
    last = kept.snapshot.exports[-1] if kept else None
    is_same_export = last is not None and last.version == version
    if kept and snapshot.exports and is_same_export and kept.mapping == mapping:
        is_history = kept.is_history
    else:
        paths = tuple(path for paths in copies.values() for path in paths)
        stamps = read_columns(lake, paths, "hash", "time")
        is_history, previous = holds_history(stamps, "hash"), last.time if last else None
        when = last.time if last and is_same_export else export_time(copies, stamps, previous)
        exports = (*snapshot.exports, Export(time=when, files=paths, version=version))
        snapshot = snapshot.model_copy(update={"exports": exports})
        snapshot = reduce_to_changes(lake, config, snapshot, {len(exports) - 1}, map_tasks)
    snapshot = snapshot.model_copy(update={"timing": timing_of(source, is_history)})
    return KeptTable(snapshot=snapshot, meaning=meaning, mapping=mapping, is_history=is_history)


def version_of(files: Iterable[SourceFile]) -> str:
    """Returns a fingerprint of an export's files, which changes when any of them is written."""
    return fingerprints.fingerprint(sorted((f.path, f.version, f.identity) for f in files))


def reduce_to_changes(
    lake: Lake, config: Config, table: TableCopy, whole: set[int], map_tasks: MapTasks
) -> TableCopy:
    """Returns the table with the exports of these numbers cut down to the rows that they change."""
    if not (whole := whole - {0}):
        return table
    source = config.sources[table.source]
    # The rows of a daily file with no times of their own are stamped with its day.
    times = TIMES if source.columns.keys() & TIMES else ()
    rows = max(sum(count_rows(lake, path) for path in table.exports[n].files) for n in whole)
    parts = rows // _ROWS_AT_ONCE + 1
    task = partial(_write_changes, lake, source.table_key, times, table, whole, parts)
    written, exports = list(map_tasks(task, range(parts))), list(table.exports)
    for number in whole:
        files = tuple(part[number] for part in written if number in part)
        exports[number] = exports[number].model_copy(update={"files": files})
    return table.model_copy(update={"exports": tuple(exports)})


def still_valid(
    config: Config, name: str, kept: KeptTable | None, same_meaning: bool
) -> tuple[TableCopy, dict[str, str]]:
    """Returns what the present config can use of a kept table, and the meaning that it then has."""
    source, meaning = config.sources[name], _meaning(config, name)
    snapshot = TableCopy(
        source=name,
        features=(*config.features_of(source.role),),
        exports=_valid_exports(kept, meaning, same_meaning) if kept else (),
        timing="export",
        static=source.static or (),
    )
    return snapshot, (kept.meaning if kept else {}) | meaning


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
    lake: Lake,
    key: str,
    times: Collection[str],
    table: TableCopy,
    whole: set[int],
    parts: int,
    part: int,
) -> _Written:
    def read(**which: object) -> pl.DataFrame:
        rows = table.model_copy(update={"exports": ()} | which)
        return read_rows(lake, rows, key, hash_range(part, parts))

    kept, written = read(exports=table.exports[: min(whole)]), _Written()
    for number in range(min(whole), max(whole) + 1):
        export = table.exports[number]
        if number not in whole:
            rows = read(exports=(export,))
        elif len(rows := changed_versions(kept, read(files=export.files), key, times)):
            written[number] = write_copy(lake, rows)
        kept = pl.concat([kept, rows.with_columns(export=pl.lit(number, pl.Int32))], how="diagonal")
    return written


def _meaning(config: Config, name: str) -> dict[str, str]:
    features = {f"features.{feature}" for feature in config.features_of(config.sources[name].role)}
    return {
        key: value
        for key, value in fingerprints.meaning(config).items()
        if key in features or f"{key}.".startswith(f"sources.{name}.")
    }


def _valid_exports(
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
