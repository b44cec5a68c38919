"""Splits a log into its kinds of event, each of which may become a source."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from ctxunits.jobs.check.joins import EARLY, overlap, share_of
from ctxunits.jobs.init import hints
from ctxunits.jobs.init.clocks import Time, find_time, times_in
from ctxunits.jobs.init.keys import Keys, guess_keys
from ctxunits.jobs.init.links import find_link
from ctxunits.jobs.init.profiling import literal
from ctxunits.jobs.init.sampling import Log
from ctxunits.jobs.init.views import BETWEEN, Column, Mask, View, mean, pairs_of, views_of
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.schemas.config.base import DAY, MINUTE

_MOST_KINDS = 80
_MOST_VIEWS = 8


@dataclass(eq=False)
class Stream:
    """The records of one log that are of one kind."""

    name: str
    log: Log
    wanted: Mask
    where: tuple[str, ...] = ()
    kind_names: tuple[str, ...] = ()
    """The fields that the conditions read."""
    others: list["Stream"] = field(default_factory=list, repr=False)
    requests: "tuple[Stream, Column] | None" = None
    """The log of requests that it takes columns from, with the key there."""

    @cached_property
    def views(self) -> list[View]:
        """Its records as they are, and then exploded in each way."""
        fields = {k: one for k, one in self.log.fields.items() if k not in self.kind_names}
        return list(itertools.islice(views_of(fields, self.wanted), _MOST_VIEWS))

    @cached_property
    def guesses(self) -> list[Keys]:
        """The likely mappings if these are exposures, best first."""
        guesses = (keys for view in self.views for keys in guess_keys(view, self._is_shared))
        return sorted(guesses, key=lambda keys: (-("item_id" in keys.columns), -keys.score))

    @property
    def size(self) -> float:
        """Roughly how many rows it would give as exposures, in the whole log."""
        return len(self.guesses[0].view) * self.log.scale

    @property
    def files(self) -> Ints:
        """A number for the file of each of the log's records."""
        return np.cumsum([0, *(a is not b for a, b in itertools.pairwise(self.log.origins))])

    @cached_property
    def ids(self) -> list[Column]:
        """The columns by which it may refer to another log."""
        named = {one.name: one for view in self.views for one in view.columns if one.may_be_key}
        return [column for column in named.values() if column.distinct >= 5]

    def _is_shared(self, column: Column) -> bool:
        # Small numbers are found in any other column of them, so they also need the same name.
        is_small = column.numbers is not None and column.numbers.abs().lt(1000).any()
        return column.distinct >= 5 and any(
            overlap(other.values.head(500), column.values) > 0.3
            for stream in self.others
            if stream is not self
            for other in stream.ids
            if (other.name == column.name or not is_small) and other.is_whole == column.is_whole
        )

    def split(self, column: Column) -> list["Stream"]:
        """Returns a stream for each value of a column of its records, the commonest first."""
        parts = []
        for code in np.argsort(-np.bincount(column.codes + 1), kind="stable") - 1:
            if not len(rows := np.flatnonzero(column.codes == code)):
                continue
            kind, wanted = column.values[int(rows[0])], np.zeros_like(self.wanted)
            wanted[self.views[0].records[rows]] = True
            test = "IS NULL" if kind is None else f"= {literal(kind)}"
            name = "_".join(hints.words_of(kind or ""))
            name = name if re.match(r"\D", name) else f"{self.name}_{name}".strip("_")
            where = (*self.where, f"{column.field.sql} {test}")
            parts.append(Stream(name, self.log, wanted, where, (*self.kind_names, column.name)))
        return [part for part in parts if part.views]

    def named_kind(self) -> Column | None:
        """Returns the column whose name and values both say that it holds a kind of event."""
        for column in self.views[0].columns:
            if column.suggests("kind") and column.distinct <= _MOST_KINDS:
                kinds = column.values.drop_nulls().unique()
                if any(hints.names_showing(kind) or hints.action_named(kind) for kind in kinds):
                    return column
        return None


def streams_of(logs: list[Log]) -> list[Stream]:
    """Returns each kind of event in the logs. Rows get what a log of their requests adds."""
    wholes = [Stream(log.name, log, np.ones(len(log.records), bool)) for log in logs if log.fields]
    streams = [part for whole in wholes for part in _kinds_of(whole)]
    for stream in streams:
        stream.others = streams
    for stream in streams:
        _borrow(stream)
    return streams


def _kinds_of(whole: Stream) -> list[Stream]:
    named, flat = whole.named_kind(), whole.views[0]
    if len(flat) < hints.FEW:
        return whole.split(named) if named else [whole]
    if not named and not any(time.fineness for time in times_in(flat)):
        return [whole]
    columns = [
        one
        for one in flat.columns
        if not one.is_list and 1 < len(np.unique(one.codes)) <= min(_MOST_KINDS, len(flat) / 10)
    ]
    likely = [
        *([named] if named in columns else []),
        *_by_shape(flat, columns),
        *_by_repeats(flat, columns),
    ]
    for column in dict.fromkeys(likely):
        if column and _are_kinds(parts := whole.split(column), column is named):
            return [replace(part, others=[]) for part in parts]
    return [whole]


