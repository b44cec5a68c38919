"""Tells what came of showing an item from what was known before: labels, outcomes and inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from ctxunits.jobs.check.leaks import lone_auc
from ctxunits.jobs.init import hints
from ctxunits.jobs.init.clocks import times_in
from ctxunits.jobs.init.keys import NAMED, Keys, is_among
from ctxunits.jobs.init.profiling import literal
from ctxunits.jobs.init.views import Column, Mask, mean
from ctxunits.pipelines.sources.numerals import to_flag
from ctxunits.schemas.config.base import MINUTE

_TOO_WELL = 0.8
"""Lower than the AUC at which `check` warns, since nobody may look at a draft's inputs."""
_SURE = 1e-4
"""What is less likely than this is no accident."""
_SURE_SCORE = 3.7
"""The same, in standard errors."""
_FAINT = 0.6
"""The AUC from which a column that changes with each showing is in doubt."""
_RARE = 0.02
_MOST_ACTED = 0.4
"""What is set in a larger share of the rows is seldom an action."""
_LONGEST_PAUSE = 30 * MINUTE
"""A longer time between two lists ends a visit."""


@dataclass(frozen=True)
class Label:
    column: Column
    action: str
    expression: str
    rows: Mask
    evidence: str
    is_sure: bool = False
    """Whether its form or its name settles that it is a label."""
    delay: int = 0
    """The longest that one came after its exposure, if the column says when."""
    leads: bool = False
    """Whether another action only comes after it, which makes it the main label."""


def find_labels(
    keys: Keys, logged: dict[str, Mask], has_clicks: bool
) -> tuple[list[Label], list[Label]]:
    """Returns the labels in these exposures, and those among which the rows cannot choose.

    `logged` has the rows that each action in another log answers, and `has_clicks` says whether one
    of those logs seems to hold the clicks.
    """
    flags = list(_flags(keys))
    words = [word for word in _words(keys) if all(word.column is not one.column for one in flags)]
    labels = [flag for flag in flags if flag.is_sure]
    free = [flag for flag in flags if not flag.is_sure]
    if not labels and not logged:
        free = free or words
        support = [_support(flag, keys) for flag in free]
        if not free or (len(free) > 1 and not any(support)):
            return [], free
        best = max(range(len(free)), key=lambda at: (len(support[at]), free[at].rows.sum()))
        evidence = next(iter(support[best]), "it is the only flag that differs within a list")
        labels = [replace(free[best], evidence=evidence)]
    known = logged | {label.action: label.rows for label in labels}
    free += [word for word in words if word.column.distinct <= 2 and free is not words]
    if not has_clicks and "click" not in known and (first := _first_step(free, known, keys)):
        labels, known = [first, *labels], known | {first.action: first.rows}
    for flag in (flag for flag in free if all(flag.column is not one.column for one in labels)):
        inside = (name for name, rows in known.items() if _is_inside(flag.rows, rows))
        if name := next(inside, None):
            labels.append(replace(flag, evidence=f"it is set almost only where {name} is"))
    return labels, []


def _first_step(flags: list[Label], known: dict[str, Mask], keys: Keys) -> Label | None:
    """Returns the flag without which a rarer action hardly comes, as a click is to an order."""
    for flag in sorted(flags, key=lambda flag: -flag.rows.sum()):
        if mean(flag.rows) >= _MOST_ACTED or flag.column.follows_from(keys.columns.get("position")):
            continue
        for name, rows in known.items():
            if _is_inside(rows, flag.rows) and not _is_inside(flag.rows, rows):
                return replace(flag, evidence=f"{name} comes almost only where it is", leads=True)
    return None


def why_an_outcome(column: Column, keys: Keys, labels: dict[str, Mask]) -> str | None:
    """Returns how the column gives away a label, of its row or of some row of its list."""
    is_of_list = _is_of_list(column, keys)
    lists, rows = keys.lists + 1, np.arange(len(keys.view))
    if is_of_list:
        rows = np.unique(lists, return_index=True)[1]
    is_set = column.is_set[rows]
    for name, label in labels.items():
        label = np.bincount(lists, label)[lists[rows]] > 0 if is_of_list else label
        place = f"in lists with {name}" if is_of_list else f"where {name} is"
        if _is_inside(is_set, label):
            return f"it is set almost only {place}"
        if is_set.sum() * mean(label) >= 10 and mean(label[is_set]) < mean(label) / 10:
            return f"it is hardly ever set {place}"
        auc = lone_auc(
            _typed(column).gather(rows), pl.Series(label), pl.Series(lists[rows] % 2 == 0)
        )
        # What is the same whenever an item is shown has not come from one showing.
        is_fixed = column.follows_from(keys.columns.get("item_id"))
        if auc and auc >= _TOO_WELL + 0.1 * (is_fixed or is_of_list):
            return f"it alone predicts {name} with AUC {auc:.2f}"
    if _foretells_the_pause(column, keys):
        return "it goes with the time until the user's next list, and less with that since the last"
    return None


