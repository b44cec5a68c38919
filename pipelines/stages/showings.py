"""An item counts once in its unit, however often it was shown. Every showing can be answered."""

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.days import total_window
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ACTION, AGAIN, LABEL, MADE

STATED = "stated_"
"""With an action's name: whether some row of the item says if that action was taken."""
LABELLED_AT = "labelled_at"
"""When the first label in an item's rows happened, where their source states that."""


def join_showings(
    items: pl.DataFrame, repeats: pl.DataFrame, places: Ints, config: Config
) -> pl.DataFrame:
    """Adds to the items what all their rows say. `places` has the item of each repeat.

    | item  | time  | click |    | item  | time  | shown_again | action_click     |
    | ----- | ----- | ----- |    | ----- | ----- | ----------- | ---------------- |
    | mocha | 10:00 | false | -> | mocha | 10:00 | [10:40]     | 10:40 + its wait |
    | mocha | 10:40 | true  |
    """
    repeats = repeats.with_columns(row=places)
    if len(later := repeats.filter(repeats["time"] > items["time"].gather(places))):
        items = with_times(items, AGAIN, later)
    for action in config.followed_actions:
        if LABEL + action in items.columns:
            taken = (
                rows.filter(LABEL + action).select("row", "time")
                for rows in (items.with_columns(row=np.arange(len(items))), repeats)
            )
            items = with_times(items, MADE + action, *taken)
    if not (told := _told(items, config)):
        return items
    items = items.with_columns(told)
    if repeats.is_empty():
        return items
    names = [column.meta.output_name() for column in told]
    best = [pl.max(name) if name.startswith(STATED) else pl.min(name) for name in names]
    both = pl.concat(
        [items.select(names)[places].with_columns(row=places), repeats.select(*told, "row")]
    )
    joined = both.group_by("row").agg(best)
    return items.with_columns(items[name].scatter(joined["row"], joined[name]) for name in names)


def outcome_time(items: pl.DataFrame, window: int) -> pl.Expr:
    """Returns when what a row says of its own outcome becomes known."""
    closes = pl.col("time") + window
    if "outcome_time" not in items.columns:
        return closes
    return pl.max_horizontal("time", pl.coalesce("outcome_time", closes))


def times_of(items: pl.DataFrame, column: str) -> pl.DataFrame:
    """Returns a column of lists of times, as a `row` and a `time` for each entry."""
    if column not in items.columns:
        return pl.DataFrame(schema={"row": pl.Int64, "time": pl.Int64})
    rows = items[column].is_not_null().arg_true().cast(pl.Int64)
    return pl.DataFrame({"row": rows, "time": items[column].gather(rows)}).explode("time")


def with_times(items: pl.DataFrame, column: str, *more: pl.DataFrame) -> pl.DataFrame:
    """Adds entries to a column of lists of times, which stay distinct and sorted."""
    entries = pl.concat(part.select("row", "time") for part in (times_of(items, column), *more))
    lists = entries.unique().sort("row", "time").group_by("row", maintain_order=True).agg("time")
    places = pl.repeat(None, len(items), dtype=pl.UInt32, eager=True)
    places.scatter(lists["row"], np.arange(len(lists), dtype=np.uint32))
    return items.with_columns(lists["time"].gather(places).alias(column))


def _told(rows: pl.DataFrame, config: Config) -> list[pl.Expr]:
    """Returns what each row says of its labels, each known from the row's own time."""
    sources, told = list(config.sources.values()), []
    for action in config.actions:
        if LABEL + action in rows.columns:
            closes = outcome_time(rows, total_window(config, action))
            told.append(pl.when(pl.col(LABEL + action)).then(closes).alias(ACTION + action))
            stating = [place for place, source in enumerate(sources) if action in source.labels]
            told.append(pl.col("source").is_in(stating).alias(STATED + action))
    timed = [place for place, source in enumerate(sources) if "label_time" in source.columns]
    if timed and "outcome_time" in rows.columns:
        acted = pl.any_horizontal(False, pl.selectors.starts_with(LABEL))
        is_timed = pl.col("source").is_in(timed) & acted
        told.append(pl.when(is_timed).then("outcome_time").alias(LABELLED_AT))
    return told
