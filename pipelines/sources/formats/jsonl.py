"""Reads a file of JSON Lines a block at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.files import SourceFile, open_file
from ctxunits.pipelines.sources.formats.base import (
    FormatReader,
    Record,
)
from ctxunits.pipelines.sources.json_lines import parse_block
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.schemas.config.rules import Limits
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import Reason


class Reader(FormatReader):
    title, suffixes = "JSON Lines", (".jsonl", ".ndjson", ".json")

    def read(self, file: SourceFile, layout: Layout, values: int) -> Iterator[RawBatch]:
        blocks = _blocks(file.path, 2 * values, layout.limits.line_length)
        for index, (block, too_long) in enumerate(blocks):
            if index == 0 and re.match(rb"\s*\[\s*[{\]]", block):
                raise InputError(
                    f"{file.path}: it holds a JSON array; write one object on each line"
                )
            frame, bad = parse_block(block, layout)
            for start in too_long:
                bad.append((Reason.OVER_LIMIT, f"limits.line_length: no line break after {start}"))
            yield RawBatch(frame, bad, sparse=True, text=block)

    def sample(self, file: SourceFile) -> Iterator[Record]:
        for block, _ in _blocks(file.path, 2**20, Limits().line_length):
            for line in block.splitlines():
                with suppress(ValueError, RecursionError):
                    if isinstance(record := json.loads(line), dict):
                        yield record


def _blocks(path: str, size: int, line_length: int) -> Iterator[tuple[bytes, list[str]]]:
    """Yields runs of whole lines, each with the starts of any lines too long to keep."""
    size = min(size, line_length)
    with open_file(path) as stream:
        rest, skipping = stream.read(3).removeprefix(codecs.BOM_UTF8), False
        following = stream.read(size)
        while piece := following:
            following = stream.read(size)
            if b"\n" not in piece:
                piece = piece.replace(b"\r", b"\n")
            if not following and not piece.endswith(b"\n"):
                # As a batch of its own, one bad last line would pass for a wrong mapping.
                piece += b"\n"
            end, too_long = piece.find(b"\n"), []
            if not skipping and len(rest) + (len(piece) if end < 0 else end) > line_length:
                too_long = [(rest + piece)[:200].decode(errors="replace")]
                rest, skipping = b"", True
            if skipping:
                piece, skipping = (b"", True) if end < 0 else (piece[end:], False)
            cut = piece.rfind(b"\n") + 1
            if cut or too_long:
                yield b"".join([rest, memoryview(piece)[:cut]]), too_long
                rest = b""
            rest += piece[cut:]
        if rest.strip():
            yield rest, []
