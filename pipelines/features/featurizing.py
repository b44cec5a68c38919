"""Timelines as logged to timelines as stored: the one way in, for shards and for serving."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctxunits.pipelines.features.activity import count_activity
from ctxunits.pipelines.features.clock import hour_and_weekday
from ctxunits.pipelines.features.encoding import encode_features, fixed_lists
from ctxunits.pipelines.features.item_statistics import Tallies
from ctxunits.pipelines.shards.columns import Stack
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.history import NO_DAY
from ctxunits.pipelines.shards.join import Joined
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.config import Config
from ctxunits.schemas.derived import ACTIVITY, HOUR_OF_DAY, ITEM_STATISTICS, WEEKDAY


def featurize(timelines: Timelines, config: Config, counts: Tallies | None) -> Timelines:
    """Encodes the logged features, and adds the derived ones that shards store.

    Each user's timeline must be whole for `timeline_reach` before its first target. With no
    `counts`, no item was ever seen.
    """
    return add_derived(encode_timelines(timelines, config), config, counts)


def encode_timelines(timelines: Timelines, config: Config) -> Timelines:
    """Encodes the logged features, each row by itself, so the result can be cut and joined."""
    features = config.features
    units = encode_features(timelines.units, {**features.context, **features.user})
    return Timelines(units, encode_features(timelines.items, features.item))


def add_derived(
    timelines: Timelines,
    config: Config,
    counts: Tallies | None,
    activity: NDArray[np.float32] | None = None,
) -> Timelines:
    """Adds the derived features. Timelines that lack their earlier units need `activity` given."""
    units, items, derived = timelines.units, timelines.items, config.features.derived
    for name, values in derived_of_units(Joined.of(timelines), config, activity).items():
        column = pa.array(values) if values.ndim == 1 else fixed_lists(values)
        units = units.append_column(name, column)
    if derived.item_statistics:
        tallies = _item_statistics(timelines, counts, len(config.action_names))
        items = items.append_column(f"feature.{ITEM_STATISTICS}", fixed_lists(tallies))
    return Timelines(units, items)


def derived_of_units(
    timelines: Joined, config: Config, activity: NDArray[np.float32] | None = None
) -> dict[str, NDArray[Any]]:
    """Returns the columns of the derived features that have a row for each unit."""
    derived, columns = config.features.derived, dict[str, NDArray[Any]]()
    if derived.clock:
        clock = hour_and_weekday(timelines.units.numbers("time", np.int64), config.timezone)
        columns[f"feature.{HOUR_OF_DAY.name}"], columns[f"feature.{WEEKDAY.name}"] = clock
    if derived.activity:
        if activity is None:
            activity = count_activity(timelines, config.action_names, derived.activity)
        columns[f"feature.{ACTIVITY}"] = activity
    return columns


def _item_statistics(
    timelines: Timelines, counts: Tallies | None, actions: int
) -> NDArray[np.float32]:
    """A tally for each row of a target. Only candidates' tallies are read, so the rest are 0."""
    units, items = timelines.units, timelines.items
    tallies = np.zeros((len(items), 1 + actions), np.float32)
    if counts is None:
        return tallies
    targets = Stack([units]).numbers("day", np.int32, NO_DAY) != NO_DAY
    lengths = units["rows"].to_numpy().astype(np.int64)
    if targets.all():
        return counts.look_up(hash_ids(items["item_id"]), units["time"].to_numpy(), lengths)
    rows = np.flatnonzero(np.repeat(targets, lengths))
    hashes = hash_ids(items["item_id"].take(rows))
    tallies[rows] = counts.look_up(hashes, units["time"].to_numpy()[targets], lengths[targets])
    return tallies
