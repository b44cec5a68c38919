"""Measures how rows join by some keys, apart from the rules by which a build matches them."""

from collections.abc import Sequence

import polars as pl

EARLY = 60_000
"""How long before its exposure an action may be stamped, as clocks differ."""


def nearest_before(later: pl.DataFrame, earlier: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Returns, for each `later` row, the last `earlier` `row` of its keys, and the `delay` since.

    Both frames have a `time`. Where no row is earlier, one within the next minute is taken.
    """
    rows = later.select(*keys, "time").with_row_index("place")
    others = earlier.select(*keys, "time", then="time").with_row_index("row").drop_nulls()
    others = others.join(rows, on=keys, how="semi").sort("time", "row")
    timed = rows.drop_nulls().join(others, on=keys, how="semi").sort("time")
    before = timed.join_asof(others, on="time", by=keys, check_sortedness=False)
    after = timed.join_asof(
        others, on="time", by=keys, strategy="forward", tolerance=EARLY, check_sortedness=False
    )
    found = before.select(
        "place",
        pl.coalesce("row", after["row"]),
        delay=pl.col("time") - pl.coalesce("then", after["then"]),
    )
    return rows.join(found, on="place", how="left", maintain_order="left").select("row", "delay")


def share_of(flags: pl.Series) -> float:
    """Returns the share of these that are true. A null is not."""
    return int(flags.sum() or 0) / max(len(flags), 1)


def overlap(values: pl.Series, others: pl.Series) -> float:
    """Returns the share of the values, nulls aside, that are among the others."""
    return share_of(values.drop_nulls().is_in(others.drop_nulls().unique().implode()))
