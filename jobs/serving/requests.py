"""The typed form of what a caller sends to be scored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ctxunits.pipelines.online.raw_rows import LogRows


@dataclass(frozen=True)
class Request(Mapping[str, Any]):
    """What to score, in the fields of the logs. It reads as the dict with the same keys."""

    fields: Mapping[str, Any]
    """The user, time and context, which with one candidate make one log row; or a row's list."""
    candidates: LogRows | None = None
    source: str | None = None
    """The source of candidates or exposures whose mapping applies, if the config has several."""
    history: Mapping[str, LogRows] = field(default_factory=dict)
    """The user's rows that are newer than the lake, by source."""
    tables: Mapping[str, LogRows] = field(default_factory=dict)
    """Rows of item and user tables, by source. They win over the lake's."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))
