"""What is known of an item's outcome: open windows, outcome features, the next action's delay."""

from collections.abc import Mapping
from dataclasses import replace

import numba
import numpy as np
import polars as pl
from numpy.typing import NDArray

from ctxunits.pipelines.stages.days import total_window
from ctxunits.pipelines.stages.grouping import Ints, group_ids, ints, offsets_of, order_by
from ctxunits.pipelines.stages.rows import stack
from ctxunits.pipelines.stages.units import Units
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import FEATURE, KNOWN, LABEL, MASKED

Watermarks = Mapping[str, int]
"""For each action that has a source: the time up to which its logs are whole."""


def mask_open_labels(units: Units, config: Config, watermarks: Watermarks) -> Units:
    """A label is masked until its window closes, whether or not the action has come."""
    masks = []
    for action in config.actions:
        is_open = pl.lit(True)
        if action in watermarks:
            is_open = pl.col("time") + total_window(config, action) > watermarks[action]
        in_row = [i for i, source in enumerate(config.sources.values()) if action in source.labels]
        if in_row:
            is_open &= ~pl.col("source").is_in(in_row)
        masks.append(is_open.alias(MASKED + action))
    return replace(units, items=units.items.with_columns(masks))


def time_outcomes(units: Units, config: Config) -> Units:
    """An outcome feature is known when its source says, or else once the main window closes."""
    items = units.items
    known = outcome_time(items, total_window(config, config.action_names[0]))
    outcomes = (name for name, feature in config.features.item.items() if feature.outcome)
    times = (known.alias(KNOWN + name) for name in outcomes if FEATURE + name in items.columns)
    return replace(units, items=items.with_columns(times))


def outcome_time(items: pl.DataFrame, window: int) -> pl.Expr:
    """When what a row says of its own outcome becomes known."""
    closes = pl.col("time") + window
    if "outcome_time" not in items.columns:
        return closes
    return pl.max_horizontal("time", pl.coalesce("outcome_time", closes))


def measure_delays(
    units: Units, deeds: pl.DataFrame, config: Config, watermarks: Watermarks
) -> Units:
    """The seconds from each shown item to its user's next action, on any item.

    `deeds` has the `user_hash` and `time` of each action and event that counts. Like a label, a
    delay is withheld until its horizon has passed, or fresh days would hold only short ones.
    """
    horizon = config.features.derived.delay_horizon
    if not horizon:
        return units
    deeds = stack([deeds, _timed_labels(units.items, config)])
    users = group_ids(ints(pl.concat([deeds["user_hash"], units.units["user_hash"]])))
    of_deeds, times = users[: len(deeds)], ints(deeds["time"])
    delays = _delays(
        ints(users[len(deeds) :][units.unit_of("items")]),
        ints(units.items["time"]),
        offsets_of(of_deeds, users.max(initial=-1) + 1),
        ints(times[order_by(of_deeds, times)]),
        horizon,
        min(watermarks.values(), default=2**62),
    )
    delay = pl.Series("delay", delays, nan_to_null=True)
    return replace(units, items=units.items.with_columns(delay))


def _timed_labels(items: pl.DataFrame, config: Config) -> pl.DataFrame:
    """The labels in exposure rows whose source states when each happened."""
    sources = list(config.sources.values())
    timed = [index for index, source in enumerate(sources) if "label_time" in source.columns]
    if not timed or "outcome_time" not in items.columns:
        return items.select("user_hash", "time").clear()
    acted = pl.any_horizontal(False, pl.selectors.starts_with(LABEL))
    deeds = items.filter(pl.col("source").is_in(timed) & acted)
    return deeds.select("user_hash", time="outcome_time").drop_nulls()


@numba.njit(cache=True, nogil=True)
def _delays(
    users: Ints, shown: Ints, offsets: Ints, deeds: Ints, horizon: int, watermark: int
) -> NDArray[np.float32]:
    delays = np.full(len(shown), np.nan, np.float32)
    for row in range(len(shown)):
        if row and users[row] == users[row - 1] and shown[row] == shown[row - 1]:
            delays[row] = delays[row - 1]
            continue
        own = deeds[offsets[users[row]] : offsets[users[row] + 1]]
        following = np.searchsorted(own, shown[row])
        if following < len(own) and own[following] <= shown[row] + horizon <= watermark:
            delays[row] = (own[following] - shown[row]) / 1000
    return delays
