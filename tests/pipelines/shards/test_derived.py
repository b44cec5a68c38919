import numpy as np
import pytest

from ctxunits.pipelines.features import ItemCounts, count_items, featurize
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.timelines import ExampleRules
from tests.pipelines.features.drawn import (
    ACTIONS,
    as_timelines,
    as_units_table,
    config_with,
    draw_units,
    shown_rows,
)

COUNTED = {"item_id": "item_id", "category": "feature.category", "tags": "feature.tags"}
RULES = ExampleRules(max_units=6, max_candidates=2)
CONFIG = config_with(
    {
        "item": {"category": "categorical", "tags": "ids"},
        "derived": {"history_counts": list(COUNTED), "item_statistics": {"period": "5m"}},
    }
)


def gathered(units):
    counts = ItemCounts.of(count_items(as_units_table(units), CONFIG), CONFIG)
    stored = featurize(as_timelines(units), CONFIG, counts)
    return stored, Gatherer(stored, CONFIG.features.to_schema(ACTIONS), RULES)


def with_rates(tally):
    return [*tally, *(count / tally[0] if tally[0] else np.nan for count in tally[1:])]


def values_of(row, column):
    return [row[column]] if isinstance(row[column], str) else row[column] or []


def slow_history_tally(candidate, target, units, column):
    now = target["time"]
    own = [u for u in units if u["user_id"] and u["user_id"] == target["user_id"]]
    tally = [0, 0, 0]
    for unit in [unit for unit in own if unit["known"] < now][-RULES.max_units :]:
        for row in (row for row in shown_rows(unit) if row["time"] < now):
            shared = sum(values_of(row, column).count(v) for v in values_of(candidate, column))
            tally[0] += shared * (not unit["event"])
            for place, action in enumerate(ACTIONS, 1):
                tally[place] += shared * ((row[f"action.{action}"] or now) < now)
    return tally


@pytest.mark.parametrize("seed", range(12))
def test_history_counts_match_a_search_of_each_history(seed):
    units = draw_units(seed)
    rows = [(row, unit) for unit in units for row in unit["items"]]
    _, gatherer = gathered(units)
    features = gatherer.batch().items.features
    for name, column in COUNTED.items():
        tallies = [slow_history_tally(*rows[r], units, column) for r in gatherer.candidate_rows()]
        np.testing.assert_allclose(features[f"history_of_{name}"], list(map(with_rates, tallies)))
        assert np.any(tallies)


def test_stored_tallies_get_their_rates():
    stored, gatherer = gathered(draw_units(1))
    batch = gatherer.batch()

    statistics = stored.items["feature.item_statistics"].take(gatherer.candidate_rows())
    expected = list(map(with_rates, statistics.to_pylist()))
    np.testing.assert_allclose(batch.items.features["item_statistics"], expected)

    activity = stored.units["feature.user_activity"].take(gatherer.examples.units).to_pylist()
    expected = [
        [*np.ravel([with_rates(tally) for tally in np.reshape(row, (-1, 3))]), gap]
        for *row, seconds in activity
        for gap in [np.nan if seconds == -1 else seconds]
    ]
    of_targets = batch.units.features["user_activity"][batch.example_offsets[1:] - 1]
    np.testing.assert_allclose(of_targets, expected, rtol=1e-6)
