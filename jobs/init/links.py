"""Finds how one log's rows refer to the exposures: as actions that follow them, or as a table."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from ctxunits.jobs.check.joins import EARLY, nearest_before, overlap, share_of
from ctxunits.jobs.init.clocks import find_time
from ctxunits.jobs.init.hints import FEW
from ctxunits.jobs.init.keys import IDS, NAMED, Keys
from ctxunits.jobs.init.views import Column, View
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.schemas.config.base import DAY, MINUTE

WINDOWS = (30 * MINUTE, DAY, 7 * DAY)
_MOST_TRIED = 10_000


@dataclass(frozen=True)
class Link:
    """Rows that follow exposures of their item."""

    keys: Keys
    by: str
    """The key that they share besides the item."""
    share: float
    """Of those within the exposures' span of time, the share that follows one."""
    excess: float
    """The same, less what would follow one by chance."""
    delays: pl.Series

    @property
    def is_prompt(self) -> bool:
        """Whether its rows usually come as soon after their exposures as clicks do."""
        return share_of(self.delays <= 2 * MINUTE) > 0.5

    def answered(self, shown: pl.DataFrame, window: int) -> Ints:
        """Returns the exposures that some row follows within the window."""
        found = nearest_before(self.keys.rows, shown, [self.by, "item_id"])
        return found.filter(pl.col("delay") <= window)["row"].to_numpy().astype(np.int64)


def find_link(views: list[View], shown: pl.DataFrame, is_whole: bool) -> Link | None:
    """Returns the columns by which most rows follow an exposure, if more do than by chance.

    Where the exposures were not read whole, a small share that is no accident will do.
    """
    links = [link for view in views for link in _links(view, shown, is_whole)]
    if not links:
        return None
    # A request is the surer key, if it joins about as well.
    best = max(links, key=lambda link: link.excess * (1.1 if link.by == "request_id" else 1))
    keys = best.keys
    found = nearest_before(keys.rows, shown, [best.by, "item_id"])
    rows = found["row"].is_not_null() & (found["delay"] <= WINDOWS[0])
    met = shown[found["row"].filter(rows)]
    for key in (key for key in IDS if key not in keys.columns and met[key].count()):
        free = [one for one in keys.view.columns if one not in keys.columns.values()]
        equal = {one: (one.values.filter(rows) == met[key]).drop_nulls() for one in free}
        column = max(free, key=lambda one: int(equal[one].sum()), default=None)
        if column and (share := share_of(equal[column])) > 0.5:
            keys.choose(key, column, f"it is the exposure's in {share:.0%} of the rows that join")
    del keys.rows
    return best


