"""The interface that the reader of every format implements."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.files import Listed, SourceFile, modified_time
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.schemas.config import Source
from ctxunits.schemas.errors import InputError

Record = dict[str, Any]
Pick = Callable[[list[str]], list[str]]
"""Chooses the wanted ones among a file's column names."""


class FormatReader(ABC):
    """Reads one format. The defaults suit one that is kept in plain files."""

    title: str
    suffixes: tuple[str, ...] = ()
    log_folder: str | None = None
    """The folder of commits that marks a table. Such a format also has `tables_among`."""
    scheme: str | None = None
    """The start of a path that names a table in a catalog. Such a format also has `look_up`."""
    is_scanned_by_spark = False
    """Whether the Spark engine uses `open_in_spark`, and does not call `read` in a task."""

    @abstractmethod
    def read(self, file: SourceFile, layout: Layout, values: int) -> Iterator[RawBatch]:
        """Yields the columns that the layout reads, in batches of about this many values."""

    def sample(self, file: SourceFile) -> Iterable[Record]:
        """Yields the rows with all their fields, for as long as `init` asks for more."""
        return []

    def guess_keys(self, files: list[SourceFile], decimal: str | None) -> dict[str, Any]:
        """Returns the keys that `init` must write for these files, whose numbers show `decimal`."""
        return {}

    def tables_among(self, files: dict[str, Listed]) -> dict[str, Listed]:
        """Returns the tables that some of these files make up, each by its folder."""
        return {}

    def is_log(self, path: str) -> bool:
        """Whether a file in a folder that is named `log_folder` shows that it is a table's."""
        return True

    def look_up(self, address: str) -> Listed:
        """Returns the table that a path with the reader's `scheme` names."""
        raise NotImplementedError

    def doubt(self, file: SourceFile, source: Source) -> str:
        """Says why it is not safe to read a table as the source names it, if it is not."""
        return ""

    def parts(self, file: SourceFile, layout: Layout) -> list[SourceFile]:
        """Returns parts that hold each row once, and that keep their versions while their rows do.

        A build then treats them as files, and reads only those that are new or have changed.
        """
        return [file]

    def written_at(self, file: SourceFile) -> int:
        """Returns when the contents last changed."""
        return modified_time(file.path)

    def open_in_spark(self, session: Any, files: Sequence[SourceFile]) -> Any:
        """Returns a table as a DataFrame, or else some parts of one, numbered in `PART`."""
        raise NotImplementedError


def records_of(batches: Iterator[RawBatch]) -> Iterator[Record]:
    for batch in batches:
        yield from batch.frame.iter_rows(named=True)


def require_distinct(path: str, columns: list[str]) -> None:
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise InputError(f"{path}: the header has the column {repeated[0]} twice")
