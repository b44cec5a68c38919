"""Rows as a file holds them, and rows as the stages take them."""

from dataclasses import dataclass, field

import polars as pl

from ctxunits.pipelines.sources.numerals import Decimal
from ctxunits.schemas.tables import Reason

ROW_NUMBER = "__row_number"
"""A raw column that tells a file's rows apart, as a log with no request id and no user needs."""
PART = "__part"
"""A raw column that says which part a row is of, where Spark scans several parts of one table."""


@dataclass(frozen=True)
class RawBatch:
    frame: pl.DataFrame
    bad_lines: list[tuple[Reason, str]] = field(default_factory=list)
    """Lines that gave no row, each with the reason and a detail."""
    typeless: bool = False
    """Whether every value is text, so that `7.0` may be a number."""
    decimal: Decimal = None
    """What the file's dialect says of its decimal mark."""
    sparse: bool = False
    """Whether each row has its own fields, so that an absent one is only null."""
    text: bytes = b""
    """The lines of a sparse batch, which alone tell a null field from an absent one."""
    header: tuple[str, ...] = ()
    """All of the file's columns, where the frame holds only some."""


@dataclass(frozen=True)
class Mapped:
    """What became of a batch: `read` is the sum of the lengths of the other three."""

    read: int
    """Rows after `explode`. An empty list and an unreadable line each count as one."""
    rows: pl.DataFrame
    """Canonical rows, with those columns of the reader's schema that the batch has."""
    rejected: pl.DataFrame
    """In the schema `REJECTED`, with the columns of a device if the source maps one."""
    filtered: pl.Series
    """The time, if any, of each row that `where` dropped."""
