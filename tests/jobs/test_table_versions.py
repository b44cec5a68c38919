"""What the lake keeps of a table's exports, and which versions a day or a request then takes."""

import os
from pathlib import Path

import polars as pl
import pytest

from ctxunits.jobs.check import check
from ctxunits.jobs.clean import clean
from ctxunits.jobs.config import load_config
from ctxunits.jobs.forget import forget
from ctxunits.jobs.init import init
from ctxunits.jobs.steps.result import UnusableFile
from ctxunits.jobs.verify import verify
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import Records
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.schemas.errors import ConfigError
from tests.jobs.shop import Shop, at, days, march


class Stocked(Shop):
    def __init__(self, folder):
        super().__init__(folder)
        self.table = {"role": "items", "path": "stock.csv", "columns": {"item_id": "sku"}}
        self.settings["sources"]["stock"] = self.table
        self.settings["features"]["item"] |= {"stock": "numeric", "brand": "categorical"}

    def export(self, written, *lines, head="sku,stock,brand", name="stock.csv"):
        path = self.folder / name
        path.write_text("\n".join([head, *lines, ""]))
        os.utime(path, (written.timestamp(),) * 2)

    def dated(self, written, *rows):
        self.table["columns"]["time"] = "updated"
        lines = (f"{sku},{stock},b,{time.isoformat()}" for sku, stock, time in rows)
        self.export(written, *lines, head="sku,stock,brand,updated")

    def of_tea(self, feature="stock"):
        items = self.units().select("day", "items").explode("items").unnest("items")
        by_day = items.filter(item_id="tea").select("day", f"feature_{feature}").unique()
        return by_day.sort("day").to_series(1).to_list()

    def ages(self):
        records = sorted(Records.load(Lake(self.config.output)).latest.items())
        return [record.metrics.counts("table_age", "stock").get("") for _, record in records]


@pytest.fixture
def shop(tmp_path):
    return Stocked(tmp_path)


@pytest.mark.slow
def test_versions_outlive_exports_the_cache_and_clean(shop):
    shop.table["static"] = []
    shop.export(at(1), "tea,1,b", "jam,1,b")
    shop.trade(1).build()
    shop.export(at(2), "tea,2,b", "jam,1,b")
    assert shop.build().built == {}
    shop.export(at(3), "jam,1,b")
    shop.build()
    Path(shop.config.output, "inventory.json").unlink()
    clean(shop.config, 0)
    kept = pl.read_parquet(f"{shop.config.output}/snapshots")
    assert sorted(kept.select("item_id", "feature_stock").rows()) == [
        ("jam", 1),
        ("tea", 1),
        ("tea", 2),
    ]
    shop.trade(2, 3, 4).build()
    assert (shop.of_tea(), shop.ages()) == ([1, 2, 2, 2], [1, 0, 1, 2])
    forget(shop.config, ["ann"])
    assert shop.ages() == [1, 0, 1, 2]


def test_a_copy_changes_no_date_and_an_old_date_on_new_rows_is_not_believed(shop):
    shop.table["static"] = []
    shop.export(at(1), "tea,1,b")
    shop.trade(1).build()
    shop.export(at(9), "tea,1,b")
    shop.trade(2).build()
    shop.export(at(-5), "tea,7,b")
    shop.trade(3).build()
    assert shop.of_tea() == [1, 1, 1]


def test_an_export_is_no_older_than_its_newest_row(shop):
    shop.table["static"] = []
    shop.dated(at(-30), ("tea", 1, at(-40)), ("jam", 1, at(1, 11)))
    shop.trade(1, 2).build()
    assert shop.of_tea() == [None, 1]


@pytest.mark.slow
def test_a_late_click_and_a_new_key_leave_a_published_days_values(shop):
    shop.dated(at(2), ("tea", 1, at(-9)), ("jam", 1, at(-9)))
    shop.trade(1).build()
    shop.dated(at(3), ("tea", 2, at(2, 11)), ("jam", 1, at(-9)))
    shop.table["static"] = ["brand"]
    assert shop.build().built == {}
    shop.click_jam(1)
    assert march(1) in shop.trade(2, 3).build().published
    assert shop.of_tea() == [1, 1, 2]
    shop.build(rebuild=True)
    assert (shop.of_tea(), shop.of_tea("brand")) == ([None, 1, 2], ["b"] * 3)


