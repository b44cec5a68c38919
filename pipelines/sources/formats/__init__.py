"""Reads a file of any format as batches of raw columns, in bounded memory.

To add a format, write a module here with a class `Reader`, and put the module's name in `Format`.
"""

from collections.abc import Generator
from importlib import import_module
from typing import get_args

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.files import SourceFile, suffix_of
from ctxunits.pipelines.sources.formats.base import FormatReader
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.schemas.config.sources import Format
from ctxunits.schemas.errors import InputError

READERS: dict[Format, FormatReader] = {
    name: import_module(f"{__name__}.{name}").Reader() for name in get_args(Format)
}
BATCH_VALUES = 2**22
"""About how many values a batch holds: enough that the fixed cost of mapping one is lost in it."""


def parse_file(
    file: SourceFile, layout: Layout, values: int = BATCH_VALUES
) -> Generator[RawBatch, None, None]:
    """Yields the columns that the layout reads. A file with no readable line is an error."""
    rows, first_bad = 0, None
    for batch in READERS[file.format].read(file, layout, values):
        rows += batch.frame.height
        first_bad = first_bad or next((detail for _, detail in batch.bad_lines), None)
        yield batch
    if first_bad and not rows:
        raise InputError(f"{file.path}: no row can be read; the first is {first_bad!r}")


def format_of(path: str) -> Format | None:
    suffix = suffix_of(path)
    return next((name for name, reader in READERS.items() if suffix in reader.suffixes), None)
