"""Looks at the first rows of a file of unknown layout, and says what each field seems to hold."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import polars as pl

from ctxunits.pipelines.sources import numerals, values
from ctxunits.pipelines.sources.files import SourceFile, partitions_of
from ctxunits.pipelines.sources.formats import READERS
from ctxunits.pipelines.sources.formats.base import Record

_DEPTH = 6


@dataclass(eq=False)
class Field:
    """A leaf of the records, named by its dotted path."""

    name: str
    holder: str | None = None
    """The list of structs that it is a member of."""
    pairs: str | None = None
    """The list of names and values that it is named in."""
    json_text: str | None = None
    """The text column whose JSON it is in."""
    by_row: dict[int, list[Any]] = field(default_factory=lambda: defaultdict(list))
    is_list: bool = False

    @cached_property
    def text(self) -> pl.Series:
        found = itertools.islice(itertools.chain.from_iterable(self.by_row.values()), 20_000)
        text = pl.Series([str(value) for value in found], dtype=pl.String)
        return text.filter(~values.is_blank(text))

    @cached_property
    def numbers(self) -> pl.Series | None:
        """Its values, if all are numbers or flags."""
        try:
            numbers = numerals.to_number(self.text)
        except values.AmbiguousError:
            numbers = numerals.to_number(self.text, numerals.mark_shown_by(self.text) or ".")
        return None if numbers.has_nulls() or numbers.is_empty() else numbers

    @property
    def is_fractional(self) -> bool:
        return self.numbers is not None and bool((self.numbers % 1 != 0).any())

    @property
    def width(self) -> int | None:
        """The length of its lists, if they all have the same."""
        lengths = {len(entries) for entries in self.by_row.values()}
        return lengths.pop() if len(lengths) == 1 else None


def sample_records(file: SourceFile) -> list[Record]:
    """Returns the file's first rows, with the columns that its folders give them."""
    folders = partitions_of(file.path)
    return [
        folders | record for record in itertools.islice(READERS[file.format].sample(file), 20_000)
    ]


def decimal_of(fields: Iterable[Field]) -> str | None:
    """Returns the decimal mark that the fields of numbers show, if they agree on one."""
    marks = {
        numerals.mark_shown_by(one.text)
        for one in fields
        if one.numbers is not None and not one.is_list and not one.json_text
    }
    marks.discard(None)
    return marks.pop() if len(marks) == 1 else None


def fields_of(records: list[Record]) -> dict[str, Field]:
    """Returns the fields that have a value in some record, in order of first appearance."""
    fields: dict[str, Field] = {}

    def visit(row: int, name: str, value: Any, **place: Any) -> None:
        if isinstance(value, str) and value[:1] in ("{", "["):
            with suppress(ValueError, RecursionError):
                value, place = json.loads(value), {"json_text": name, **place}
        if value is None or value == "" or name.count(".") > _DEPTH:
            return
        if isinstance(value, dict):
            for key, member in value.items():
                visit(row, f"{name}.{key}".removeprefix("."), member, **place)
        elif isinstance(value, list):
            for entry in value:
                if not isinstance(entry, dict):
                    visit(row, name, entry, **{**place, "is_list": True})
                elif entry.keys() == {"name", "value"}:
                    visit(
                        row, f"{name}.{entry['name']}", entry["value"], **{**place, "pairs": name}
                    )
                else:
                    visit(row, name, entry, **{**place, "holder": name})
        else:
            if name not in fields:
                fields[name] = Field(name, **place)
            fields[name].is_list |= "is_list" in place
            fields[name].by_row[row].append(value)

    for row, record in enumerate(records):
        visit(row, "", record)
    return fields
