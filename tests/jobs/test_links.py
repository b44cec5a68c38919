"""One person under several ids, through a lake's life."""

import json
import shutil
import tarfile
from io import BytesIO
from pathlib import Path

import polars as pl
import pytest

from ctxunits.jobs.build import StoppedDays
from ctxunits.jobs.clean import clean
from ctxunits.jobs.compact import compact
from ctxunits.jobs.forget import forget
from ctxunits.jobs.status import status
from ctxunits.jobs.verify import verify
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.links import StoredLinks, write_links
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import ConfigError, InputError
from tests.jobs.market import Market
from tests.jobs.shop import Shop, at, derived_inputs, march

slow = pytest.mark.slow


@pytest.fixture
def market(tmp_path):
    """Ann browses on a laptop for two days, and then logs in and orders. Later Bo takes it over."""
    market = Market(tmp_path)
    market.show(at(1, 8), "old", "laptop").show(at(1, 22), "z", "laptop")
    market.click(at(1, 22, 1), "z", "laptop").show(at(2, 8), "a", "laptop")
    market.show(at(2, 8, 30), "elsewhere", None, "ann")
    market.log_in(at(2, 9), "laptop", "ann").order(at(2, 9, 5), None, "ann")
    market.show(at(2, 10), "after", "laptop")
    market.show(at(3, 10), "bo's", "laptop", "bo").show(at(3, 11), "last", "laptop")
    return market


SEEN = {
    "old": ("laptop", [], []),
    "z": ("laptop", ["click", "order"], ["old"]),
    "a": ("laptop", [], ["old", "z"]),
    "elsewhere": ("ann", [], []),
    "after": ("ann", [], ["elsewhere", "z", "a"]),
    "bo's": ("bo", [], []),
    "last": ("bo", [], ["bo's"]),
}


def texts_in(lake):
    """Every text in the lake's Parquet files, those inside shards too."""
    files = [path.read_bytes() for path in Path(lake).rglob("*.parquet")]
    for path in Path(lake).rglob("*.tar"):
        with tarfile.open(path) as tar:
            files += [tar.extractfile(m).read() for m in tar if m.name.endswith(".parquet")]
    frames = (pl.read_parquet(BytesIO(file)).select(pl.col(pl.String)) for file in files)
    return {text for frame in frames for column in frame for text in column}


@slow
def test_a_login_brings_the_last_day_along_and_counts_nothing_twice(market):
    market.build()
    assert market.seen() == SEEN
    copies = market.units().drop_nulls("adopted_from")
    assert sorted(copies.select("request_id", "user_id", "target").rows()) == [
        ("a", "ann", False),
        ("z", "ann", False),
    ]
    counts = pl.read_parquet(f"{market.config.output}/counts/*/*.parquet")
    assert counts.select(pl.sum("shown", "action_click", "action_order")).row(0) == (14, 1, 1)


@slow
def test_nights_give_what_a_backfill_does(market):
    for day in (1, 2, 3):
        market.build([march(day)], as_of=at(day + 1))
    market.build()
    nightly = derived_inputs(Snapshot.open(market.config.output))
    assert market.seen() == SEEN
    market.settings["output"] = "backfill"
    market.build()
    assert derived_inputs(Snapshot.open(market.config.output)) == nightly


@slow
def test_a_link_outlasts_its_logs_the_look_back_and_its_days_record(market):
    market.settings["history"] = {"lookback": "1d"}
    market.show(at(20, 10), "later", "laptop").build([march(20)])
    assert market.seen() == {"later": ("bo", [], [])}
    for path in market.folder.glob("*/2026-03-0?.csv"):
        path.unlink()
    (market.folder / "lake/records/2026-03-03.json").unlink()
    market.show(at(21, 9), "next", "laptop").build([march(21)])
    assert market.seen()["next"] == ("bo", [], ["later"])


