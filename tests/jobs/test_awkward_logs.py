"""Logs of kinds that pipelines often get wrong, from the files to the published examples."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from ctxunits.pipelines.shards.snapshot import Snapshot
from tests.jobs.shop import Shop, at, march

ROW = {"req": "r", "uid": "ann", "sku": "tea", "ts": at(1), "pos": 1, "price": 1, "shelf": "top"}


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


def test_a_user_has_the_latest_version_that_was_available(shop):
    versions = {"old": (1, 1), "current": (8, 11), "delayed": (9, 15), "future": (13, 13)}
    rows = [("ann", tier, at(1, made), at(1, ready)) for tier, (made, ready) in versions.items()]
    table = pl.DataFrame(rows, ["uid", "tier", "ts", "ready"], orient="row")
    table.write_parquet(shop.folder / "people.parquet")
    columns = {"user_id": "uid", "time": "ts", "available_time": "ready"}
    shop.settings["sources"]["people"] = {"role": "users", "path": "people.parquet"}
    shop.settings["sources"]["people"]["columns"] = columns
    shop.settings["features"]["user"] = {"tier": "categorical"}
    shop.write("shown", 1, [ROW | {"req": hour, "ts": at(1, hour)} for hour in (0, 12, 16)])
    shop.build()
    units = pl.read_delta(f"{shop.config.output}/units").sort("time")
    assert units["feature_tier"].to_list() == [None, "current", "future"]


def test_alternating_domains_make_one_timeline_whatever_the_order_of_rows(shop):
    sources = shop.settings["sources"]
    sources["feed"] = sources["shown"] | {"path": "feed/{day}.csv", "domain": "feed"}
    built = []
    for seed in (0, 1):
        minutes = np.random.default_rng(seed).permutation(8).tolist()
        for parity, source in enumerate(("shown", "feed")):
            own = (minute for minute in minutes if minute % 2 == parity)
            shop.write(source, 1, [ROW | {"req": minute, "ts": at(1, 0, minute)} for minute in own])
        built.append(shop.afresh())
    last = max(built[0], key=lambda example: example["time"])
    assert [unit["domain"] for unit in last["history"]] == (4 * ["search", "feed"])[:7]
    assert built[0] == built[1]


def test_the_length_of_a_list_does_not_tell_where_the_user_stopped(shop):
    """Each user scrolls through pages of two, until a click or the fourth page."""
    shown, clicks = [], []
    for user, stop in enumerate((0, 1, 2, None)):
        for place in range(8 if stop is None else 2 * stop + 2):
            row = ROW | {"uid": user, "sku": place, "ts": at(1, 0, place // 2), "pos": place + 1}
            shown.append(row)
        clicks += [] if stop is None else [{key: row[key] for key in ("req", "uid", "sku", "ts")}]
    shop.write("shown", 1, shown)
    shop.write("clicks", 1, clicks)
    shop.build()
    shapes = {
        (
            len(example["target"]),
            len(example["history"]),
            any(i["labels"] for i in example["target"]),
        )
        for example in shop.examples()
    }
    assert shapes == {(2, 0, True), (2, 0, False)}


@pytest.mark.parametrize(("day", "hours"), [(date(2026, 3, 29), 23), (date(2026, 10, 25), 25)])
def test_a_day_on_which_the_clocks_change_is_built_whole_and_once(shop, day, hours):
    shop.settings["timezone"] = "Europe/Berlin"
    start = datetime.combine(day - timedelta(1), datetime.min.time(), UTC)
    for offset in range(3):  # The files are cut at midnight in UTC.
        times = (start + timedelta(offset, hours=hour) for hour in range(24))
        number = (day - march(1)).days + offset
        shop.write("shown", number, [ROW | {"req": time.timestamp(), "ts": time} for time in times])
    shop.build([day], as_of=start + timedelta(9))
    assert len({example["time"] for example in shop.examples()}) == len(shop.examples()) == hours


def test_a_very_heavy_user_is_stored_once_and_named_in_the_report(shop):
    flood = [ROW | {"req": n, "uid": "crawler-7", "ts": at(1, second=10 * n)} for n in range(4000)]
    shop.trade(1).write("shown", 1, flood, append=True)
    shop.build(override="it is a known crawler")
    snapshot = Snapshot.open(shop.config.output)
    assert sum(len(snapshot.timelines(block).units) for block in snapshot.blocks()) == 4004
    assert max(snapshot.index(block).history_units.max() for block in snapshot.blocks()) == 256
    assert "crawler-7" in (shop.folder / "lake" / "reports" / "2026-03-01.html").read_text()
