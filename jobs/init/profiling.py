"""Takes records of unknown layout apart into fields, through structs, lists and JSON text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from sqlglot import Tokenizer

from ctxunits.pipelines.sources import numerals, values
from ctxunits.pipelines.sources.formats.base import Record
from ctxunits.pipelines.sources.printed import as_json
from ctxunits.pipelines.stages.grouping import Ints

_DEPTH = 7
_MOST_MEMBERS = 400
_PAIRS = ({"name", "value"}, {"key", "value"})
_LIKE_A_NUMBER = re.compile(r"(?i)\W*[\d.,'\s]+(e[-+]?\d+)?\W*|true|false|yes|no|on|off|[tfyn]")
_DELIMITED = r"[\w.:-]*\d[\w.:-]*"


@dataclass(eq=False)
class Level:
    """The records, or the entries of one of their lists."""

    name: str
    parent: "Level | None"
    parents: Ints
    """For each entry, the entry of the parent level that holds it."""

    @property
    def chain(self) -> list["Level"]:
        """The levels from the records down to this one."""
        return [*(self.parent.chain if self.parent else []), self]


@dataclass(eq=False)
class Field:
    """A leaf of the records."""

    path: tuple[str, ...]
    level: Level
    cells: pl.Series = field(default_factory=pl.Series)
    """Its text for each entry of its level, or null."""
    pairs: str | None = None
    """The list of named values that it is in."""
    named_by: str = "name"
    """The member of those pairs that holds the names."""
    json_text: str | None = None
    """The text column whose JSON it is in."""
    delimiter: str | None = None

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def sql(self) -> str:
        """Its name as an expression spells it."""
        return ".".join(map(_quoted, self.path))

    @property
    def spelt(self) -> str:
        """Its name as it stands alone under `columns`."""
        is_plain = len(self.path) == 1 or all(part.isidentifier() for part in self.path)
        return self.name if is_plain else self.sql

    @property
    def plain_name(self) -> str:
        """A name for the feature or the action that it holds."""
        return re.sub(r"\W+", "_", self.name.rsplit(".", 1)[-1]).strip("_").lower() or "feature"

    @property
    def is_list(self) -> bool:
        """Whether its values are themselves the entries of a list."""
        return self.level.name == self.name

    @cached_property
    def text(self) -> pl.Series:
        return self.cells.drop_nulls()

    @cached_property
    def numbers(self) -> pl.Series | None:
        return numbers_in(self.text)

    @property
    def is_fractional(self) -> bool:
        return self.numbers is not None and bool((self.numbers % 1 != 0).any())

    @property
    def width(self) -> int | None:
        """The length of its lists, if they all have the same."""
        lengths = set(np.bincount(self.level.parents).tolist()) - {0}
        return lengths.pop() if len(lengths) == 1 else None


def numbers_in(text: pl.Series) -> pl.Series | None:
    """Returns the text as numbers, if all of it is numbers, flags or null."""
    given = text.drop_nulls()
    # Reading other text as numbers is slow, so a glance at the first values comes first.
    if given.is_empty() or not all(map(_LIKE_A_NUMBER.fullmatch, given.head(20))):
        return None
    try:
        numbers = numerals.to_number(text)
    except values.AmbiguousError:
        numbers = numerals.to_number(text, numerals.mark_shown_by(given) or ".")
    return numbers if numbers.count() == len(given) else None


def decimal_of(fields: Iterable[Field]) -> str | None:
    """Returns the decimal mark that the fields of numbers show, if they agree on one."""
    marks = {
        numerals.mark_shown_by(one.text)
        for one in fields
        if one.numbers is not None and not one.is_list and not one.json_text
    }
    marks.discard(None)
    return marks.pop() if len(marks) == 1 else None


def literal(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


def fields_of(records: list[Record]) -> dict[str, Field]:
    """Returns the fields that have a value in some record, in order of first appearance."""
    root = Field((), Level("", None, np.arange(len(records))))
    return {one.name: one for one in _leaves(root, records)}


def _leaves(place: Field, cells: list[Any]) -> Iterator[Field]:
    """Yields the fields in these cells, of which there is one for each entry of the level."""
    kinds = set(map(type, cells)) - {type(None)}
    if not kinds or len(place.path) > _DEPTH or len(place.level.chain) > _DEPTH:
        return
    if list in kinds:
        yield from _entries(place, cells)
    elif dict in kinds:
        structs = [cell if isinstance(cell, dict) else {} for cell in cells]
        for key in list(dict.fromkeys(itertools.chain.from_iterable(structs)))[:_MOST_MEMBERS]:
            member = replace(place, path=(*place.path, str(key)))
            yield from _leaves(member, [struct.get(key) for struct in structs]) if key != "" else ()
    elif (text := _as_text(cells, kinds)).count():
        yield from _unpacked(replace(place, cells=text))


def _entries(place: Field, cells: list[Any]) -> Iterator[Field]:
    lists = [cell if isinstance(cell, list) else [] if cell is None else [cell] for cell in cells]
    entries = list(itertools.chain.from_iterable(lists))
    if entries and all(isinstance(one, dict) and one.keys() in _PAIRS for one in entries):
        name = "name" if "name" in entries[0] else "key"
        named = [{str(pair.get(name)): pair["value"] for pair in pairs} for pairs in lists]
        yield from _leaves(replace(place, pairs=place.name, named_by=name), named)
    elif not place.is_list:  # No key reaches into a list that stands directly in another.
        parents = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        yield from _leaves(replace(place, level=Level(place.name, place.level, parents)), entries)


def _as_text(cells: list[Any], kinds: set[type]) -> pl.Series:
    if kinds == {bytes}:
        return values.to_text(pl.Series(cells, dtype=pl.Binary))
    spelt = cells if kinds == {str} else [None if cell is None else str(cell) for cell in cells]
    try:
        text = pl.Series(spelt, dtype=pl.String)
    except UnicodeError:  # JSON can hold half of a character.
        text = pl.Series([cell and cell.encode(errors="replace").decode() for cell in spelt])
    text = values.to_text(text, typeless=True, dots_group=True)
    return values.null_where(text, values.is_blank(text))


def _unpacked(one: Field) -> Iterator[Field]:
    """Yields a field of text, or else the fields of the JSON or the lists that it spells."""
    first = one.text.head(200)
    if one.is_list or not first.str.contains(r"^[\[{]|[,|; ]").any():
        yield one
    elif (
        first.str.contains(r"(?s)^(array\()?[\[{].*[\]})]$").all() and _parse(first[0]) is not None
    ):
        yield from _leaves(
            replace(one, json_text=one.json_text or one.name), [*map(_parse, one.cells)]
        )
    elif first.str.contains(r"(?s)^\[.*\]$").all():
        yield from _entries(one, values.to_list(one.cells).to_list())
    elif delimiter := _delimiter_in(first):
        entries = one.cells.str.split(delimiter).to_list()
        yield from _entries(replace(one, delimiter=delimiter), entries)
    else:
        yield one


def _parse(text: str | None) -> Any:
    for spell in (str, as_json) if text else ():
        with suppress(ValueError, RecursionError):
            return json.loads(spell(text or ""))
    return None


def _delimiter_in(text: pl.Series) -> str | None:
    """Returns the mark between the ids that each text lists. Times and numbers are no lists."""
    if numbers_in(text) is not None or text.str.contains(r"\d:\d\d").any():
        return None
    for mark in ",|; ":
        lists = text.str.contains(rf"^{_DELIMITED}([{mark}] ?{_DELIMITED})*$")
        if lists.all() and text.str.contains(mark, literal=True).any():
            return mark
    return None


def _quoted(name: str) -> str:
    is_plain = re.fullmatch(r"[^\W\d]\w*", name) and name.upper() not in Tokenizer.KEYWORDS
    return name if is_plain else '"{}"'.format(name.replace('"', '""'))
