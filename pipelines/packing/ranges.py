"""What bases and layers are both cut by: ranges of the user's hash, and midnights."""

from functools import partial

import numpy as np

from ctxunits.pipelines.shards.blocks import Outliner
from ctxunits.pipelines.shards.manifest import Hashes
from ctxunits.pipelines.shards.outline import outline_of
from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.stages.days import day_end, day_of, days_between
from ctxunits.pipelines.stages.rows import bucket_of, hash_range
from ctxunits.schemas.config import Config


def ranges_within(hashes: Hashes, count: int) -> list[Hashes]:
    """Those of so many equal ranges that overlap `hashes`."""
    first, last = bucket_of(np.array(hashes), count).tolist()
    return [hash_range(number, count) for number in range(first, last + 1)]


def activity_window(config: Config) -> int:
    """How far back a unit's activity counts look, or 0 if there are none."""
    activity = config.features.derived.activity
    return max(activity.windows) if activity else 0


def make_outliner(times: Array, known: Array, config: Config) -> Outliner:
    """The function that outlines any block of the units that have these times."""
    zone = config.timezone
    days = days_between(day_of(int(times.min()), zone), day_of(int(times.max()), zone))
    midnights = np.array([day_end(day, zone) for day in days])
    delayed = np.flatnonzero(known > times)
    ends = midnights[np.searchsorted(midnights, times[delayed], "right")]
    contested = np.unique(known[delayed][known[delayed] >= ends])
    actions = config.action_names if config.features.derived.activity else ()
    return partial(outline_of, actions=actions, midnights=midnights, contested=contested)
