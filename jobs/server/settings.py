"""How a server is set up."""

import os
from dataclasses import dataclass, field
from pathlib import Path

_MOST_BY_DEFAULT = 4
"""A container sees all the cores of its host, and each worker holds a model of its own."""


@dataclass(frozen=True)
class Settings:
    """The options of `ctxunits serve`. Those that may hold a secret are never printed."""

    model: Path
    lake: str
    store: str = field(repr=False)
    host: str
    port: int
    token: str | None = field(repr=False)
    workers: int
    max_wait: float
    poll: float
    device: str


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers() -> int:
    return min(max(cores() // 2, 1), _MOST_BY_DEFAULT)