def _links(view: View, shown: pl.DataFrame, is_whole: bool) -> Iterator[Link]:
    items = [
        one for one in _like(view, shown["item_id"]) if view.is_exploded(one) or not view.explode
    ]
    time = find_time(view, latest=True) if items else None
    if time is None or not shown["time"].count():
        return
    # A bare date stands for the end of its day.
    times = time.series + (0 if time.fineness else DAY - 1)
    first, last = np.quantile(shown["time"].drop_nulls().to_numpy(), (0, 1))
    rows = times.is_between(first - EARLY, last + (WINDOWS[0] if time.fineness else DAY)).arg_true()
    rows = rows.gather_every(len(rows) // _MOST_TRIED + 1)
    for by in IDS[:3] if len(rows) else ():
        for who in _like(view, shown[by]):
            for item in (item for item in items if item is not who):
                tried = pl.DataFrame({by: who.values, "item_id": item.values, "time": times})[rows]
                if measured := _measure(tried, shown, by, is_whole):
                    keys = Keys(view, time)
                    evidence = f"{measured[0]:.0%} follow an exposure of their item and {by[:-3]}"
                    keys.choose(by, who, evidence)
                    keys.choose("item_id", item, _about_overlap(item, shown["item_id"]))
                    yield Link(keys, by, *measured)


def _measure(
    rows: pl.DataFrame, shown: pl.DataFrame, by: str, is_whole: bool
) -> tuple[float, float, pl.Series] | None:
    keys = [by, "item_id"]
    delays = nearest_before(rows, shown, keys)["delay"]
    if not delays.count():
        return None
    mixed = rows.with_columns(pl.col("item_id").shuffle(seed=0))
    by_chance = nearest_before(mixed, shown, keys)["delay"] if len(rows) >= 10 else delays.clear()
    shares = [(share_of(delays <= w), share_of(by_chance <= w), w) for w in WINDOWS]
    share, chance, window = max(shares, key=lambda one: round(one[0] - one[1], 2))
    excess = share - chance
    is_no_accident = share > 3 * chance and excess * len(rows) >= 8
    if excess >= 0.3 or (is_no_accident and (excess >= 0.05 or not is_whole)):
        return share, excess, delays.filter(delays <= window)
    return None


def _like(view: View, ids: pl.Series) -> list[Column]:
    """Returns the few columns that have most of these ids among their values."""
    known, shared = ids.drop_nulls().unique().implode(), {}
    for column in view.columns if ids.count() else ():
        if column.may_be_key and (column.distinct >= 3 or len(view) < FEW):
            found = column.values.filter(column.values.is_in(known))
            shared[column] = found.n_unique() * len(found)
    ranked = sorted(shared, key=lambda one: -shared[one])[:3]
    return [column for column in ranked if shared[column] > shared[ranked[0]] / 20]


def _about_overlap(column: Column, ids: pl.Series) -> str:
    return f"{overlap(column.values, ids):.0%} of its values are among the exposures'"


def align(view: View, shown: pl.DataFrame) -> Keys:
    """Maps rows that follow no exposure, by the ids that they share, or else by their names."""
    keys = Keys(view, find_time(view, latest=True))
    scores = {
        (key, one): overlap(one.values, shown[key]) * np.sqrt(overlap(shown[key], one.values))
        + one.suggests(key)
        for key in IDS
        for one in view.columns
        if one.may_be_key
        if one.suggests(key) or (one.distinct >= 5 and overlap(one.values, shown[key]) > 0.3)
    }
    for key, column in sorted(scores, key=lambda pair: -scores[pair]):
        if key not in keys.columns and column not in keys.columns.values():
            is_known = overlap(column.values, shown[key])
            keys.choose(key, column, _about_overlap(column, shown[key]) if is_known else NAMED)
    return keys


def find_table_key(view: View, files: Ints, shown: Keys, is_whole: bool) -> Keys | None:
    """Returns the column that is unique within each file, and has the exposures' ids."""
    scores = {}
    for column in view.columns:
        rows = pl.DataFrame({"id": column.values, "file": files[view.records]})
        if not column.may_be_key or column.coverage < 0.9 or rows.n_unique() < 0.9 * len(rows):
            continue
        for key in shown.columns.keys() & {"item_id", "user_id", "request_id"}:
            ids = shown.columns[key]
            covered, used = overlap(ids.values, column.values), overlap(column.values, ids.values)
            is_named = column.suggests(key) or column.name == ids.name
            is_enough = covered >= 0.5 or (not is_whole and covered * len(ids.values) >= FEW / 2)
            if is_enough or (is_named and (covered >= 0.1 or len(shown.view) < FEW)):
                fit = _fit_of_ranges(ids, column, is_whole) or covered + 1
                scores[key, column] = (fit + used / 2 + is_named, covered, -IDS.index(key))
    if not scores:
        return None
    key, column = max(scores, key=scores.__getitem__)
    keys = Keys(view, find_time(view))
    covered = scores[key, column][1]
    keys.choose(key, column, f"it is unique here, and has {covered:.0%} of the exposures' ids")
    return keys


def _fit_of_ranges(ids: Column, key: Column, is_whole: bool) -> float | None:
    """Returns how alike two ranges of numbers are, up to 2. Users and items may both count from 0.

    A table that was read in part may go on to higher ids.
    """
    if ids.numbers is None or key.numbers is None:
        return None
    used, held = (one.drop_nulls().cast(pl.Float64) for one in (ids.numbers, key.numbers))
    reached = used if is_whole else used.filter(used <= held.max())
    return overlap(reached, held) + share_of(held.is_between(used.min(), used.max()))
