"""Opens a delimited file so that a quote inside quotes is doubled, however it was escaped.

Arrow's own `escape_char` also acts outside quotes, where Spark writes a backslash as it is: it
would turn `C:\\dir` into `C:dir`.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from ctxunits.pipelines.sources.files import open_file
from ctxunits.schemas.config.sources import Csv

_LONGEST_OPEN = 2**24


@contextmanager
def open_delimited(path: str, options: Csv) -> Iterator[pa.NativeFile]:
    with open_file(path) as stream:
        if options.quote and options.escape not in (None, options.quote):
            yield pa.TransformInputStream(stream, _Requoter(options))
        else:
            yield stream


class _Requoter:
    """Takes a file's bytes piece by piece, and holds back a quoted value until it is closed."""

    def __init__(self, options: Csv) -> None:
        self._quote, self._escape, self._held = options.quote or "", options.escape or "", ""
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
        text = self._held + self._decode(piece.to_pybytes(), not piece.size)
        # The parser refuses a value that stays open for long.
        is_last = not piece.size or len(self._held) > _LONGEST_OPEN
        end = len(text) if is_last else max(text.rfind("\n"), text.rfind("\r")) + 1
        parts, done = [], 0
        for found in self._quoted.finditer(text, 0, end):
            if not found[2] and not is_last:
                end = found.start()
            elif self._escape in found[1]:
                parts += [text[done : found.start(1)], self._escaped.sub(self._plain, found[1])]
                done = found.end(1)
        self._held = text[end:]
        return self._encode("".join([*parts, text[done:end]]))

    def _plain(self, escaped: re.Match[str]) -> str:
        return 2 * self._quote if escaped[1] == self._quote else self._escape