def test_a_day_with_a_copy_of_unknown_date_keeps_it_until_it_is_rebuilt(shop):
    """Release 0.1.0 recorded only the files of the copy, and kept no list of exports."""
    shop.export(at(1), "tea,1,b")
    shop.trade(1).build()
    Path(shop.config.output, "tables.json").unlink()
    lake = Lake(shop.config.output)
    record = Records.load(lake).committed[march(1)].model_dump(mode="json")
    record["snapshots"] = [
        {"source": "stock", "features": one["features"], "files": one["exports"][0]["files"]}
        for one in record["snapshots"]
    ]
    lake.write_json(f"records/{march(1)}.json", record)
    shop.export(at(9), "tea,2,c")
    assert shop.build().built == {}
    shop.click_jam(1)
    assert (shop.build().published, shop.of_tea()) == ([march(1)], [1])
    shop.table["static"] = ["brand"]
    shop.build(rebuild=True)
    assert (shop.of_tea(), shop.of_tea("brand")) == ([None], ["b"])


def test_a_history_keeps_the_versions_that_it_drops(shop):
    shop.dated(at(9), ("tea", 1, at(1)), ("tea", 2, at(2)))
    shop.trade(1, 2).build()
    shop.dated(at(10), ("tea", 2, at(2)), ("tea", 3, at(3)))
    shop.trade(3).build()
    assert (shop.of_tea(), shop.ages()) == ([1, 2, 3], [0, 0, 1])


def test_undated_rows_stay_out_of_the_past_when_their_table_becomes_a_history(shop):
    shop.table["static"] = []
    shop.export(at(9), "tea,9,b")
    shop.trade(1).build()
    shop.dated(at(10), ("tea", 2, at(2)), ("tea", 3, at(3)))
    shop.trade(2, 3).build()
    assert shop.of_tea() == [None, 2, 3]


def test_age_counts_only_the_versions_that_a_day_could_see(shop):
    never, always = (at(1).replace(year=year) for year in (9999, 1900))
    versions = [("jam", 1, always), ("tea", 1, at(3)), ("tea", 2, at(5, 12)), ("tea", 3, never)]
    shop.dated(at(9), *versions)
    shop.trade(1, 2, 3, 4).build()
    assert (shop.of_tea(), shop.ages()) == ([None, None, 1, 1], [None, 0, 1, 2])


def test_one_repeated_id_makes_no_history(shop):
    others = [(f"sku{n}", 1, at(-9)) for n in range(200)]
    shop.dated(at(9), ("tea", 1, at(1, 11)), ("sku0", 2, at(-8)), *others)
    with pytest.raises(ConfigError, match=r"stock\.static: .*: brand, stock\. .*available_time"):
        shop.trade(1).build()


def test_a_day_keeps_the_daily_files_that_have_expired(shop):
    shop.table["path"] = "stock-{day}.csv"
    shop.export(at(1), "tea,1,b", name=f"stock-{march(0)}.csv")
    shop.trade(1).build()
    (shop.folder / f"stock-{march(0)}.csv").unlink()
    shop.export(at(2), "tea,2,b", name=f"stock-{march(1)}.csv")
    shop.trade(2, 3).build()
    assert (shop.of_tea(), shop.ages()[1:]) == ([1, 2, 2], [1, 2])


def test_static_features_reach_back_from_a_much_later_daily_file(shop):
    shop.table |= {"path": "stock-{day}.csv", "static": ["brand"]}
    shop.export(at(21), "tea,1,b", name=f"stock-{march(20)}.csv")
    shop.trade(1).build([march(1)])
    assert (shop.of_tea(), shop.of_tea("brand")) == ([None], ["b"])


def test_a_feature_of_a_new_meaning_loses_its_kept_versions_alone(shop):
    shop.table["static"] = []
    shop.export(at(1), "tea,1,b")
    shop.trade(1).build()
    shop.export(at(2), "tea,2,c")
    shop.trade(2).build()
    shop.settings["features"]["item"]["stock"] = "categorical"
    shop.build(rebuild=True)
    assert (shop.of_tea(), shop.of_tea("brand")) == ([None, "2"], ["b", "c"])


def test_forget_reaches_versions_that_the_table_no_longer_has(shop):
    shop.table |= {"role": "users", "columns": {"user_id": "uid"}, "static": []}
    shop.settings["features"] = {"user": {"tags": "ids"}}
    shop.table["split"] = {"tags": " "}
    for day, line in enumerate(["ann,a b", "ann,a c", "cy,a"], 1):
        shop.export(at(day), line, "bo,x y", head="uid,tags")
        shop.trade(day).build()
    forget(shop.config, ["ann"])
    clean(shop.config, 0)
    kept = pl.read_parquet(f"{shop.config.output}/snapshots")["user_id"]
    assert set(kept) == {"bo", "cy"}


