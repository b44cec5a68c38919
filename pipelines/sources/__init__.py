"""Reads logs as canonical rows: finds the files, parses each, and maps its batches."""

from ctxunits.pipelines.sources.arrivals import Arrivals, missing_sources
from ctxunits.pipelines.sources.batches import Mapped
from ctxunits.pipelines.sources.files import SourceFile
from ctxunits.pipelines.sources.formats import READERS
from ctxunits.pipelines.sources.listing import find_files
from ctxunits.pipelines.sources.reader import SourceReader
from ctxunits.pipelines.sources.verification import verify_columns

__all__ = [
    "READERS",
    "Arrivals",
    "Mapped",
    "SourceFile",
    "SourceReader",
    "find_files",
    "missing_sources",
    "verify_columns",
]
