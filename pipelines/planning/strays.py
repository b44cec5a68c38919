"""Finds the few rows whose times lie far from the rest of their file, as from a wrong clock."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import date

from ctxunits.pipelines.planning.file_facts import FileFacts

_APART, _FAR = 1, 7
"""Rows are parted from the rest by more than this many days: in a large file, and in any."""
_NEVER_LATE = 30
"""Days from its file's own past which a row is not taken for a late one."""
_HANDFUL = 3


def find_strays(files: Iterable[FileFacts], built: Collection[date]) -> dict[str, frozenset[date]]:
    """Returns the days on which each file's rows are strays, for the files that have any.

    A source's files for one day, or for no day, count as one. Far rows on a day that other rows or
    the lake already have are merely late.
    """
    files, rows = list(files), defaultdict[tuple[str, date | None], Counter[date]](Counter)
    for facts in files:
        rows[facts.source, facts.path_day].update(facts.rows or {})
    far = {key: _far_days(by_day, key[1]) for key, by_day in rows.items()}
    real = {*built, *(day for key in rows for day in rows[key].keys() - far[key])}
    strays = {
        facts.key: frozenset(
            day
            for day in far[facts.source, facts.path_day].intersection(facts.rows or ())
            if day not in real or abs((facts.path_day or day) - day).days > _NEVER_LATE
        )
        for facts in files
    }
    return {key: days for key, days in strays.items() if days}


def _far_days(rows: Mapping[date, int], named: date | None) -> set[date]:
    """Returns the days of a hundredth of the rows if those lie apart, or of a handful if far."""
    total = sum(rows.values())
    handful = min(_HANDFUL, total // (4 if named else 10))
    if named and total <= _HANDFUL:
        return {day for day in rows if abs(day - named).days > _NEVER_LATE}
    return _few_apart(rows, _APART, total // 100) | _few_apart(
        rows, _FAR, max(handful, total // 100)
    )


def _few_apart(rows: Mapping[date, int], distance: int, few: int) -> set[date]:
    clusters: list[list[date]] = []
    for day in sorted(rows):
        if not clusters or (day - clusters[-1][-1]).days > distance:
            clusters.append([])
        clusters[-1].append(day)
    small = {day for days in clusters if sum(map(rows.__getitem__, days)) <= few for day in days}
    # A log that is sparse throughout has no rest to be far from.
    return small if sum(map(rows.__getitem__, small)) <= few else set()
