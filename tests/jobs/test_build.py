"""What a build does and leaves alone, as logs arrive late, labels mature and days are stopped."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest

from ctxunits.jobs.build import StoppedDays, publish
from ctxunits.jobs.status import status
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import ConfigError, CtxunitsError, InputError
from tests.jobs.shop import at, days, march, run

PRICE_LIMIT = {
    "table": "items",
    "type": "expect_column_values_to_be_between",
    "kwargs": {"column": "price", "max_value": 100},
}


def states(shop, as_of=None):
    return [day.state for day in status(shop.config, as_of)]


def overprice(shop, day):
    row = {"req": "x", "uid": "ann", "sku": "gold", "ts": at(day, 12), "pos": 1, "price": 999}
    shop.write("shown", day, [row | {"shelf": "top"}], append=True)


@pytest.mark.slow
def test_with_nothing_changed_nothing_is_written(shop):
    assert set(shop.trade(1, 2).build(dry_run=True).built.values()) == {"not built yet"}
    assert set(shop.build().built.values()) == {"its first build"}
    before = shop.lake_files()
    result = shop.build()
    assert (result.built, result.published, result.unchanged) == ({}, [], days(1, 2))
    assert shop.lake_files() == before


def test_a_day_built_twice_has_no_row_twice(shop):
    shop.trade(1).build()
    examples = shop.examples()
    assert shop.build(rebuild=True, buckets=3).published == days(1, 1)
    assert (len(shop.units()), shop.examples()) == (4, examples)


def test_a_log_that_is_saved_again_is_read_but_not_published_again(shop):
    shop.trade(1, 2).build()
    result = shop.trade(2).build()
    assert (list(result.built), result.published) == ([march(2)], [])


@pytest.mark.slow
def test_late_days_then_all_days(shop):
    shop.trade(1, 2, 3, 4, 5, 6)
    assert shop.build(days(5, 6)).published == days(5, 6)
    assert states(shop) == 4 * ["missing"] + 2 * ["published"]
    result = shop.build(days(1, 6))
    assert (result.built, result.published) == ({}, days(1, 4))
    assert shop.examples() == shop.afresh()


@pytest.mark.slow
def test_a_late_click_rebuilds_its_day_and_the_histories_after_it(shop):
    shop.trade(1, 2, 3, 4, 5).build()
    shop.click_jam(4)
    before = shop.lake_files()
    preview = shop.build(dry_run=True)
    assert list(preview.built) == preview.published == days(3, 5)
    assert "clicks/2026-03-04.csv changed" in preview.built[march(4)]
    assert states(shop) == 2 * ["published"] + 3 * ["stale"]
    assert shop.lake_files() == before
    assert shop.build().published == days(4, 5)
    assert shop.examples() == shop.afresh()


def test_naming_a_day_leaves_later_days_unless_asked_to_refresh(shop):
    shop.trade(1, 2, 3).build()
    sets = shop.sets()
    shop.click_jam(2)
    shop.build([march(2)])
    assert [day for day in sets if shop.sets()[day] != sets[day]] == [march(2)]
    assert states(shop) == ["published", "published", "stale"]
    assert shop.build([march(2)], refresh=True).published == [march(3)]


@pytest.mark.slow
def test_building_each_day_in_turn_matures_the_days_before(shop):
    shop.settings["actions"]["click"]["window"] = "1d"
    for day in (1, 2, 3):
        result = shop.trade(day).build([march(day)], as_of=at(day + 1, 1))
    assert (result.published, result.unchanged) == (days(2, 3), [])
    assert shop.examples() == shop.afresh(as_of=at(4, 1))
    assert shop.build([march(3)], as_of=at(3, 11)).published == []
    assert shop.build([march(2)], as_of=at(2, 9, 59), dry_run=True).published == [march(2)]


def test_an_earlier_day_that_late_logs_break_is_told_of_once(shop):
    shop.settings["quality"] = {"expectations": [PRICE_LIMIT]}
    shop.trade(1).build()
    overprice(shop.trade(2), 1)
    with pytest.raises(StoppedDays, match="2026-03-01 was stopped") as stopped:
        shop.build([march(2)])
    assert stopped.value.result.published == [march(2)]
    assert shop.build([march(2)]).unchanged == [march(2)]


def crowd(shop, day):
    row = {"uid": "ed", "sku": "tea", "ts": at(day, 12), "pos": 1, "price": 3, "shelf": "top"}
    shop.write("shown", day, [{"req": f"more{n}"} | row for n in range(20)], append=True)


@pytest.mark.slow
def test_a_day_is_judged_again_when_late_logs_change_what_is_usual(shop):
    shop.settings["quality"] = {"min_requests": 4}
    shop.trade(1, 5).build()
    crowd(shop, 1)
    with pytest.raises(StoppedDays, match="2026-03-05 was stopped: requests are 17%") as stopped:
        shop.build()
    assert march(5) not in stopped.value.result.built
    assert "requests are 17%" in (shop.folder / "lake/reports/2026-03-05.html").read_text()
    with pytest.raises(StoppedDays, match="2026-03-05 was stopped: requests are 17%"):
        shop.afresh()
    shop.trade(1).build(allow_loss=True)
    assert states(shop) == ["published", *3 * ["missing"], "published"]


@pytest.mark.slow
@pytest.mark.parametrize("freeze_after", ["30d", "1d"])
def test_a_day_built_only_for_comparison_is_judged_in_full_before_it_is_used(shop, freeze_after):
    shop.settings |= {
        "quality": {"min_requests": 4, "baseline_days": 1},
        "history": {"lookback": "1h"},
        "lake": {"freeze_after": freeze_after},
    }
    shop.settings["features"]["derived"] = False
    crowd(shop.trade(*range(1, 8)), 1)
    assert list(shop.build([march(7)]).built) == days(2, 7)
    with pytest.raises(StoppedDays, match="2026-03-02 was stopped: requests are 17%"):
        shop.build()
    assert march(2) not in {*shop.sets(), *shop.units()["day"]}


@pytest.mark.slow
def test_a_click_that_is_filed_under_a_much_later_day_still_counts(shop):
    shop.trade(1, 2, 3, 4, 5).build()
    shop.write("clicks", 5, [{"req": "bo1", "uid": "bo", "sku": "jam", "ts": at(1, 10, 3)}], True)
    assert march(1) in shop.build().published
    [example] = [example for example in shop.examples(march(1)) if example["user_id"] == "bo"]
    assert all(item["labels"] == ["click"] for item in example["target"])


@pytest.mark.slow
def test_nightly_builds_mature_a_window_longer_than_freezing(shop):
    shop.settings |= {"actions": {"click": {"window": "4d"}}, "lake": {"freeze_after": "1d"}}
    for day in range(1, 7):
        shop.trade(day).build([march(day)], as_of=at(day + 1))
    assert not any(item["masked"] for one in shop.examples(march(1)) for item in one["target"])


@pytest.mark.slow
def test_a_missing_file_masks_its_labels_until_it_comes(shop):
    shop.trade(1, 2, 3, 4, 5)
    (shop.folder / f"clicks/{march(3)}.csv").unlink()
    shop.build()
    masked = {one["time"] for one in shop.examples() if one["target"][0]["masked"]}
    assert masked == {at(3, 10).timestamp() * 1000}
    shop.trade(3).build()
    assert not any(item["masked"] for one in shop.examples() for item in one["target"])


def test_an_action_that_never_comes_is_warned_of(shop):
    shop.settings["sources"]["shown"]["labels"] = {"order": "price > 100"}
    shop.settings |= {"actions": {"click": {}, "order": {}}, "quality": {"min_requests": 4}}
    assert "order has 8 labels, but no" in str(shop.trade(1).build().warnings)


def test_maturity_goes_by_the_actions_that_are_trained(shop):
    shop.settings["sources"]["orders"] = shop.settings["sources"]["clicks"] | {"action": "order"}
    shop.settings["actions"]["order"] = {"window": "2d"}
    shop.trade(1, 2, 3, 4, 5, 6).build(as_of=at(7))
    assert {one.state for one in status(shop.config, at(7))} == {"published"}
    shop.settings["training"] = {"options": {"heads": {"action": "order"}}}
    assert [one.state for one in status(shop.config, at(7))][-3:] == [
        "published",
        *2 * ["immature"],
    ]
    snapshot = Snapshot.open(shop.config.output)
    assert snapshot.mature_days(shop.config.training.actions)[-1] == str(march(4))
    # Shards of release 0.1.0 count only the first action.
    snapshot.days = {day: replace(counts, others={}) for day, counts in snapshot.days.items()}
    assert snapshot.mature_days(["order"])[-1] == str(march(4))


def test_labels_mature_as_the_log_moves_on(shop):
    del shop.settings["sources"]["clicks"]["complete"]
    shop.trade(1).build()
    assert states(shop) == ["immature"]
    assert all(item["masked"] == ["click"] for e in shop.examples() for item in e["target"])
    assert shop.build().built == {}
    assert shop.trade(2).build().published == days(1, 2)
    assert states(shop) == ["published", "immature"]
    assert not any(item["masked"] for e in shop.examples(march(1)) for item in e["target"])


@pytest.mark.slow
def test_fresh_days_of_a_long_window_are_not_all_positive(shop):
    """Half of the items are ordered: a quarter at once, and a quarter after three days."""
    shop.settings["actions"]["click"]["window"] = "7d"
    for day in range(1, 11):
        ids = [{"req": f"r{day}", "uid": "ann", "sku": sku} for sku in "abcd"]
        shop.write("shown", day, [of | {"ts": at(day, 9), "pos": 1, "price": 1} for of in ids])
        late = {"req": f"r{day - 3}", "uid": "ann", "sku": "b", "ts": at(day, 9)}
        shop.write("clicks", day, [ids[0] | {"ts": at(day, 9, 1)}, late])
    shop.build(as_of=at(11))
    items = [item for example in shop.examples() for item in example["target"]]
    unmasked = [bool(item["labels"]) for item in items if not item["masked"]]
    assert (len(unmasked), np.mean(unmasked)) == (3 * 4, 0.5)


def test_the_as_of_time_hides_later_rows_until_it_moves(shop):
    shop.trade(1, 2).build(as_of=at(2, 10, 0, 30))
    assert not any(item["labels"] for e in shop.examples(march(2)) for item in e["target"])
    assert shop.build(as_of=datetime(2026, 3, 2, 10, 0, 30)).built == {}
    assert shop.build().published == [march(2)]
    assert shop.examples() == shop.afresh()


def test_a_further_hour_remakes_only_the_days_that_it_can_touch(shop):
    shop.trade(1, 2, 3).build(as_of=at(3, 9))
    assert list(shop.build(as_of=at(3, 11)).built) == [march(3)]
    assert shop.examples() == shop.afresh(as_of=at(3, 11))


@pytest.mark.slow
def test_a_frozen_day_outlives_its_logs_and_changes_only_on_request(shop):
    shop.settings["lake"] = {"freeze_after": "2d"}
    shop.trade(1, 2, 3, 4, 5).build()
    examples = shop.examples()
    shop.click_jam(1)
    assert shop.build().published == []
    assert states(shop) == 2 * ["frozen"] + 3 * ["published"]
    assert "clicks/2026-03-01.csv changed" in status(shop.config)[0].why

    for source in ("shown", "clicks"):
        (shop.folder / source / "2026-03-01.csv").unlink()
    assert shop.trade(6).build().published == [march(6)]
    assert [e for e in shop.examples() if e["time"] < at(6).timestamp() * 1000] == examples
    assert all(len(example["history"]) == 5 for example in shop.examples(march(6)))

    with pytest.raises(ConfigError, match=r"logs of 2026-03-01 are gone .* --from 2026-03-02"):
        shop.build(rebuild=True)
    shop.trade(1).click_jam(1)
    assert shop.build([march(1)], rebuild=True).published == [march(1)]
    assert sum(len(item["labels"]) for e in shop.examples(march(1)) for item in e["target"]) == 5


def test_files_that_only_frozen_days_could_use_are_not_read_again(shop):
    shop.settings["lake"] = {"freeze_after": "1d"}
    shop.trade(1, 2, 3, 4, 5).build()
    (shop.folder / "clicks" / "2026-03-01.csv").write_bytes(b"\xff\xfe\x00 truncated")
    assert shop.trade(6).build().published == [march(6)]


@pytest.mark.slow
def test_a_day_with_no_rows_is_not_published(shop):
    done = run("build", shop.trade(1, 3).save(), "--from", march(1), "--to", march(3))
    assert done.returncode == 3
    assert done.stderr.splitlines()[-1].startswith("error: 2026-03-02 was stopped")
    assert list(shop.sets()) == [march(1), march(3)]
    assert shop.trade(2).build().published == days(2, 3)


def test_a_day_whose_log_vanishes_keeps_its_units_and_examples(shop):
    shop.trade(1, 2).build()
    examples = shop.examples()
    (shop.folder / "shown" / "2026-03-01.csv").unlink()
    with pytest.raises(StoppedDays):
        shop.build()
    assert (len(shop.units()), shop.examples()) == (8, examples)
    shop.settings["lake"] = {"freeze_after": 0}
    assert (shop.build().unchanged, states(shop)[0]) == (days(1, 2), "frozen")


@pytest.mark.slow
def test_a_stopped_day_feeds_no_history_until_it_is_overridden(shop):
    shop.settings["quality"] = {"expectations": [PRICE_LIMIT]}
    overprice(shop.trade(1, 2, 3), 2)
    for built in (days(1, 3), []):
        with pytest.raises(StoppedDays, match=r"2026-03-02 was stopped: .* on price") as stopped:
            shop.build()
        assert list(stopped.value.result.built) == built
    assert states(shop) == ["published", "stopped", "published"]
    assert {len(example["history"]) for example in shop.examples(march(3))} == {1}

    shop.build([march(2)], override="gold is dear", refresh=True)
    assert {len(example["history"]) for example in shop.examples(march(3))} == {2, 3}
    shop.click_jam(2)
    assert shop.build().published == days(2, 3)
    assert status(shop.config)[1].why.startswith("overridden (gold is dear)")


@pytest.mark.slow
def test_a_stopped_day_leaves_the_earlier_version_served(shop):
    shop.settings["quality"] = {"expectations": [PRICE_LIMIT]}
    shop.trade(1, 2).build()
    examples = shop.examples()
    overprice(shop, 1)
    with pytest.raises(StoppedDays):
        shop.build()
    assert (len(shop.units()), shop.examples()) == (8, examples)
    assert "the earlier version is served" in status(shop.config)[0].why
    shop.settings["history"] = {"max_units": 5}
    with pytest.raises(StoppedDays):
        shop.build()
    assert shop.examples() == examples
    shop.trade(1).build()
    assert states(shop) == 2 * ["published"]


def test_a_damaged_shard_is_not_published_and_is_packed_again(shop, monkeypatch):
    shop.settings["lake"] = {"freeze_after": 0}
    with monkeypatch.context() as patch:
        patch.setattr(
            "ctxunits.pipelines.packing.tasks.verify_shard", lambda *_: ["a byte is wrong"]
        )
        with pytest.raises(StoppedDays, match="a byte is wrong"):
            shop.trade(1, 2).build()
    assert shop.sets() == {}
    assert shop.build().published == days(1, 2)


def test_steps_can_run_apart(shop):
    shop.trade(1)
    assert list(shop.build(until="units").built) == [march(1)]
    staged = shop.build(until="pack").staged
    assert shop.sets() == {}
    assert publish(shop.config, staged) == [march(1)]
    shop.click_jam(1)
    shop.build()
    with pytest.raises(CtxunitsError, match="changed after it was packed"):
        publish(shop.config, staged)


@pytest.mark.parametrize("domain", ["home feed", "搜索", "../a=b"])
def test_any_text_can_name_a_domain(shop, domain):
    shop.settings["sources"]["shown"]["domain"] = domain
    shop.trade(1).build()
    assert (
        {example["domain"] for example in shop.examples()} == {*shop.units()["domain"]} == {domain}
    )
    assert domain in (shop.folder / "lake" / "reports" / "2026-03-01.html").read_text()


@pytest.mark.slow
def test_a_missing_column_is_one_line_and_publishes_nothing(shop):
    shop.settings["sources"]["shown"]["columns"]["position"] = "rank"
    done = run("build", shop.trade(1).save())
    [line] = done.stderr.splitlines()
    assert done.returncode == 2
    assert "pipeline.yaml: sources.shown.columns.position" in line
    assert shop.sets() == {}


@pytest.mark.parametrize(
    "url", ["s3://key:hun/ter2@bucket/lake", "https://127.0.0.1/a.csv?signature=hun/ter2"]
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(shop, url):
    shop.settings["sources"]["shown"]["path"] = url
    with pytest.raises(ConfigError, match=r"sources\.shown\.path: a URL may hold no") as refused:
        _ = shop.config
    assert "ter2" not in str(refused.value)


def test_logs_with_no_day_are_an_error(shop):
    with pytest.raises(InputError, match="no file matches"):
        shop.build()
    shop.trade(2)
    with pytest.raises(InputError, match="no row"):
        shop.build(as_of=at(1))
