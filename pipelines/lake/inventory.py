"""Which times each log file holds. It is a cache: a file that it lacks is read to find out."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date
from typing import Self

from pydantic import BaseModel, ConfigDict

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.stages.traffic import Traffic, add_traffic

_PATH = "inventory.json"


class FileFacts(BaseModel):
    """What reading one version of a file, or a batch of it, showed as of some time."""

    model_config = ConfigDict(frozen=True)

    source: str
    path: str
    version: str
    mapping: str
    path_day: date | None
    days: tuple[date, ...] = ()
    """The days that it has rows of."""
    is_undated: bool = False
    """Whether it has rows that could belong to any day."""
    newest: int | None = None
    """The time of its newest row up to the as-of time."""
    newest_kept: int | None = None
    """The same, of the rows that passed the reader."""
    traffic: Traffic | None = ()
    """When it has such rows. None if the release that read it did not note that."""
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

    @classmethod
    def of_batches(cls, batches: Sequence[Self]) -> Self:
        def times(name: str) -> list[int]:
            return [time for batch in batches if (time := getattr(batch, name)) is not None]

        counted: Counter[tuple[date | None, str]] = Counter()
        for day, entry, rows in (entry for batch in batches for entry in batch.counted):
            counted[day, entry] += rows
        merged = {
            "days": tuple(sorted({day for batch in batches for day in batch.days})),
            "is_undated": any(batch.is_undated for batch in batches),
            "newest": max(times("newest"), default=None),
            "newest_kept": max(times("newest_kept"), default=None),
            "traffic": add_traffic(batch.traffic or () for batch in batches),
            "upcoming": min(times("upcoming"), default=None),
            "lacking": tuple(sorted({name for batch in batches for name in batch.lacking})),
            "counted": tuple((*key, rows) for key, rows in counted.items()),
            "snapshot": tuple(path for batch in batches for path in batch.snapshot),
            "rejected": tuple(path for batch in batches for path in batch.rejected),
        }
        return batches[0].model_copy(update=merged)


def read_inventory(lake: Lake) -> dict[str, FileFacts]:
    stored = (lake.read_json(_PATH) or {}).get("files", ())
    files = (FileFacts.model_validate({"traffic": None} | facts) for facts in stored)
    return {facts.key: facts for facts in files}


def write_inventory(lake: Lake, files: Iterable[FileFacts]) -> None:
    lake.write_json(_PATH, {"files": [facts.model_dump(mode="json") for facts in files]})
