"""The job in Spark SQL, with no Python in any task."""

import os

from pyspark.sql import SparkSession

from benchmarks.pipeline.peers import job as rules
from benchmarks.pipeline.peers.job import ITEM, UNIT, Job

UNITS = f"""
WITH shown AS (
    SELECT *, {rules.SEARCH}Y AS domain FROM search UNION ALL SELECT *, {rules.FEED}Y FROM feed
), first_clicks AS (
    SELECT req, sku, min(unix_millis(ts)) AS clicked FROM clicks GROUP BY req, sku
), lists AS (
    SELECT /*+ BROADCAST(first_clicks) */ uid, req, min(unix_millis(ts)) AS time,
        first(domain) AS domain, first(hash(query)) AS query, first(hash(device)) AS device,
        sort_array(array_distinct(collect_list(struct(
            tinyint(pos) AS pos, int(sku) AS sku, hash(category) AS category,
            float(price) AS price,
            if(clicked - unix_millis(ts) BETWEEN 0 AND {rules.CLICK_WINDOW}, 1Y, 0Y) AS action
        )))) AS items
    FROM (SELECT /*+ REPARTITION(uid) */ * FROM shown) LEFT JOIN first_clicks USING (req, sku)
    GROUP BY uid, req
)
SELECT uid, req, time AS known, time, domain, query, device, size(items) AS size,
    {", ".join(f"items.{name} AS {name}" for name in ITEM)}
FROM lists
UNION ALL
SELECT uid, 0L, unix_millis(ts) + {rules.EVENT_DELAY}, unix_millis(ts), {rules.ORDERS}Y, 0, 0, 1,
    array(int(sku)), array(0Y), array(hash(category)), array(float(price)), array({rules.ORDER}Y)
FROM (SELECT DISTINCT * FROM orders)
"""

EXAMPLES = f"""
WITH placed AS (
    SELECT *, row_number() OVER by_time - 1 AS place, rank() OVER by_time - 1 AS stop,
        int(sum(size) OVER (PARTITION BY uid ORDER BY known ROWS UNBOUNDED PRECEDING)) AS item_end
    FROM units WINDOW by_time AS (PARTITION BY uid ORDER BY known)
), collected AS (
    SELECT uid, sort_array(collect_list(struct(place, item_end, {", ".join(UNIT + ITEM)}))) AS u,
        collect_list(struct(req, place, greatest(stop - {rules.MAX_UNITS}, 0) AS start, stop))
            FILTER (WHERE domain <> {rules.ORDERS} AND time >= :start) AS targets
    FROM placed GROUP BY uid
), timelines AS (
    SELECT uid, targets, array_prepend(u.item_end, 0) AS ends,
        {", ".join(f"u.{name} AS {name}" for name in UNIT)},
        {", ".join(f"flatten(u.{name}) AS {name}" for name in ITEM)}
    FROM collected
)
SELECT uid, req,
    {", ".join(f"t.{name}[place] AS {name}" for name in UNIT)},
    {", ".join(f"slice(t.{n}, ends[place] + 1, t.size[place]) AS {n}" for n in ITEM)},
    {", ".join(f"slice(t.{n}, start + 1, stop - start) AS history_{n}" for n in UNIT)},
    {
    ", ".join(
        f"slice(t.{name}, ends[start] + 1, ends[stop] - ends[start]) AS history_{name}"
        for name in ITEM
    )
}
FROM timelines t LATERAL VIEW inline(targets) target
"""


def main() -> None:
    job = Job.from_arguments()
    spark = (
        SparkSession.Builder()
        .config("spark.driver.memory", "6g")
        .config("spark.sql.shuffle.partitions", 4 * (os.cpu_count() or 1))
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.log.level", "ERROR")
        .getOrCreate()
    )
    for log in ("search", "feed", "clicks", "orders"):
        spark.read.parquet(*job.files(log)).createTempView(log)
    units = spark.sql(UNITS)
    if job.kept:
        units.write.parquet(str(job.kept), "append", compression="zstd")
        units = spark.read.parquet(str(job.kept))
    if not job.units_only:
        units.createTempView("units")
        examples = spark.sql(EXAMPLES, {"start": job.start})
        # With no dictionary, zstd finds each copy of a history in the example before it.
        writer = examples.write.option("parquet.enable.dictionary", "false")
        writer.parquet(str(job.out), "overwrite", compression="zstd")


if __name__ == "__main__":
    main()
