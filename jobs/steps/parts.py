"""What tasks hand on in memory, and their rejected rows on the way to each day's few files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from typing import TypeAlias

import polars as pl
import pyarrow as pa

from ctxunits.jobs.steps.workspace import Workspace
from ctxunits.pipelines.lake.files import Lake

Day = date | None
Part: TypeAlias = pa.Table | str
"""Rows in memory, or the path of the file that holds them."""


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

    def keep_rejected(self, rows: pa.Table) -> list[tuple[Day, Part]]:
        """A part for each `day` of the rows."""
        is_held = self.holds(rows)
        return [
            (day, part if is_held else _write(self.lake, day, part))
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
            own.append(_write(work.lake, day, pa.concat_tables(held)))
    return {day: _paths(own) for day, own in days.items()}


def _grouped(parts: Iterable[tuple[Day, Part]]) -> dict[Day, list[Part]]:
    days = defaultdict(list)
    for day, part in parts:
        days[day].append(part)
    return days


def _paths(parts: Iterable[Part]) -> list[str]:
    return [part for part in parts if isinstance(part, str)]


def _write(lake: Lake, day: Day, rows: pa.Table) -> str:
    return lake.write_parquet(f"rejected/{day or 'undated'}", rows)[0]
