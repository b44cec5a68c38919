"""A published day never shrinks or vanishes unasked, and a change can start on a date."""

import os
import shutil
from datetime import datetime

import polars as pl
import pytest
from deltalake import write_deltalake

from ctxunits.jobs.build import StoppedDays
from ctxunits.jobs.clean import clean
from ctxunits.jobs.status import status
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import Records, read_rejected
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import ConfigError, InputError, QualityError
from tests.jobs.shop import at, days, march, run
from tests.jobs.test_build import PRICE_LIMIT, overprice, states

ROW = {"req": "x", "uid": "ed", "sku": "tea", "ts": None, "pos": 1, "price": 3, "shelf": "top"}


def expire(shop, *numbers):
    for path in (p for day in numbers for p in shop.folder.glob(f"*/{march(day)}.csv")):
        path.unlink()


def cut(shop, source, day, rows):
    path = shop.folder / source / f"{march(day)}.csv"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[: 1 + rows]))


def records(shop):
    return {path: path.read_bytes() for path in shop.folder.glob("lake/records/*")}


@pytest.mark.slow
def test_logs_that_are_kept_for_three_days_fail_no_night_and_lose_nothing(shop):
    for day in range(1, 8):
        shop.trade(day).write(
            "shown", day, [ROW | {"ts": at(day - 1, 23)}] * (day > 1) or [ROW | {"ts": at(1)}], True
        )
        expire(shop, day - 3)
        assert set(shop.build([march(day)]).built) <= set(days(day - 2, day))
    assert [day.requests for day in status(shop.config)] == [6, 5, 5, 5, 5, 5, 4]
    assert states(shop) == 4 * ["frozen"] + 3 * ["published"]


@pytest.mark.slow
def test_one_log_that_loses_its_oldest_rows_keeps_their_days(shop):
    shop.settings["sources"]["shown"]["path"] = "shown.csv"
    rows = [ROW | {"req": f"r{n}", "ts": at(1, n).isoformat()} for n in range(24 * 5)]
    pl.DataFrame(rows).write_csv(shop.folder / "shown.csv")
    shop.build()
    examples = shop.examples()
    pl.DataFrame(rows[25:]).write_csv(shop.folder / "shown.csv")
    assert (shop.build().published, shop.examples()) == ([], examples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "loss"), [("shown", "1 of its 4 requests"), ("clicks", "2 of its 4 click")]
)
def test_a_file_that_is_cut_short_stops_its_day_until_the_loss_is_allowed(shop, source, loss):
    shop.trade(1, 2).build()
    examples = shop.examples()
    cut(shop, source, 1, 2)
    for options in ({}, {"days": [march(1)], "override": "no gate objects"}, {"rebuild": True}):
        with pytest.raises(StoppedDays, match=f"2026-03-01 was stopped: it would keep {loss}"):
            shop.build(**options)
        assert shop.examples() == examples
    assert loss in shop.build(allow_loss=True).warnings[march(1)][0]
    assert shop.examples() == shop.afresh()


def test_labels_that_move_to_a_showing_that_came_late_are_no_loss(shop):
    shop.settings["actions"]["click"]["window"] = "2d"
    del shop.settings["sources"]["clicks"]["columns"]["request_id"]
    shop.trade(1, 2)
    (shop.folder / "shown" / "2026-03-02.csv").unlink()
    shop.write("clicks", 1, [{"uid": "ann", "sku": "jam", "ts": at(1, 11)}])
    shop.build([march(1)])
    shop.trade(2).write("clicks", 2, [{"req": "", "uid": "ed", "sku": "x", "ts": at(2)}], True)
    assert "keeps 1 of its 5 click labels" in shop.build().warnings[march(1)][0]
    assert shop.examples() == shop.afresh()


def test_allowing_a_loss_gives_up_no_frozen_day_that_is_not_named(shop):
    shop.trade(1, 2, 3, 4).build()
    expire(shop, 1, 2)
    cut(shop, "shown", 4, 2)
    result = shop.build(allow_loss=True)
    assert (result.published, result.withdrawn, len(shop.units())) == ([march(4)], [], 13)


def test_a_source_that_is_renamed_unfreezes_no_day_whose_logs_are_gone(shop):
    shop.trade(1, 2, 3, 4).build()
    examples = shop.examples()
    expire(shop, 1)
    shop.settings["sources"] = {f"new_{k}": v for k, v in shop.settings["sources"].items()}
    assert (list(shop.build().built), shop.examples()) == (days(2, 4), examples)


@pytest.mark.slow
def test_an_action_that_has_died_stays_masked_once_its_last_rows_expire(shop):
    shop.settings["actions"]["order"] = {}
    clicks = shop.settings["sources"]["clicks"]
    clicks["columns"] |= {"action": clicks.pop("action") and "kind"}
    for day in range(1, 8):
        ids = [ROW | {"req": f"{day}-{n}", "ts": at(day, 9, 10 * n)} for n in range(60)]
        shop.write("shown", day, ids)
        kinds = ("click", "order") if day < 3 else ("click",)
        shop.write("clicks", day, [row | {"kind": kind} for row in ids for kind in kinds])
        expire(shop, day - 3)
        shop.build([march(day)])
    late = [one for one in shop.examples() if one["time"] >= at(3).timestamp() * 1000]
    assert (len(late), all("order" in one["target"][0]["masked"] for one in late)) == (300, True)


