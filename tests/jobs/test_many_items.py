"""Item statistics are taken a range of items at a time, and come out as they do all at once."""

from pathlib import Path

import pytest

from ctxunits.jobs.engines import EmbeddedEngine
from ctxunits.jobs.steps import statistics
from ctxunits.pipelines.features import ItemCounts
from ctxunits.pipelines.lake import item_counts
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import Records
from ctxunits.pipelines.shards.snapshot import Snapshot
from tests.jobs.shop import COLUMNS, Shop, at, derived_inputs, march

ITEMS, RANGE = 150, 60


class LargeShop(Shop):
    """Each of ten users sees a third of its items a day, and half of them have a pool as well."""

    def __init__(self, folder, output="lake"):
        derived = {"item_statistics": {"period": "6h", "window": "1d"}}
        super().__init__(folder, output=output, features={"derived": derived})
        pool = {"role": "candidates", "path": "pool/{day}.csv", "domain": "search"}
        self.settings["sources"]["pool"] = pool | {"columns": dict(COLUMNS)}

    def trade(self, *numbers):
        for day in numbers:
            shown = [
                {"req": f"{user}-{day}", "uid": user, "sku": sku, "ts": at(day, 2 * user)}
                | {"pos": 1 + sku // 3}
                for user in range(10)
                for sku in range((user + day) % 3, ITEMS, 3)
            ]
            self.write("shown", day, shown)
            self.write("clicks", day, shown[::7])
            self.write("pool", day, [row | {"sku": row["sku"] + 1} for row in shown[:250]])
        return self

    def inputs(self):
        return derived_inputs(Snapshot.open(self.config.output))


@pytest.fixture
def held(monkeypatch):
    """The rows of counts that each task indexes."""
    sizes, index = [], ItemCounts.of

    def noting(counts, config):
        sizes.append(len(counts))
        return index(counts, config)

    monkeypatch.setattr(ItemCounts, "of", noting)
    return sizes


def lower_limits(monkeypatch):
    monkeypatch.setattr(statistics, "_FEW_ROWS", RANGE)
    monkeypatch.setattr(statistics, "_SUMMED_AT_ONCE", 2)
    monkeypatch.setattr(item_counts, "RANGE_ROWS", RANGE)
    monkeypatch.setattr(item_counts, "_ROW_GROUP_ROWS", 16)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [0, 2**30])
def test_no_task_holds_all_the_items(tmp_path, monkeypatch, held, memory):
    whole = LargeShop(tmp_path, "whole").trade(1, 2, 3)
    whole.build(as_of=at(4))
    held.clear()
    lower_limits(monkeypatch)
    shop = LargeShop(tmp_path)
    for days in ([march(1), march(2)], [march(3)]):
        shop.build(days, as_of=at(4), engine=EmbeddedEngine(memory=memory), buckets=3)
    assert 0 < max(held) < ITEMS
    assert shop.inputs() == whole.inputs()

    lake = Lake(shop.config.output)
    named = {path for day in Records.load(lake).committed.values() for path in day.counts}
    assert lake.find("counts").keys() == named
    assert max(item_counts.describe_counts(lake, path).rows for path in named) < ITEMS


@pytest.mark.spark
def test_spark_exchanges_them_alike(tmp_path, monkeypatch, spark):
    whole = LargeShop(tmp_path, "whole").trade(1, 2)
    whole.build(as_of=at(3))
    lower_limits(monkeypatch)
    monkeypatch.setattr(item_counts, "RANGE_ROWS", 10 * RANGE)
    shop = LargeShop(tmp_path)
    shop.build(as_of=at(3), engine="spark", buckets=2)
    assert shop.inputs() == whole.inputs()


@pytest.mark.slow
def test_a_night_reads_only_the_counts_of_its_window(tmp_path, held):
    shop = LargeShop(tmp_path)
    for day in range(1, 9):
        shop.trade(day).build([march(day)], as_of=at(day + 1, 1))
    assert held[-1] == held[-4]
    assert len(list(Path(shop.config.output).glob("counts/*"))) == 8
