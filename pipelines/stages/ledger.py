"""Counts rows by day, source and fate, and lists those that were set aside."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import polars as pl

from ctxunits.pipelines.stages.days import days_of
from ctxunits.pipelines.stages.rows import stack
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
        self._counts = [pl.DataFrame(schema=ENTRIES)]

    def count(self, entry: str | pl.Expr, *frames: pl.DataFrame) -> None:
        for rows in filter(len, frames):
            keys: dict[str, pl.Series | pl.Expr] = {"day": self._origins.day(rows)}
            if rows["time"].has_nulls():
                keys["file"] = pl.when(pl.lit(keys["day"]).is_null()).then("file")
            if isinstance(entry, pl.Expr):
                keys["entry"] = entry
            counts = rows.select("source", **keys).group_by(pl.all()).len("rows")
            constants = {"file": pl.lit(None, pl.Int32), "entry": pl.lit(str(entry))}
            counts = counts.with_columns(**{k: v for k, v in constants.items() if k not in keys})
            self._counts.append(self._origins.named(counts).select(*ENTRIES).cast(ENTRIES))

    @property
    def entries(self) -> pl.DataFrame:
        """`LEDGER`, with the `file` of the rows that have no day."""
        return stack(self._counts)


def list_rejected(rejected: pl.DataFrame, origins: Origins) -> pl.DataFrame:
    """`REJECTED`, with each row's `day`."""
    return origins.named(rejected).select(*REJECTED.names, day=origins.day(rejected))
