"""Counts rows by day, source and fate, and lists those that were set aside."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import cast

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.days import days_of
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import REJECTED

ENTRIES = pl.Schema(
    {
        "day": pl.Date,
        "file": pl.String,
        "source": pl.String,
        "entry": pl.String,
        "rows": pl.Int64,
    }
)


@dataclass(frozen=True)
class Origins:
    """What the numbers in a row's `source` and `file` stand for."""

    config: Config
    paths: Sequence[str]
    days: Sequence[date | None]
    """The day in each file's path. It stands in for a row's time, where that is missing."""
    strays: Mapping[int, Collection[date]] = field(default_factory=dict)
    """The days on which a file's rows are too far from its others to be believed."""

    def day(self, rows: pl.DataFrame) -> pl.Series:
        days = days_of(rows["time"], self.config.timezone)
        if not days.has_nulls():
            return days
        return days.fill_null(pl.Series(self.days, dtype=pl.Date).gather(rows["file"]))

    def named(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.with_columns(
            source=pl.Series(list(self.config.sources)).gather(rows["source"]),
            file=pl.Series(self.paths, dtype=pl.String).gather(rows["file"]),
        )


class Ledger:
    """Each entry is counted from the rows themselves, so a row that a stage lost would show."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._counts: Counter[tuple[int | None, str | None, str, str]] = Counter()

    def count(self, entry: str, *frames: pl.DataFrame) -> None:
        for rows in filter(len, frames):
            days = self._origins.day(rows).to_physical()
            sources = rows["source"]
            if days.has_nulls():
                undated = rows.filter(days.is_null())
                for file, source, count in self._tally(undated["file"], undated["source"]):
                    self._counts[None, self._origins.paths[file], source, entry] += count
                days, sources = days.drop_nulls(), sources.filter(days.is_not_null())
            for day, source, count in self._tally(days, sources):
                self._counts[day, None, source, entry] += count

    def count_rejected(self, rejected: pl.DataFrame) -> None:
        for (reason,), rows in rejected.partition_by("reason", as_dict=True).items():
            self.count(reason, rows)

    @property
    def entries(self) -> pl.DataFrame:
        """`LEDGER`, with the `file` of the rows that have no day."""
        rows = [(*key, count) for key, count in self._counts.items()]
        return pl.DataFrame(rows, ENTRIES, orient="row")

    def _tally(self, keys: pl.Series, sources: pl.Series) -> Iterator[tuple[int, str, int]]:
        """Yields how many rows each key has from each source."""
        names, least = list(self._origins.config.sources), cast(int, keys.min() or 0)
        counts = np.bincount((keys.to_numpy() - least) * len(names) + sources.to_numpy())
        for cell in np.flatnonzero(counts).tolist():
            yield least + cell // len(names), names[cell % len(names)], int(counts[cell])


def list_rejected(rejected: pl.DataFrame, origins: Origins) -> pl.DataFrame:
    """Returns the rows in the schema `REJECTED`, with each one's `day`."""
    return origins.named(rejected).select(*REJECTED.names, day=origins.day(rejected))
