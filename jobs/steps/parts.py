"""Item counts and rejected rows, from each task's part of a day to the day's few files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import TypeAlias

import polars as pl
import pyarrow as pa

from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.features import counts_schema
from ctxunits.pipelines.lake.files import Lake

Day = date | None
Part: TypeAlias = pa.Table | str
"""Rows in memory, or the path of the file that holds them."""

_FEW_FILES = 2
_COUNTS_AT_ONCE = 64


@dataclass
class MemoryBudget:
    """The memory in which a task may hand rows on, which spares a small file for each day."""

    lake: Lake
    free: int

    def holds(self, rows: pa.Table) -> bool:
        """Takes the room for them, if there is enough."""
        fits: bool = rows.nbytes <= self.free
        self.free -= rows.nbytes * fits
        return fits

    def keep(self, folder: str, rows: pa.Table) -> list[tuple[Day, Part]]:
        """A part for each `day` of the rows."""
        is_held = self.holds(rows)
        return [
            (day, part if is_held else _write(self.lake, folder, day, part))
            for day, part in by_day(rows.sort_by("day"))
        ]


def by_day(table: pa.Table) -> Iterator[tuple[Day, pa.Table]]:
    """A table that is in order of day, cut at each new day."""
    start = 0
    for length, day in pl.Series(table["day"]).rle().struct.unnest().iter_rows():
        yield day, table.slice(start, length)
        start += length


def store_rejected(work: Workspace, parts: Iterable[tuple[Day, Part]]) -> dict[Day, list[str]]:
    """The files of each day. Those that tasks wrote stay as they are."""
    days = _grouped(parts)
    for day, own in days.items():
        if held := [part for part in own if not isinstance(part, str)]:
            own.append(_write(work.lake, "rejected", day, pa.concat_tables(held)))
    return {day: _paths(own) for day, own in days.items()}


def store_counts(work: Workspace, parts: Iterable[tuple[Day, Part]]) -> dict[Day, list[str]]:
    """Every bucket counts the same popular items, and every process that packs reads all counts."""
    days = _grouped(parts)
    files = {day: _paths(own) for day, own in days.items()}
    if all(len(own) == len(files[day]) <= _FEW_FILES for day, own in days.items()):
        return files
    task = partial(_sum_counts, work.lake, counts_schema(work.config.action_names))
    sums = work.engine.map(task, list(days.items()))
    work.lake.remove(path for paths in files.values() for path in paths)
    return {day: [path] for day, path in zip(days, sums, strict=True)}


def _sum_counts(lake: Lake, schema: pa.Schema, of_day: tuple[Day, list[Part]]) -> str:
    (day, parts), sums = of_day, pl.DataFrame(schema.empty_table())
    for start in range(0, len(parts), _COUNTS_AT_ONCE):
        more = (
            lake.read_parquet([part], schema) if isinstance(part, str) else part
            for part in parts[start : start + _COUNTS_AT_ONCE]
        )
        sums = pl.concat([sums, pl.DataFrame(pa.concat_tables(more))], rechunk=True)
        sums = sums.group_by("day", "item", "period").sum()
    return _write(lake, "counts", day, sums.to_arrow().cast(schema))


def _grouped(parts: Iterable[tuple[Day, Part]]) -> dict[Day, list[Part]]:
    days = defaultdict(list)
    for day, part in parts:
        days[day].append(part)
    return days


def _paths(parts: Iterable[Part]) -> list[str]:
    return [part for part in parts if isinstance(part, str)]


def _write(lake: Lake, folder: str, day: Day, rows: pa.Table) -> str:
    return lake.write_parquet(f"{folder}/{day or 'undated'}", rows)[0]
