"""The job in DuckDB.

A user's targets are unnested beside that user's timeline. A join would copy the whole timeline for
each of them, and a window of 256 rows is slower still.
"""

import duckdb

from benchmarks.pipeline.peers import job as rules
from benchmarks.pipeline.peers.job import ITEM, UNIT, Job

UNITS = f"""
WITH shown AS (
    SELECT *, {rules.SEARCH} AS domain FROM read_parquet($search)
    UNION ALL SELECT *, {rules.FEED} FROM read_parquet($feed)
), clicks AS (
    SELECT req, sku, min(epoch_ms(ts)) AS clicked FROM read_parquet($clicks) GROUP BY ALL
), lists AS (
    SELECT req, any_value(uid) AS uid, min(epoch_ms(ts)) AS time, any_value(domain) AS domain,
        any_value(code(query)) AS query, any_value(code(device)) AS device,
        list_sort(list(DISTINCT {{
            pos: pos::TINYINT, sku: sku::INT, category: code(category), price: price::FLOAT,
            action: coalesce(clicked - epoch_ms(ts) BETWEEN 0 AND {rules.CLICK_WINDOW}, false)
                ::TINYINT
        }})) AS items
    FROM shown LEFT JOIN clicks USING (req, sku) GROUP BY req
)
SELECT uid, req, time AS known, time, domain::TINYINT AS domain, query, device,
    len(items)::SMALLINT AS size,
    {", ".join(f"[item.{name} FOR item IN items] AS {name}" for name in ITEM)}
FROM lists
UNION ALL
SELECT uid, 0, epoch_ms(ts) + {rules.EVENT_DELAY}, epoch_ms(ts), {rules.ORDERS}, 0, 0, 1,
    [sku::INT], [0::TINYINT], [code(category)], [price::FLOAT], [{rules.ORDER}::TINYINT]
FROM (SELECT DISTINCT * FROM read_parquet($orders))
"""

IS_TARGET = f"domain <> {rules.ORDERS} AND time >= $start"
EXAMPLES = f"""
WITH placed AS (
    SELECT *, row_number() OVER by_time AS place, rank() OVER by_time - 1 AS stop,
        sum(size) OVER (by_time ROWS UNBOUNDED PRECEDING)::INT AS item_end
    FROM units WHERE uid IN (SELECT uid FROM units WHERE {IS_TARGET})
    WINDOW by_time AS (PARTITION BY uid ORDER BY known)
), timelines AS (
    SELECT uid, list_prepend(0, list(item_end ORDER BY place)) AS ends,
        {", ".join(f"list({name} ORDER BY place) AS {name}" for name in UNIT)},
        {", ".join(f"flatten(list({name} ORDER BY place)) AS {name}" for name in ITEM)},
        list({{
            req: req, place: place, start: greatest(stop - {rules.MAX_UNITS}, 0), stop: stop
        }} ORDER BY place) FILTER ({IS_TARGET}) AS targets
    FROM placed GROUP BY uid
)
SELECT uid, t.req,
    {", ".join(f"{name}[t.place] AS {name}" for name in UNIT)},
    {", ".join(f"{name}[ends[t.place] + 1 : ends[t.place + 1]] AS {name}" for name in ITEM)},
    {", ".join(f"{name}[t.start + 1 : t.stop] AS history_{name}" for name in UNIT)},
    {", ".join(f"{n}[ends[t.start + 1] + 1 : ends[t.stop + 1]] AS history_{n}" for n in ITEM)}
FROM (SELECT * EXCLUDE (targets), unnest(targets) AS t FROM timelines)
"""

# With no dictionary, zstd finds each copy of a history in the example before it.
OPTIONS = """FORMAT parquet, COMPRESSION zstd, PER_THREAD_OUTPUT, ROW_GROUP_SIZE 8192,
    DICTIONARY_SIZE_LIMIT 0"""


def main() -> None:
    job = Job.from_arguments()
    database = duckdb.connect(config={"preserve_insertion_order": False})
    database.execute("CREATE MACRO code(text) AS (hash(text) >> 33)::INT")
    logs = {log: job.files(log) for log in ("search", "feed", "clicks", "orders")}
    if job.kept:
        path = str(job.kept / f"{job.last}.parquet")
        database.execute(f"COPY ({UNITS}) TO $path (COMPRESSION zstd)", {**logs, "path": path})
        database.read_parquet(str(job.kept / "*.parquet")).create_view("units")
    else:
        database.execute(f"CREATE TABLE units AS {UNITS}", logs)
    if not job.units_only:
        values = {"start": job.start, "out": str(job.out)}
        database.execute(f"COPY ({EXAMPLES}) TO $out ({OPTIONS})", values)


if __name__ == "__main__":
    main()