@slow
def test_a_late_link_makes_far_later_days_stale(market):
    market.show(at(20, 10), "later", "laptop").build()
    market.log_in(at(3, 12), "laptop", "cy").build([march(3)])
    assert {day.day: day.state for day in status(market.config)}[march(20)] == "stale"
    market.build()
    assert market.seen()["later"][0] == "cy"
    market.log_in(at(3, 13), "laptop", "di").build()
    assert market.seen()["later"][0] == "di"
    assert not market.build().built


@slow
def test_a_lost_file_of_links_is_made_again(market):
    market.build()
    shutil.rmtree(market.folder / "lake/links/2026-03-03")
    market.show(at(20, 10), "later", "laptop").build()
    assert market.seen()["later"][0] == "bo"


@slow
def test_a_numbered_device_is_not_the_user_of_that_number(tmp_path):
    market = Market(tmp_path).show(at(1, 8), "user's", None, 7).show(at(1, 9), "device's", 7)
    market.order(at(1, 10), 7, 8, item=None).show(at(1, 11), "linked", 7).build()
    assert market.seen() == {
        "user's": ("7", [], []),
        "device's": ("anonymous:7", [], []),
        "linked": ("8", [], ["device's"]),
    }


@slow
@pytest.mark.parametrize(
    ("user", "gone", "left"),
    [
        ("ann", {"ann", "laptop"}, {key: SEEN[key] for key in ("bo's", "last")}),
        ("bo", {"bo"}, {key: seen for key, seen in SEEN.items() if seen[0] != "bo"}),
        (
            "laptop",
            {"laptop"},
            {key: seen for key, seen in SEEN.items() if seen[0] != "laptop"}
            | {"after": ("ann", [], ["elsewhere"])},
        ),
    ],
)
def test_forget_covers_the_linked_ids_and_spares_whoever_shares_the_device(
    market, user, gone, left
):
    market.build()
    assert forget(market.config, user).not_found == []
    assert market.seen() == left
    assert not gone & texts_in(market.config.output)
    market.show(at(20, 10), "later", "laptop").show(at(20, 11), "cy's", None, "cy")
    market.build(rebuild=True, allow_loss=True)
    later = {} if user == "bo" else {"later": ("bo", [], ["bo's", "last"])}
    assert market.seen() == left | later | {"cy's": ("cy", [], [])}
    assert not gone & texts_in(market.config.output)


@slow
@pytest.mark.parametrize("day", [2, 20])
def test_a_build_erases_a_device_whose_login_it_meets_after_forget(tmp_path, day):
    market = Market(tmp_path).show(at(1, 8), "r", "phone").show(at(1, 9), "bo's", "pc")
    market.log_in(at(1, 10), "pc", "bo").build()
    forget(market.config, "ann")
    market.log_in(at(day, 7), "phone", "ann").log_in(at(day, 8), "pc", "ann")
    market.show(at(day, 10), "next", None, "bo").build()
    assert not {"ann", "phone"} & texts_in(market.config.output)
    assert market.seen() == {"bo's": ("pc", [], []), "next": ("bo", [], ["bo's"])}


@slow
def test_a_device_of_which_the_lake_holds_nothing_starts_no_erasure(tmp_path):
    market = Market(tmp_path).show(at(1, 9), "bo's", None, "bo")
    market.build()
    forget(market.config, "ann")
    before = (tmp_path / "lake/forgotten.json").read_text()
    market.show(at(20, 8), "r", "phone").log_in(at(20, 9), "phone", "ann")
    market.show(at(20, 10), "next", None, "bo").build()
    assert not {"ann", "phone"} & texts_in(market.config.output)
    assert (tmp_path / "lake/forgotten.json").read_text() == before


@slow
def test_forget_does_not_report_success_without_a_file_of_links(market):
    market.show(at(1, 9), "cy's", None, "cy").show(at(2, 9), "di's", None, "di").build()
    shutil.rmtree(market.folder / "lake/links/2026-03-02")
    with pytest.raises(InputError, match=r"links/2026-03-02/.*missing; run `ctxunits build`"):
        forget(market.config, "ann")
    market.build()
    assert not {"ann", "laptop"} & texts_in(market.config.output)
    assert market.seen().keys() == {"cy's", "di's", "bo's", "last"}


