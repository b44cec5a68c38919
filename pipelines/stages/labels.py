"""What is known of an item's outcome: open windows, outcome features, the next action's delay."""

from dataclasses import replace

import numba
import numpy as np
import polars as pl
from numpy.typing import NDArray

from ctxunits.pipelines.stages.coverage import Coverage
from ctxunits.pipelines.stages.days import total_window
from ctxunits.pipelines.stages.grouping import Ints, group_ids, group_offsets, ints, order_by
from ctxunits.pipelines.stages.rows import stack
from ctxunits.pipelines.stages.showings import LABELLED_AT, STATED, outcome_time
from ctxunits.pipelines.stages.units import Units
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import AGAIN, FEATURE, KNOWN, MASKED


def mask_open_labels(units: Units, config: Config, coverage: Coverage) -> Units:
    """Masks each label whose window the logs do not cover, whether or not the action has come."""
    items, domain = units.items, _domains(units, coverage)
    first = last = pl.col("time")
    if AGAIN in items.columns:
        last = pl.coalesce(pl.col(AGAIN).list.last(), first)

    def is_open(action: str) -> pl.Expr:
        missed = coverage.misses(action, first, last + total_window(config, action), domain)
        # An action cannot be matched if the one that its window runs from is lost.
        if after := config.actions[action].after:
            missed |= is_open(after)
        return missed & ~pl.col(STATED + action) if STATED + action in items.columns else missed

    masks = (is_open(action).alias(MASKED + action) for action in config.actions)
    return replace(units, items=items.with_columns(masks))


def time_outcomes(units: Units, config: Config) -> Units:
    """Adds when each outcome is known: as its source says, or once the main window closes."""
    items = units.items
    known = outcome_time(items, total_window(config, config.action_names[0]))
    outcomes = (name for name, feature in config.features.item.items() if feature.outcome)
    times = (known.alias(KNOWN + name) for name in outcomes if FEATURE + name in items.columns)
    return replace(units, items=items.with_columns(times))


def measure_delays(units: Units, acted: pl.DataFrame, config: Config, coverage: Coverage) -> Units:
    """Adds the seconds from each shown item to its user's next action, on any item.

    `acted` has the `user_hash` and `time` of each action and event that counts. Like a label, a
    delay is withheld until the logs cover its horizon, or fresh days would hold only short ones.
    """
    horizon, items = config.features.derived.delay_horizon, units.items
    if not horizon:
        return units
    if LABELLED_AT in items.columns:
        acted = stack([acted, items.select("user_hash", time=LABELLED_AT).drop_nulls()])
    users = group_ids(ints(pl.concat([acted["user_hash"], units.units["user_hash"]])))
    of_acted, times = users[: len(acted)], ints(acted["time"])
    delays = _delays(
        ints(users[len(acted) :][units.unit_of("items")]),
        ints(items["time"]),
        group_offsets(of_acted, users.max(initial=-1) + 1),
        ints(times[order_by(of_acted, times)]),
        horizon,
    )
    span = pl.col("time"), pl.col("time") + horizon, _domains(units, coverage)
    is_open = pl.any_horizontal(False, *(coverage.misses(a, *span) for a in coverage.watermarks))
    delay = pl.when(~is_open).then(pl.Series(delays, nan_to_null=True)).alias("delay")
    return replace(units, items=items.with_columns(delay))


def _domains(units: Units, coverage: Coverage) -> pl.Expr:
    """Returns each item's domain, if any gap is of one domain alone."""
    if not any(gap.domain for gap in coverage.gaps):
        return pl.lit(None, pl.String)
    return pl.lit(units.units["domain"].gather(units.unit_of("items")))


@numba.njit(cache=True, nogil=True)
def _delays(
    users: Ints, shown: Ints, offsets: Ints, acted: Ints, horizon: int
) -> NDArray[np.float32]:
    delays = np.full(len(shown), np.nan, np.float32)
    for row in range(len(shown)):
        if row and users[row] == users[row - 1] and shown[row] == shown[row - 1]:
            delays[row] = delays[row - 1]
            continue
        own = acted[offsets[users[row]] : offsets[users[row] + 1]]
        following = np.searchsorted(own, shown[row])
        if following < len(own) and own[following] <= shown[row] + horizon:
            delays[row] = (own[following] - shown[row]) / 1000
    return delays
