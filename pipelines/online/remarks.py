"""What is odd about a request that can be scored all the same, such as a misspelt feature."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import polars as pl

from ctxunits.pipelines.online.raw_rows import LogRows
from ctxunits.pipelines.sources.expressions import Path
from ctxunits.pipelines.sources.layout import Layout, fold

MOST_NAMED, LONGEST_NAME = 20, 100
"""How many unknown keys are named, and how many characters of a key or a domain."""


class Remarks(NamedTuple):
    unknown_keys: list[str]
    """The keys that no mapping reads, each with its place, such as `candidates.prize`."""
    unknown_domain: str | None
    """The request's domain, if the model was trained on no such one."""
    missing_features: list[str]
    """The model's features that the request, or one of its candidates, has no value of."""

    def misspelt(self) -> list[str]:
        """Returns the missing features that are spelt much like one of the unknown keys."""
        keys = [fold(key.rpartition(".")[2]) for key in self.unknown_keys]
        features = self.missing_features if keys else ()
        return [name for name in features if get_close_matches(fold(name), keys, 1, 0.75)]


class KnownKeys:
    """The fields that some sources read."""

    def __init__(self, layouts: Iterable[Layout]) -> None:
        self._below: dict[Path, set[str]] = {(): set()}
        self._pairs: dict[Path, str] = {}
        for layout in layouts:
            self._pairs |= {path: pairs.name for path, pairs in layout.pairs.items()}
            for path in layout.paths:
                for depth in range(len(path)):
                    self._below.setdefault(path[:depth], set()).add(path[depth])
                    self._below[()].add(".".join(path[: depth + 1]))

    def unknown_in(self, rows: LogRows, place: str) -> list[str]:
        """Returns the other keys in these rows, which have been read without error."""
        if isinstance(rows, pl.DataFrame):
            known = set(map(fold, self._below[()]))
            found: Iterable[str] = (name for name in rows.columns if fold(name) not in known)
        else:
            found = self._unknown(rows, ())
        return [f"{place}.{name}"[:LONGEST_NAME] for name in sorted(found)[:MOST_NAMED]]

    def _unknown(self, rows: Sequence[Mapping[str, Any]], path: Path) -> Iterator[str]:
        if path in self._pairs:
            keys = {str(row.get(self._pairs[path])) for row in rows}
        else:
            keys = set().union(*rows)
        for key in keys:
            if key not in self._below[path]:
                yield ".".join((*path, str(key)))
            elif (*path, key) in self._below and path not in self._pairs:
                yield from self._unknown(_objects(row.get(key) for row in rows), (*path, key))


def _objects(values: Iterable[Any]) -> list[Mapping[str, Any]]:
    entries = (e for value in values for e in (value if isinstance(value, list) else [value]))
    return [entry for entry in entries if isinstance(entry, dict)]
