"""Finds the rows of a log file that name a request, as the file has them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import polars as pl

from ctxunits.pipelines.planning.scan import Scan
from ctxunits.pipelines.sources import SourceReader
from ctxunits.pipelines.sources.batches import ROW_NUMBER
from ctxunits.pipelines.stages.rows import stack
from ctxunits.schemas.errors import InputError


@dataclass(frozen=True)
class RawRow:
    source: str
    file: str
    number: int
    """Its place among the file's readable rows, from 1."""
    fields: dict[str, Any]
    """Those that the source reads."""


@dataclass(frozen=True)
class Found:
    raw: list[RawRow]
    mapped: pl.DataFrame
    """What the reader made of them, whether it kept that or set it aside."""


def find_rows(request: str, scan: Scan) -> Found:
    source = scan.config.sources[scan.source]
    if "request_id" not in source.columns and not source.is_anonymous:
        return Found([], pl.DataFrame())
    raw, mapped = [], [pl.DataFrame()]
    for fields, rows in _named(request, scan, scan.reader):
        mapped.append(rows)
        for row in fields.iter_rows(named=True):
            raw.append(RawRow(scan.source, scan.file.path, row.pop(ROW_NUMBER) + 1, row))
    return Found(raw, stack(mapped))


def is_filtered(request: str, scan: Scan) -> bool:
    """Whether the file would have a row of the request but for its source's `where`."""
    config, name = scan.config, scan.source
    if config.sources[name].where is None or "request_id" not in config.sources[name].columns:
        return False
    sources = config.sources | {name: config.sources[name].model_copy(update={"where": None})}
    # The rows that `where` leaves out need not fit the mapping at all.
    with suppress(InputError):
        reader = SourceReader(config.model_copy(update={"sources": sources}), name)
        return any(True for _ in _named(request, scan, reader))
    return False


def _named(
    request: str, scan: Scan, reader: SourceReader
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yields the raw and the mapped rows of the request, from each batch that has any."""
    is_wanted = (pl.col("request_id") == request) & (pl.col("time") <= scan.as_of).fill_null(True)
    for batch in reader.numbered(scan.file):
        mapped = reader.map(batch, scan.file.path, traced=True)
        rows = pl.concat([mapped.rows, mapped.rejected], how="diagonal").filter(is_wanted)
        if len(rows):
            yield batch.frame.filter(pl.col(ROW_NUMBER).is_in(rows[ROW_NUMBER].implode())), rows