def _by_shape(flat: View, columns: list[Column]) -> list[Column]:
    """Returns the columns that best tell which fields a record has, and how long its lists are."""
    marks = [(one, one.codes >= 0) for one in flat.columns]
    for one in (one for one in flat.columns if one.is_list):
        marks.append((one, one.values.str.contains(BETWEEN).fill_null(False).to_numpy()))
    marks = [(one, mark) for one, mark in marks if 0 < mark.mean() < 1]

    def explained(column: Column) -> float:
        kinds = column.codes + 1
        sizes = np.maximum(np.bincount(kinds), 1)
        shares = (
            (np.bincount(kinds, mark) / sizes)[kinds].var() / mark.var()
            for one, mark in marks
            if one is not column
        )
        return sum(share for share in shares if share > 0.5)

    # A column that is often blank only stands in for one that names the kind.
    scores = {one: explained(one) * (1 + one.coverage) for one in columns}
    ranked = sorted(columns, key=lambda one: (-round(scores[one], 1), one.distinct))
    return [column for column in ranked[:2] if scores[column]]


def _by_repeats(flat: View, columns: list[Column]) -> Iterator[Column]:
    """Yields the columns whose rarer values come on rows that repeat an earlier row's ids."""
    time = find_time(flat)
    if time is None:
        return
    ids = [one for one in flat.columns if one.may_be_key and one not in time.columns]
    ids = sorted((one for one in ids if not one.is_unique), key=lambda one: -one.distinct)[:5]
    order = np.argsort(time.values, kind="stable")
    contrasts = dict.fromkeys(columns, 0.0)
    for first, second in itertools.combinations(ids, 2):
        early, late = (order[rows] for rows in pairs_of(first.codes[order], second.codes[order]))
        for column in (one for one in columns if one not in (first, second)):
            follows = np.zeros(len(flat), bool)
            follows[late[column.codes[early] != column.codes[late]]] = True
            repeats = np.zeros(len(flat), bool)
            repeats[late[time.values[late] - time.values[early] <= DAY]] = True
            contrast = mean((follows & repeats)[column.is_set]) - mean(repeats[~column.is_set])
            contrasts[column] = max(contrasts[column], contrast)
    ranked = sorted(columns, key=lambda one: -contrasts[one] * (1 + one.coverage))
    yield from (column for column in ranked[:2] if contrasts[column] > 0.15)


def _are_kinds(parts: list[Stream], is_named: bool) -> bool:
    """Whether some part follows another, or has no item. If not, they are outcomes or surfaces."""
    if is_named and not any(hints.action_named(part.name) for part in parts):
        return True
    for part in parts:
        part.others = parts
    sizes = {part: max(map(len, part.views)) for part in parts}
    largest = sorted(parts, key=lambda part: -sizes[part])[:3]
    for shown in (part for part in largest if "item_id" in part.guesses[0].columns):
        keys = shown.guesses[0]
        for part in (part for part in parts[:12] if part is not shown):
            names = {one.name for view in part.views for one in view.columns}
            is_log = keys.names_someone and (is_named or keys.list_length >= 2)
            if is_log and keys.columns["item_id"].name not in names:
                return True
            if sizes[part] > sizes[shown] or _has_like_lists(part, keys):
                continue
            link = find_link(part.views, keys.rows, is_whole=True)
            if link and link.excess >= 0.3 and len(link.delays) >= 8:
                return True
    return False


def _has_like_lists(part: Stream, shown: Keys) -> bool:
    """Whether it holds lists as long as these. Users are often shown the same items again."""
    same = (view for view in part.views if view.explode and view.explode == shown.view.explode)
    return any(len(view) / len(part.views[0]) > max(2, shown.list_length / 2) for view in same)


def _borrow(stream: Stream) -> None:
    """Gives rows the columns of the log that has one row, and a time, for each run of them."""
    flat = stream.views[0]
    lender = max(_lenders(stream), key=lambda one: one.rank, default=None)
    if lender is None:
        return
    own = {one.name for one in flat.columns}
    skipped = (lender.key, *(lender.time.columns if find_time(flat) else ()))
    lent = (
        replace(one, values=one.values.gather(lender.rows), is_borrowed=True)
        for one in lender.stream.views[0].columns
        if one not in skipped and one.name not in own
    )
    flat.columns += [column for column in lent if column.values.count()]
    stream.requests = lender.stream, lender.key
    stream.__dict__.pop("guesses", None)


class _Lender(NamedTuple):
    stream: Stream
    key: Column
    time: Time
    rows: pl.Series
    """Its row for each of the borrower's."""

    @property
    def rank(self) -> tuple[float, float]:
        """Clicks may also be one to a list, but a request is there more often, and earlier."""
        return round(self.rows.count() / len(self.rows), 2), -float(np.median(self.time.values))


def _lenders(stream: Stream) -> Iterator[_Lender]:
    flat = stream.views[0]
    ids = (one for one in flat.columns if one.may_be_key and one.distinct >= 5)
    runs = [one for one in ids if mean(np.diff(one.codes) == 0) > 0.4]
    for other in (other for other in stream.others if runs and other is not stream):
        time, own_time = find_time(other.views[0]), find_time(flat)
        keys = (one for one in other.views[0].columns if one.may_be_key and one.is_unique)
        for key, run in itertools.product(keys, runs):
            if time is None or overlap(run.values, key.values) < 0.8:
                continue
            places = pl.DataFrame({"id": key.values}).with_row_index().unique("id", keep="first")
            rows = run.values.replace_strict(places["id"], places["index"], default=None)
            lags = own_time.series - time.series.gather(rows) if own_time else pl.Series([0])
            is_then = share_of(lags.is_between(-EARLY, 10 * MINUTE)) > 0.5
            if is_then and not other.guesses[0].view.explode:
                yield _Lender(other, key, time, rows)
