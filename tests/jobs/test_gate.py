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
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import Records, read_ledger
from ctxunits.pipelines.packing import tasks
from ctxunits.pipelines.simulator import Simulation, simulate
from ctxunits.schemas.errors import InputError
from tests.jobs.shop import Shop, at, days, march, run

pytestmark = pytest.mark.slow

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


def thin_traffic(config, day=LAST, every=5, sources=("search", "feed", "clicks")):
    kept = pl.col("req").cast(pl.Int64) % every == 0
    rewrite(config, sources, lambda rows: rows.filter(kept), day)


def lose_exposures(config):
    thin_traffic(config, every=2, sources=["search", "feed"])


def without_hours(*hours):
    kept = ~pl.col("ts").dt.hour().is_in(hours)
    sources = ["search", "feed", "clicks"]
    return lambda config: rewrite(config, sources, lambda rows: rows.filter(kept))


def in_seconds(*sources):
    seconds = pl.col("ts").cast(pl.Int64) // 1000
    return lambda config: rewrite(config, sources, lambda rows: rows.with_columns(seconds))


def records(config):
    return Records.load(Lake(config.output)).latest


def stop_of(config, asked=DAYS, **options):
    with pytest.raises(StoppedDays) as raised:
        build(config, asked, **options)
    return raised.value.result


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lose_clicks, "0 items got a click"),
        (thin_traffic, "requests are 20% of the usual number"),
        (lose_exposures, "50% of the usual number, with unusual hours, rates or orphans"),
        (without_hours(18, 19, 20), "are missing in 3 of the hours"),
        (without_hours(21, 22, 23), "are missing in 3 of the hours"),
        (in_seconds("search", "feed"), "time_unit"),
        (in_seconds("clicks"), "time_unit"),
    ],
    ids=[
        "no clicks",
        "a fifth of the traffic",
        "half the exposures",
        "peak hours",
        "a stall",
        "exposures in seconds",
        "clicks in seconds",
    ],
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
    thin_traffic(config)

    command = [Path(sys.executable).with_name("ctxunits"), "build", config.file]
    stopped = subprocess.run(command, capture_output=True, text=True, check=False)
    assert stopped.returncode == 3
    assert "2026-03-03 was stopped: requests are 20%" in stopped.stderr
    assert store.pointers()[str(LAST)] == before

    assert build(config, [LAST], override="a strike").published == [LAST]
    assert records(config)[LAST].verdict.override == "a strike"
    assert "a strike" in Path(report(config, LAST)).read_text()


def test_a_quiet_day_is_published_and_the_last_line_tells_of_it(config):
    thin_traffic(config, every=2)
    rewrite(config, ["search"], lambda rows: pl.concat([rows, rows.head(3)]))
    other = config.model_copy(update={"output": f"{config.output}-other"})
    result = build(other)
    assert "requests are 50% of the usual number" in result.warnings[LAST]
    ledger = pl.DataFrame(read_ledger(records(other).values()))
    assert result.rejected["duplicate"] == ledger.filter(entry="duplicate")["rows"].sum() >= 3
    assert build(other).remarks == ""

    last_line = run("build", config.file).stdout.splitlines()[-1]
    assert last_line == result.remarks
    assert last_line.startswith(f"rejected rows: {sum(result.rejected.values()):,} (")
    assert f"(on {LAST}, requests are 50% of the usual number)" in last_line


def shop_that_shrinks(folder):
    """It has 24 requests on each of two days, and 4 on each of the next nine."""
    shop = Shop(folder, quality={"min_requests": 4}, history={"lookback": "1h"})
    shop.settings["features"]["derived"] = False
    row = {"uid": "ed", "sku": "tea", "pos": 1, "price": 3, "shelf": "top"}
    shop.trade(*range(1, 12))
    for day in (1, 2):
        more = [{"req": f"{day}-{n}", **row, "ts": at(day, 10)} for n in range(20)]
        columns = ("req", "uid", "sku", "ts", "pos", "price", "shelf")
        shop.write("shown", day, [{key: r[key] for key in columns} for r in more], append=True)
    return shop


def test_a_lasting_fall_stays_stopped_in_any_order_until_one_override(tmp_path):
    shop = shop_that_shrinks(tmp_path)
    assert list(stop_of(shop.config, [march(11)]).stopped) == [march(11)]
    assert list(stop_of(shop.config, None).stopped) == days(3, 11)
    assert stop_of(shop.config, None).built == {}

    shop.build([march(3)], override="a market was closed")
    assert shop.build().published == days(4, 11)
    outcomes = [record.verdict.outcome for record in records(shop.config).values()]
    assert (outcomes.count("overridden"), shop.build().built) == (1, {})


def test_a_command_leaves_other_libraries_whole(config):
    after = "import sys; assert 'scipy.linalg' not in sys.modules; import scipy.linalg"
    code = f"from ctxunits.jobs.cli import app; app(standalone_mode=False); {after}"
    subprocess.run([sys.executable, "-c", code, "build", config.file], check=True)


@pytest.mark.spark
def test_verdicts_do_not_depend_on_the_engine_or_the_order_of_builds(config, spark):
    thin_traffic(config, DAYS[1])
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
        shards = write_blocks(store, *arguments)
        data = bytearray(store.read(shards[0].path))
        data[shards[0].blocks[0].data.offset + 2000] ^= 1
        store.write(shards[0].path, bytes(data))
        return shards

    write_blocks = tasks.write_blocks
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "write_blocks", write_badly)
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
