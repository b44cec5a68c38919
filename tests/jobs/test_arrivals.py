"""Markers, numbers of files, and a source's first and last day."""

import re
import shutil
from functools import partial

import polars as pl
import pytest

from ctxunits.jobs import schedule
from ctxunits.jobs.build import build
from ctxunits.jobs.check import check
from ctxunits.jobs.status import status
from ctxunits.pipelines.planning import fingerprints
from ctxunits.pipelines.sources import Arrivals, arrivals, missing_sources
from ctxunits.schemas.errors import ConfigError, InputError
from tests.jobs.shop import USERS, Shop, at, days, march
from tests.pipelines.sources.reading import config_of


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("path", "marker", "logs", "last"),
    [
        ("{day:%Y/%m/%d}", "_SUCCESS", ["2026/03/02/a.csv"], "2026/03/02/_SUCCESS"),
        ("{day}/*/*.csv", "DONE", ["2026-03-02/1/a.csv"], "2026-03-02/DONE"),
        ("{day}", "manifest.json", ["2026-03-02/a.csv"], "2026-03-02/manifest.json"),
        ("{day}", "23/_SUCCESS", ["2026-03-02/22/a.csv"], "2026-03-02/23/_SUCCESS"),
        ("{day}.csv", ".{day:%Y%m%d}", ["2026-03-02.csv"], ".20260302"),
        ("{day}.csv", "_SUCCESS", ["2026-03-02.csv/a.csv"], "2026-03-02.csv/_SUCCESS"),
        ("l/{day}", "../../done/{day}", ["l/2026-03-02/a.csv"], "done/2026-03-02"),
        ("*/{day}", "_SUCCESS", ["eu/2026-03-02/a.csv"], "eu/2026-03-02/_SUCCESS"),
        ("l", "_SUCCESS", ["l/a.csv"], "l/_SUCCESS"),
        ("l/*.csv", "_SUCCESS", ["l/a.csv"], "l/_SUCCESS"),
        ("a.csv", "a.done", ["a.csv"], "a.done"),
    ],
)
def test_a_day_waits_for_its_marker(tmp_path, path, marker, logs, last):
    touch(tmp_path, *logs, "us/2026-03-02/_SUCCESS")
    config = config_of(tmp_path / path, marker=marker)
    assert missing_sources(config, march(2)) == [str(tmp_path / last)]
    assert Arrivals(config, "log").files == []
    touch(tmp_path, last)
    assert missing_sources(config, march(2)) == []
    assert [file.path for file in Arrivals(config, "log").files] == [str(tmp_path / logs[0])]


def test_a_marked_day_may_have_no_file(tmp_path):
    touch(tmp_path, "2026-03-02/_SUCCESS")
    config = config_of(tmp_path / "{day}", marker="_SUCCESS")
    assert [len(missing_sources(config, day)) for day in days(2, 3)] == [0, 1]


def test_a_log_may_be_the_marker_and_is_still_read(tmp_path):
    touch(tmp_path, "2026-03-02/22.csv", "2026-03-02/23.csv")
    assert len(Arrivals(config_of(tmp_path / "{day}", marker="23.csv"), "log").files) == 2


def test_a_day_waits_for_its_number_of_files(tmp_path):
    touch(tmp_path, "2026-03-02/1.csv", "2026-03-02/2.csv.tmp", "2026-03-03/1.csv")
    config = config_of(tmp_path / "{day}", min_files=2)
    assert missing_sources(config, march(2)) == [f"1 more of the 2 files of {tmp_path}/2026-03-02"]
    touch(tmp_path, "2026-03-02/2.csv")
    assert missing_sources(config, march(2)) == []
    assert {file.day for file in Arrivals(config, "log").files} == {march(2)}


def test_a_writer_that_finishes_during_the_listing_loses_no_file(tmp_path, monkeypatch):
    touch(tmp_path, "2026-03-02/1.csv")
    list_markers = arrivals.list_days

    def finishing(*arguments, **options):
        touch(tmp_path, "2026-03-02/2.csv", "2026-03-02/_SUCCESS")
        return list_markers(*arguments, **options)

    monkeypatch.setattr(arrivals, "list_days", finishing)
    assert len(Arrivals(config_of(tmp_path / "{day}", marker="_SUCCESS"), "log").files) == 2


@pytest.mark.parametrize("keys", [{"min_files": 2}, {"marker": "_SUCCESS"}])
def test_days_before_wait_from_are_taken_as_they_are(tmp_path, keys):
    touch(tmp_path, "2026-03-02/1.csv", "2026-03-03/1.csv")
    config = config_of(tmp_path / "{day}", wait_from=march(3), **keys)
    assert [len(missing_sources(config, day)) for day in days(2, 3)] == [0, 1]
    assert [file.day for file in Arrivals(config, "log").files] == [march(2)]
    plain = config_of(tmp_path / "{day}")
    assert fingerprints.settings(config) == fingerprints.settings(plain)
    assert fingerprints.meaning(config) == fingerprints.meaning(plain)


