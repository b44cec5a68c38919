"""Parses CSV and its kin as people and spreadsheets save them. Every value is read as text."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.csv

from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.files import SourceFile
from ctxunits.pipelines.sources.formats.base import (
    FormatReader,
    Pick,
    Record,
    records_of,
    require_distinct,
)
from ctxunits.pipelines.sources.formats.csv_dialect import (
    Header,
    dialect_of,
    find_header,
    open_delimited,
)
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.pipelines.sources.numerals import Decimal
from ctxunits.schemas.config.rules import Limits
from ctxunits.schemas.config.sources import Csv
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import Reason

_MOMENT = re.compile(r"\d{10,}(\.\d+)?|\d{1,4}([-/.]\d{1,4}){2}[ T]\d\d?:[\w:.+ -]+")
"""A time, which no header holds."""


class Reader(FormatReader):
    title, suffixes = "CSV", (".csv", ".tsv", ".tab", ".psv", ".txt")

    def read(self, file: SourceFile, layout: Layout, values: int) -> Iterator[RawBatch]:
        return _read(file.path, layout.source.csv, layout.columns_among, layout.limits.line_length)

    def sample(self, file: SourceFile) -> Iterator[Record]:
        return records_of(_read_unmapped(file, _dialect_of(file)))

    def guess_keys(self, files: list[SourceFile], decimal: str | None) -> dict[str, Any]:
        dialects = map(_dialect_of, sorted({*files[:3], *files[-3:]}))
        keys = {key: value for dialect in dialects for key, value in dialect.items()}
        keys |= {"decimal": decimal} if decimal else {}
        return {"csv": keys} if keys else {}


def _dialect_of(file: SourceFile) -> dict[str, Any]:
    """Returns the keys under `csv` without which the file's first rows cannot be read."""
    keys: dict[str, Any] = {}
    with suppress(UnicodeError):  # Reading the rows says what to do about it.
        header = find_header(file.path, Csv(), _like_names)
        if header and len(header.names) == 1 and " " in header.names[0]:
            keys["separator"] = " "
        for separator in "\t,;| ":
            # The first row, and the one most like a header, which may stand below a title.
            picks: tuple[Pick, ...] = (lambda _: [], _like_names)
            rows = [find_header(file.path, Csv(separator=separator), pick) for pick in picks]
            if all(
                row and row.names[2:] and any(map(_MOMENT.fullmatch, row.names)) for row in rows
            ):
                width = max(len(row.names) for row in rows if row)
                keys = {"separator": separator, "names": [f"column_{n + 1}" for n in range(width)]}
                break
    try:
        next(_read_unmapped(file, keys), None)
    except InputError:
        keys["escape"] = "\\"  # If something else is wrong, reading it so fails too.
    return keys


def _read_unmapped(file: SourceFile, dialect: dict[str, Any]) -> Iterator[RawBatch]:
    # With the quote stated, a doubt about it is left for `check` to report.
    return _read(file.path, Csv(quote='"', **dialect), _like_names, Limits().line_length)


def _like_names(cells: list[str]) -> list[str]:
    """Returns the cells that could name a column: none, if the row was split at a wrong mark."""
    is_unsplit = len(re.findall(r"[;\t|]", "".join(cells))) > 1
    return [] if is_unsplit else [cell for cell in cells if re.match(r"\D", cell)]


def _read(path: str, options: Csv, pick: Pick, line_length: int) -> Iterator[RawBatch]:
    try:
        header = find_header(path, options, pick)
        if header is not None:
            yield from _read_rows(path, options, header, pick(header.names), line_length)
    except UnicodeError:
        raise InputError(
            f"{path}: it is not {options.encoding} text; save it as UTF-8, or set csv.encoding "
            "(such as cp1252 or utf-16)"
        ) from None


def _read_rows(
    path: str, options: Csv, header: Header, wanted: list[str], line_length: int
) -> Iterator[RawBatch]:
    require_distinct(path, wanted)
    numbered = [str(index) for index in range(len(header.names))]
    uneven: collections.deque[str] = collections.deque()

    def keep_aside(row: Any) -> str:
        uneven.append(row.text)
        return "skip"

    quotes_checked = options.quote is None
    # Where the comma marks decimals, something else parts the fields.
    decimal: Decimal = None if header.separator == "," else "either"
    no_rows = pl.DataFrame(schema=dict.fromkeys(numbered, pl.Binary))
    with open_delimited(path, options) as stream:
        batches = _parse(stream, options, header, numbered, line_length, keep_aside)
        # The parser may find uneven rows after its last batch, so an empty one follows.
        for index, (frame, letters) in enumerate(itertools.chain(batches, [(no_rows, b"")])):
            lines = [uneven.popleft() for _ in range(len(uneven))]
            if index and not lines and frame.is_empty():
                continue
            letters += "".join(lines).encode()
            if not quotes_checked and _may_be_misquoted(frame, lines, letters, options):
                _check_quotes(path, options, header, line_length)
                quotes_checked = True
            mended, bad = _mend(lines, options, header)
            if mended:
                frame = pl.concat([frame, pl.DataFrame(mended, no_rows.schema, orient="row")])
            named = _as_text(frame, header, wanted)
            if options.quote and options.quote.encode() in letters:
                named = pl.DataFrame({text.name: _unquoted(text, options.quote) for text in named})
            yield RawBatch(named, bad, typeless=True, decimal=decimal, header=tuple(header.names))


