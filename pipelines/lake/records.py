"""The record of a day: what its units were built from, and what the gate said of them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from pathlib import PurePosixPath
from typing import Any, Self

import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.quality.baseline import Baseline
from ctxunits.pipelines.quality.day import DayMetrics
from ctxunits.pipelines.quality.verdict import Verdict
from ctxunits.pipelines.stages.coverage import Gap
from ctxunits.pipelines.stages.versions import Timing
from ctxunits.schemas.tables import LEDGER, REJECTED, Reason

_SERVED, _STOPPED = "records", "stopped"
_FORGOTTEN = "forgotten.json"


class Inputs(BaseModel):
    """All that a day's units depend on. While it stays the same, so would they."""

    model_config = ConfigDict(frozen=True)

    meaning: dict[str, str]
    """A fingerprint of each part of the config that decides what the units say."""
    settings: str
    """A fingerprint of the other parts that the units stage and the gate read."""
    files: dict[str, str]
    """The version of each log file that has rows near the day, by source and path."""
    watermarks: dict[str, int]
    """How far each action's logs were whole, up to when the day's last window closes."""
    gaps: tuple[Gap, ...] = ()
    """The stretches before then that the logs of an action did not cover."""

    def conflicts(self, meaning: dict[str, str]) -> list[str]:
        """The config keys that had another value."""
        return sorted(
            key for key, value in self.meaning.items() if meaning.get(key, value) != value
        )


class Export(BaseModel):
    """The rows that one export of an item or user table added or changed."""

    model_config = ConfigDict(frozen=True)

    time: int
    files: tuple[str, ...]
    outdated: tuple[str, ...] = ()
    """The features that were read under a meaning that they no longer have."""


class Snapshot(BaseModel):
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
    baseline: dict[date, str]
    """The earlier days that the gate compared it with, as `stamp_baseline` gives them."""
    version: str
    """Changes when the units do, and only then."""
    memory: int
    """The bytes that the units take in memory, from which buckets are sized."""
    units: tuple[str, ...]
    counts: tuple[str, ...]
    rejected: tuple[str, ...]
    snapshots: tuple[Snapshot, ...]
    undated: dict[str, dict[str, int]]
    """The ledger of those rows in the day's files that belong to no day, by source and entry."""
    measured: dict[str, Any]
    judged: dict[str, Any]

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
        """The data files that it names, beside the units."""
        return [*self.counts, *self.rejected, *(p for s in self.snapshots for p in s.paths)]


@dataclass
class Records:
    """The records of a lake. Writing one here also writes it there."""

    lake: Lake
    served: dict[date, DayRecord]
    """Of the days whose units are in the table, and feed history."""
    stopped: dict[date, DayRecord]
    """Of the latest attempt at a day, where the gate stopped it."""

    @classmethod
    def load(cls, lake: Lake) -> Self:
        def read(folder: str) -> dict[date, DayRecord]:
            paths = (p for p in sorted(lake.find(folder)) if PurePosixPath(p).suffix == ".json")
            with ThreadPoolExecutor(1 if lake.is_local else 16) as pool:
                records = map(
                    DayRecord.model_validate, filter(None, pool.map(lake.read_json, paths))
                )
                return {record.day: record for record in records}

        return cls(lake, read(_SERVED), read(_STOPPED))

    @property
    def latest(self) -> dict[date, DayRecord]:
        """The last attempt at each day, stopped or not, in order of day."""
        return self.of_days(sorted(self.served | self.stopped))

    def of_days(self, days: Iterable[date]) -> dict[date, DayRecord]:
        """The last attempt at each of these days that has had one."""
        found = {day: self.stopped.get(day) or self.served.get(day) for day in days}
        return {day: record for day, record in found.items() if record}

    def serve(self, record: DayRecord) -> None:
        self.rewrite(record, stopped=False)
        if self.stopped.pop(record.day, None):
            self.lake.remove([f"{_STOPPED}/{record.day}.json"])

    def withdraw(self, day: date) -> None:
        self.lake.remove([f"{_SERVED}/{day}.json"])
        del self.served[day]

    def rewrite(self, record: DayRecord, *, stopped: bool) -> None:
        folder, held = (_STOPPED, self.stopped) if stopped else (_SERVED, self.served)
        discard_pages(self.lake, [record.day])
        self.lake.write_json(f"{folder}/{record.day}.json", record.model_dump(mode="json"))
        held[record.day] = record


def stamp_baseline(baseline: Baseline, records: Mapping[date, DayRecord]) -> dict[date, str]:
    """Each day of a baseline with its version. While these stay the same, so would the verdict."""
    return {
        day: records[day].version + " overridden" * (day in baseline.overridden)
        for day in baseline.metrics
    }


def page_path(name: date | str) -> str:
    return f"reports/{name}.html"


def discard_pages(lake: Lake, days: Iterable[date | str]) -> None:
    """Call it before the days change. A job that dies then leaves pages missing, and none wrong."""
    lake.remove(map(page_path, days))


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


def read_forgotten(lake: Lake) -> frozenset[int]:
    return frozenset((lake.read_json(_FORGOTTEN) or {}).get("user_hashes", ()))


def write_forgotten(lake: Lake, user_hashes: Iterable[int]) -> None:
    lake.write_json(_FORGOTTEN, {"user_hashes": sorted(user_hashes)})
