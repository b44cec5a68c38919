from datetime import UTC, date, datetime, timedelta

import fsspec
import pytest

from ctxunits.jobs import schedule
from ctxunits.jobs.submit import submit
from ctxunits.schemas.errors import ConfigError, CtxunitsError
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