def why_in_doubt(column: Column, keys: Keys, labels: dict[str, Mask]) -> str | None:
    """Returns how a column that changes with each showing goes with a label, if only faintly.

    The rows cannot tell whether it was computed for that showing, or measured after it.
    """
    if not labels or not _is_free(column, keys) or not _changes_for_an_item(column, keys):
        return None
    for name, label in labels.items():
        auc = lone_auc(_typed(column), pl.Series(label), pl.Series(keys.lists % 2 == 0))
        rarer = min(label.sum(), (~label).sum())
        if auc and auc >= max(_FAINT, 0.5 + _SURE_SCORE / (12 * rarer) ** 0.5):
            return f"it changes with each showing, and predicts {name} with AUC {auc:.2f}"
    return None


def actions_told_by(outcomes: dict[str, Mask], logged: dict[str, Mask]) -> dict[str, str]:
    """Returns, for each of these actions that has one, an outcome that is set only with it."""
    return {
        action: name
        for action, label in logged.items()
        for name, rows in outcomes.items()
        if _is_inside(rows, label)
    }


def label_told_by(table: Keys, shown: Keys, labels: dict[str, Mask]) -> str | None:
    """Returns the label that goes with being in this table, as an order does in one of buyers."""
    ((key, ids),) = table.columns.items()
    for name, label in labels.items():
        rows = pl.DataFrame({"id": shown.rows[key], "label": label}).drop_nulls()
        rates = rows.group_by("id").agg(pl.mean("label"))
        if _is_sure(*_correlation(rates["id"].is_in(ids.values.implode()), rates["label"])):
            return name
    return None


def may_be_an_action(column: Column, keys: Keys) -> bool:
    """Whether it is a number of single rows, too rarely set to show how it goes with a label."""
    is_rare = 0 < mean(column.is_set) < _RARE
    return is_rare and column.numbers is not None and _is_free(column, keys)


def _typed(column: Column) -> pl.Series:
    return column.values if column.numbers is None else column.numbers.cast(pl.Float64)


def _correlation(one: pl.Series, other: pl.Series) -> tuple[float, int]:
    """Returns the size of their rank correlation, and the count of rows that have both."""
    both = pl.DataFrame({"one": one, "other": other}).cast(pl.Float64).drop_nulls()
    found = both.select(pl.corr("one", "other", method="spearman").fill_nan(None)).item()
    return abs(found or 0), len(both)


def _is_sure(correlation: float, count: int) -> bool:
    return correlation > 0.1 and correlation**2 * count > _SURE_SCORE**2


def _foretells_the_pause(column: Column, keys: Keys) -> bool:
    """Whether it is a number such as a reading time, which only the time after its list shows.

    What describes a user or a visit goes as well with the pause before.
    """
    if column.numbers is None or column.follows_from(keys.columns.get("item_id")):
        return False
    user = pl.coalesce("user_id", "anonymous_id")
    rows = keys.rows.select("time", user=user, list=pl.lit(keys.lists), value=_typed(column))
    lists = rows.drop_nulls(["time", "user"]).group_by("user", "list")
    before = pl.col("time").diff().over("user")
    pauses = (
        lists.agg(pl.min("time"), pl.mean("value"))
        .sort("time", "list")
        .with_columns(before=pl.when(before <= _LONGEST_PAUSE).then(before))
        .with_columns(after=pl.col("before").shift(-1).over("user"))
    )
    after = _correlation(pauses["value"], pauses["after"])
    return _is_sure(*after) and after[0] > 1.5 * _correlation(pauses["value"], pauses["before"])[0]


def _changes_for_an_item(column: Column, keys: Keys) -> bool:
    """Whether it is unlike from one showing of an item to the next. A price only drifts."""
    early, late = pairs = keys.columns["item_id"].pairs
    if len(early) < hints.FEW or column.sameness(pairs) > 0.5:
        return False
    numbers = column.numbers
    return numbers is None or _correlation(numbers.gather(early), numbers.gather(late))[0] < 0.8


def _is_inside(rows: Mask, label: Mask) -> bool:
    count, rate, share = int(rows.sum()), mean(label), mean(label[rows])
    if share < max(0.8, (1 + rate) / 2) or rate == 1:
        return False
    # The Chernoff bound on so many of them falling inside by chance.
    surprise = share * np.log(share / rate) + (1 - share) * np.log(
        max(1 - share, 1e-9) / (1 - rate)
    )
    return bool(np.exp(-count * surprise) < _SURE)