@slow
def test_links_that_are_lost_for_good_stop_later_days_until_theirs_is_given_up(market):
    market.build()
    (market.folder / "shown/2026-03-03.csv").unlink()
    shutil.rmtree(market.folder / "lake/links/2026-03-03")
    assert ["links/2026-03-03" in line for line in verify(market.config)] == [True]
    market.show(at(20, 10), "later", None, "cy").show(at(20, 11), "whose", "laptop")
    with pytest.raises(ConfigError, match=r"links/2026-03-03/.* --day 2026-03-03 --allow-loss"):
        market.build()
    market.build([march(3)], allow_loss=True)
    assert march(20) in market.build().published


@slow
def test_upkeep_keeps_the_links_that_are_in_use(market):
    market.build()
    market.log_in(at(3, 12), "laptop", "cy").build()
    compact(market.config)
    clean(market.config, retention=0)
    assert len(list(market.folder.glob("lake/links/*/*"))) == 2
    assert verify(market.config) == []


@slow
def test_copies_count_nowhere_once_the_config_maps_no_device(market):
    market.build()
    del market.settings["sources"]["logins"]
    for source in market.settings["sources"].values():
        source["columns"] = {k: v for k, v in source["columns"].items() if k != "anonymous_id"}
    shutil.rmtree(market.folder / "lake/counts/2026-03-02")
    forget(market.config, "nobody")
    counts = pl.read_parquet(f"{market.config.output}/counts/*/*.parquet")
    assert counts["shown"].sum() == 14


def test_stored_links_keep_each_change_of_user_in_any_order_of_files(tmp_path):
    lake, users = Lake(str(tmp_path)), ["ann", "ann", "bo", "ann", "ann", "ann", "bo"]
    files = [
        write_links(lake, march(day), pl.DataFrame({"device": 1, "time": day, "user_id": user}))
        for day, user in enumerate(users, 1)
    ]
    found = StoredLinks(lake, files[::2] + files[1::2]).all()
    assert found.drop("device").rows() == [(1, "ann"), (3, "bo"), (4, "ann"), (7, "bo")]


@slow
def test_a_day_keeps_its_adopted_units_when_the_logs_of_its_eve_are_gone(tmp_path, caplog):
    market = Market(tmp_path).show(at(1, 22), "r", "phone").show(at(2, 9), "s", "phone", "ann")
    market.show(at(2, 10), "t", "phone").build()
    (tmp_path / "shown/2026-03-01.csv").unlink()
    with pytest.raises(StoppedDays):
        market.click(at(2, 10, 1), "t", "phone").build([march(2)])
    assert "it would keep 0 of its 1 adopted units" in caplog.text
    assert market.seen()["t"] == ("ann", [], ["r", "s"])


@slow
def test_logs_with_no_anonymous_id_store_nothing_of_links(tmp_path):
    shop = Shop(tmp_path).trade(1)
    shop.build()
    assert "adopted_from" not in shop.units().columns
    assert "links" not in json.loads((tmp_path / "lake/records/2026-03-01.json").read_text())
    assert not (tmp_path / "lake/links").exists()


@pytest.mark.parametrize(
    ("role", "columns", "message"),
    [
        ("users", ["user_id", "anonymous_id", "time"], "the role links"),
        ("requests", ["request_id", "anonymous_id"], "needs a log that maps `time`"),
        ("links", ["anonymous_id", "time"], "columns.user_id: a source of links needs it"),
    ],
)
def test_a_link_needs_a_user_and_a_time(tmp_path, role, columns, message):
    market = Market(tmp_path)
    source = {"role": role, "path": "more", "columns": dict.fromkeys(columns, "a")}
    market.settings["sources"]["more"] = source
    with pytest.raises(ConfigError, match=message):
        market.config  # noqa: B018
