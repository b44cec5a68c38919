"""What only Spark can get wrong. Its results are held to the reference with the other engine's."""

from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import pyarrow.parquet as pq
import pytest
from pyspark.errors import AnalysisException

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config, parse_config
from ctxunits.jobs.engines.dataframes import canonical_rows, context_units
from ctxunits.jobs.engines.spark import SparkEngine, unhash
from ctxunits.jobs.engines.spark_session import SETTINGS
from ctxunits.schemas.errors import ConfigError, InputError
from tests.jobs.shop import Shop, days

pytestmark = pytest.mark.spark


def collected(frame):
    """As Polars has it once it is written. Spark 3.5 has no `toArrow`."""
    with TemporaryDirectory() as folder:
        frame.sparkSession.conf.set("spark.sql.parquet.outputTimestampType", "TIMESTAMP_MICROS")
        frame.write.parquet(folder, "overwrite")
        return pl.DataFrame(pq.read_table(folder))


class FailsOnce(SparkEngine):
    """Each task that packs does its work, and then fails at its first attempt."""

    def map(self, task, items):
        def flaky(item):
            from pyspark import TaskContext

            result = task(item)
            if TaskContext.get().attemptNumber() == 0:
                raise RuntimeError("lost after writing")
            return result

        return super().map(flaky, items)


def test_a_task_that_is_retried_after_writing_gives_each_example_once(spark, tmp_path):
    shop = Shop(tmp_path).trade(1, 2)
    assert shop.build(engine=FailsOnce(spark), buckets=1).published == days(1, 2)
    assert len(list(Path(shop.config.output).glob("shards/*/*.tar"))) == 2
    assert shop.examples() == shop.afresh()


def test_a_shuffle_in_two_steps_gives_the_same_examples(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("ctxunits.jobs.engines.spark._FAN_OUT", 2)
    shop = Shop(tmp_path).trade(1, 2)
    assert shop.build(engine=SparkEngine(spark), buckets=8).published == days(1, 2)
    assert shop.examples() == shop.afresh()


def test_bad_input_in_a_task_is_the_readers_own_error(spark, tmp_path):
    shop = Shop(tmp_path).trade(1, 2)
    (tmp_path / "shown" / "2026-03-01.csv").write_text("req,uid,sku,pos\nr,u,i,1\n")
    before = [spark.conf.get(key, None) for key in SETTINGS]
    with pytest.raises((InputError, ConfigError), match=r"2026-03-01\.csv") as error:
        shop.build(engine="spark")
    assert "\n" not in str(error.value)
    assert [spark.conf.get(key, None) for key in SETTINGS] == before


def test_each_bucket_has_a_partition_of_its_own(spark):
    buckets = [0, 1, 2, 1023, 2**15, 2**20 + 7]
    hashes = ", ".join(f"hash(int({unhash(bucket)}))" for bucket in buckets)
    assert list(spark.sql(f"SELECT {hashes}").first()) == buckets
    keys = spark.createDataFrame([(unhash(bucket),) for bucket in range(7)], "key int")
    placed = keys.repartition(7, "key").selectExpr("hash(key)", "spark_partition_id()")
    assert sorted(map(tuple, placed.collect())) == [(bucket, bucket) for bucket in range(7)]


def test_the_slots_are_the_clusters_cores(spark):
    engine = SparkEngine(spark)
    assert engine.slots == 2
    engine.close()


def test_logs_are_read_once(spark, tmp_path):
    class Expiring(SparkEngine):
        def scan(self, scans, more):
            found = super().scan(scans, more)
            for scan in scans:
                Path(scan.file.path).write_text("")
            return found

    shop = Shop(tmp_path).trade(1)
    expected = shop.afresh()
    shop.build(engine=Expiring(spark), buckets=1)
    assert shop.examples() == expected


def test_a_cluster_that_refuses_settings_and_caching(spark, tmp_path, monkeypatch):
    """As serverless ones do."""

    def refuse(*_):
        raise AnalysisException("not available on this compute")

    for method in ("get", "set", "unset"):
        original = getattr(type(spark.conf), method)
        monkeypatch.setattr(
            type(spark.conf),
            method,
            lambda conf, key, *rest, call=original: (
                refuse() if key in SETTINGS else call(conf, key, *rest)
            ),
        )
    monkeypatch.setattr(type(spark.range(1)), "persist", refuse)
    shop = Shop(tmp_path).trade(1, 2)
    assert shop.build(engine=SparkEngine(spark), buckets=2).published == days(1, 2)
    assert shop.examples() == shop.afresh()


def test_a_table_that_is_not_there_is_named(spark, tmp_path):
    shop = Shop(tmp_path).trade(1)
    shop.settings["sources"]["clicks"] |= {"path": "no_clicks", "format": "catalog"}
    with pytest.raises(InputError, match="no_clicks"):
        shop.build(engine=SparkEngine(spark))


@pytest.mark.parametrize("zone", ["GMT+8", "+05:30", "Z"])
def test_times_do_not_depend_on_the_sessions_zone(spark, tmp_path, zone):
    moment = datetime(2026, 3, 1, 23, 30, tzinfo=UTC).timestamp()
    time = f"timestamp_seconds({moment:.0f})"
    columns = {"user_id": "uid", "item_id": "sku", "time": "COALESCE(page.at, ts)"}
    source = {"role": "exposures", "path": "log", "columns": columns, "labels": {"click": "hit"}}
    config = parse_config({"sources": {"log": source}}, tmp_path / "pipeline.yaml")
    spark.conf.set("spark.sql.session.timeZone", zone)
    try:
        raw = spark.range(1, numPartitions=1).selectExpr(
            "'u' AS uid",
            "'a' AS sku",
            "true AS hit",
            f"{time} AS ts",
            f"struct({time} AS at) AS page",
        )
        rows = collected(canonical_rows(raw, config, "log"))
        units = collected(context_units({"log": raw}, config, buckets=1))
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    for found in (rows, units):
        assert found["time"].cast(pl.Datetime("ms", "UTC")).cast(pl.Int64).to_list() == [
            1000 * moment
        ]


def test_the_stages_as_dataframe_functions(spark, worked):
    config = load_config(worked / "pipeline.yaml")
    raw = {name: spark.read.csv(s.path[0], header=True) for name, s in config.sources.items()}
    assert canonical_rows(raw["shown"], config, "shown").filter("position = 1").count() == 7
    units = collected(context_units(raw, config, buckets=1))
    build(config)
    stored = pl.read_delta(f"{config.output}/units")
    assert units.sort("time").equals(stored.select(units.columns).sort("time"))


def test_rows_of_one_moment_with_no_user_and_no_request_stay_apart(spark, tmp_path):
    raw = spark.range(6, numPartitions=2).selectExpr(
        "'a' AS sku", "1772359200 AS ts", "id < 2 AS hit"
    )
    columns = {"item_id": "sku", "time": "ts"}
    source = {"role": "exposures", "path": "log", "columns": columns, "labels": {"click": "hit"}}
    config = parse_config({"sources": {"log": source}}, tmp_path / "pipeline.yaml")
    units = collected(context_units({"log": raw}, config, buckets=1))
    assert units["user_id"].to_list() == [None] * 6
    assert units["items"].explode().struct.field("action_click").count() == 2
