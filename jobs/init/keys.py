"""Finds the request, user, item and position in rows that may be exposures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import polars as pl

from ctxunits.jobs.init.clocks import Time, find_time
from ctxunits.jobs.init.hints import FEW
from ctxunits.jobs.init.views import BETWEEN, Column, Mask, Pairs, View, apart, mean, pairs_of
from ctxunits.pipelines.stages.grouping import Ints, ints
from ctxunits.schemas.config.base import DAY, HOUR, MINUTE, SECOND

IDS = ("request_id", "user_id", "anonymous_id", "item_id")
NAMED = "by its name"
_CLOSE = 1.5
"""A column that scores within this of the best is worth a trial too."""


@dataclass(eq=False)
class Keys:
    """One way to map some rows."""

    view: View
    time: Time | None
    columns: dict[str, Column] = field(default_factory=dict)
    evidence: dict[str, str] = field(default_factory=dict)
    score: float = 0

    def choose(self, key: str, column: Column, evidence: str) -> None:
        self.columns[key], self.evidence[key] = column, evidence

    @property
    def names_someone(self) -> bool:
        return bool(self.columns.keys() - {"item_id", "position"})

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The ids and the time of each row, under their canonical names."""
        none = pl.repeat(None, len(self.view), dtype=pl.String, eager=True)
        ids = {key: self.columns[key].values if key in self.columns else none for key in IDS}
        return pl.DataFrame(ids | {"time": self.time.series if self.time else none.cast(pl.Int64)})

    @cached_property
    def lists(self) -> Ints:
        """A number for each row's list: its request, or else its record or its user and moment."""
        if "request_id" in self.columns:
            return self.columns["request_id"].codes
        if "user_id" not in self.columns or (self.view.explode and not self.has_entry_times):
            return self.view.records
        moments = self.rows.select(pl.struct("user_id", "anonymous_id", "time").rank("dense"))
        return ints(moments.to_series()) - 1

    @cached_property
    def pairs(self) -> Pairs:
        """The rows that follow one another within a list."""
        return pairs_of(self.lists)

    @property
    def has_entry_times(self) -> bool:
        return self.time is not None and self.view.is_exploded(self.time.columns[0])

    @cached_property
    def list_length(self) -> float:
        return len(self.view) / len(np.unique(self.lists))


def guess_keys(view: View, is_shared: Callable[[Column], bool]) -> list[Keys]:
    """Returns the likely mappings, best first. Another log has a shared column's values."""
    time = find_time(view)
    if time:
        view = view.take(np.argsort(time.values, kind="stable"))
        time = find_time(view)
    return sorted(_Guesser(view, time, is_shared).mappings(), key=lambda keys: -keys.score)


def is_among(column: Column, item: Column, rows: Ints) -> Mask | None:
    """Returns whether each row's item is one of the column's values for that row's list.

    None unless nearly all of those values are items of their list, and some items are not values.
    """
    if not (column.is_list or column.may_be_key) or column is item or column.field is item.field:
        return None
    listed = pl.DataFrame({"list": rows, "item": item.values, "value": column.values}).head(20_000)
    values = listed.select("list", item="value").drop_nulls().unique()
    values = values.with_columns(pl.col("item").str.split(BETWEEN)).explode("item")
    found = values.join(listed, on=["list", "item"], how="semi")
    if len(found) < max(0.9 * len(values), 1) or len(found) > 0.9 * len(listed):
        return None
    has = column.values.str.split(BETWEEN).list.contains(item.values)
    return has.fill_null(False).to_numpy()


