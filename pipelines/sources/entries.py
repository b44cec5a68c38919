"""Evaluates a source's entries on one batch, and blames each failure on its key and file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import polars as pl

from ctxunits.pipelines.sources import numerals, values
from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.expressions import Expression, NotSqlError, Path, Use, as_used
from ctxunits.pipelines.sources.fields import Fields
from ctxunits.pipelines.sources.files import partitions_of
from ctxunits.pipelines.sources.layout import Layout, find_name, has_key, parse
from ctxunits.schemas.config.rules import Limits
from ctxunits.schemas.errors import InputError, MissingColumn
from ctxunits.schemas.tables import Reason


class Entries:
    """The value of each key of a source, such as `columns.time` or `where`, for each row."""

    def __init__(self, layout: Layout, batch: RawBatch, file: str) -> None:
        self.layout, self.batch, self.file = layout, batch, file
        decimal = layout.source.csv.decimal or batch.decimal
        self.to_number = partial(numerals.to_number, decimal=decimal)
        self.to_id = partial(
            values.to_text, typeless=batch.typeless, dots_group=decimal in (",", "either")
        )
        folders, frame = partitions_of(file), batch.frame
        for name in layout.columns_among(folders):
            if name not in frame.columns:
                frame = frame.with_columns(pl.lit(folders[name], pl.String).alias(name))
        with self.blame("columns"):
            self.fields = Fields(frame, layout)

    @contextmanager
    def blame(self, key: str) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{self.layout.place}.{key}: in {self.file}, {cause}") from error

    def absent(self, thorough: bool = False) -> dict[str, Path]:
        """Returns the field that the batch lacks, for each key that reads such a field.

        Unless `thorough`, a JSON field passes if its name occurs anywhere, at whatever depth, and
        so does a COALESCE that falls back on a constant.
        """

        def has(path: Path) -> bool:
            return self.fields.has(path) and not (thorough and self._never_written(path))

        expressions = {}
        for key in self.layout.entries:
            with self.blame(key):
                expressions[key] = self._expression(key)
        chosen = [p for one in expressions.values() for p, _ in one.fields if p not in one.needed]
        # A renamed list is exploded under both names, and a COALESCE chooses between them.
        lists = (one for one in self.layout.exploded if all(p[: len(one)] != one for p in chosen))
        lacking = {"explode": [path for path in lists if not has(path)]}
        lacking |= {key: one.lacking(has, not thorough) for key, one in expressions.items()}
        return {key: paths[0] for key, paths in lacking.items() if paths}

    def _never_written(self, path: Path) -> bool:
        if not self.batch.text or self.fields.has_values(path):
            return False
        return not has_key(self.batch.text, path[-1], rb"\s*(null|NaN|\[\s*\])")

    def no_column(self, key: str, path: Path) -> MissingColumn:
        entry = self.layout.entries.get(key)
        name = ".".join(path)
        if entry and re.fullmatch(r"[\w-]+", entry.text):
            name = entry.text  # `shop-id` was surely meant as a name, not as a subtraction.
        elif entry and name == entry.text and re.search(r"[=<>(']", name):
            name += ", nor is that valid SQL"
        has = " ".join(", ".join(self.batch.header or self.batch.frame.columns).split())
        hint = "" if self.batch.sparse else f" (it has {has:.300})"
        if self.batch.typeless and not self.batch.frame.width:
            hint += "; if it has no header, set csv.names"
        return MissingColumn(f"{self.layout.place}.{key}: {self.file} has no column {name}{hint}")

    def require_columns(self, absent: dict[str, Path]) -> None:
        """Raises if a file with fixed columns lacks one that is not a feature's."""
        for key, path in () if self.batch.sparse else absent.items():
            entry = self.layout.entries.get(key)
            # A field inside a column may be lacking from one batch, as in JSON text.
            if not (entry and entry.feature) and not find_name(path[0], self.fields.names):
                raise self.no_column(key, path)

    def list_of(self, key: str) -> Path:
        """Returns the innermost exploded list that a key reads from, or () if there is none."""
        return max(map(self.fields.list_of, self.layout.paths_of(key)), key=len, default=())

    def raw(self, key: str, blank_is_false: bool = True) -> pl.Series:
        if key not in self.layout.entries:
            return self._nulls()
        with self.blame(key):
            expression = self._expression(key)
            columns = [self._operand(key, *field, blank_is_false) for field in expression.fields]
            return expression.evaluate(columns, self.fields.height)

    def read(
        self,
        key: str,
        convert: values.Convert,
        reason: Reason = Reason.UNREADABLE,
        listed: bool = False,
    ) -> pl.Series:
        """Returns a key's converted values, which are lists if it is `listed`.

        A row whose value is there but unreadable, or past a limit, gets a fault.
        """

        def converted() -> pl.Series:
            raw = self.raw(key)
            with self.blame(key):
                column = convert(self._within_limits(key, values.to_list(raw) if listed else raw))
            self._fault_unread(key, raw, column, reason)
            return column

        return self.fields.once_per_entry(self.layout.paths_of(key), converted)

    def _within_limits(self, key: str, column: pl.Series) -> pl.Series:
        for limit, sizes in _sizes(column, self.layout.limits):
            over = sizes > getattr(self.layout.limits, limit)
            self.fields.fault(over, Reason.OVER_LIMIT, f"limits.{limit}: {key}")
            column = values.null_where(column, over)
        return column

    def _operand(self, key: str, path: Path, use: Use, blank_is_false: bool) -> pl.Series:
        if (raw := self.fields.get(path)) is None:
            raw = self._nulls()
            if use == "any" and path not in self._expression(key).needed:
                return pl.Series(dtype=pl.Null).clear(len(raw))  # The others decide the type.
        typed = as_used(raw, use, self.to_id, self.to_number)
        if use == "text" and key != "where":
            # Or NULLIF(user, 0) would take an id that has lost digits for none.
            self._fault_unread(key, raw, typed, Reason.UNREADABLE)
        # In a label, `status = 0` must not be true of a row that has no status.
        is_flag = use == "flag" or (use == "bit" and key == "where")
        if is_flag and blank_is_false and typed.has_nulls() and not typed.dtype.is_temporal():
            return typed.set(values.is_blank(raw), False if use == "flag" else 0)
        return typed

    def _fault_unread(self, key: str, raw: pl.Series, read: pl.Series, reason: Reason) -> None:
        if read.null_count() > raw.null_count():
            self.fields.fault(read.is_null() & ~values.is_blank(raw), reason, key, raw)

    def _nulls(self) -> pl.Series:
        return pl.Series(dtype=pl.String).clear(self.fields.height)

    def _expression(self, key: str) -> Expression:
        entry = self.layout.entries[key]
        column = Expression.of_field((entry.text,))
        if entry.implied or self.fields.has((entry.text,)):
            return column
        try:
            return parse(entry.text, entry.use)
        except NotSqlError:
            # A name such as `@timestamp` or `User ID`, which this batch happens to lack.
            return column


def _sizes(column: pl.Series, limits: Limits) -> Iterator[tuple[str, pl.Series]]:
    """Yields each limit that a column may be past, with every row's size by its measure."""
    if values.is_list(column):
        lists = values.to_list(column)
        yield "list_length", lists.list.len()
        if values.is_text(values.entries_of(lists)):
            yield "text_length", values.each_entry(lists, _bytes_in).list.max()
    # No text is longer than all of them together, which are counted at no cost.
    elif values.is_text(column) and column.cast(pl.String).estimated_size() > limits.text_length:
        yield "text_length", _bytes_in(column)


def _bytes_in(text: pl.Series) -> pl.Series:
    return text.cast(pl.String).str.len_bytes()
