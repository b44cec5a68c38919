"""What only Spark can get wrong. Its results are held to the reference with the other engine's."""

from pathlib import Path

import polars as pl
import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config, parse_config
from ctxunits.jobs.engines.dataframes import canonical_rows, context_units
from ctxunits.jobs.engines.spark import SparkEngine
from ctxunits.schemas.errors import ConfigError, InputError
from tests.jobs.shop import Shop, days

pytestmark = pytest.mark.spark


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
    adaptive = spark.conf.get("spark.sql.adaptive.enabled")
    with pytest.raises((InputError, ConfigError), match=r"2026-03-01\.csv") as error:
        shop.build(engine="spark")
    assert "\n" not in str(error.value)
    assert spark.conf.get("spark.sql.adaptive.enabled") == adaptive


def test_the_stages_as_dataframe_functions(spark, worked):
    config = load_config(worked / "pipeline.yaml")
    raw = {name: spark.read.csv(s.path[0], header=True) for name, s in config.sources.items()}
    assert canonical_rows(raw["shown"], config, "shown").filter("position = 1").count() == 7
    units = pl.DataFrame(context_units(raw, config, buckets=1).toArrow())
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
    units = pl.DataFrame(context_units({"log": raw}, config, buckets=1).toArrow())
    assert units["user_id"].to_list() == [None] * 6
    assert units["items"].explode().struct.field("action_click").count() == 2
