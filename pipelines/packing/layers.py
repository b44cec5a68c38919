"""Makes the layers of some days for a range of users, from their units and earlier outlines."""

from collections.abc import Collection, Iterator, Mapping
from datetime import date

import numpy as np
import pyarrow as pa

from ctxunits.pipelines.features import Tallies
from ctxunits.pipelines.features.activity import count_activity
from ctxunits.pipelines.features.featurizing import add_derived, encode_timelines
from ctxunits.pipelines.packing.ranges import activity_window, make_outliner, ranges_within
from ctxunits.pipelines.packing.reuse import Chain
from ctxunits.pipelines.shards.blocks import NewBlock, layer_blocks
from ctxunits.pipelines.shards.history import UnitArrays
from ctxunits.pipelines.shards.index import HistorySizes, history_sizes
from ctxunits.pipelines.shards.join import Joined, Part, join
from ctxunits.pipelines.shards.manifest import Hashes
from ctxunits.pipelines.shards.reader import read_outlines
from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.pipelines.shards.visibility import ItemArrays
from ctxunits.pipelines.stages.days import day_start
from ctxunits.pipelines.stages.interleaving import example_rules, make_timelines
from ctxunits.schemas.config import Config


def make_layers(
    store: ShardStore,
    config: Config,
    chain: Chain,
    units: Mapping[date, pa.Table],
    served: Collection[date],
    counts: Tallies,
    hashes: Hashes,
    ranges: int,
) -> Iterator[tuple[date, Iterator[NewBlock]]]:
    """The blocks of each day that has units, with targets if the day is to be `served`.

    `units` are those within `hashes` of all the days that follow the chain, in order.
    """
    days = {
        day: make_timelines(rows, {day} & {*served}, config, day_start(day, config.timezone))
        for day, rows in units.items()
        if len(rows)
    }
    if not days:
        return
    actions, rules = config.action_names, example_rules(config)
    joined, is_new, stored = _after_chain(store, config, chain, days, hashes)
    arrays = UnitArrays(joined, rules)
    sizes = history_sizes(arrays, ItemArrays(joined.items, arrays, ()), np.flatnonzero(is_new))
    activity = config.features.derived.activity
    tallies = count_activity(joined, actions, activity, is_new) if activity else None
    newest = np.flatnonzero(arrays.known >= day_start(min(days), config.timezone))
    outliner = make_outliner(arrays.times[newest], arrays.known[newest], config)

    ends = np.cumsum([len(timelines.units) for timelines in days.values()])
    for (day, logged), rows in zip(days.items(), np.split(stored, ends[:-1]), strict=True):
        own_tallies = None if tallies is None else tallies[rows]
        timelines = add_derived(encode_timelines(logged, config), config, counts, own_tallies)
        own_sizes = HistorySizes(*(column[rows] for column in sizes))
        cuts = ranges_within(hashes, ranges)
        yield day, layer_blocks(timelines, actions, rules, own_sizes, cuts, outliner)


def _after_chain(
    store: ShardStore, config: Config, chain: Chain, days: Mapping[date, Timelines], hashes: Hashes
) -> tuple[Joined, Array, Array]:
    """The days' units joined with their users' earlier ones, and which of all those are new.

    The last array has the place among the new units of each unit of the days, taken in turn.
    """
    window, rules = activity_window(config), example_rules(config)
    since = day_start(min(days), config.timezone) - max(rules.lookback_ms, window)
    outlines = read_outlines(store, chain.shards(hashes, since))
    joined = join([*outlines, *(Part.of(day, wanted=True) for day in days.values())], rules, window)
    assert joined.order is not None
    is_new = joined.order >= joined.unit_offsets[len(outlines)]
    return joined, is_new, np.argsort(joined.order[is_new])
