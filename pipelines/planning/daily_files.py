"""Keeps what each day's files of an item or user table changed, as for a table's exports."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, timedelta
from functools import partial

import polars as pl

from ctxunits.pipelines.lake.files import Lake, row_groups_within
from ctxunits.pipelines.lake.records import Export
from ctxunits.pipelines.planning import fingerprints
from ctxunits.pipelines.planning.exports import (
    KeptTable,
    MapTasks,
    export_time,
    reduce_to_changes,
    still_valid,
    version_of,
)
from ctxunits.pipelines.sources import SourceFile
from ctxunits.pipelines.stages.days import day_end, day_start
from ctxunits.pipelines.stages.versions import ALWAYS
from ctxunits.schemas.config import Config, Source


def add_daily_files(
    lake: Lake,
    config: Config,
    name: str,
    copies: Mapping[SourceFile, Sequence[str]],
    kept: KeptTable | None = None,
    *,
    same_meaning: bool = False,
    map_tasks: MapTasks = map,
) -> KeptTable:
    """Returns the table with an export for each day that has had files, in order of day.

    Each holds what it changed, so a file that is late or mended has the later ones compared anew.
    """
    source, mapping = config.sources[name], fingerprints.mapping(config, name)
    snapshot, meaning = still_valid(config, name, kept, same_meaning)
    seen = (kept.daily_files or {}) if kept and snapshot.exports else {}
    present = {
        file.path: (day, fingerprints.fingerprint([version_of([file]), mapping]))
        for day, files in files_by_day(copies).items()
        for file in files
    }
    first = min((one[0] for path, one in present.items() if seen.get(path) != one), default=None)
    if first is not None:
        seen = {path: (day, state * (day < first)) for path, (day, state) in seen.items()} | present
        exports = {export.day or date.min: export for export in snapshot.exports}
        anew = {day: files for day, files in files_by_day(copies).items() if day >= first}
        for day, files in anew.items():
            paths = tuple(path for file in files for path in copies[file])
            has_rows_within = partial(_has_rows_within, lake, paths)
            time = max(dump_time(config, source, file, has_rows_within) or ALWAYS for file in files)
            exports[day] = Export(time=time, files=paths, version=version_of(files), day=day)
            if not paths:
                del exports[day]
        days = sorted(exports)
        snapshot = snapshot.model_copy(update={"exports": tuple(exports[day] for day in days)})
        whole = {number for number, day in enumerate(days) if day in anew}
        snapshot = reduce_to_changes(lake, config, snapshot, whole, map_tasks)
    return KeptTable(snapshot=snapshot, meaning=meaning, daily_files=seen)


def files_by_day(files: Iterable[SourceFile]) -> dict[date, list[SourceFile]]:
    """Returns a daily table's files by day. One that is named for no day comes before them all."""
    by_day = defaultdict(list)
    for file in files:
        by_day[file.day or date.min].append(file)
    return by_day


def dump_time(
    config: Config, source: Source, file: SourceFile, has_rows_within: Callable[[int, int], bool]
) -> int | None:
    """Returns when a file of a daily table counts from, or None if its rows' own times say.

    A day's file with rows from well before that day is a dump of the whole table, and not a log of
    changes. It lacks the versions that were replaced during the day. So is one whose rows are all
    stamped with the day's first moment, which stands for a date.
    """
    if "available_time" in source.columns:
        return None
    if file.day is None:
        return None if "time" in source.columns else export_time([file], pl.DataFrame(), None)
    zone = source.timezone or config.timezone
    eve, start = (day_start(file.day - timedelta(back), zone) for back in (1, 0))
    is_dump = "time" in source.columns and (
        has_rows_within(ALWAYS, eve - 1)
        or not (has_rows_within(eve, start - 1) or has_rows_within(start + 1, -ALWAYS))
    )
    return day_end(file.day, zone) if is_dump else None


def _has_rows_within(lake: Lake, paths: Sequence[str], first: int, last: int) -> bool:
    for path in paths:
        with lake.open_parquet(path) as parquet:
            if row_groups_within(parquet, "time", (first, last)):
                return True
    return False
