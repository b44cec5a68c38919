from datetime import UTC, date, datetime, timedelta

import fsspec
import pytest

from ctxunits.jobs import schedule
from ctxunits.jobs.submit import submit
from ctxunits.schemas.errors import ConfigError, CtxunitsError, InputError
from tests.jobs.shop import Shop, at, march


@pytest.mark.parametrize(
    ("asked", "interval_start", "day"),
    [
        ("2026-03-09", at(1, 15), 9),
        (None, at(1, 15), 2),  # midnight in Tokyo
        (None, None, 5),  # started at 01:00 on the 6th there
    ],
)
def test_the_day_of_a_run(tmp_path, asked, interval_start, day):
    config = Shop(tmp_path, timezone="Asia/Tokyo").config
    assert schedule.day_of_run(config, asked, interval_start, at(5, 16)) == march(day)


def test_a_day_waits_for_its_end_and_then_for_each_log(tmp_path):
    shop = Shop(tmp_path).trade(1, 2)
    (tmp_path / "clicks" / "2026-03-02.csv").unlink()
    today = datetime.now(UTC).date()
    assert schedule.waiting_for(shop.config, march(1)) == []
    assert schedule.waiting_for(shop.config, march(2)) == [f"{tmp_path}/clicks/2026-03-02.csv"]
    assert schedule.waiting_for(shop.config, today) == [f"{today + timedelta(1)} 01:00:00+00:00"]


def test_a_run_takes_on_unpublished_days_from_the_first_unless_it_overrides(tmp_path):
    shop = Shop(tmp_path).trade(1, 2, 3, 5, 6)
    shop.build([march(3)])
    plain, forced = (schedule.plan_run(shop.config, march(6), march(2), why) for why in (None, "x"))
    assert plain["days"] == ["2026-03-02", "2026-03-05", "2026-03-06"]
    assert forced["days"] == ["2026-03-06"]


def test_a_run_catches_up_as_far_as_days_freeze(tmp_path):
    shop = Shop(tmp_path, lake={"freeze_after": "2d"}).trade(1, 2, 3, 4)
    run = schedule.plan_run(shop.config, march(4), march(1), None)
    assert run["days"] == ["2026-03-02", "2026-03-03", "2026-03-04"]


def test_a_daily_table_is_waited_for_only_until_its_first_file(tmp_path):
    shop = Shop(tmp_path).trade(1, 2)
    table = {"role": "items", "path": "items/{day}.csv", "columns": {"item_id": "sku"}}
    shop.settings["sources"]["items"] = table
    assert len(schedule.waiting_for(shop.config, march(2))) == 1
    shop.write("items", 1, [{"sku": "tea", "ts": at(1)}])
    assert schedule.waiting_for(shop.config, march(2)) == []


def units_of(shop, day):
    run = schedule.plan_run(shop.config, march(day), march(1), None)
    outcome = schedule.build_until(shop.config, run, "units")
    schedule.require_files(run, outcome)
    return outcome


@pytest.mark.parametrize("broken", [[2], [1, 2]])
@pytest.mark.parametrize("is_final", [True, False])
def test_a_missing_column_is_final_and_a_torn_file_is_not(tmp_path, broken, is_final):
    shop = Shop(tmp_path / "a path has no column in it").trade(1, 2)
    for day in broken:
        file = shop.folder / f"shown/{march(day)}.csv"
        if is_final:
            file.write_text(file.read_text().replace("sku", "ean"))
        else:
            file.rename(file.with_suffix(".csv.gz"))
    shop.settings["sources"]["shown"]["path"] = "shown/{day}.*"
    with pytest.raises(InputError) as raised:
        units_of(shop, 2)
    assert isinstance(raised.value, schedule.FINAL_ERRORS) == is_final


def test_a_warning_is_news_once_though_its_day_is_built_again(tmp_path):
    checks = {"requests": {"warn": 5}, "actions": {"warn": 4}}
    shop = Shop(tmp_path, quality={"min_requests": 4, "checks": checks}).trade(1)
    first = units_of(shop, 1)["warnings"]["2026-03-01"]
    assert "the day has 4 requests" in first[0]
    shop.click_jam(1)
    again = units_of(shop, 1)
    assert (again["built"], again["warnings"]) == (["2026-03-01"], {})
    shop.settings["quality"]["checks"]["actions"] = {"warn": 6}
    (new,) = units_of(shop, 1)["warnings"]["2026-03-01"]
    assert "5 items got a click" in new


def test_publishing_packs_again_after_another_writer(tmp_path):
    shop = Shop(tmp_path).trade(1)
    run = schedule.plan_run(shop.config, march(1), march(1), None)
    packed = schedule.build_until(shop.config, run, "pack")
    assert shop.sets() == {}
    shop.click_jam(1)
    shop.build(until="units")
    assert schedule.publish(shop.config, run, packed) == ["2026-03-01"]
    assert shop.examples() == shop.afresh()


@pytest.mark.s3
def test_links_lead_to_reports_on_s3(tmp_path, s3):
    shop = Shop(tmp_path, output=f"{s3}/lake").trade(1)
    shop.build()
    links = [schedule.report_link(shop.config, day) for day in (march(1), date(2026, 4, 1), None)]
    assert links == [f"{s3}/lake/reports/{page}.html" for page in (march(1), "index", "index")]
    with fsspec.open(links[0], "rt", encoding="utf-8") as page:
        assert "2026-03-01: passed" in page.read()


def test_a_submission_that_never_starts_says_so():
    with pytest.raises(ConfigError, match="spark_submit: no-such-submit was not found"):
        submit(["no-such-submit"], print)
    with pytest.raises(CtxunitsError, match="false ended with status 1"):
        submit(["false"], print)