def test_live_requests_take_the_newest_export_and_replays_their_days(shop):
    shop.table["static"] = ["brand"]
    shop.export(at(2), "tea,1,b")
    shop.trade(1, 2).build()
    shop.export(at(3), "tea,2,b")
    shop.build()
    view = LakeView(shop.config.output, shop.config)

    def served(day):
        time = int(at(day, 10).timestamp() * 1000)
        (table,) = view.tables(time)
        joined = table.join({"item_id": pl.Series(["tea"])}, pl.Series([time]).to_numpy())
        return joined["feature_stock"][0], joined["feature_brand"][0]

    assert shop.of_tea() == [None, 1]
    assert [served(day) for day in (1, 2, 3)] == [(None, "b"), (1, "b"), (2, "b")]


def test_check_asks_for_the_key_and_then_shows_what_is_left(shop):
    shop.export(at(9), "tea,1,b")
    with pytest.raises(ConfigError, match=r"sources\.stock\.static: .*brand, stock"):
        check(shop.trade(1).config)
    shop.table["static"] = ["brand"]
    assert check(shop.config).empty_features == ("stock",)


@pytest.mark.spark
def test_spark_asks_for_the_key_and_keeps_versions(spark, shop):
    shop.export(at(2), "tea,1,b")
    with pytest.raises(ConfigError, match=r"sources\.stock\.static"):
        shop.trade(1).build(engine="spark", buckets=1)
    shop.table["static"] = ["brand"]
    shop.build()
    shop.export(at(3), "tea,2,b")
    shop.trade(2, 3).build(engine="spark", buckets=1)
    assert (shop.of_tea(), shop.of_tea("brand")) == ([None, 1, 2], ["b"] * 3)


@pytest.mark.spark
def test_a_dataframe_with_no_history_gives_only_static_features(spark, shop):
    from ctxunits.jobs.engines.dataframes import context_units

    shop.table["static"] = ["brand"]
    shop.trade(1).export(at(1), "tea,1,b")
    paths = {"shown": "shown", "clicks": "clicks", "stock": "stock.csv"}
    raw = {name: spark.read.csv(str(shop.folder / p), header=True) for name, p in paths.items()}
    tea = context_units(raw, shop.config, buckets=1).first()["items"][0]
    assert (tea["feature_stock"], tea["feature_brand"]) == (None, "b")


def test_check_dates_a_daily_dump_as_build_does(shop):
    shop.table["path"] = "stock-{day}.csv"
    shop.dated(at(2), ("tea", 1, at(-9)))
    (shop.folder / "stock.csv").rename(shop.folder / f"stock-{march(1)}.csv")
    shop.trade(1).build()
    assert (check(shop.config).empty_features, shop.of_tea()) == (("stock", "brand"), [None])


def test_a_table_of_static_features_has_no_age(shop):
    shop.table["static"] = ["brand", "stock"]
    shop.export(at(-99), "tea,1,b")
    shop.trade(1).build()
    assert shop.ages() == [None]


@pytest.mark.parametrize(
    ("source", "message"), [("stock", "colour is no feature"), ("shown", "cannot have it")]
)
def test_static_names_features_of_a_table(shop, source, message):
    shop.settings["sources"][source]["static"] = ["colour"]
    with pytest.raises(ConfigError, match=message):
        shop.build()


def test_init_lists_as_static_only_what_is_named_so(shop):
    shop.trade(1).export(at(9), "tea,1,b", "jam,2,c")
    config = load_config(init([shop.folder], out=shop.folder / "drafted.yaml"))
    assert config.sources["stock"].static == ("brand",)


@pytest.mark.parametrize("nightly", [False, True])
def test_an_id_that_may_have_been_deleted_asks_for_the_key(shop, nightly):
    if nightly:
        shop.dated(at(0), ("rye", 1, at(-9)))
        shop.trade(0).build()
    shop.dated(at(2), ("jam", 1, at(-9)))
    with pytest.raises(ConfigError, match=r"stock\.static: .*: brand, stock\."):
        shop.trade(1).build()
    shop.table["static"] = []
    shop.build()
    assert shop.units()["items"].explode().struct["feature_stock"].count() == 0


def test_an_id_that_an_older_export_lacks_needs_no_key(shop):
    shop.dated(at(1), ("jam", 1, at(-9)))
    shop.trade(1).build()
    assert shop.of_tea() == [None]


@pytest.mark.parametrize("static", [None, [], ["brand"]])
def test_a_seeming_history_that_has_lost_its_earlier_versions_is_refused(shop, static):
    skus = ["tea", *(f"sku{n}" for n in range(11))]
    shown = {"req": "ed1", "uid": "ed", "ts": at(1, 10), "pos": 1, "price": 3, "shelf": "top"}
    order = ("req", "uid", "sku", "ts", "pos", "price", "shelf")
    rows = [{name: (shown | {"sku": sku})[name] for name in order} for sku in skus]
    shop.trade(1).write("shown", 1, rows, append=True)
    shop.table["static"] = static
    updated, old = ([(sku, n, at(day, 11)) for sku in skus] for n, day in ((2, 1), (1, -9)))
    shop.dated(at(2), *updated, *old[:2])
    for job in (check, lambda _: shop.build(buckets=1)):
        with pytest.raises(ConfigError, match=r"stock\.columns: .*stock\. .*available_time"):
            job(shop.config)
    shop.dated(at(2), *updated, *old[:-1])
    shop.build()
    assert shop.of_tea() == [1]


