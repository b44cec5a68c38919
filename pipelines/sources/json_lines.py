"""Parses a block of JSON Lines, or a column of JSON, setting aside the lines that are no JSON."""

import re
from collections.abc import Callable

import numpy as np
import polars as pl

from ctxunits.pipelines.sources.layout import Layout
from ctxunits.pipelines.sources.printed import as_json
from ctxunits.pipelines.sources.values import LOST_DIGITS
from ctxunits.schemas.tables import Reason

_STRING = r'"(?:[^"\\\n]|\\.)*"'
# Python writes these for floats that JSON has no word for.
_NOT_FINITE = r"([:,\[]\s*)(NaN|-?Infinity)\b"
_INEXACT = (
    r"-?(?:(?:9\d{15}|\d{17,})\.\d+|9(?:\.\d+)?[eE]\+?15"
    r"|\d+(?:\.\d+)?[eE]\+?(?:1[6-9]|[2-9]\d|\d{3}))\b"
)
_HUGE = r"-?\d{39,}\b"
_ABUTTING = r"\}[ \t\r]*\{"
_ROW = "\0"
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def parse_block(block: bytes, layout: Layout) -> tuple[pl.DataFrame, list[tuple[Reason, str]]]:
    """Returns a row for each line that is JSON, and the reason and text of each other line."""
    block, nesting = _with_plain_fractions(block, layout), layout.limits.nesting
    # The parser needs a column to count rows by, even where no wanted field is present.
    schema = layout.json_schema(block) or {_ROW: pl.String()}
    if not _may_be_too_deep(block, nesting):
        try:
            return _parse(block, schema), []
        except pl.exceptions.PolarsError:
            pass
    text = _one_object_a_line(block.decode(errors="replace").replace("\ufeff", ""))
    lines = pl.Series(text.split("\n")).str.strip_chars()
    lines = lines.filter(lines != "")
    lines, deep, garbled = _screen(lines, nesting)
    garbled |= ~deep & ~lines.str.starts_with("{")
    if "\ufffd".encode() not in block:
        garbled |= ~deep & lines.str.contains("\ufffd", literal=True)
    bad = [
        *((Reason.OVER_LIMIT, f"limits.nesting: {x}") for x in lines.filter(deep).str.head(200)),
        *((Reason.UNREADABLE, f"not JSON: {x}") for x in lines.filter(garbled).str.head(200)),
    ]
    return _parse(_joined(lines.filter(~deep & ~garbled)), schema), bad


def decode_text(
    text: pl.Series, type_of: Callable[[bytes], pl.DataType], layout: Layout
) -> tuple[pl.Series, pl.Series]:
    """Returns the values in a text column, as JSON or Python spells them, and the other rows."""
    text = text.str.strip_chars().replace("", None).fill_null("null")
    lines = '{"":' + text.str.replace_all(r"[\r\n]", " ") + "}"
    lines, deep, garbled = _screen(lines, layout.limits.nesting)
    if garbled.any():
        rewritten = pl.Series(map(as_json, lines.filter(garbled)), dtype=pl.String)
        lines = lines.scatter(garbled.arg_true(), rewritten)
        lines, deep, garbled = _screen(lines, layout.limits.nesting)
    block = _with_plain_fractions(_joined(lines.set(deep | garbled, "{}")), layout)
    return _parse(block, {"": type_of(block)}).to_series(), deep | garbled


def _one_object_a_line(text: str) -> str:
    """Parts objects that follow one another with no line break, as Kinesis Firehose writes them."""
    if not re.search(_ABUTTING, text):
        return text
    return re.sub(f"({_STRING})|{_ABUTTING}", lambda found: found[1] or "}\n{", text)


def _with_plain_fractions(block: bytes, layout: Layout) -> bytes:
    """Writes the number 1.234 as "1.2340", lest a source with decimal commas take it for 1234.

    Once parsed, a number cannot be told from text.
    """
    if layout.source.csv.decimal != ",":
        return block
    pattern = rf"{_STRING}|(-?\d+\.\d{{3}})0*(?![\deE])".encode()
    return re.sub(pattern, lambda found: b'"%s0"' % found[1] if found[1] else found[0], block)


def _parse(block: bytes, schema: dict[str, pl.DataType]) -> pl.DataFrame:
    if not block or block.isspace():
        return pl.DataFrame(schema=schema)
    block = _with_large_numbers_quoted(block)
    # Here `ignore_errors` only makes a field of another shape null; bad syntax still raises.
    return pl.read_ndjson(block, schema=schema, ignore_errors=True).rechunk()


def _with_large_numbers_quoted(block: bytes) -> bytes:
    """Quotes what Polars would spell as an exact id (1.23e18) or refuse (past 128 bits)."""
    text = pl.Series([block]).cast(pl.String)
    # Searching for these two takes half as long as for the whole pattern.
    hints = r"[0-9][eE]\+?[0-9]", r"[0-9]{16}(?:\.|[0-9]{23})"
    hinted = any(text.str.contains(hint).item() for hint in hints)
    if not hinted or not text.str.contains(rf"[:,\[]\s*(?:{_INEXACT}|{_HUGE})").item():
        return block
    # Strings and other numbers are matched only to be passed over, which leaves marks in a row.
    pattern = rf"({_INEXACT})|({_HUGE})|({_STRING}|[\d.]+)"
    marked = text.str.replace_all(pattern, "\1${1}\2\1${2}\1${3}")
    marked = marked.str.replace_all("\1\2", "").str.replace_all("\1\1", "")
    return _joined(marked.str.replace_all("\2", f'{LOST_DIGITS}"').str.replace_all("\1", '"'))


def _joined(lines: pl.Series) -> bytes:
    joined: bytes = lines.str.join("\n").cast(pl.Binary).item()
    return joined


def _screen(lines: pl.Series, nesting: int) -> tuple[pl.Series, pl.Series, pl.Series]:
    """Returns the lines with NaN and infinity mended, which are too deep, and which are no JSON."""
    deep = _are_too_deep(lines, nesting)
    shallow = lines.set(deep, "{}")
    garbled = shallow.str.json_path_match("$").is_null()
    if garbled.any():
        mended = shallow.str.replace_all(_NOT_FINITE, '${1}"${2}"').str.replace_all('"NaN"', "null")
        fixed = garbled & mended.str.json_path_match("$").is_not_null()
        lines, garbled = mended.zip_with(fixed, lines), garbled & ~fixed
    return lines, deep, garbled


def _are_too_deep(lines: pl.Series, nesting: int) -> pl.Series:
    if not _may_be_too_deep(_joined(lines), nesting):
        return pl.repeat(False, len(lines), eager=True)
    brackets = lines.str.replace_all(_STRING + r"|[^\[\]{}]", "").str.replace_many(
        {"{": "[", "}": "]"}
    )
    # Each round removes the innermost level.
    for _ in range(nesting):
        if not brackets.str.contains("[]", literal=True).any():
            break
        brackets = brackets.str.replace_all("[]", "", literal=True)
    return brackets.str.contains("[]", literal=True) | (brackets.str.len_bytes() > nesting)


def _may_be_too_deep(block: bytes, nesting: int) -> bool:
    """Whether brackets nest deeply enough that the parser, which recurses, might overflow."""
    brackets = np.frombuffer(block.translate(_STEPS, _NOT_BRACKETS), np.int8)
    return len(brackets) > 0 and int(np.ptp(np.cumsum(brackets, dtype=np.int32))) >= nesting
