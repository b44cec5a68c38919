"""The gate with its default limits, on logs that break the way real ones do."""

import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path

import polars as pl
import pytest
import yaml

from ctxunits.jobs.build import StoppedDays, build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.report import report
from ctxunits.jobs.steps import pack
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import Records
from ctxunits.pipelines.simulator import Simulation, simulate
from ctxunits.schemas.errors import InputError

DAYS = [date(2026, 3, day) for day in (1, 2, 3)]
LAST = DAYS[-1]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    simulation = Simulation(days=3, requests=1200, users=500, log_candidates=False, max_units=4)
    file = Path(simulate(folder, simulation).config)
    written = yaml.safe_load(file.read_text())
    written["features"]["derived"] = False
    written["sources"]["clicks"]["complete"] = False
    for name in ("search", "feed", "clicks"):
        written["sources"][name]["time_unit"] = "ms"
    file.write_text(yaml.safe_dump(written, sort_keys=False))
    return folder


@pytest.fixture
def config(logs, tmp_path):
    return load_config(shutil.copytree(logs, tmp_path / "shop") / "pipeline.yaml")


def rewrite(config, sources, change, day=LAST):
    for source in sources:
        file = Path(config.sources[source].path[0].format(day=day))
        change(pl.read_parquet(file)).write_parquet(file)


def lose_clicks(config):
    Path(config.sources["clicks"].path[0].format(day=LAST)).unlink()


def halve_traffic(config, day=LAST):
    half = pl.col("req").cast(pl.Int64) % 2 == 0
    rewrite(config, ["search", "feed", "clicks"], lambda rows: rows.filter(half), day)


def in_seconds(*sources):
    seconds = pl.col("ts").cast(pl.Int64) // 1000
    return lambda config: rewrite(config, sources, lambda rows: rows.with_columns(seconds))


def records(config):
    return Records.load(Lake(config.output)).latest


def stop_of(config, days=DAYS, **options):
    with pytest.raises(StoppedDays) as raised:
        build(config, days, **options)
    return raised.value.result


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lose_clicks, "0 items got a click"),
        (halve_traffic, "requests are 50% of the usual number"),
        (in_seconds("search", "feed"), "time_unit"),
        (in_seconds("clicks"), "time_unit"),
    ],
    ids=["no clicks", "half the traffic", "exposures in seconds", "clicks in seconds"],
)
def test_a_broken_day_is_stopped_and_the_others_go_on(config, damage, cause):
    damage(config)
    result = stop_of(config)
    assert (result.published, list(result.stopped)) == (DAYS[:2], [LAST])
    assert cause in result.stopped[LAST]
    assert cause in Path(report(config, LAST)).read_text()


def test_the_earlier_version_is_served_until_an_override(config):
    store = Lake(config.output).store
    build(config)
    assert {record.verdict.outcome for day, record in records(config).items() if day in DAYS} == {
        "passed"
    }
    before = store.pointers()[str(LAST)]
    halve_traffic(config)

    command = [Path(sys.executable).with_name("ctxunits"), "build", config.file]
    stopped = subprocess.run(command, capture_output=True, text=True, check=False)
    assert stopped.returncode == 3
    assert "2026-03-03 was stopped: requests are 50%" in stopped.stderr
    assert store.pointers()[str(LAST)] == before

    assert build(config, [LAST], override="a strike").published == [LAST]
    assert records(config)[LAST].verdict.override == "a strike"
    assert "a strike" in Path(report(config, LAST)).read_text()


@pytest.mark.spark
def test_verdicts_do_not_depend_on_the_engine_or_the_order_of_builds(config, spark):
    halve_traffic(config, DAYS[1])
    other = config.model_copy(update={"output": f"{config.output}-other"})
    assert list(stop_of(config, engine="spark", buckets=3).stopped) == [DAYS[1]]
    build(other, [DAYS[2]])
    stop_of(other, [DAYS[1]])
    build(other, [DAYS[0]])
    for day in DAYS:
        first, second = records(config)[day], records(other)[day]
        assert first.metrics.metrics == second.metrics.metrics
        assert first.verdict.readings == second.verdict.readings
        assert first.verdict.findings == second.verdict.findings


def test_a_shard_damaged_on_its_way_to_disk_stops_its_days(config, monkeypatch):
    def write_badly(store, *arguments):
        shards = write_shards(store, *arguments)
        data = bytearray(store.read(shards[0].path))
        data[shards[0].blocks[0].data.offset + 2000] ^= 1
        store.write(shards[0].path, bytes(data))
        return shards

    write_shards = pack.write_shards
    with monkeypatch.context() as patch:
        patch.setattr(pack, "write_shards", write_badly)
        result = stop_of(config, DAYS[:1], override="no override helps")
    assert (result.published, ".tar" in result.stopped[DAYS[0]]) == ([], True)
    assert build(config, DAYS[:1]).published == DAYS[:1]


def test_expectations_read_the_units_that_the_build_made(config):
    written = yaml.safe_load(Path(config.file).read_text())
    allowed = {"column": "device", "value_set": ["fax"]}
    expectation = {"type": "expect_column_values_to_be_in_set", "kwargs": allowed, "table": "units"}
    Path(config.file).write_text(
        yaml.safe_dump(written | {"quality": {"expectations": [expectation]}})
    )
    result = stop_of(load_config(config.file), DAYS[:1])
    assert "on device fails in 1,200 of" in result.stopped[DAYS[0]]


def test_the_report_names_a_heavy_user_and_shows_rejected_rows(config):
    def take_over(rows):
        taken = pl.col("req").cast(pl.Int64) % 3 == 0
        user = pl.when(taken).then(pl.lit("<i>爬虫</i>")).otherwise(pl.col("uid").cast(pl.String))
        return rows.with_columns(uid=user)

    with pytest.raises(InputError, match="no day is built"):
        report(config)
    rewrite(config, ["search", "feed", "clicks"], take_over)
    build(config)
    page = Path(report(config, LAST)).read_text()
    assert page.index("one user has 3") < page.index("&lt;i&gt;爬虫") < page.index("rejected rows")
    assert "Examples by units of history" in page
    assert f"clicks/{LAST}.parquet" in page
    assert all(f'href="{day}.html"' in Path(report(config)).read_text() for day in DAYS)
