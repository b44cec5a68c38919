"""delta-spark with its real jars, which need a JVM of their own."""

import subprocess
import sys

import pytest

from ctxunits.pipelines.lake.names import INVENTORY
from ctxunits.schemas.errors import InputError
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
TABLES = '''
from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config

config = load_config("pipeline.yaml")
shown = f"delta.`{config.sources['shown'].path[0]}`"
spark.read.csv("shown", header=True, inferSchema=True).createTempView("logged")
spark.sql(f"""
    CREATE TABLE {shown} USING delta TBLPROPERTIES (
        delta.enableDeletionVectors = true, delta.columnMapping.mode = 'name',
        delta.checkpointPolicy = 'v2', delta.checkpointInterval = 2
    ) AS SELECT /*+ COALESCE(1) */ req, uid, sku AS product, ts, pos, price FROM logged
""")
spark.sql(f"DELETE FROM {shown} WHERE uid = 'bo'")
spark.sql(f"ALTER TABLE {shown} RENAME COLUMN product TO sku")
spark.read.csv("clicks", header=True).write.format("delta").saveAsTable("clicked")
brands = f"delta.`{config.sources['brands'].path[0]}`"
spark.sql(f"""
    CREATE TABLE {brands} USING delta TBLPROPERTIES (delta.enableTypeWidening = true)
    AS SELECT 'tea' AS sku, CAST(7 AS SMALLINT) AS brand
""")
spark.sql(f"ALTER TABLE {brands} ALTER COLUMN brand TYPE INT")
build(config, engine="spark")

spark.sql(f"CREATE TABLE units USING delta LOCATION '{config.output}/units'")
print(*spark.sql(
    "SELECT count(*), count(item.action_click), count(DISTINCT user_id) "
    "FROM units LATERAL VIEW explode(items) AS item WHERE day = '2026-03-02'"
).first())
'''


@pytest.mark.spark
@pytest.mark.delta_spark
def test_delta_and_catalog_tables_in_and_the_units_table_out(java, tmp_path):
    shop = Shop(tmp_path).trade(1, 2)
    shop.settings["features"]["item"]["brand"] = "categorical"
    sources = shop.settings["sources"]
    sources["shown"]["path"] = "shown_table"
    sources["clicks"] |= {"path": "clicked", "format": "catalog"}
    sources["brands"] = {"role": "items", "path": "brands", "columns": {"item_id": "sku"}}
    sources["brands"]["static"] = ["brand"]
    shop.save()
    done = subprocess.run(
        [sys.executable, "-c", SESSION + TABLES], cwd=tmp_path, capture_output=True, text=True
    )
    if done.returncode == 77:
        pytest.skip("delta-spark's jars could not be fetched from Maven")
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.splitlines()[-1] == "6 3 3"
    assert list((tmp_path / "shown_table").glob("deletion_vector*"))
    assert list((tmp_path / "shown_table/_delta_log").glob("*.checkpoint.*.json"))
    brands = shop.units().explode("items")["items"].struct.field("feature_brand")
    assert set(brands) == {"7", None}
    assert "shown_table#2026-03-02" in (tmp_path / "lake" / INVENTORY).read_text()
    on_spark = shop.examples()
    assert {example["user_id"] for example in on_spark} == {"ann", "cy", "di"}

    sources["clicks"] |= {"path": "spark-warehouse/clicked", "format": None}
    with pytest.raises(InputError, match="build with --engine spark"):
        shop.afresh()
    (tmp_path / "brands.csv").write_text("sku,brand\ntea,7\n")
    sources["brands"]["path"] = "brands.csv"
    assert shop.afresh() == on_spark
