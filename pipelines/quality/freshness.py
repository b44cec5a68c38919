"""Checks of each table's age, against the age at which it was last renewed.

The median age would not do. A table that is no longer exported grows older by a day each day, and
the median would follow it. So the age of renewal is handed on from one verdict to the next.
"""

from collections.abc import Iterator

from ctxunits.pipelines.quality.comparison import Comparison, Reading, rise_from_usual


def freshness(day: Comparison) -> Iterator[Reading]:
    for table in day.today.subjects("table_age"):
        if (source := day.config.sources.get(table)) and not source.runs_on(day.today.day):
            continue
        age, renewed_at = day.today.total("table_age", table), _renewal_age(day, table)
        if renewed_at is None:
            yield "table_age", table, age
        else:
            yield "renewal_age", table, renewed_at
            yield from rise_from_usual("table_delay", table, age, renewed_at)


def _renewal_age(day: Comparison, table: str) -> float | None:
    """Returns the table's age just before its last renewal, unless overridden since."""
    if not day.baseline.metrics:
        return None
    last = max(day.baseline.metrics)
    metrics, verdict = day.baseline.metrics[last], day.baseline.verdicts[last]
    was_excused = any(f.check == "table_delay" and f.severity == "block" for f in verdict.findings)
    if table not in metrics.subjects("table_age") or was_excused:
        return None
    then, now = metrics.total("table_age", table), day.today.total("table_age", table)
    # Half a day is allowed for, since days differ in length and in their as-of time.
    is_renewed = now < then + (day.today.day - last).days - 0.5
    return then if is_renewed else verdict.readings.get("renewal_age", {}).get(table)
