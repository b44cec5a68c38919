"""Finds the header and the separator of a delimited file, from the columns that are wanted."""

import codecs
import contextlib
import csv
import io
import itertools
from dataclasses import dataclass
from typing import Any

from ctxunits.pipelines.sources.formats.base import Pick
from ctxunits.pipelines.sources.formats.csv_escapes import open_delimited
from ctxunits.schemas.config.sources import Csv

_SEPARATORS = [",", ";", "\t", "|"]
_HEAD_LINES = 50
_HEAD_BYTES = 2**18


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str]
    lines: int
    """The lines above the first row."""


def find_header(path: str, options: Csv, pick: Pick) -> Header | None:
    with open_delimited(path, options) as stream:
        head = codecs.getincrementaldecoder(options.encoding)().decode(stream.read(_HEAD_BYTES))
    lines = list(itertools.islice(io.StringIO(head.lstrip("\ufeff"), newline=""), _HEAD_LINES))
    if not "".join(lines).strip():
        return None
    if options.names:
        return Header(options.separator or _sniff(lines), list(options.names), 0)
    if options.separator or not any(other in line for line in lines for other in _SEPARATORS[1:]):
        return _best_header(lines, options.separator or ",", options, pick)
    # Odd text in the rows can mislead a sniffer, so its word is held against the wanted columns.
    headers = (_best_header(lines, one, options, pick) for one in (_sniff(lines), *_SEPARATORS))
    return max(headers, key=lambda found: len(pick(found.names)))


def _sniff(lines: list[str]) -> str:
    from clevercsv import Detector  # Slow to import, and a plain comma needs no sniffing.

    sample = "".join(line[:2000].rstrip("\r\n") + "\n" for line in lines if line.strip())
    dialect = Detector().detect(sample.replace("\0", ""), delimiters=_SEPARATORS)
    return (dialect and dialect.delimiter) or ","


def _best_header(lines: list[str], separator: str, options: Csv, pick: Pick) -> Header:
    """The first row that names the most wanted columns, which passes over a title."""
    reader = csv.reader(lines, **dialect_of(separator, options))
    rows = []
    with contextlib.suppress(csv.Error):
        for row in reader:
            rows.append(Header(separator, [name.strip() for name in row], reader.line_num))
    filled = [row for row in rows if any(row.names)] or [Header(separator, [""], 0)]
    return max(filled, key=lambda row: len(pick(row.names)))


def dialect_of(separator: str, options: Csv) -> dict[str, Any]:
    quoting = csv.QUOTE_MINIMAL if options.quote else csv.QUOTE_NONE
    return {
        "delimiter": separator,
        "quotechar": options.quote,
        "quoting": quoting,
        "skipinitialspace": separator != " ",
    }
