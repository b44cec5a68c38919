"""Turns a column of any type into ids or lists. What is unreadable or out of bounds becomes null.

A value gives the same result whichever type its file happened to store it in.
"""

from collections.abc import Callable

import numpy as np
import polars as pl
import pyarrow as pa

Convert = Callable[[pl.Series], pl.Series]

_BLANKS = ("", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "\\n", "-", "–", "—")
_SPREADSHEET_ERRORS = ("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
_SPACE = "\0 \t\r\n\x0b\x0c\x85\xa0\u2007\u2009\u202f\u3000\u200b\ufeff"
_GROUPING_SPACES = "\xa0\u202f"

LOST_DIGITS = "\u2007\u2009"
"""Follows the text of a JSON float too large to be exact. To a number it is only blank space."""

_ROUNDED = r"^-?(\d[.,]\d+[eE]\+?\d+|\d[eE]\+\d+|(9\d{15}|\d{17,})\.0+)$"
# Text has no control characters, unless it is a word padded to a fixed size.
_SPELT = r"^(?:[^\x00-\x08\x0b\x0c\x0e-\x1f]*|[^\x00-\x1f\s]+\x00+)$"
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_LITERAL = rf"{_QUOTED}|[-+.\d][-+.\deE]*|-?inf|nan|None|True|False"


class AmbiguousError(ValueError):
    """A value can be read in two ways. The message says which key settles it."""


def is_list(values: pl.Series) -> bool:
    return isinstance(values.dtype, pl.List | pl.Array)


def is_text(values: pl.Series) -> bool:
    return isinstance(values.dtype, pl.String | pl.Categorical | pl.Enum)


def is_blank(values: pl.Series) -> pl.Series:
    """Whether each value was left out, rather than garbled."""
    if values.dtype == pl.Binary:
        values = each_run(values, _of_bytes)
    if is_text(values):
        text = values.cast(pl.String).str.strip_chars(_SPACE).str.to_lowercase()
        return text.is_in(_BLANKS + _SPREADSHEET_ERRORS).fill_null(True)
    return values.is_nan().fill_null(True) if values.dtype.is_float() else values.is_null()


def null_where(values: pl.Series, condition: pl.Series) -> pl.Series:
    if not condition.any():
        return values
    return pl.select(pl.when(~condition.fill_null(False)).then(values)).to_series()


def lie_within(numbers: pl.Series, least: int, most: int) -> bool:
    """Whether all the numbers lie within these bounds, judged quickly by their two ends."""
    ends = (numbers.min(), numbers.max())
    return all(isinstance(end, int | float) and least <= end <= most for end in ends)


def within(numbers: pl.Series, least: int, most: int = 2**63 - 1) -> pl.Series:
    """Returns the whole numbers, with null for those outside these bounds."""
    if lie_within(numbers, least, most):
        return numbers
    return null_where(numbers, ~numbers.is_between(least, most))


def each_run(values: pl.Series, convert: Convert, fewest: int = 2000) -> pl.Series:
    """Converts each run of equal values once. A list's rows stand together and share much.

    With under `fewest` rows, finding the runs takes longer than it saves.
    """
    if len(values) < fewest:
        return convert(values)
    starts = values.ne_missing(values.shift()).scatter(0, True)
    if starts.sum() > len(values) / 3:
        return convert(values)
    runs = np.cumsum(starts.to_numpy(), dtype=np.uint32)
    runs -= 1
    return convert(values.filter(starts)).rechunk()[runs]


def letters_of(text: pl.Series) -> bytes:
    """Returns all of a column's bytes, which are far quicker to search than each value."""
    return bytes(text.to_arrow().buffers()[2] or b"")


def to_text(values: pl.Series, typeless: bool = False, dots_group: bool = False) -> pl.Series:
    """Returns trimmed text, as an id is: `7`, `7.0` and `" 7"` give `"7"`, and blank is null.

    A float too large to hold every whole number has lost digits, so it is null. In a `typeless`
    file, such as CSV, text that is spelt as a float is taken for one. Where dots may group
    thousands, `7.000` is not 7.
    """
    if values.dtype.is_nested():
        raise TypeError(f"it holds {values.dtype}, where one value is needed")
    if values.dtype.is_float():
        exact = 2**53 if values.dtype == pl.Float64 else 2**24
        values = null_where(values, ~(values.abs() < exact))
        whole = values.cast(pl.Int64)
        if (is_whole := whole == values).all():
            return whole.cast(pl.String)
        return whole.cast(pl.String).zip_with(is_whole, values.cast(pl.String))
    if values.dtype.is_decimal():
        return values.cast(pl.String).str.replace(r"\.0*$|(\.\d*[1-9])0+$", "${1}")
    if values.dtype == pl.Binary:
        values = each_run(values, _of_bytes)
    if not is_text(values):
        return each_run(values, lambda distinct: distinct.cast(pl.String))
    text = values.cast(pl.String)
    letters = letters_of(text)
    least = np.frombuffer(letters, np.int8).min(initial=127)  # All but ASCII is below zero.
    if least < 0:
        text = null_where(text, text.str.ends_with(LOST_DIGITS))
    if typeless and (b"." in letters or b"+" in letters):
        text = text.str.strip_chars(_SPACE)
        text = null_where(text, text.str.contains(_ROUNDED))
        whole = text.str.replace(r"^(0|-?[1-9]\d*)\.0+$", "${1}")
        text = text.zip_with(text.str.contains(r"^\d{1,3}\.000$"), whole) if dots_group else whole
    elif least <= ord(" "):
        text = text.str.strip_chars(_SPACE)
    if typeless and least < 0:
        grouped = text.str.contains(rf"^\d{{1,3}}([{_GROUPING_SPACES}]\d{{3}})+$")
        text = text.str.replace_all(r"\s", "").zip_with(grouped, text) if grouped.any() else text
    return null_where(text, text == "")


def _of_bytes(binary: pl.Series) -> pl.Series:
    """Returns each value as the text that it spells, or else in hexadecimal."""
    try:
        text = binary.cast(pl.String)
    except pl.exceptions.PolarsError:
        # Polars has no lenient form of this cast. What is not UTF-8 comes back shorter.
        text = pl.Series(
            [None if one is None else one.decode(errors="ignore") for one in binary],
            dtype=pl.String,
        )
        text = null_where(text, text.str.len_bytes() != binary.bin.size())
    is_spelt = text.str.contains(_SPELT).fill_null(False)
    return text if is_spelt.sum() == binary.count() else text.zip_with(is_spelt, to_hex(binary))


def to_hex(binary: pl.Series) -> pl.Series:
    """Spells bytes in lower-case hexadecimal. Sixteen of them get a UUID's hyphens."""
    digits = binary.bin.encode("hex")
    return digits.str.replace("^(.{8})(.{4})(.{4})(.{4})(.{12})$", "$1-$2-$3-$4-$5")


def to_list(values: pl.Series) -> pl.Series:
    """Makes lists of lists, of text such as `[1, "a"]` or `['a' 'b']`, or of single values."""
    if isinstance(values.dtype, pl.Array):
        return values.arr.to_list()
    if is_list(values):
        return values
    if not is_text(values):
        return null_where(values.reshape((-1, 1)).arr.to_list(), values.is_null())
    return each_run(values.cast(pl.String), _parse_lists, fewest=20)


def _parse_lists(printed: pl.Series) -> pl.Series:
    text, entry = pl.lit(printed).str.strip_chars(), pl.element()
    unquoted = entry.str.slice(1).str.head(-1)
    value = (
        pl.when(entry.str.starts_with('"') & entry.str.contains("\\", literal=True))
        .then(pl.coalesce(entry.str.json_path_match("$"), unquoted))
        .when(entry.str.starts_with('"') | entry.str.starts_with("'"))
        .then(unquoted)
        .when(~entry.is_in(["null", "None", "nan"]))
        .then(entry.str.replace(r"^(0|-?[1-9]\d*)\.0*$", "${1}"))
    )
    bracketed = text.str.starts_with("[") & text.str.ends_with("]")
    inner = text.str.slice(1).str.head(-1)
    # NumPy parts entries by spaces, and quotes text. Spark parts them by commas, and quotes none.
    spaced = inner.str.contains(rf"^\s*(({_LITERAL})(\s+|$))*$")
    entries = pl.coalesce(
        pl.when(spaced).then(inner).str.extract_all(rf"{_QUOTED}|\S+"),
        pl.when(~spaced).then(inner).str.extract_all(rf"{_QUOTED}|[^,\s](?:[^,]*[^,\s])?"),
    ).list.eval(value)
    # NumPy prints a long list without its middle, which leaves it unreadable.
    cut = inner.str.contains(rf"^\s*(({_LITERAL})\s+)+\.\.\.\s")
    entries = pl.when(~cut).then(entries)
    lists = pl.when(bracketed).then(entries).when(text != "").then(pl.concat_list(text))
    return pl.select(lists).to_series()


def entries_of(lists: pl.Series) -> pl.Series:
    return lists.explode(empty_as_null=False, keep_nulls=False)


def each_entry(lists: pl.Series, convert: Convert) -> pl.Series:
    """Returns the lists with all their entries converted at once."""
    lengths = lists.list.len().fill_null(0).to_numpy()
    entries = convert(entries_of(lists))
    offsets = pl.Series(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])).to_arrow()
    rebuilt = pa.LargeListArray.from_arrays(
        offsets, entries.rechunk().to_arrow(), mask=lists.is_null().rechunk().to_arrow()
    )
    return pl.Series(lists.name, rebuilt)
