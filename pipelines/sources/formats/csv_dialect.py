"""Finds a delimited file's header and separator by the wanted columns, and undoes its escapes."""

import codecs
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ctxunits.pipelines.sources.files import open_file
from ctxunits.pipelines.sources.formats.base import Pick
from ctxunits.schemas.config.sources import Csv

_SEPARATORS = [",", ";", "\t", "|"]
_HEAD_LINES = 50
_HEAD_BYTES = 2**18
_LONGEST_OPEN = 2**24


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
    """Returns the first row that names the most wanted columns, which passes over a title."""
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


@contextlib.contextmanager
def open_delimited(path: str, options: Csv) -> Iterator[pa.NativeFile]:
    """Opens the file so that a quote inside quotes is doubled, however it was escaped."""
    # Arrow's `escape_char` also acts outside quotes, and would turn Spark's C:\dir into C:dir.
    with open_file(path) as stream:
        if options.quote and options.escape not in (None, options.quote):
            yield pa.TransformInputStream(stream, _Requoter(options))
        else:
            yield stream


class _Requoter:
    """Rewrites escaped quotes as doubled ones, holding back a value until it is closed."""

    def __init__(self, options: Csv) -> None:
        self._quote, self._escape, self._unclosed = options.quote or "", options.escape or "", ""
        quote, escape = re.escape(self._quote), re.escape(self._escape)
        marks = re.escape(options.separator or ",;\t|")
        inside = f"(?:[^{quote}{escape}]++|{escape}.|{quote}{quote})*+"
        self._quoted = re.compile(
            f"(?<![^{marks}\r\n\ufeff]){quote}({inside})({quote})?", re.DOTALL
        )
        self._escaped = re.compile(f"{escape}([{quote}{escape}])")
        self._decode = codecs.getincrementaldecoder(options.encoding)().decode
        self._encode = codecs.getincrementalencoder(options.encoding)().encode

    def __call__(self, piece: pa.Buffer) -> bytes:
        text = self._unclosed + self._decode(piece.to_pybytes(), not piece.size)
        # The parser refuses a value that stays open for long.
        is_last = not piece.size or len(self._unclosed) > _LONGEST_OPEN
        end = len(text) if is_last else max(text.rfind("\n"), text.rfind("\r")) + 1
        parts, done = [], 0
        for found in self._quoted.finditer(text, 0, end):
            if not found[2] and not is_last:
                end = found.start()
            elif self._escape in found[1]:
                parts += [text[done : found.start(1)], self._escaped.sub(self._plain, found[1])]
                done = found.end(1)
        self._unclosed = text[end:]
        return self._encode("".join([*parts, text[done:end]]))

    def _plain(self, escaped: re.Match[str]) -> str:
        return 2 * self._quote if escaped[1] == self._quote else self._escape
