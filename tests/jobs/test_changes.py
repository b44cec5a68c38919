"""What a build does when the config, or a table of items, has changed."""

import polars as pl
import pytest

from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.features import MISSING_ID
from tests.jobs.shop import at, days, march


def test_an_added_feature_is_missing_from_older_shards(shop):
    shop.settings["lake"] = {"freeze_after": "1d"}
    shop.trade(1, 2, 3).build()
    shop.settings["features"]["item"]["shelf"] = "categorical"
    assert shop.build().published == days(2, 3)
    shelves = shop.units().select("day", pl.col("items").list.first().struct["feature_shelf"])
    assert shelves.unique().sort("day").to_series(1).to_list() == [None, "top", "top"]
    snapshot, has_shelf = Snapshot.open(shop.config.output), {}
    for block in snapshot.blocks():
        shelf = snapshot.gatherer(block).batch().items.features["shelf"]
        has_shelf[min(block.days)] = (shelf != MISSING_ID).any()
    assert has_shelf == {"2026-03-01": False, "2026-03-02": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"actions": {"click": {"window": "30s"}}}, "actions.click"),
        ({"features": {"item": {"price": "categorical"}}}, "features.price"),
    ],
)
def test_a_change_of_meaning_is_refused_until_all_its_days_are_rebuilt(shop, change, key):
    shop.trade(1, 2).build()
    shop.settings |= change
    for options in ({}, {"days": [march(1)], "rebuild": True}):
        with pytest.raises(ConfigError, match=f"{key}: .* 2026-03-01 to 2026-03-02; .* --rebuild"):
            shop.build(**options)
    shop.build(rebuild=True)
    assert shop.examples() == shop.afresh()
    assert len(shop.units()) == 8


def test_a_day_that_a_new_time_zone_leaves_empty_is_withdrawn(shop):
    shop.trade(1).build()
    shop.settings["timezone"] = "Pacific/Kiritimati"
    assert shop.build(rebuild=True).published == list(shop.sets()) == [march(2)]
    assert (len(shop.units()), shop.build().built) == (4, {})


def test_a_mapping_may_change_if_it_is_said_to_mean_the_same(shop):
    shop.trade(1).build()
    shop.settings["sources"]["shown"]["columns"]["item_id"] = "LOWER(sku)"
    with pytest.raises(ConfigError, match=r"sources\.shown\.columns\.item_id: .* --same-meaning"):
        shop.build()
    assert shop.build(same_meaning=True).unchanged == [march(1)]
    assert shop.build().built == {}


def test_a_feature_of_any_name_reaches_later_histories(shop):
    shop.settings["features"] = {"item": {"a.delay": "categorical"}, "context": {"b.list.c": "ids"}}
    shop.settings["sources"]["shown"]["columns"] |= {"a.delay": "shelf", "b.list.c": "shelf"}
    for day in (1, 2):
        shop.trade(day).build()
    snapshot = Snapshot.open(shop.config.output, ("2026-03-02", "2026-03-02"))
    (batch,) = (snapshot.gatherer(block).batch() for block in snapshot.blocks())
    assert (batch.items.features["a.delay"] != MISSING_ID).sum() == 16
    assert len(batch.units.features["b.list.c"].values) == 8


def test_a_shorter_history_needs_no_new_units(shop):
    shop.trade(1, 2, 3).build()
    shop.settings["history"] = {"max_units": 1}
    result = shop.build()
    assert (result.built, result.published) == ({}, days(1, 3))
    assert max(len(example["history"]) for example in shop.examples()) == 1


def test_overwriting_a_table_with_no_time_changes_no_old_unit(shop):
    def stock(brand, size):
        table = pl.DataFrame({"sku": ["tea", "jam"], "brand": brand, "size": size})
        table.write_csv(shop.folder / "stock.csv")

    def by_day(feature):
        items = shop.units().select(
            "day", pl.col("items").list.first().struct[f"feature_{feature}"]
        )
        return items.unique().sort("day").to_series(1).to_list()

    table = {"role": "items", "path": "stock.csv", "columns": {"item_id": "sku"}}
    shop.settings["sources"]["stock"] = table | {"static": ["brand"]}
    shop.settings["features"]["item"]["brand"] = "categorical"
    stock("old", 1)
    shop.trade(1).build()
    stock("new", 2)
    assert shop.build().built == {}
    shop.settings["features"]["item"]["size"] = "numeric"
    shop.settings["sources"]["stock"]["static"] += ["size"]
    shop.trade(2).build()
    assert (by_day("brand"), by_day("size")) == (["old", "new"], [2, 2])


def test_each_day_joins_the_snapshot_of_the_day_before(shop):
    table = {"role": "users", "path": "people/{day}.csv", "columns": {"user_id": "uid"}}
    shop.settings["sources"]["people"] = table
    shop.settings["features"]["user"] = {"tier": "categorical"}
    (shop.folder / "people").mkdir()
    for day in (1, 2, 3):
        (shop.folder / "people" / f"{march(day)}.csv").write_text(f"uid,tier\nann,t{day}\n")
        shop.trade(day).build([march(day)], buckets=2)
    tiers = shop.units().filter(user_id="ann").sort("day")["feature_tier"]
    assert tiers.to_list() == [None, "t1", "t2"]


def test_a_daily_file_that_is_stamped_with_its_midnight_counts_from_the_next(shop):
    columns = {"user_id": "uid", "time": "ts"}
    shop.settings["sources"]["people"] = {
        "role": "users",
        "path": "people/{day}.csv",
        "columns": columns,
    }
    shop.settings["features"]["user"] = {"tier": "categorical"}
    for day in (1, 2, 3):
        shop.trade(day).write("people", day, [{"uid": "ann", "tier": f"t{day}", "ts": at(day)}])
    shop.build()
    tiers = shop.units().filter(user_id="ann").sort("day")["feature_tier"]
    assert tiers.to_list() == [None, "t1", "t2"]
