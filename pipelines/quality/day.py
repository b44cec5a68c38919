"""One day's metrics and ledger, summed over buckets. It is stored with the day's units."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.quality.metrics import HEAVIEST_USERS
from ctxunits.schemas.tables import READ, Reason

Counts = dict[str, float]

_COMBINED_BY = {"lowest": "value_min", "highest": "value_max"}
_UNUSABLE = (
    *(Reason.UNREADABLE, Reason.OVER_LIMIT, Reason.PAST_SPAN),
    *(Reason.NO_TIME, Reason.NO_ITEM, Reason.NO_REQUEST),
)


@dataclass(frozen=True)
class DayMetrics:
    day: date
    as_of: int
    metrics: dict[str, dict[str, Counts]]
    """By metric, subject and key, as `metrics.py` lists them."""
    ledger: dict[str, dict[str, int]]
    """Rows by source and entry."""

    def subjects(self, metric: str) -> list[str]:
        return list(self.metrics.get(metric, {}))

    def counts(self, metric: str, subject: str | None = None) -> Counts:
        """Returns a metric's values by key, for one subject or added over all."""
        subjects = self.metrics.get(metric, {})
        return added(subjects.values()) if subject is None else subjects.get(subject, {})

    def total(self, metric: str, subject: str | None = None, hours: int | None = None) -> float:
        """Returns the sum over keys.

        For a metric kept by hour, `hours` takes just the day's first.
        """
        subjects = self.metrics.get(metric, {})
        chosen = subjects.values() if subject is None else [subjects.get(subject, {})]
        if hours is None:
            return sum(sum(counts.values()) for counts in chosen)
        return sum(value for counts in chosen for key, value in counts.items() if int(key) < hours)

    def unmasked(self, action: str) -> float:
        return self.total("shown") - self.total("masked", action)

    def unmasked_rate(self, action: str) -> float | None:
        """Returns an action's rate over its unmasked labels, since the others teach nothing."""
        taken = self.total("positives", action) - self.total("masked_positives", action)
        return taken / labels if (labels := self.unmasked(action)) else None

    def rows(self, source: str, *entries: str) -> int:
        """Returns a source's rows under these entries of the ledger."""
        return sum(self.ledger.get(source, {}).get(entry, 0) for entry in entries)

    def rows_read(self, source: str) -> int:
        return self.rows(source, READ)

    def usable_rows(self, source: str) -> int:
        """Returns a source's rows that were wanted, and were sound in themselves."""
        return self.rows_read(source) - self.rows(source, Reason.FILTERED, *_UNUSABLE)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"day": self.day.isoformat()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(
            date.fromisoformat(stored["day"]), stored["as_of"], stored["metrics"], stored["ledger"]
        )


def added(many: Iterable[Counts]) -> Counts:
    total: Counts = {}
    for counts in many:
        for key, value in counts.items():
            total[key] = total.get(key, 0) + value
    return total


def summarize(day: date, as_of: int, metrics: pa.Table, ledger: pa.Table) -> DayMetrics:
    """Adds up one day's part of any number of buckets' `METRICS` and `LEDGER` rows."""
    keys = ["metric", "subject", "key"]
    combined = (
        metrics.filter(pc.equal(metrics["day"], day))
        .group_by(keys, use_threads=False)
        .aggregate([("value", "sum"), ("value", "min"), ("value", "max")])
        .sort_by([(key, "ascending") for key in keys])
    )
    nested: dict[str, dict[str, Counts]] = {}
    for row in combined.to_pylist():
        counts = nested.setdefault(row["metric"], {}).setdefault(row["subject"], {})
        counts[row["key"]] = row[_COMBINED_BY.get(row["metric"], "value_sum")]
    if users := nested.get("user_units"):
        heaviest = sorted(users[""].items(), key=lambda user: -user[1])
        users[""] = dict(heaviest[:HEAVIEST_USERS])

    entries: dict[str, dict[str, int]] = {}
    of_day = ledger.filter(pc.equal(ledger["day"], day))
    for row in of_day.sort_by([("source", "ascending"), ("entry", "ascending")]).to_pylist():
        source = entries.setdefault(row["source"], {})
        source[row["entry"]] = source.get(row["entry"], 0) + row["rows"]
    return DayMetrics(day, as_of, nested, entries)
