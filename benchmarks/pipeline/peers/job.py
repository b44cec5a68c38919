"""The job that every peer does on the simulator's logs, and its command line.

A peer drops repeated rows, joins clicks within their window, forms units, collects each user's
timeline, slices a copy of it into each example, and writes zstd Parquet. An example has the columns
of `UNIT` and `ITEM` twice: for its target, and as flat lists named `history_*`.

Peers are spared what is hardest for them. They keep ids as the log's integers, let a history show
clicks that came after its target, and write no ledger, Delta table, checks or report.
"""

import argparse
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

MAX_UNITS = 256
CLICK_WINDOW = 30 * 60_000
EVENT_DELAY = 60_000
"""An order enters histories this long after its time."""

UNIT = ("time", "domain", "query", "device", "size")
ITEM = ("sku", "pos", "category", "price", "action")
SEARCH, FEED, ORDERS = 0, 1, 2
ORDER = 2
"""As an item's `action`, which is 1 for a click."""


@dataclass(frozen=True)
class Job:
    logs: Path
    out: Path
    first: date
    last: date
    kept: Path | None
    """Where units are kept between runs. A backfill keeps none."""
    units_only: bool

    @classmethod
    def from_arguments(cls) -> "Job":
        parser = argparse.ArgumentParser()
        parser.add_argument("logs", type=Path)
        parser.add_argument("out", type=Path)
        parser.add_argument("first", type=date.fromisoformat)
        parser.add_argument("last", type=date.fromisoformat)
        parser.add_argument("--kept", type=Path)
        parser.add_argument("--units-only", action="store_true")
        job = cls(**vars(parser.parse_args()))
        for folder in filter(None, (job.out, job.kept)):
            folder.mkdir(parents=True, exist_ok=True)
        return job

    @property
    def start(self) -> int:
        """The time from which requests are targets."""
        return round(datetime(*self.first.timetuple()[:3], tzinfo=UTC).timestamp()) * 1000

    def files(self, log: str) -> list[str]:
        """The last day's clicks run on past its midnight."""
        days = range((self.last - self.first).days + 1 + (log == "clicks"))
        return [str(self.logs / log / f"{self.first + timedelta(day)}.parquet") for day in days]
