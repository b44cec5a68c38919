"""Spans of time, by which parts of a day are told apart."""

from collections.abc import Iterable

import numpy as np

from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.shards.snapshot import Snapshot

Span = tuple[int, int]
"""A start and a stop in milliseconds. The stop is left out."""
NEVER = 2**62
ALWAYS: Span = (-NEVER, NEVER)


def without(spans: Iterable[Span], cuts: Iterable[Span]) -> list[Span]:
    """What is left of the spans once the cuts are taken out."""
    left = list(spans)
    for start, stop in cuts:
        sides = (side for a, b in left for side in ((a, min(b, start)), (max(a, stop), b)))
        left = [(a, b) for a, b in sides if a < b]
    return left


def _example_times(lake: str, day: str, version: str) -> Array:
    """The time of each example of a day, sorted."""
    snapshot = Snapshot.open(lake, versions={day: version})
    times = (snapshot.index(block).time for block in snapshot.blocks())
    return np.sort(np.concatenate([np.empty(0, np.int64), *times]))


def occupied(lake: str, day: str, version: str, spans: list[Span]) -> list[Span]:
    """The spans that hold an example of the day, each shrunk to its first and last one."""
    if not spans:
        return []
    times = _example_times(lake, day, version)
    return [(int(times[a]), int(times[b - 1]) + 1) for a, b in times.searchsorted(spans) if a < b]


def spans_from_json(stored: dict[str, list[list[int]]]) -> dict[str, list[Span]]:
    """Each day's spans, which JSON has turned into lists."""
    return {day: [(start, stop) for start, stop in spans] for day, spans in stored.items()}