def test_a_marker_that_all_days_share_holds_before_wait_from_too(tmp_path):
    touch(tmp_path, "a.csv")
    config = config_of(tmp_path, marker="_SUCCESS", wait_from=march(3))
    assert missing_sources(config, march(2)) == [str(tmp_path / "_SUCCESS")]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"marker": "_SUCCESS"}, "marker: every day would share"),
        ({"marker": "*/_SUCCESS"}, "marker: name the one file"),
        ({"first_day": 20260302, "last_day": "2026-03-01"}, "last_day: .* is before first_day"),
        ({"wait_from": "2026-03-01"}, "wait_from: there is no marker"),
        ({"last_day": "03/01/2026"}, "last_day: .* is no day"),
    ],
)
def test_keys_that_cannot_work_are_refused(tmp_path, keys, problem):
    touch(tmp_path, "2026-03-02.csv")
    with pytest.raises(ConfigError, match=rf"sources\.log\.{problem}"):
        missing_sources(config_of(tmp_path / "{day}.csv", **keys), march(2))


def test_check_warns_of_a_marker_that_no_day_has(tmp_path):
    shop = Shop(tmp_path).trade(1, 2)
    usual = check(shop.config).warnings
    shop.settings["sources"]["clicks"]["marker"] = "_{day}"
    warning, *others = check(shop.config).warnings
    assert f"no day of clicks is complete: waiting for {tmp_path}/clicks/_2026-03-01;" in warning
    assert others == usual
    touch(tmp_path, "clicks/_2026-03-01")
    assert check(shop.config).warnings == usual


@pytest.mark.parametrize(
    ("path", "folder"), [("{day}", "2026-03-01"), ("*/{day}", "eu/2026-03-01"), ("l", "l")]
)
def test_a_misspelt_marker_is_shown_beside_what_is_there(tmp_path, path, folder):
    touch(tmp_path / folder, "_SUCCESS", *(f"{part}.csv" for part in "abcd"))
    touch(tmp_path / folder.replace("03-01", "03-02"), "a.csv")
    why = Arrivals(config_of(tmp_path / path, marker="DONE"), "log").why_never_complete()
    assert f"/DONE; {tmp_path / folder} holds _SUCCESS, a.csv, b.csv and 2 more." in why


