"""What a job may ask of an engine."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.planning.scan import Scan
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.rows import Key, Rows

Item = TypeVar("Item")
Result = TypeVar("Result")
Task = Callable[[int, Iterable[Rows]], Result]
"""Takes a bucket's number, and its rows in pieces."""
Stage = Callable[[Iterable[Rows]], Iterable[Rows]]
"""Takes a bucket's rows in pieces, and gives them back in pieces."""

BUCKET_BYTES = 192 * 2**20
"""A task's memory peaks at a few times its bucket's."""
_WORTH_A_TASK = 8 * 2**20


class Dataset(Protocol):
    """Canonical rows that an engine holds. Each method but `heads` uses the dataset up."""

    @property
    def size(self) -> int:
        """The bytes that the rows would take in memory, as `Rows.load` counts them."""

    def heads(self) -> "Dataset":
        """A small copy that says only who had, or acted on, which request when."""

    def regroup(
        self, key: Key, buckets: int, stage: Stage, requests: Ints | None = None
    ) -> "Dataset":
        """Runs a stage on each bucket of a key. With `requests`, most other rows pass it by."""

    def reduce(self, buckets: int, task: Task[Result]) -> list[Result]:
        """Runs a task on each bucket of users that has rows."""


class Engine(Protocol):
    @property
    def slots(self) -> int:
        """How many tasks run at once."""

    @property
    def spare_memory(self) -> int:
        """How many bytes tasks may hand to later tasks through the caller."""

    def scan(self, scans: Sequence[Scan], more: Dataset | None) -> tuple[Dataset, list[FileFacts]]:
        """The rows of these files, added to `more`, and the facts of each of their batches."""

    def map(self, task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]: ...

    def close(self) -> None:
        """Lets go of what it holds. It can be used again."""


def choose_buckets(size: int, engine: Engine) -> int:
    """Enough to bound each task's memory, and to fill the engine's slots.

    It is a power of two, so the buckets of one run never straddle the files of another.
    """
    wanted = max(1, size / BUCKET_BYTES, min(engine.slots, size // _WORTH_A_TASK))
    return 1 << math.ceil(math.log2(wanted))