class _Guesser:
    """Weighs each column of some rows, which stand in order of time."""

    def __init__(self, view: View, time: Time | None, is_shared: Callable[[Column], bool]) -> None:
        self.view, self.time, self.is_shared = view, time, cache(is_shared)
        self.times = time.values if time else view.records * HOUR
        self.are_few = len(view) < FEW
        timed = time.columns if time else ()
        self.ids = [
            one
            for one in view.columns
            if one.may_be_key and one not in timed and (self.are_few or not one.is_flag)
        ]
        self.burst = {one: self._burst(one) for one in self.ids}

    def mappings(self) -> Iterator[Keys]:
        for request in self._requests():
            users: list[tuple[Column | None, float]] = [
                *_best({one: self._as_user(one, request) for one in self.ids})
            ]
            for user, user_score in users or [(None, 0.0)]:
                keys = Keys(self.view, self.time, score=user_score + 2 * (request is not None))
                if request:
                    keys.choose("request_id", request, self._about_request(request))
                if user:
                    self._choose_user(keys, user)
                if request and request.is_unique and not request.suggests("request_id"):
                    keys.score -= 3
                yield from self._with_items(keys)

    def _with_items(self, keys: Keys) -> Iterator[Keys]:
        pairs = keys.pairs
        free = [one for one in self.ids if one not in keys.columns.values()]
        if position := self._position(keys, pairs, free):
            keys.choose("position", *position)
            free.remove(position[0])
        items = _best({one: self._as_item(one, keys, pairs) for one in free})
        for item, score in items:
            mapped = Keys(keys.view, keys.time, dict(keys.columns), dict(keys.evidence))
            mapped.score = keys.score + score + 3 + (position is not None)
            varies = ", which differ within a list" if len(pairs[0]) else ""
            mapped.choose("item_id", item, self._unless_few(f"{item.distinct:,} values{varies}"))
            if not keys.names_someone and (user := self._user_beside(item)):
                self._choose_user(mapped, user)
            yield mapped
        if not items:
            yield keys

    def _unless_few(self, evidence: str) -> str:
        return NAMED if self.are_few else evidence

    def _burst(self, column: Column) -> float:
        """Returns how much more often than by chance a value's rows follow one another closely."""
        chance = pairs_of(np.random.default_rng(0).permutation(column.codes))
        gaps, usual = (
            self.times[late] - self.times[early] for early, late in (column.pairs, chance)
        )
        if len(gaps) < FEW / 4:
            return 0
        short = np.quantile(usual, 0.1)
        return mean(gaps <= short) - mean(usual <= short)

    def _spans(self, column: Column) -> Ints:
        """Returns the time from each value's first row to its last."""
        early, late = column.pairs
        gaps = self.times[late] - self.times[early]
        return np.bincount(column.codes[early], gaps, column.distinct).astype(np.int64)

    def _requests(self) -> list[Column | None]:
        """Returns the key whose rows share a moment, and then what else is worth a trial."""
        ranked = sorted(
            filter(self._is_request, self.ids),
            key=lambda one: (one.suggests("request_id"), self.is_shared(one), one.distinct),
        )
        if grouping := [one for one in ranked if self.are_few or not one.is_unique]:
            return [grouping[-1]]
        # Where each row has an id of its own, that may be all that its actions name.
        return [None, *ranked[-1:]]

    def _is_request(self, column: Column) -> bool:
        is_named = column.suggests("request_id") or (
            bool(self.view.explode) and column.name == "id"
        )
        if self.are_few or column.coverage < 0.5:
            return is_named
        if column.is_unique:
            return is_named or self.is_shared(column)
        spans = self._spans(column)
        if is_named:
            is_coarse = column.distinct < len(np.unique(self.times)) / 10
            return not (is_coarse and (mean(spans > 6 * HOUR) > 0.5 or column.distinct < 3))
        is_id = column.id_likeness >= 0.3 or column.distinct == len(np.unique(self.view.records))
        if column.suggests("user_id") or not is_id or self.burst[column] < 0.3:
            return False
        if mean(spans <= SECOND) > 0.97:
            return True
        # Rows may come one by one as the user scrolls, or a page at a time.
        early, late = column.pairs
        one_by_one = mean(self.times[late] == self.times[early]) < 0.2
        is_brief = mean(spans <= 2 * MINUTE) > 0.97 and one_by_one
        counts = (_counts_up(other, column.codes) for other in self.ids if other is not column)
        return is_brief or (mean(spans <= HOUR) > 0.95 and any(share > 0.95 for share in counts))

    def _about_request(self, column: Column) -> str:
        if column.is_unique:
            return self._unless_few("each row has its own")
        rows, span = column.counts.mean(), np.median(self._spans(column)) / SECOND
        return self._unless_few(f"its rows, {rows:.1f} on average, usually span {span:,.0f} s")

    def _as_user(self, column: Column, request: Column | None) -> float | None:
        is_named = column.suggests("user_id")
        if column is request or (self.view.is_exploded(column) and not is_named):
            return None
        if self.are_few:
            return 3 if is_named else 1 if column.suggests("anonymous_id") else None
        if request and len(request.pairs[0]) >= FEW and column.sameness(request.pairs) < 0.8:
            return None
        spans, is_shared = self._spans(column), self.is_shared(column)
        if not is_named and not self._recurs(column, request, is_shared):
            return None
        length = float(np.ptp(self.times))
        is_brief = length > 12 * HOUR and mean(spans > min(length / 4, DAY)) < 0.02
        is_visit = is_brief or column.suggests("session")
        return (
            3 * (is_named and column.distinct > 1)
            + is_shared
            + column.id_likeness
            + float(np.log10(column.distinct))
            + 0.5 * self._decides_another(column, between_lists=True)
            - 3 * (is_visit and not is_named)
        )

    def _recurs(self, column: Column, request: Column | None, is_shared: bool) -> bool:
        """Whether its values come back at other times, each with rows in bursts, as people do."""
        if column.coverage < 0.1 or column.top_share > 0.5 or column.distinct < 5:
            return False
        if column.suggests("item_id") or column.suggests("place"):
            return False
        is_group = column.distinct < 15 and column.counts.mean() > 200
        if (column.id_likeness < 0.5 or is_group) and not is_shared:
            return False
        if request and column.distinct >= 0.98 * request.distinct * column.coverage:
            return False
        hours = pairs_of(self.times // HOUR)
        tells_the_hour = column.distinct <= 60 and column.sameness(hours) > 0.98
        is_of_list = bool(self.view.explode) or (request is not None and not request.is_unique)
        return not tells_the_hour and (is_of_list or self.burst[column] > 0.1)

    def _user_beside(self, item: Column) -> Column | None:
        """Returns the one other id of rows that come singly, where a name has settled the item."""
        others = [
            one
            for one in self.ids
            if one is not item and one.distinct >= 25 and one.id_likeness > 0.7
            if not one.is_unique and not one.follows_from(item) and self.burst[one] > -0.05
        ]
        return others[0] if len(others) == 1 and item.suggests("item_id") else None

    def _choose_user(self, keys: Keys, best: Column) -> None:
        """Maps the user. Beside an id that is blank until a login, a fuller one is the device."""
        request, user = keys.columns.get("request_id"), best
        scores = {one: self._as_user(one, request) for one in self.ids}
        people = sorted((one for one in scores if scores[one]), key=lambda one: -(scores[one] or 0))
        for other in people:
            rarer, fuller = sorted((best, other), key=lambda one: one.coverage)
            if rarer.coverage < 0.98 * fuller.coverage and _signs_in_as(fuller, rarer, self.times):
                evidence = f"{1 - rarer.coverage:.0%} of the rows have no user, but most have this"
                keys.choose("anonymous_id", fuller, evidence)
                user = rarer
                break
        moments = pl.DataFrame({"user": user.values, "time": self.times}).drop_nulls().n_unique()
        evidence = f"{user.distinct:,} values, at {moments / user.distinct:.1f} moments each"
        keys.choose("user_id", user, self._unless_few(evidence))

    def _position(self, keys: Keys, pairs: Pairs, free: list[Column]) -> tuple[Column, str] | None:
        # Rows that make no lists can still count up in the order of the log.
        lists = keys.lists if len(pairs[0]) > len(self.view) / 3 else None
        small = [
            one
            for one in dict.fromkeys([*free, *(c for c in self.ids if c.suggests("position"))])
            if one in free and one.numbers is not None and one.numbers.abs().lt(10_000).all()
        ]
        if not self.are_few and small:
            shares = {one: _counts_up(one, lists) for one in small}
            best = max(
                small, key=lambda one: (shares[one] > 0.7, one.suggests("position"), shares[one])
            )
            if shares[best] > 0.7 and not best.suggests("item_id"):
                return best, f"it counts up in {shares[best]:.0%} of the steps within a list"
        for one in small:
            is_flat = not self.are_few and lists is not None and one.sameness(pairs) > 0.5
            if one.suggests("position") and not is_flat:
                return one, NAMED
        return None

    def _as_item(self, column: Column, keys: Keys, pairs: Pairs) -> float | None:
        is_named, is_entry = column.suggests("item_id"), self.view.is_exploded(column)
        if column.is_borrowed or (self.view.explode and not is_entry) or column.coverage < 0.5:
            return None
        if self.are_few:
            return 3 + is_entry if is_named else None
        has_lists = len(pairs[0]) > len(self.view) / 3
        if has_lists and mean(column.codes[pairs[0]] == column.codes[pairs[1]]) > 0.5:
            return None
        if not is_named and (column.top_share > 0.4 or column.distinct < 5):
            return None
        others = [one for one in self.view.columns if one.is_list]
        if is_entry and any(_holds(other, column) for other in others):
            return None
        has_label = any(
            one.is_flag and self.view.is_exploded(one) == is_entry and one.distinct > 1
            for one in self.view.columns
        )
        has_part = any(is_among(other, column, keys.lists) is not None for other in others)
        # What only ever comes with one user is more likely that user's session.
        is_private = "user_id" in keys.columns and keys.columns["user_id"].follows_from(column)
        # Two columns that could each be the user or the item must not be told apart by chance.
        rivals = (
            one.id_likeness > 0.7 and one.distinct >= 25 and not one.is_unique
            for one in self.ids
            if one is not column and not one.follows_from(column) and not column.follows_from(one)
        )
        if not (is_named or has_lists or "user_id" in keys.columns) and any(rivals):
            return None
        return (
            3 * is_named
            + 1.5 * self.is_shared(column)
            + 1.5 * column.id_likeness
            + 0.5 * float(np.log10(column.distinct))
            + 1.5 * self._decides_another(column)
            + max(has_label, 3 * has_part)
            - 3 * is_private
            + (has_lists and not is_entry)
            - 2 * column.is_unique
        )

    def _decides_another(self, key: Column, between_lists: bool = False) -> bool:
        """Whether another column describes it, as a category does an item and a country a user."""
        pairs = apart(key.pairs, self.times) if between_lists else key.pairs
        others = (one for one in self.view.columns if one is not key and one.distinct > 1)
        return len(pairs[0]) >= FEW and any(
            one.top_share < 0.9 and one.coverage > 0.5 and one.sameness(pairs) > 0.95
            for one in others
        )


def _best(scores: dict[Column, float | None]) -> list[tuple[Column, float]]:
    """Returns the best column with its score, and the next if that is close."""
    ranked = sorted(((c, s) for c, s in scores.items() if s is not None), key=lambda one: -one[1])
    return [one for one in ranked[:2] if one[1] > ranked[0][1] - _CLOSE]


def _signs_in_as(device: Column, user: Column, times: Ints) -> bool:
    """Whether each device goes with one user wherever a row has both, and a user has few."""
    if user.suggests("user_id") and device.suggests("anonymous_id"):
        return True
    both = np.where(user.codes >= 0, device.codes, -1)
    pairs = apart(pairs_of(both), times)
    return user.sameness(pairs) > 0.8 and user.distinct > len(np.unique(both)) / 10


def _holds(lists: Column, entries: Column) -> bool:
    """Whether nearly every one of these entries is in its row's other list."""
    held = lists.values.head(2000).str.split(BETWEEN).list.contains(entries.values.head(2000))
    return mean(held.fill_null(False).to_numpy()) > 0.9


def _counts_up(column: Column, lists: Ints | None) -> float:
    """Returns the share of steps at which it goes up by one, within lists that start at the top."""
    if column.numbers is None or not 1 < column.distinct <= 2000:
        return 0
    places = column.numbers.cast(pl.Float64).fill_null(-1).to_numpy()
    if lists is None:
        lists = np.cumsum(np.diff(places, prepend=np.inf) < 0)
    order = np.lexsort((places, lists))
    starts = np.diff(lists[order], prepend=-2) != 0
    if mean(np.isin(places[order][starts], (0, 1))) < 0.3:
        return 0
    return mean(np.diff(places[order])[~starts[1:]] == 1)
