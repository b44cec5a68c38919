"""What each log file holds. The lake caches it, and reads a file that the cache lacks."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import date
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.names import INVENTORY
from ctxunits.pipelines.stages.days import day_of
from ctxunits.pipelines.stages.traffic import Traffic, add_traffic, hour_start
from ctxunits.schemas.config.base import MINUTE
from ctxunits.schemas.errors import DamagedFile


class FileFacts(BaseModel):
    """What reading one version of a file, or a batch of it, showed as of some time."""

    model_config = ConfigDict(frozen=True)

    source: str
    path: str
    version: str
    identity: str = ""
    mapping: str
    path_day: date | None
    error: str = ""
    """Why it could not be read to its end."""
    lacks_column: bool = False
    """Whether that error is a `MissingColumn`."""
    rows: dict[date, int] | None = None
    """Its rows by day, even those that are filtered or still to come. None if it was not read."""
    days: tuple[date, ...] = ()
    """The days that it has rows of."""
    is_undated: bool = False
    """Whether it has rows that could belong to any day."""
    newest: int | None = None
    """The time of its newest row up to the as-of time."""
    newest_kept: int | None = None
    """The same, of the rows that passed the reader."""
    traffic: Traffic = ()
    """When it has such rows."""
    upcoming: int | None = None
    """The time of its first row after the as-of time."""
    lacking: tuple[str, ...] = ()
    """`user_id` if some row has only a request id, and `request_id` if some has only a user id."""
    counted: tuple[tuple[date | None, str, int], ...] = ()
    """The ledger entries of the rows that go no further than the reader."""
    snapshot: tuple[str, ...] = ()
    """For an item or user table: where the lake keeps its rows."""
    rejected: tuple[str, ...] = ()
    """For an item or user table: where the lake keeps those that were set aside."""

    @property
    def key(self) -> str:
        return f"{self.source}: {self.path}"

    def holds_at(self, as_of: int) -> bool:
        """Whether this as-of time lets through the same rows as that of the reading did."""
        return (self.newest is None or self.newest <= as_of) and (
            self.upcoming is None or as_of < self.upcoming
        )

    def begins_after(self, time: int, timezone: str) -> bool:
        """Whether its first kept row comes after a time, and it has no row of an earlier day."""
        first = min((self.rows or {}), default=date.min)
        is_later = bool(self.traffic) and hour_start(self.traffic[0].hour, timezone) > time
        return is_later and not self.is_undated and first >= day_of(time, timezone)

    def without_days(self, strays: Collection[date], timezone: str) -> Self:
        """Returns the facts of the file as if it had no rows on these days."""
        traffic = tuple(
            busy
            for busy in self.traffic
            if day_of(hour_start(busy.hour, timezone), timezone) not in strays
        )
        newest = self.newest_kept
        if newest is not None and day_of(newest, timezone) in strays:
            ends = (
                hour_start(b.hour, timezone) + (b.minutes.bit_length() - 1) * MINUTE
                for b in traffic
            )
            newest = max(ends, default=None)
        changes = {
            "days": tuple(day for day in self.days if day not in strays),
            "counted": tuple(entry for entry in self.counted if entry[0] not in strays),
            "traffic": traffic,
            "newest_kept": newest,
        }
        return self.model_copy(update=changes)

    @classmethod
    def of_batches(cls, batches: Sequence[Self]) -> Self:
        """Returns the facts of a file, from those of its batches."""
        if len(batches) == 1:
            return batches[0]

        def times(name: str) -> list[int]:
            return [time for batch in batches if (time := getattr(batch, name)) is not None]

        counted, rows = Counter[tuple[date | None, str]](), Counter[date]()
        for batch in batches:
            rows.update(batch.rows or {})
            for day, entry, count in batch.counted:
                counted[day, entry] += count
        merged = {
            "error": "".join(batch.error for batch in batches),
            "lacks_column": any(batch.lacks_column for batch in batches),
            "rows": dict(rows),
            "days": tuple(sorted({day for batch in batches for day in batch.days})),
            "is_undated": any(batch.is_undated for batch in batches),
            "newest": max(times("newest"), default=None),
            "newest_kept": max(times("newest_kept"), default=None),
            "traffic": add_traffic(batch.traffic for batch in batches),
            "upcoming": min(times("upcoming"), default=None),
            "lacking": tuple(sorted({name for batch in batches for name in batch.lacking})),
            "counted": tuple((*key, count) for key, count in counted.items()),
            "snapshot": tuple(path for batch in batches for path in batch.snapshot),
            "rejected": tuple(path for batch in batches for path in batch.rejected),
        }
        return batches[0].model_copy(update=merged)


def read_inventory(lake: Lake) -> dict[str, FileFacts]:
    """Returns the cached facts by key, or none if the cache is damaged."""
    with suppress(DamagedFile):
        files = lake.read_json(
            INVENTORY, lambda c: [FileFacts.model_validate(f) for f in c["files"]]
        )
        return {facts.key: facts for facts in files or ()}
    return {}


def inventory_of(files: Iterable[FileFacts]) -> dict[str, Any]:
    return {"files": [facts.model_dump(mode="json", exclude_defaults=True) for facts in files]}
