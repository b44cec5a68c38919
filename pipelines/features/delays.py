"""The delay from showing an item to its user's next action, on any item. It is a label."""

import polars as pl

from ctxunits.schemas.config.base import SECOND


def next_action_delays(
    shown: pl.DataFrame, actions: pl.DataFrame, horizon: int, complete_until: int
) -> pl.Series:
    """Float32 seconds for each row of `shown`, or null if no action came within the horizon.

    Both frames have `user`, which is not null, and `time`, in any order. The actions are all those
    made up to `complete_until`. A row whose horizon runs past that has no delay yet: keeping the
    delays seen so far would keep only the short ones.
    """
    later = actions.lazy().select("user", next="time").sort("next")
    wait = pl.col("next") - pl.col("time")
    closed = pl.col("time") + horizon <= complete_until
    return (
        shown.lazy()
        .select("user", "time")
        .with_row_index()
        .sort("time")
        .join_asof(
            later,
            left_on="time",
            right_on="next",
            by="user",
            strategy="forward",
            check_sortedness=False,
        )
        .sort("index")
        .select(delay=pl.when(closed & (wait <= horizon)).then(wait / SECOND).cast(pl.Float32))
        .collect()
        .to_series()
    )