@pytest.mark.parametrize("source", ["shown", "clicks"])
@pytest.mark.parametrize("is_new", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_misspelt_marker_fails_a_build_and_status_warns(tmp_path, caplog, source, is_new):
    shop = Shop(tmp_path).trade(1, 2)
    if not is_new:
        shop.build()
    touch(tmp_path, *(f"{source}/_{day}.done" for day in days(1, 2)))
    shop.settings["sources"][source]["marker"] = "_{day}.dnoe"
    cause = r"waiting for \S+/_2026-03-01\.dnoe; \S+ holds _2026-03-01\.done"
    for dry_run in (False, True):
        with pytest.raises(InputError, match=cause):
            shop.build(dry_run=dry_run)
    assert len(status(shop.config)) == 2
    assert re.search(cause, caplog.text)


def test_a_number_of_files_is_refused_for_a_table(tmp_path):
    pl.DataFrame({"sku": ["a"]}).write_delta(tmp_path / "table")
    assert missing_sources(config_of(tmp_path / "table", min_files=1), march(2)) == []
    with pytest.raises(ConfigError, match=r"sources\.log\.min_files: \S+/table is a Delta table"):
        missing_sources(config_of(tmp_path / "table", min_files=2), march(2))


def test_check_passes_over_a_day_that_is_being_written(tmp_path):
    shop = Shop(tmp_path).trade(1, 2, 3, 4, 5)
    shop.settings["sources"]["shown"]["marker"] = "_{day}"
    touch(tmp_path, *(f"shown/_{day}" for day in days(1, 4)))
    (tmp_path / "shown/2026-03-05.csv").write_text('req,uid,sku,ts\n"half')
    assert check(shop.config).days == days(2, 4)
    (tmp_path / "shown/_2026-03-03").unlink()
    assert check(shop.config).sources["shown"].files == 3


@pytest.mark.parametrize("job", [build, partial(build, dry_run=True), status])
@pytest.mark.parametrize("keys", [{}, {"marker": "_{day}"}])
def test_a_path_that_matches_nothing_is_not_taken_for_late_logs(tmp_path, keys, job):
    shop = Shop(tmp_path)
    shop.settings["sources"]["shown"] |= {"path": "shwon/{day}.csv", **keys}
    with pytest.raises(InputError, match=r"sources\.shown\.path: no file matches \S+/shwon/"):
        job(shop.config)


def masked(shop, day):
    items = (item for example in shop.examples(march(day)) for item in example["target"])
    return sum(bool(item["masked"]) for item in items)


def states(shop):
    return {one.day.day: one.state for one in status(shop.config)}


def late_shop(folder, *numbers):
    """Each day also has a list at 23:50, whose window reaches into the next."""
    shop = Shop(folder).trade(*numbers)
    for day in numbers:
        row = {"req": f"late{day}", "uid": "ann", "sku": "tea", "ts": at(day, 23, 50)}
        shop.write("shown", day, [row | {"pos": 1, "price": 3, "shelf": "top"}], append=True)
    return shop


@pytest.mark.slow
def test_build_waits_and_masks_the_labels_that_reach_into_an_unfinished_day(tmp_path):
    shop = late_shop(tmp_path, 1, 2, 3, 4)
    shop.settings["sources"]["clicks"]["marker"] = "_{day}"
    touch(tmp_path, "clicks/_2026-03-01", "clicks/_2026-03-03")
    (tmp_path / "clicks/2026-03-04.csv").write_text('req,uid,sku,ts\n"half')
    result = shop.build()
    assert (result.published, list(result.waiting)) == ([march(1), march(3)], [march(2), march(4)])
    assert (masked(shop, 1), masked(shop, 3)) == (1, 1)
    assert states(shop) == {1: "immature", 2: "missing", 3: "immature", 4: "missing"}
    assert status(shop.config)[1].why == f"waiting for {tmp_path}/clicks/_2026-03-02"
    with pytest.raises(InputError, match=r"waiting for \S+/_2026-03-02"):
        shop.build([march(2)], override="no override skips a marker")

    touch(tmp_path, "clicks/_2026-03-02")
    assert shop.build().published == days(1, 3)
    assert (masked(shop, 1), masked(shop, 2), masked(shop, 3)) == (0, 0, 1)
    assert shop.examples() == shop.afresh()


@pytest.mark.slow
def test_days_stay_as_published_while_their_logs_are_written_again(tmp_path):
    shop = late_shop(tmp_path, 1, 2, 3, 4)
    late = {"req": "late1", "uid": "ann", "sku": "tea", "ts": at(2, 0, 5)}
    shop.write("clicks", 2, [late], append=True)
    shop.settings["sources"]["clicks"] |= {"path": "clicks/{day}*.csv", "marker": "_{day}"}
    touch(tmp_path, *(f"clicks/_{day}" for day in days(1, 4)))
    shop.build()
    before = shop.sets()
    (tmp_path / "clicks/_2026-03-02").unlink()
    shop.click_jam(2)
    for name in ("2026-03-02.csv", "2026-03-02-anew.csv"):
        (tmp_path / "clicks/2026-03-02.csv").rename(tmp_path / "clicks" / name)
        assert march(2) in shop.build().waiting
        assert (shop.sets(), states(shop)[2]) == (before, "stale")
    touch(tmp_path, "clicks/_2026-03-02")
    assert march(2) in shop.build().published

    for name in ("shown/2026-03-01.csv", "clicks/2026-03-01.csv", "clicks/_2026-03-01"):
        (tmp_path / name).unlink()
    assert not shop.build().waiting
    assert states(shop)[1] == "frozen"


@pytest.mark.slow
def test_one_source_hands_over_to_another(tmp_path):
    shop = late_shop(tmp_path, 1, 2, 3, 4)
    expected = shop.afresh()
    shutil.copytree(tmp_path / "clicks", tmp_path / "new")
    for day in days(3, 4):
        (tmp_path / f"clicks/{day}.csv").unlink()
    sources = shop.settings["sources"]
    sources["new"] = sources["clicks"] | {"path": "new/{day}.csv", "first_day": "2026-03-03"}
    sources["clicks"]["complete"] = False
    assert schedule.waiting_for(shop.config, march(3)) == [f"{tmp_path}/clicks/2026-03-03.csv"]
    meaning = fingerprints.meaning(shop.config)

    sources["clicks"]["last_day"] = "2026-03-02"
    assert fingerprints.meaning(shop.config) == meaning
    assert not any(schedule.waiting_for(shop.config, day) for day in days(1, 4))
    assert not shop.build().rejected
    assert shop.examples() == expected

    shutil.rmtree(tmp_path / "clicks")  # A new lake, once the retired log has expired.
    shop.settings["output"] = "later"
    shop.build([march(4)])
    assert masked(shop, 4) == 0


@pytest.mark.slow
def test_labels_are_masked_where_an_action_has_no_log(tmp_path):
    shop = late_shop(tmp_path, 1, 2, 3)
    shutil.copytree(tmp_path / "clicks", tmp_path / "orders")
    shop.settings["actions"]["order"] = {"window": "30m"}
    orders = {"path": "orders/{day}.csv", "action": "order", "first_day": march(2)}
    sources = shop.settings["sources"]
    sources["orders"] = sources["clicks"] | orders | {"last_day": march(2)}
    shop.build()
    whole = 2 * len(USERS) + 1
    assert [masked(shop, day) for day in (1, 2, 3)] == [whole, 1, whole]
