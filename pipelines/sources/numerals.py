"""Turns a column of any type into numbers or flags, however a spreadsheet has spelt them."""

from typing import Literal

import polars as pl

from ctxunits.pipelines.sources.values import AmbiguousError, is_blank, is_text, null_where

Decimal = Literal[".", ",", "either"] | None
"""The decimal mark. Under None, 2.500 is 2.5. Under "either", only beside a value such as 0.5."""

_TRUE = ("true", "t", "yes", "y", "on")
_FALSE = ("false", "f", "no", "n", "off")
_WORDS = {**dict.fromkeys(_TRUE, "1"), **dict.fromkeys(_FALSE, "0")}
_ONE_GROUP = r"^[+-]?[1-9]\d{0,2}%s\d{3}$"
_DECIMAL_COMMA = r"^[+-]?(\d*|\d{1,3}(\.\d{3})+),\d+(e[+-]?\d+)?$"
_GROUPED = r"^[+-]?[1-9]\d{0,2}(%s\d{2,3})*%s\d{3}(%s\d*)?$"


def to_number(values: pl.Series, decimal: Decimal = None) -> pl.Series:
    """Returns Int64 if all the values are whole, so that they stay exact, and else Float64."""
    if values.dtype.is_nested():
        raise TypeError(f"it holds {values.dtype}, where one number is needed")
    if isinstance(values.dtype, pl.Duration):
        return values.dt.total_seconds(fractional=True)
    if not is_text(values):
        exact = values.dtype.is_integer() or values.dtype == pl.Boolean
        whole = values.cast(pl.Int64, strict=False) if exact else None
        fits = whole is not None and whole.null_count() == values.null_count()
        return whole if whole is not None and fits else values.cast(pl.Float64)
    text = values.cast(pl.String)
    if decimal == "either" and not _has_grouping_dots(text):
        decimal = None
    if (numbers := _of_plain(text, decimal)) is not None:
        return numbers
    text = null_where(text, is_blank(text))
    if (numbers := _of_plain(text, decimal)) is not None:
        return numbers
    text = _respell(text, decimal)
    numbers = text.cast(pl.Int64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    percent = text.str.ends_with("%").cast(pl.Float64)
    return text.str.strip_suffix("%").cast(pl.Float64, strict=False) / (1 + 99 * percent)


def _of_plain(text: pl.Series, decimal: Decimal) -> pl.Series | None:
    """Returns the numbers, if none needs respelling."""
    dtypes = (pl.Int64,) if decimal in (",", "either") else (pl.Int64, pl.Float64)
    casts = (text.cast(dtype, strict=False) for dtype in dtypes)
    return next((found for found in casts if found.null_count() == text.null_count()), None)


def _has_grouping_dots(text: pl.Series) -> bool:
    """Whether a value such as 1.234 is there, with none such as 0.5 to show that it is no 1234."""
    for some in (text.head(100), text):
        dotted = some.filter(some.str.contains(r"\.\d"))
        if not dotted.str.contains(r"(^|[^\d.,])[1-9]\d{0,2}(\.\d{3})+($|\D)").all():
            return False
    return len(dotted) > 0


def _respell(text: pl.Series, decimal: Decimal) -> pl.Series:
    """Rewrites numbers as spreadsheets show them, such as `€1.234,50` or `(3)`, in plain digits."""
    text = text.str.normalize("NFKC").str.to_lowercase()
    text = text.str.replace_all(r"[\s'\u2019\p{Sc}]", "").replace(_WORDS)
    text = text.str.replace("−", "-").str.replace(r"^\((.+)\)$|^(.+)-$", "-${1}${2}")
    digits = text.str.strip_suffix("%")
    commas = digits.str.contains(_DECIMAL_COMMA)
    dotted = digits.str.contains(_GROUPED % (r"\.", r"\.", ","))
    if decimal in (None, "either"):
        one_comma, one_dot = (digits.str.contains(_ONE_GROUP % mark) for mark in (",", r"\."))
        dotted &= ~one_dot
        # Values nearby may raise a doubt, but never settle one: serving would not see them.
        doubted = decimal == "either" or (commas | dotted).any()
        if (unsure := one_comma | one_dot if doubted else one_comma).any():
            raise AmbiguousError(
                f"{text.filter(unsure)[0]} may hold decimals or thousands; "
                'set csv.decimal to "." or ","'
            )
    marked = text.str.replace_all(",", "", literal=True).zip_with(
        digits.str.contains(_GROUPED % (",", ",", r"\.")), text
    )
    if decimal == ".":
        return marked
    swapped = text.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
    return swapped.zip_with(commas | dotted, marked)


def mark_shown_by(text: pl.Series) -> Decimal:
    """Returns the one decimal mark under which all of these are numbers, if there is only one."""
    digits = text.str.replace_all(r"[^\d.,]", "")
    by_dot, by_comma = (
        digits.str.contains(rf"^\d*({mark}\d*)?$|{_GROUPED % (other, other, mark)}").all()
        for mark, other in ((r"\.", ","), (",", r"\."))
    )
    return None if by_dot == by_comma else "." if by_dot else ","


def to_flag(values: pl.Series) -> pl.Series:
    """Returns true for `true`, `yes` and numbers above zero, in any case."""
    if values.dtype == pl.Boolean:
        return values
    if not is_text(values):
        return _is_positive(values)
    text = values.cast(pl.String)
    if (whole := _of_plain(text, ",")) is not None:
        return whole > 0
    distinct = text.unique()
    return text.replace_strict(distinct, _is_positive(distinct), return_dtype=pl.Boolean)


def _is_positive(values: pl.Series) -> pl.Series:
    # A number's sign is the same under either decimal mark.
    return to_number(values, decimal=",").cast(pl.Float64).fill_nan(None) > 0
