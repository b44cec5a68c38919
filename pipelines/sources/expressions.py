"""Row-wise SQL, with each field given the type that its use asks for.

Text files have no types, and other files may change theirs. So `is_bot = false` reads `is_bot` as
a flag and `price * 2` reads `price` as a number, whatever the file holds. SQLGlot finds the fields
and their uses; Polars computes.
"""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import polars as pl

from ctxunits.pipelines.sources import numerals, values

Path = tuple[str, ...]
Use = Literal[
    "any", "text", "number", "equal", "bit", "ordered", "flag", "flag or null", "list", "ids"
]
"""A `bit` is compared with 0 or 1. A `flag or null` has a fallback in COALESCE."""
Choice = tuple[tuple[Path, ...], ...]
"""The fields in each argument of a COALESCE."""

_NO_NUMBER = -(2**63)


class NotSqlError(ValueError):
    """The text does not parse as SQL, so it can only be a column's name."""


@dataclass(frozen=True)
class Expression:
    """A field, or SQL over the columns `_0`, `_1` and so on, which stand for `fields`."""

    fields: tuple[tuple[Path, Use], ...]
    sql: str | None = None
    needed: tuple[Path, ...] = ()
    """The fields that stand outside any COALESCE."""
    choices: tuple[Choice, ...] = ()

    @classmethod
    def of_field(cls, path: Path) -> "Expression":
        return cls(((path, "any"),), needed=(path,))

    def lacking(self, has: Callable[[Path], bool], constants: bool) -> list[Path]:
        """Returns the absent fields that it cannot do without. A COALESCE needs only one argument.

        With `constants`, an argument that reads no field will do.
        """
        paths = list(self.needed)
        for choice in self.choices:
            if not any(all(map(has, fields)) for fields in choice if fields or constants):
                paths += itertools.chain(*choice)
        return [path for path in paths if not has(path)]

    def evaluate(self, columns: list[pl.Series], rows: int) -> pl.Series:
        """Computes the value of each row from the fields' columns, each `as_used`."""
        if self.sql is None:
            return columns[0]
        if self.choices and not self.needed:
            columns = _comparable(columns)
        typed = {f"_{index}": column for index, column in enumerate(columns)}
        frame = pl.DataFrame(typed or {"_": pl.repeat(True, rows, eager=True)})
        try:
            expression = pl.sql_expr(self.sql)
            if typed and not expression.meta.is_row_separable(schema=frame.schema):
                raise ValueError("it must depend on one row only")
            return frame.with_columns(expression.alias("value"))["value"]
        except pl.exceptions.PolarsError as error:
            cause = str(error).splitlines()[0]
            named = re.sub(r"\b_(\d+)\b", lambda at: ".".join(self.fields[int(at[1])][0]), cause)
            raise ValueError(f"the expression fails: {named}") from None


def _comparable(columns: list[pl.Series]) -> list[pl.Series]:
    """Casts times to text if numbers are among them, which Polars would take for microseconds."""
    kinds = {column.dtype for column in columns if column.dtype != pl.Null}
    if len(kinds) < 2 or not any(kind.is_numeric() for kind in kinds):
        return columns
    return [column.cast(pl.String) if column.dtype.is_temporal() else column for column in columns]


def as_used(
    column: pl.Series, use: Use, to_id: values.Convert, to_number: values.Convert
) -> pl.Series:
    if column.dtype.is_temporal() and not (use == "text" and column.dtype == pl.Date):
        return column
    if use == "text":
        return to_id(column)
    if use in ("flag", "flag or null"):
        return numerals.to_flag(column)
    if use == "list":
        return values.to_list(column)
    if use == "ids":
        return values.each_entry(values.to_list(column), to_id)
    if use == "any":
        return column.cast(pl.String) if values.is_text(column) else column
    numbers = to_number(column)
    if use == "ordered" and numbers.is_null().all():
        return column
    if use in ("equal", "bit") and numbers.null_count() > column.null_count():
        # `user <> 0` is true of the user "ann", where a null would drop her rows.
        return values.null_where(numbers.fill_null(_NO_NUMBER), values.is_blank(column))
    return numbers