def lose_first_copy(shop):
    record = Records.load(Lake(shop.config.output)).committed[march(1)]
    (path := Path(shop.config.output, record.snapshots[0].paths[0])).unlink()
    return path.name


@pytest.mark.slow
def test_a_lost_copy_of_an_earlier_export_is_named_until_it_is_given_up(shop):
    shop.table["static"] = []
    shop.export(at(1), "tea,1,b")
    shop.trade(1).build()
    shop.export(at(2), "tea,2,b")
    shop.build()
    name = lose_first_copy(shop)
    for rebuild in (False, True):
        with pytest.raises(UnusableFile, match=f"{name}: missing.*--allow-loss"):
            shop.trade(2).build(rebuild=rebuild)
        assert shop.of_tea() == [1, 2]
    shop.build([march(1)], allow_loss=True, refresh=True)
    assert (shop.of_tea(), shop.build().built) == ([None, 2], {})


def test_a_frozen_day_keeps_its_values_when_its_copy_is_lost(shop):
    shop.table["static"], shop.settings["lake"] = [], {"freeze_after": "1d"}
    shop.export(at(1), "tea,1,b")
    shop.trade(1).build()
    shop.trade(2, 3)
    name = lose_first_copy(shop)
    shop.export(at(2), "tea,2,b")
    assert list(shop.build().built) == [march(2), march(3)]
    assert (shop.of_tea(), name in verify(shop.config)[0]) == ([1, 2, 2], True)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["stock.csv", "stock-{day}.csv"])
def test_a_lost_copy_of_a_file_that_is_still_there_is_made_again(shop, path):
    shop.table |= {"path": path, "static": []}
    shop.export(at(1), "tea,1,b", name=path.format(day=march(0)))
    shop.trade(1).build()
    lose_first_copy(shop)
    shop.trade(2).build()
    assert (shop.of_tea(), verify(shop.config)) == ([1, 1], [])


def test_a_log_of_changes_outlives_its_files(shop):
    shop.table["path"] = "stock-{day}.csv"
    for day, sku in enumerate(["tea", "jam"], 1):
        shop.dated(at(day + 1), (sku, 5, at(day, 1)))
        (shop.folder / f"stock-{march(day - 1)}.csv").unlink(missing_ok=True)
        (shop.folder / "stock.csv").rename(shop.folder / f"stock-{march(day)}.csv")
        shop.trade(day).build()
    assert shop.of_tea() == [5, 5]


@pytest.mark.slow
def test_daily_dumps_keep_only_their_changes_also_when_one_is_mended(shop):
    shop.table["path"] = "stock-{day}.csv"
    for day, stock in enumerate([1, 1, 2, 1]):
        shop.export(at(day + 1), f"tea,{stock},b", "jam,1,b", name=f"stock-{march(day)}.csv")
    shop.trade(1, 2, 3, 4).build()
    (taken,) = Records.load(Lake(shop.config.output)).committed[march(4)].snapshots
    rows = [len(pl.read_parquet(f"{shop.config.output}/{path}")) for path in taken.paths]
    assert (shop.of_tea(), rows, shop.ages()) == ([1, 1, 2, 1], [2, 1, 1], [0, 0, 0, 1])
    shop.export(at(9), "tea,7,b", "jam,1,b", name=f"stock-{march(0)}.csv")
    shop.build()
    assert shop.of_tea() == [7, 1, 2, 1]


def test_an_unreadable_daily_file_stops_the_days_from_it_on(shop):
    shop.table["path"] = "stock-{day}.csv"
    for day in (0, 3):
        shop.export(at(day + 1), "tea,1,b", name=f"stock-{march(day)}.csv")
    (shop.folder / f"stock-{march(2)}.csv").write_bytes(b"sku,stock,brand\n\xff\xfe,1,b\n")
    with pytest.raises(UnusableFile, match=f"stock-{march(2)}.csv") as stopped:
        shop.trade(1, 2, 3, 4, 5).build()
    assert (list(stopped.value.result.stopped), shop.of_tea()) == (days(2, 5), [1])


def test_a_stale_table_ages_though_it_is_copied_each_night(shop):
    shop.table["static"] = []
    for day in (1, 2, 3):
        shop.dated(at(day), ("tea", 1, at(-9)))
        shop.trade(day).build()
    assert shop.ages() == [1, 2, 3]
