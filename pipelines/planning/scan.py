"""The task that reads one file: its rows up to the as-of time, and the facts of what it holds."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, cast

import polars as pl

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.table_copies import write_copy
from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.planning.fingerprints import mapping
from ctxunits.pipelines.sources import Mapped, SourceFile, SourceReader
from ctxunits.pipelines.stages.days import days_of
from ctxunits.pipelines.stages.rows import Rows
from ctxunits.pipelines.stages.screening import drop_forgotten, without_users
from ctxunits.pipelines.stages.traffic import traffic_of
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import InputError, MissingColumn
from ctxunits.schemas.tables import KEPT, READ, Reason


@dataclass(frozen=True)
class Scan:
    config: Config
    source: str
    file: SourceFile
    number: int
    """Stands for the file in its rows."""
    as_of: int
    forgotten: frozenset[int] = frozenset()

    @cached_property
    def reader(self) -> SourceReader:
        return SourceReader(self.config, self.source)

    def facts(self, **found: Any) -> FileFacts:
        return FileFacts(
            source=self.source,
            path=self.file.path,
            version=self.file.version,
            identity=self.file.identity,
            mapping=mapping(self.config, self.source),
            path_day=self.file.day,
            **found,
        )

    def read(self) -> Iterator[tuple[Rows, FileFacts]]:
        """Yields the file's batches. The error of one that is named for a day is its last."""
        yield Rows(), self.facts(rows={})
        try:
            yield from map(self.accept, self.reader.read(self.file))
        except InputError as error:
            if self.file.day is None:
                raise
            yield (
                Rows(),
                self.facts(error=str(error), lacks_column=isinstance(error, MissingColumn)),
            )

    def accept(self, mapped: Mapped) -> tuple[Rows, FileFacts]:
        if self.config.sources[self.source].is_table:
            return Rows(), self._keep_table(mapped)
        kept = mapped.rows
        if "time" not in kept.columns:
            kept = kept.with_columns(time=pl.lit(None, pl.Int64))
        frames = (kept, mapped.rejected, mapped.filtered.to_frame("time"))
        times = pl.concat(frame["time"] for frame in frames)
        later, by_day = times.filter(times > self.as_of), self._days(times.drop_nulls())
        if len(later):
            is_due = (pl.col("time") <= self.as_of).fill_null(True)
            frames = cast(Any, tuple(frame.filter(is_due) for frame in frames))
            times = pl.concat(frame["time"] for frame in frames)
        kept, rejected, filtered = frames

        is_all = len(kept) == by_day.total() and not (len(later) or len(filtered) or len(rejected))
        is_all = is_all and not kept["time"].has_nulls()
        days = (
            by_day.keys()
            if is_all
            else self._days(kept["time"]).keys() | self._days(rejected["time"]).keys()
        )
        dated = sorted(day for day in days if day)
        counted = [
            (day, entry, rows)
            for day, rows in self._days(filtered["time"]).items()
            for entry in (READ, Reason.FILTERED.value)
        ]
        # Never any, unless the reader lost rows. Then the ledger does not balance.
        if missed := mapped.read - len(times) - len(later):
            counted.append((self.file.day or max(dated, default=None), READ, missed))
        facts = self.facts(
            rows=by_day,
            days=dated,
            is_undated=None in days and (kept["time"].has_nulls() or len(days) == 1),
            newest=times.max(),
            newest_kept=kept["time"].max(),
            traffic=traffic_of(kept, self.config, self.source),
            upcoming=later.min(),
            counted=counted,
            lacking=_lacking(kept),
        )
        rows = Rows.of_source(self.config, self.source, self.number, kept, rejected)
        if self.config.has_links:  # Only the links tell whose a device's rows are.
            return rows, facts
        # A forgotten user's requests and lists must first show which other rows are theirs.
        return drop_forgotten(rows, self.forgotten, ("actions", "events", "rejected")), facts

    def _days(self, times: pl.Series) -> Counter[date | None]:
        """Counts the rows of each day. One with no time belongs to its file's day."""
        counts = Counter[date | None]()
        if len(times):
            runs = days_of(times, self.config.timezone).rle().struct.unnest()
            for day, rows in runs.group_by("value").sum().iter_rows():
                counts[day or self.file.day] += rows
        return counts

    def _keep_table(self, mapped: Mapped) -> FileFacts:
        """Copies a table's rows to the lake, from where each bucket reads those that it needs."""
        lake = Lake(self.config.output)
        rows, rejected = (without_users(f, self.forgotten) for f in (mapped.rows, mapped.rejected))
        entries = {
            READ: mapped.read,
            KEPT: len(rows),
            Reason.FILTERED.value: len(mapped.filtered),
            Reason.FORGOTTEN.value: sum(map(len, (mapped.rows, mapped.rejected)))
            - sum(map(len, (rows, rejected))),
            **dict(rejected["reason"].value_counts().iter_rows()),
        }
        counted: list[tuple[date | None, str, int]] = [
            (None, entry, count) for entry, count in entries.items() if count
        ]
        return self.facts(
            counted=counted,
            snapshot=[write_copy(lake, rows)] if len(rows) else [],
            rejected=[lake.write_parquet("rejected/tables", rejected.to_arrow())[0]]
            if len(rejected)
            else [],
        )


def _lacking(rows: pl.DataFrame) -> list[str]:
    """Returns which of the two ids some row lacks while it has the other."""
    ids = {"user_id": "request_id", "request_id": "user_id"}
    has = {name: rows[name].is_not_null() for name in ids if name in rows.columns}
    absent = pl.Series([False])
    return [
        name
        for name, other in ids.items()
        if (~has.get(name, absent) & has.get(other, absent)).any()
    ]