def _may_be_misquoted(frame: pl.DataFrame, uneven: list[str], letters: bytes, options: Csv) -> bool:
    """Whether a value spans lines, or seems to have backslashes before its quotes."""
    if b"\n" in letters or b"\r" in letters:
        return True
    if options.escape or b"\\" not in letters:
        return False
    # Arrow reads "27\" monitor" as 27\ monitor", or parts it at a separator.
    ends = (
        text.bin.ends_with(str(options.quote).encode()) & text.bin.contains(b"\\") for text in frame
    )
    return any(f"\\{options.quote}" in line for line in uneven) or any(end.any() for end in ends)


def _mend(
    lines: list[str], options: Csv, header: Header
) -> tuple[list[list[bytes | None]], list[tuple[Reason, str]]]:
    """Returns the rows with too few or too many fields that are sound after all, and the others.

    A row is sound if it only ends in spare separators, or has a space before an opening quote.
    """
    mended, bad, width = [], [], len(header.names)
    for line in lines:
        try:
            cells = next(csv.reader([line], **dialect_of(header.separator, options)), [])
        except csv.Error:
            cells = [line]
        if len(cells) >= width and not "".join(cells[width:]).strip():
            mended.append([cell.encode() or None for cell in cells[:width]])
        elif "".join(cells).strip():
            bad.append((Reason.UNREADABLE, f"not {width} fields: {line[:200]}"))
    return mended, bad


def _as_text(frame: pl.DataFrame, header: Header, wanted: list[str]) -> pl.DataFrame:
    """Returns the wanted columns of the rows that are not blank."""
    if frame[:, 0].has_nulls():
        frame = frame.filter(pl.any_horizontal(pl.all().is_not_null()))
    try:
        texts = {name: frame[:, header.names.index(name)].cast(pl.String) for name in wanted}
    except pl.exceptions.PolarsError:
        raise UnicodeError from None
    return pl.DataFrame(texts)


def _unquoted(text: pl.Series, quote: str) -> pl.Series:
    """Strips quotes that follow a space, as in `a, "b"`, which Arrow leaves in the value."""
    if not (padded := text.str.starts_with(f" {quote}")).any():
        return text
    inner = text.str.strip_chars().str.slice(1).str.strip_suffix(quote)
    inner = inner.str.replace_all(2 * quote, quote, literal=True)
    return inner.zip_with(padded & text.str.ends_with(quote), text)


def _parse(
    stream: pa.NativeFile,
    options: Csv,
    header: Header,
    names: list[str],
    line_length: int,
    on_uneven_row: Callable[[Any], str],
) -> Iterator[tuple[pl.DataFrame, bytes]]:
    """Yields each batch with the bytes of all its values, which are quick to search."""
    reading = pa.csv.ReadOptions(
        use_threads=False,
        block_size=line_length,
        skip_rows=header.lines,
        column_names=names,
        encoding=options.encoding,
    )
    parsing = pa.csv.ParseOptions(
        delimiter=header.separator,
        quote_char=options.quote or False,
        newlines_in_values=options.quote is not None,
        invalid_row_handler=on_uneven_row,
    )
    converting = pa.csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.binary()), null_values=[""], strings_can_be_null=True
    )
    try:
        with pa.csv.open_csv(stream, reading, parsing, converting) as batches:
            for batch in batches:
                yield pl.DataFrame(batch), b"".join(column.buffers()[2] for column in batch.columns)
    except pa.ArrowInvalid as error:
        if "straddl" in str(error):
            raise OSError(
                f"a row is longer than limits.line_length ({line_length} bytes), or a quote is "
                "never closed"
            ) from None
        # Arrow refuses a file that has a header and nothing more.
        if "Empty CSV" not in str(error) and "Could not skip initial" not in str(error):
            raise


def _check_quotes(path: str, options: Csv, header: Header, line_length: int) -> None:
    """Raises if a stray quote swallows the rows up to the next, which Arrow lets pass."""
    csv.field_size_limit(max(csv.field_size_limit(), line_length))
    like_rows, unlike_rows, place = 0, 0, ""
    with open_delimited(path, options) as stream:
        text = io.TextIOWrapper(stream, options.encoding)
        rows = itertools.islice(text, header.lines, None)
        reader = csv.reader(rows, **dialect_of(header.separator, options), strict=True)
        try:
            for cells in (cells for cells in reader if "\n" in "".join(cells)):
                # NumPy prints each dict of a list on its own line, with as many commas in each.
                spanning = [c if "\n" in c and "[{" not in c[:8] else "" for c in cells]
                lines = header.separator.join(spanning).split("\n")
                whole = sum(line.count(header.separator) == len(header.names) - 1 for line in lines)
                like_rows += whole
                unlike_rows += len(lines) - lines.count("") - whole
                if whole > 1 and not place:
                    column = [*itertools.compress(header.names, spanning), header.names[-1]][0]
                    last = header.lines + reader.line_num
                    place = f"lines {last - len(lines) + 1} to {last}, from column {column}"
        except csv.Error:
            raise InputError(
                f"{path}: a quote is left open, or text follows a closing one, at or before line "
                f"{header.lines + reader.line_num}; set csv.escape to '\\' if the file writes \\\" "
                "as Spark does, or csv.quote to null if it uses no quoting, or else mend it"
            ) from None
    # Among many true texts of several lines, a few look like rows by chance.
    if place and like_rows > unlike_rows and "quote" not in options.model_fields_set:
        raise InputError(
            f"{path}: two quotes join what look like rows into one value, in {place}; set "
            f"csv.quote to null if the file uses no quoting, or to '{options.quote}' if it does"
        )