@pytest.mark.slow
def test_logs_that_were_moved_or_merged_are_not_gone(shop):
    shop.trade(1, 2, 3, 4).build()
    shutil.move(shop.folder / "shown", shop.folder / "moved")
    shop.settings["sources"]["shown"]["path"] = "moved"
    shop.click_jam(1)
    assert shop.build().published == days(1, 4)
    assert shop.examples() == shop.afresh()


@pytest.mark.slow
def test_a_withdrawn_day_is_told_of_and_keeps_its_shards_for_the_retention_time(shop):
    for day in (1, 2, 3, 4):
        shop.trade(day).build()
    for path in shop.lake_files():
        os.utime(path, (0, 0))
    reading = Snapshot.open(shop.config.output, "2026-03-01")
    expire(shop, 1)
    with pytest.raises(ConfigError, match="logs of 2026-03-01 are gone"):
        shop.build(rebuild=True, override="the gate has no say in this")
    done = run("build", shop.file, "--day", march(1), "--allow-loss", "--refresh")
    assert (done.returncode, "withdrawn: 2026-03-01\n" in done.stdout) == (0, True)
    clean(shop.config)
    assert [len(reading.gatherer(block)) for block in reading.blocks()] == [4]
    assert shop.examples() == shop.afresh()


@pytest.mark.slow
def test_a_new_window_starts_on_a_date_and_earlier_days_keep_theirs(shop):
    shop.trade(1, 2, 3, 4, 5).build()
    expire(shop, 1, 2)
    shop.settings["actions"]["click"]["window"] = "30s"
    with pytest.raises(ConfigError, match="--rebuild --from DAY"):
        shop.build()
    done = run("build", shop.file, "--rebuild", "--from", march(3))
    assert (done.returncode, done.stdout.splitlines()[0]) == (
        0,
        "published: 2026-03-03 to 2026-03-05",
    )
    assert shop.trade(6).build().published == [march(6)]
    clicked = [
        any(item["feedback"] for item in unit["items"])
        for unit in shop.examples(march(6))[0]["history"]
    ]
    assert clicked == [True, True, False, False, False]
    assert status(shop.config)[0].why == "kept as it is, though actions.click changed"


def test_a_change_that_needs_every_day_is_all_or_nothing(shop):
    overprice(shop.trade(1, 2), 1)
    shop.settings["features"]["item"]["shelf"] = "categorical"
    shop.build()
    before = records(shop)
    shop.settings["features"]["item"]["shelf"] = "ids"
    shop.settings["quality"] = {"expectations": [PRICE_LIMIT]}
    with pytest.raises(QualityError, match="nothing was changed"):
        shop.build(rebuild=True)
    assert records(shop) == before
    with pytest.raises(StoppedDays) as stopped:
        shop.build(rebuild=True, allow_loss=True)
    assert (stopped.value.result.withdrawn, list(shop.sets())) == ([march(1)], [march(2)])


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["no_such_column", "NULLIF(sku, sku)"])
def test_a_build_that_fails_vouches_for_no_mapping(shop, wrong):
    shop.settings["lake"] = {"freeze_after": "1d"}
    shop.trade(1, 2, 3, 4).build()
    before, columns = records(shop), shop.settings["sources"]["shown"]["columns"]
    columns["item_id"] = wrong
    with pytest.raises((InputError, StoppedDays)):
        shop.build(same_meaning=True)
    assert records(shop) == before
    columns["item_id"] = "sku"
    assert shop.build().unchanged == days(1, 4)


def test_stray_times_are_set_aside_on_their_files_day(shop):
    strays = [ROW | {"ts": time} for time in (datetime(1970, 1, 1, 0, 3), at(200))]
    shop.trade(1, 2).write("shown", 2, strays, append=True)
    assert shop.build().rejected == {"stray time": 2}
    assert states(shop) == 2 * ["published"]
    lake = Lake(shop.config.output)
    rejected = read_rejected(lake, Records.load(lake).latest[march(2)])
    assert min(rejected["detail"].to_pylist()) == "1970-01-01 00:03:00 UTC"


def test_a_file_of_one_far_row_freezes_nothing(shop):
    shop.trade(1, 2, 3).write("shown", 90, [ROW | {"ts": at(90)}])
    shop.build()
    shop.click_jam(1)
    assert march(1) in shop.build().published


@pytest.mark.slow
def test_an_overridden_day_reaches_the_frozen_days_after_it(shop):
    shop.settings |= {"quality": {"expectations": [PRICE_LIMIT]}, "lake": {"freeze_after": "1d"}}
    overprice(shop.trade(*range(1, 7)), 2)
    with pytest.raises(StoppedDays):
        shop.build()
    shop.build([march(2)], override="gold is dear")
    assert shop.trade(7).build([march(7)]).published == days(3, 7)
    assert shop.examples() == shop.afresh(override="gold is dear")


def test_a_file_that_changes_under_its_old_time_is_seen(shop):
    shop.trade(1).build()
    path = shop.folder / "clicks" / "2026-03-01.csv"
    was = path.stat()
    shop.click_jam(1)
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert shop.build().published == [march(1)]


def test_a_delta_table_that_is_made_anew_is_seen(shop):
    shop.settings["sources"]["shown"]["path"] = "table"
    for user in ("ann", "bob"):
        shutil.rmtree(shop.folder / "table", ignore_errors=True)
        write_deltalake(
            shop.folder / "table", pl.DataFrame([ROW | {"uid": user, "ts": at(1)}]).to_arrow()
        )
        shop.build()
        assert [example["user_id"] for example in shop.examples()] == [user]
