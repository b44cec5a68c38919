from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from ctxunits.pipelines.features import ItemCounts, count_items, featurize
from ctxunits.pipelines.shards.hashing import hash_id
from tests.pipelines.features.drawn import (
    ACTIONS,
    MINUTE,
    START,
    as_timelines,
    as_units_table,
    config_with,
    draw_units,
    shown_rows,
)

ZONE = "America/New_York"


def config_of(period, window):
    derived = {"item_statistics": {"period": period, "window": window}}
    return config_with({"derived": derived}, timezone=ZONE)


def slow_period(time, period):
    local = datetime.fromtimestamp(time / 1000, ZoneInfo(ZONE))
    midnight = int(local.replace(hour=0, minute=0, second=0, microsecond=0).timestamp()) * 1000
    return midnight if period == 24 * 60 * MINUTE else time - (time - midnight) % period


def slow_tally(item_id, now, units, statistics):
    end = slow_period(now, statistics.period)

    def counted(stamp):
        return (
            stamp is not None
            and end - statistics.window <= slow_period(stamp, statistics.period) < end
        )

    rows = [(u, r) for u in units for r in shown_rows(u) if r["item_id"] == item_id]
    shown = sum(counted(row["time"]) for unit, row in rows if not unit["event"])
    return [shown, *(sum(counted(row[f"action.{a}"]) for _, row in rows) for a in ACTIONS)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("period", "window"), [("1d", "28d"), ("7h", "14h"), ("1m", "30m")])
def test_statistics_match_counting_earlier_periods_afresh(seed, period, window):
    config, units = config_of(period, window), draw_units(seed, 40)
    shares = [count_items(as_units_table(units[start::3]), config) for start in range(3)]
    counts = ItemCounts.of(pa.concat_tables(shares), config)

    stored = featurize(as_timelines(units), config, counts).items["feature.item_statistics"]

    statistics = config.features.derived.item_statistics
    assert stored.to_pylist() == [
        slow_tally(row["item_id"], unit["time"], units, statistics) if unit["day"] else [0, 0, 0]
        for unit in units
        for row in unit["items"]
    ]


def test_with_no_counts_no_item_was_seen():
    config = config_of("1d", "28d")
    counts = ItemCounts.of(count_items(as_units_table([]), config), config)
    tallies = counts.look_up(np.array([hash_id("a"), -1]), np.array([START]), np.array([2]))
    assert tallies.tolist() == [[0, 0, 0], [0, 0, 0]]


def test_running_sums_may_wrap():
    config = config_of("1d", "28d")
    one = count_items(as_units_table(draw_units(0, 1)), config).to_pylist()[0]
    rows = [{**one, "item": item, "shown": 2**31 - 2**8} for item in range(5)]
    counts = ItemCounts.of(pa.Table.from_pylist(rows), config)
    later = np.array([one["period"] + 48 * 60 * MINUTE])
    assert counts.look_up(np.arange(5), later, np.array([5]))[:, 0].tolist() == [2**31 - 2**8] * 5


def test_a_label_stated_to_come_after_every_window_is_not_counted():
    config = config_of("1d", "28d")
    unit = next(unit for unit in draw_units(0) if not unit["event"])
    for row in unit["items"]:
        row["action.click"] = unit["time"] + 3 * 24 * 60 * MINUTE
    assert sum(count_items(as_units_table([unit]), config)["action_click"].to_pylist()) == 0
