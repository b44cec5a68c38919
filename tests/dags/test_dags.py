import shutil
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, date, datetime
from multiprocessing import get_context
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl
import pytest
import yaml

from ctxunits.jobs.build import StoppedDays, build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.dump import dump_lines
from ctxunits.jobs.load_store import load_store
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.simulator import Simulation, simulate
from tests.dags import inside

pytestmark = pytest.mark.airflow

DAILY = ["wait_for_logs", "build_units", "pack", "validate", "publish", "load_store"]


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    """Calls a function of `inside` in the Airflow process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(inside.start, str(tmp_path_factory.mktemp("airflow"))).result()
        yield lambda call, *args, **params: process.submit(call, *args, **params).result()


def shop(folder, days=2, requests=60, **sections):
    """A simulated shop whose click log is still being written."""
    simulation = Simulation(days=days, requests=requests, users=80, pool=10, max_units=8)
    file = Path(simulate(folder, simulation).config)
    config = yaml.safe_load(file.read_text())
    config["sources"]["clicks"]["complete"] = False
    config["airflow"] = {"wait": 0, "retry_delay": 0} | sections.pop("airflow", {})
    file.write_text(yaml.safe_dump(config | sections, sort_keys=False))
    return file


def morning_after(day):
    return datetime(2026, 3, day + 1, 6, tzinfo=UTC)


def published(config):
    return [int(day[-2:]) for day in ShardStore(load_config(config).output).published_days()]


def examples(config):
    return sorted("".join(dump_lines(load_config(config).output)).splitlines())


def backfill(config, folder, days):
    """A copy of the pipeline, built by one call."""
    shutil.copytree(config.parent / "logs", folder / "logs")
    copy = Path(shutil.copy(config, folder))
    try:
        build(load_config(copy), [date(2026, 3, day) for day in days])
    except StoppedDays as error:
        return copy, [day.day for day in error.result.stopped]
    return copy, []


def test_parsing_gives_three_dags_and_imports_no_engine(airflow, tmp_path):
    found = airflow(inside.describe, shop(tmp_path / "parsed", airflow={"train_queue": "gpu"}))
    assert found == {
        "imported": set(),
        "tasks": {"daily": DAILY, "training": ["train"], "maintenance": ["compact", "clean"]},
        "queue": "gpu",
        "emits": ["parsed_examples"],
        "awaits": ["parsed_examples"],
    }


@pytest.mark.parametrize(
    ("zone", "first", "hours"),
    [
        ("Asia/Tokyo", date(2026, 12, 31), [24, 24, 24]),
        ("America/New_York", date(2026, 3, 7), [24, 23, 24]),
        ("America/New_York", date(2026, 10, 31), [24, 25, 24]),
        ("America/Santiago", date(2026, 9, 5), [24, 23, 24]),  # its midnight is skipped
    ],
)
def test_each_day_is_scheduled_whole_and_once(airflow, tmp_path, zone, first, hours):
    midnight = datetime(first.year, first.month, first.day, tzinfo=ZoneInfo(zone))
    found = airflow(inside.scheduled_days, shop(tmp_path / "zoned", timezone=zone), midnight, 3)
    days = [str(date.fromordinal(first.toordinal() + step)) for step in range(3)]
    assert found == list(zip(days, hours, strict=True))


def test_a_week_with_a_late_and_a_broken_day_equals_one_backfill(airflow, tmp_path):
    config = shop(tmp_path / "week", days=7, requests=300, quality={"min_requests": 200})
    logs, coming = config.parent / "logs", tmp_path / "coming"
    for file in logs.glob("*/*.parquet"):
        (coming / file.parent.name).mkdir(parents=True, exist_ok=True)
        rows = pl.read_parquet(file)
        if file.stem == "2026-03-05" and "req" in rows.columns:
            rows = rows.filter(pl.col("req").hash() % 8 == 0)
        rows.write_parquet(coming / file.relative_to(logs))
        file.unlink()

    def deliver(day):
        for file in coming.glob(f"*/2026-03-0{day}.parquet"):
            file.rename(logs / file.relative_to(coming))

    runs, served = {}, {}
    for day, arrivals in {1: [1], 2: [2], 3: [], 4: [4], 5: [5], 6: [3, 6], 7: [7]}.items():
        for arrival in arrivals:
            deliver(arrival)
        runs[day] = airflow(inside.run, config, "daily", morning_after(day))
        served[day] = published(config)

    assert [day for day, run in runs.items() if run.state != "success"] == [3, 5]
    assert (served[5], served[6]) == ([1, 2, 4], [1, 2, 3, 4, 6])
    assert "2026-03-03" in runs[6].asset_events[0]["days"]

    (late,), (broken,) = runs[3].failures, runs[5].failures
    assert (late["task"], late["day"]) == ("wait_for_logs", "2026-03-03")
    assert "clicks/2026-03-03.parquet" in late["cause"]
    assert (broken["task"], runs[5].tries["validate"], runs[5].asset_events) == ("validate", 1, [])
    assert "of the usual number" in broken["cause"]
    assert "2026-03-05: stopped" in Path(broken["report"]).read_text()

    copy, stopped = backfill(config, tmp_path / "backfill", range(1, 8))
    assert stopped == [5]
    assert examples(config) == examples(copy)

    sets = {pointer.shard_set for pointer in ShardStore(config.parent / "lake").pointers().values()}
    assert airflow(inside.run, config, "maintenance").state == "success"
    merged = {
        pointer.shard_set for pointer in ShardStore(config.parent / "lake").pointers().values()
    }
    assert len(merged) < len(sets)
    assert examples(config) == examples(copy)

    by_hand = airflow(inside.run, config, "daily", day="2026-03-05", override="a holiday")
    assert (by_hand.state, published(config)) == ("success", [1, 2, 3, 4, 5, 6, 7])
    assert "a holiday" in Path(broken["report"]).read_text()


def test_a_run_builds_the_day_before_in_the_pipeline_s_zone(airflow, tmp_path):
    config = shop(tmp_path / "tokyo", days=3, timezone="Asia/Tokyo", serving={"store": "store"})
    run = airflow(inside.run, config, "daily", datetime(2026, 3, 2, 16, tzinfo=UTC))
    assert (run.state, published(config)) == ("success", [1, 2])
    assert load_store(load_config(config)) == ([], 0)


def test_an_unreadable_log_is_retried_and_told_once(airflow, tmp_path):
    config = shop(tmp_path / "cut", airflow={"retries": 1, "report_url": "http://reports.test/a/"})
    (config.parent / "logs/feed/2026-03-01.parquet").write_bytes(b"PAR1 still being written")
    run = airflow(inside.run, config, "daily", morning_after(1))
    (failure,) = run.failures
    assert (run.state, run.tries["build_units"], published(config)) == ("failed", 2, [])
    assert "feed/2026-03-01.parquet" in failure["cause"]
    assert failure["report"] == "http://reports.test/a/index.html"


def test_a_missing_column_is_not_retried(airflow, tmp_path):
    config = shop(tmp_path / "lacking", airflow={"retries": 1})
    file = config.parent / "logs/feed/2026-03-01.parquet"
    pl.read_parquet(file).drop("sku").write_parquet(file)
    run = airflow(inside.run, config, "daily", morning_after(1))
    (failure,) = run.failures
    assert (run.state, run.tries["build_units"], failure["severity"]) == ("failed", 1, "error")
    assert "2026-03-01.parquet has no column sku" in failure["cause"]


def test_warnings_are_told_only_if_asked_for_and_fail_no_run(airflow, tmp_path):
    config = shop(tmp_path / "warned", quality={"checks": {"requests": {"warn": 1000}}})
    assert airflow(inside.run, config, "daily", morning_after(1)).failures == []
    run = airflow(inside.run, config, "daily", morning_after(2), {"notify_warnings": True})
    (told,) = run.failures
    assert (run.state, told["severity"], told["day"]) == ("success", "warning", "2026-03-02")
    assert "2026-03-02 passed with warnings: the day has 60 requests" in told["cause"]
    assert told["report"].endswith("reports/2026-03-02.html")


def test_training_continues_on_new_days_and_otherwise_skips(airflow, tmp_path):
    config = shop(tmp_path / "trained", days=6, training={"size": "tiny", "epochs": 1})
    states = []
    for days in (4, 4, 5):
        build(load_config(config), [date(2026, 3, day + 1) for day in range(days)])
        states.append(airflow(inside.run, config, "training").tasks["train"])
    assert states == ["success", "skipped", "success"]
    last = yaml.safe_load((config.parent / "runs/2026-03-05/comparison.json").read_text())
    assert last["started_from"].endswith("2026-03-04")
    assert last["old"].keys() == last["new"].keys() >= {"auc", "gauc", "logloss"}
    assert ShardStore(config.parent / "lake").pointers()["2026-03-05"].shard_set in str(
        last["data"]
    )


@pytest.mark.spark
def test_spark_submit_gives_the_embedded_engine_s_examples(airflow, java, tmp_path):
    options = ["spark.ui.enabled=false", "spark.driver.host=127.0.0.1"]
    command = ["spark-submit", "--master", "local[2]", *(f"--conf={one}" for one in options)]
    config = shop(tmp_path / "spark", airflow={"engine": "spark", "spark_submit": command})
    run = airflow(inside.run, config, "daily", morning_after(1))
    assert (run.tasks, run.failures) == (dict.fromkeys(DAILY, "success"), [])
    assert examples(config) == examples(backfill(config, tmp_path / "embedded", [1])[0])
