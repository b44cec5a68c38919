"""delta-spark with its real jars, which need a JVM of their own."""

import subprocess
import sys

import pytest

from tests.jobs.shop import Shop

SESSION = """
import sys
from ctxunits.jobs.engines.spark_session import session_builder
from pyspark.errors import PySparkRuntimeError

builder = session_builder("local[2]", delta=True).config("spark.sql.shuffle.partitions", 1)
try:
    spark = builder.config("spark.databricks.delta.snapshotPartitions", 1).getOrCreate()
except PySparkRuntimeError:
    sys.exit(77)
"""
TABLES = """
from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config

config = load_config("pipeline.yaml")
shown = spark.read.csv("shown", header=True).coalesce(1).write.format("delta")
shown.option("delta.enableDeletionVectors", "true").save(config.sources["shown"].path[0])
spark.sql(f"DELETE FROM delta.`{config.sources['shown'].path[0]}` WHERE uid = 'bo'")
spark.read.csv("clicks", header=True).write.format("delta").saveAsTable("clicked")
build(config, engine="spark")

spark.sql(f"CREATE TABLE units USING delta LOCATION '{config.output}/units'")
print(*spark.sql(
    "SELECT count(*), count(item.action_click), count(DISTINCT user_id) "
    "FROM units LATERAL VIEW explode(items) AS item WHERE day = '2026-03-02'"
).first())
"""


@pytest.mark.spark
@pytest.mark.delta_spark
def test_delta_and_catalog_tables_in_and_the_units_table_out(java, tmp_path):
    shop = Shop(tmp_path).trade(1, 2)
    sources = shop.settings["sources"]
    sources["shown"]["path"] = "shown_table"
    sources["clicks"] |= {"path": "clicked", "format": "catalog"}
    shop.save()
    done = subprocess.run(
        [sys.executable, "-c", SESSION + TABLES], cwd=tmp_path, capture_output=True, text=True
    )
    if done.returncode == 77:
        pytest.skip("delta-spark's jars could not be fetched from Maven")
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.splitlines()[-1] == "6 3 3"
    assert list((tmp_path / "shown_table").glob("deletion_vector*"))
    on_spark = shop.examples()
    assert {example["user_id"] for example in on_spark} == {"ann", "cy", "di"}

    sources["clicks"] |= {"path": "spark-warehouse/clicked", "format": None}
    assert shop.afresh() == on_spark
