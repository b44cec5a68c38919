"""The record of a day: what its units were built from, and what the gate said of them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from typing import Any, Self

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, model_validator

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.links import DayLinks, LinksFile
from ctxunits.pipelines.lake.names import COMMITTED, FORGOTTEN, OF_DAY, STOPPED
from ctxunits.pipelines.lake.units_table import UnitsFile
from ctxunits.pipelines.quality.baseline import Baseline
from ctxunits.pipelines.quality.day import DayMetrics
from ctxunits.pipelines.quality.verdict import Verdict
from ctxunits.pipelines.stages.coverage import Gap
from ctxunits.pipelines.stages.versions import Timing
from ctxunits.schemas.tables import LEDGER, REJECTED, Reason


class Inputs(BaseModel):
    """All that a day's units depend on. While it stays the same, so would they."""

    model_config = ConfigDict(frozen=True)

    meaning: dict[str, str]
    """A fingerprint of each part of the config that decides what the units say."""
    settings: str
    """A fingerprint of the other parts that the units stage and the gate read."""
    files: dict[str, str]
    """The version of each log file that has rows near the day, by source and path."""
    identities: dict[str, str] = {}
    """What else tells each of those files from another of the same version."""
    watermarks: dict[str, int]
    """How far each action's logs were whole, up to when the day's last window closes."""
    gaps: tuple[Gap, ...] = ()
    """The stretches before then that the logs of an action did not cover."""

    def conflicts(self, meaning: dict[str, str]) -> list[str]:
        """The config keys that had another value."""
        return sorted(
            key for key, value in self.meaning.items() if meaning.get(key, value) != value
        )

    def changed_files(self, now: Self) -> set[str]:
        """Returns the files that are still there, in another version."""
        return {
            key
            for key in self.files.keys() & now.files.keys()
            if self.files[key] != now.files[key]
            or self.identities.get(key) not in (None, "", now.identities[key])
        }


class Export(BaseModel):
    """The rows that one export of an item or user table added or changed."""

    model_config = ConfigDict(frozen=True)

    time: int
    files: tuple[str, ...]
    outdated: tuple[str, ...] = ()
    """The features that were read under a meaning that they no longer have."""
    version: str = ""
    """A fingerprint of the files that it was read from. They alone can give its rows again."""
    day: date | None = None
    """The `{day}` in their paths, in a daily table."""


class TableCopy(BaseModel):
    """The rows of an item or user table, from which a day took these features."""

    model_config = ConfigDict(frozen=True)

    source: str
    features: tuple[str, ...]
    files: tuple[str, ...] = ()
    """Rows that count from their own times, or always if they have none."""
    exports: tuple[Export, ...] = ()
    """Rows that count as `timing` says, oldest first."""
    timing: Timing = "own"
    static: tuple[str, ...] = ()

    @property
    def paths(self) -> list[str]:
        return [*self.files, *(path for export in self.exports for path in export.files)]


class DayRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    day: date
    as_of: int
    inputs: Inputs
    baseline: dict[date, str] = {}
    """The earlier days that the gate compared it with, as `stamp_baseline` gives them."""
    version: str
    """Changes when the units do, and only then."""
    memory: int = 0
    """The bytes that the units take in memory, from which buckets are sized."""
    units: tuple[UnitsFile, ...] = ()
    counts: tuple[str, ...] = ()
    count_rows: int = 0
    """How many rows those files have. Format 1 does not say."""
    rejected: tuple[str, ...] = ()
    snapshots: tuple[TableCopy, ...] = ()
    links: DayLinks | None = Field(default=None, exclude_if=lambda links: links is None)
    """Only where some source maps `anonymous_id`."""
    undated: dict[str, dict[str, int]] = {}
    """The ledger of those rows in the day's files that belong to no day, by source and entry."""
    logged: dict[str, int] | None = None
    """How many rows of the day each log had, whatever became of them. Format 1 lacks it."""
    measured: dict[str, Any]
    judged: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Such a record has only the paths of its units."""
        files = (
            {"path": file, "day": stored["day"]} if isinstance(file, str) else file
            for file in stored.get("units", ())
        )
        return stored | {"units": tuple(files)}

    @property
    def metrics(self) -> DayMetrics:
        return DayMetrics.from_json(self.measured)

    @property
    def verdict(self) -> Verdict:
        return Verdict.from_json(self.judged)

    @property
    def targets(self) -> int:
        return int(self.metrics.total("targets"))

    @property
    def open_labels(self) -> int:
        """Masked labels that later logs can unmask."""
        return sum(map(self.masked, self.inputs.watermarks))

    def masked(self, action: str) -> int:
        return int(self.metrics.total("masked", action))

    @property
    def paths(self) -> list[str]:
        """The data files that it names, its units first."""
        return [*(file.path for file in self.units), *self.counts, *self.extras]

    @property
    def extras(self) -> list[str]:
        """Its files of rejected rows and of links, and its copies of tables."""
        copies = (path for copy in self.snapshots for path in copy.paths)
        return [*self.rejected, *(file.path for file in self.link_files), *copies]

    @property
    def link_files(self) -> tuple[LinksFile, ...]:
        return self.links.files if self.links else ()


@dataclass(frozen=True)
class Records:
    """The records of a lake's days."""

    committed: Mapping[date, DayRecord]
    """Of the days whose units are in the table, and feed history."""
    stopped: Mapping[date, DayRecord]
    """Of the latest attempt at a day, where that was stopped."""

    @classmethod
    def load(cls, lake: Lake) -> Self:
        paths = filter(OF_DAY.fullmatch, [*lake.find(COMMITTED), *lake.find(STOPPED)])
        return cls.of(lake.read_each(paths, partial(read_record, lake)))

    @classmethod
    def of(cls, by_path: Mapping[str, DayRecord | None]) -> Self:
        found = [(path, record) for path, record in sorted(by_path.items()) if record]
        folders = (COMMITTED, STOPPED)
        return cls(*({r.day: r for path, r in found if path.startswith(f)} for f in folders))

    @cached_property
    def latest(self) -> dict[date, DayRecord]:
        """The last attempt at each day, stopped or not, in order of day."""
        return dict(sorted({**self.committed, **self.stopped}.items()))

    def links(self, before: date = date.max, without: Collection[date] = ()) -> list[LinksFile]:
        """Returns the files of links of some days. A day that has only been stopped counts too."""
        records = {**self.stopped, **self.committed}
        days = (day for day in records if day < before and day not in without)
        return [file for day in days for file in records[day].link_files]

    def committing(self, record: DayRecord) -> Self:
        """Returns these records with a new version of a day, which is then no longer stopped."""
        return type(self)(
            {**self.committed, record.day: record}, _without(self.stopped, record.day)
        )

    def stopping(self, record: DayRecord) -> Self:
        """Returns these records with an attempt that was stopped, which keeps no units."""
        attempt = record.model_copy(update={"units": (), "counts": ()})
        return type(self)(self.committed, {**self.stopped, record.day: attempt})

    def withdrawing(self, day: date) -> Self:
        return type(self)(_without(self.committed, day), self.stopped)

    def changed(self, change: Callable[[DayRecord], DayRecord]) -> Self:
        """Returns these records, each as a function changes it."""
        kinds = (self.committed, self.stopped)
        return type(self)(*({day: change(record) for day, record in k.items()} for k in kinds))


def _without(records: Mapping[date, DayRecord], day: date) -> dict[date, DayRecord]:
    return {other: record for other, record in records.items() if other != day}


def read_record(lake: Lake, path: str) -> DayRecord | None:
    return lake.read_json(path, DayRecord.model_validate)


def stamp_baseline(baseline: Baseline, records: Mapping[date, DayRecord]) -> dict[date, str]:
    """Each day of a baseline with its version. While these stay the same, so would the verdict."""
    return {
        day: records[day].version + " overridden" * (day in baseline.overridden)
        for day in baseline.metrics
    }


def read_rejected(lake: Lake, record: DayRecord) -> pa.Table:
    """The day's rejected rows, and those of its files that belong to no day."""
    return lake.read_parquet(record.rejected, REJECTED).select(REJECTED.names)


def read_ledger(records: Iterable[DayRecord]) -> pa.Table:
    """The `LEDGER` of these days."""
    entries = [
        {"day": record.day, "source": source, "entry": entry, "rows": rows}
        for record in records
        for source, counts in record.metrics.ledger.items()
        for entry, rows in counts.items()
    ]
    return pa.Table.from_pylist(entries, LEDGER)


def count_rejected(records: Iterable[DayRecord]) -> dict[str, int]:
    """The rows that these days set aside by reason, but for those that the user asked to leave out.

    Neighbouring days share files, and so the rows in them that have no day. The most that any one
    day has of those is counted.
    """
    dated, undated = Counter[str](), Counter[tuple[str, str]]()
    for record in records:
        for entries in record.metrics.ledger.values():
            dated.update(entries)
        of_day = record.undated.items()
        undated |= Counter({(name, e): rows for name, found in of_day for e, rows in found.items()})
    for (_, entry), rows in undated.items():
        dated[entry] += rows
    faults = (reason for reason in Reason if reason not in (Reason.FILTERED, Reason.FORGOTTEN))
    return {reason.value: dated[reason] for reason in faults if dated[reason]}


class ForgottenUsers(BaseModel):
    """The users who are to be left out of the lake, each as the hash of their id."""

    user_hashes: frozenset[int] = frozenset()
    pending: frozenset[int] = frozenset()
    """Those whose erasure is not finished. The next job that writes finishes it."""
    days: frozenset[date] = frozenset()
    """The days on which those had units."""

    def adding(self, users: Iterable[int]) -> Self:
        pending = self.pending.union(users)
        return type(self)(user_hashes=self.user_hashes | pending, pending=pending, days=self.days)

    @classmethod
    def load(cls, lake: Lake) -> Self:
        return lake.read_json(FORGOTTEN, cls.model_validate) or cls()