def _is_of_list(column: Column, keys: Keys) -> bool:
    """Whether it varies, but only from one list to the next."""
    if column.is_borrowed or (keys.view.explode and not keys.view.is_exploded(column)):
        return True
    return keys.list_length > 1.5 and column.chance < 1 and column.sameness(keys.pairs) > 0.95


def _is_free(column: Column, keys: Keys) -> bool:
    """Whether it differs from one showing to the next, and so describes no item, user or list."""
    owners = (keys.columns.get(key) for key in ("item_id", "user_id"))
    return not _is_of_list(column, keys) and not any(map(column.follows_from, owners))


def _flags(keys: Keys) -> Iterator[Label]:
    """Yields each column that could be read as a label."""
    item = keys.columns["item_id"]
    stamps = {time.columns[0]: time.values for time in times_in(keys.view)}
    for column in (one for one in keys.view.columns if one not in keys.columns.values()):
        named = "click" if column.suggests("label") else hints.action_named(column.name)
        label, sql = partial(Label, column, named or column.field.plain_name), column.field.sql
        if keys.list_length > 1.5 and (rows := is_among(column, item, keys.lists)) is not None:
            test = f"ARRAY_CONTAINS({sql}, {item.field.sql})"
            yield label(test, rows, "its values are among their list's items", True)
        elif column.is_list or column.is_borrowed:
            continue
        elif column.is_flag or (named and _is_count(column)):
            rows = to_flag(column.values).fill_null(False).to_numpy()
            if _could_be_done(column, keys, rows, is_named=bool(named)):
                evidence = f"{NAMED}; it is set in {mean(rows):.1%} of the rows"
                yield label(column.field.spelt, rows, evidence, bool(named))
        elif column in stamps and keys.time and column.coverage < 0.8:
            rows = stamps[column] >= 0
            delays = (stamps[column] - keys.time.values)[rows & (keys.time.values >= 0)]
            if mean(delays >= 0) > 0.95 and _is_free(column, keys):
                evidence = "it is a time after the exposure, which only some rows have"
                yield label(f"{sql} IS NOT NULL", rows, evidence, True, int(delays.max()))
        elif column.suggests("kind") or column.suggests("label"):
            yield from (word for word in _values_of(column) if word.is_sure)


def _could_be_done(flag: Column, keys: Keys, rows: Mask, is_named: bool) -> bool:
    """Whether a flag could record an action. Users may well always click on the same items."""
    if len(keys.view) < hints.FEW:
        return is_named
    if is_named:
        return not flag.follows_from(keys.columns.get("user_id")) and not _is_of_list(flag, keys)
    return 0 < mean(rows) < 0.9 and _is_free(flag, keys)


def _is_count(column: Column) -> bool:
    """Whether it is mostly 0, and else a small number."""
    if column.numbers is None or not column.is_whole or not column.numbers.is_between(0, 5).all():
        return False
    return mean((column.numbers == 0).fill_null(True).to_numpy()) > 0.5


def _words(keys: Keys) -> Iterator[Label]:
    """Yields the rarer values of the columns that hold a few words, such as `ja` and `nein`."""
    for column in keys.view.columns if len(keys.view) >= hints.FEW else ():
        is_few = column.numbers is None and not column.is_list and column.distinct <= 4
        if is_few and 0 < mean(column.is_set) < _MOST_ACTED and _is_free(column, keys):
            yield from _values_of(column)


def _values_of(column: Column) -> Iterator[Label]:
    for word in column.values.filter(column.is_set).drop_nulls().unique().sort().head(10):
        named, rows = hints.action_named(word), (column.values == word).fill_null(False).to_numpy()
        action = named or (column.field.plain_name if column.distinct <= 2 else word)
        yield Label(
            column, action, f"{column.field.sql} = {literal(word)}", rows, NAMED, bool(named)
        )


def _support(flag: Label, keys: Keys) -> list[str]:
    """Returns the signs that a flag is the main label."""
    signs = []
    position, records = keys.columns.get("position"), keys.view.records
    if position and position.numbers is not None:
        places = position.numbers.cast(pl.Float64).fill_null(0).to_numpy()
    else:
        order = pl.int_range(pl.len()).over("record")
        places = pl.DataFrame({"record": records}).select(order).to_series().to_numpy()
    if places.std() and np.corrcoef(places, flag.rows)[0, 1] * len(places) ** 0.5 < -4:
        signs.append("it is set more often at the top of a list")
    for other in keys.view.columns:
        is_other = other is not flag.column and other not in keys.columns.values()
        if is_other and _is_inside(other.is_set, flag.rows):
            signs.append(f"{other.name} is set almost only where it is")
    return signs
