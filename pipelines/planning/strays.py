"""Finds the few rows whose times lie far from the rest of their file, as from a wrong clock."""

from collections.abc import Collection, Iterable, Mapping
from datetime import date

from ctxunits.pipelines.planning.file_facts import FileFacts

_FAR = 7
"""Days with no row that part a few rows from the rest."""
_NEVER_LATE = 30
"""Days from its file's own past which a row is not taken for a late one."""


def find_strays(files: Iterable[FileFacts], built: Collection[date]) -> dict[str, frozenset[date]]:
    """Returns the days on which each file's rows are strays, for the files that have any.

    Far rows on a day that other rows or the lake already have are merely late, and count.
    """
    far = [(facts, _far_days(facts.rows or {})) for facts in files]
    real = {*built, *(day for facts, days in far for day in facts.rows or () if day not in days)}
    strays = {
        facts.key: frozenset(
            day
            for day in days
            if day not in real or abs((facts.path_day or day) - day).days > _NEVER_LATE
        )
        for facts, days in far
    }
    return {key: days for key, days in strays.items() if days}


def _far_days(rows: Mapping[date, int]) -> set[date]:
    """Few is a hundredth of the file, or up to three rows if that is at most a quarter."""
    total = sum(rows.values())
    few = max(total // 100, min(3, total // 4))
    clusters: list[list[date]] = []
    for day in sorted(rows):
        if not clusters or (day - clusters[-1][-1]).days > _FAR:
            clusters.append([])
        clusters[-1].append(day)
    small = {day for days in clusters if sum(map(rows.__getitem__, days)) <= few for day in days}
    # A log that is sparse throughout has no rest to be far from.
    return small if sum(map(rows.__getitem__, small)) <= few else set()
