"""The job in Polars with PyArrow: Polars forms the timelines, and Arrow copies and writes them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benchmarks.pipeline.peers import job as rules
from benchmarks.pipeline.peers.job import ITEM, UNIT, Job

EXAMPLES_A_FILE = 32_768
EXAMPLES_A_GROUP = 4_096


def make_units(job: Job) -> pl.LazyFrame:
    def scan(log: str, domain: int = 0) -> pl.LazyFrame:
        rows = pl.scan_parquet(job.files(log))
        return rows.with_columns(time=pl.col("ts").dt.epoch("ms"), domain=pl.lit(domain, pl.Int8))

    def code(name: str) -> pl.Expr:
        return pl.col(name).hash().cast(pl.Int32, wrap_numerical=True)

    item = pl.col("sku").cast(pl.Int32), code("category"), pl.col("price").cast(pl.Float32)
    position = pl.col("pos").cast(pl.Int8)
    clicks = scan("clicks").group_by("req", item[0]).agg(clicked=pl.col("time").min())
    clicked = (pl.col("clicked") - pl.col("time")).is_between(0, rules.CLICK_WINDOW)
    lists = (
        pl.concat([scan("search", rules.SEARCH), scan("feed", rules.FEED)])
        .select("req", "uid", "time", "domain", *item, position, code("query"), code("device"))
        .sort(pl.col("req") * 128 + pl.col("pos"))
        .filter(pl.any_horizontal(pl.col("req", "sku").diff() != 0).fill_null(True))
        .join(clicks, on=["req", "sku"], how="left", maintain_order="left")
        .with_columns(action=clicked.fill_null(False).cast(pl.Int8))
        .set_sorted("req")
        .group_by("req")
        .agg(pl.col("uid", "time", "domain", "query", "device").first(), *ITEM)
        .with_columns(known="time", size=pl.col("sku").list.len().cast(pl.Int16))
    )
    orders = (
        scan("orders", rules.ORDERS)
        .unique(["uid", "sku", "time"])
        .with_columns(*item, pos=pl.lit(0, pl.Int8), action=pl.lit(rules.ORDER, pl.Int8))
        .with_columns(
            *(pl.concat_list(name) for name in ITEM),
            req=pl.lit(0, pl.Int64),
            known=pl.col("time") + rules.EVENT_DELAY,
            size=pl.lit(1, pl.Int16),
            query=pl.lit(0, pl.Int32),
            device=pl.lit(0, pl.Int32),
        )
    )
    return pl.concat(units.select("uid", "req", "known", *UNIT, *ITEM) for units in (lists, orders))


def write_examples(units: pl.LazyFrame, job: Job) -> None:
    is_target = (pl.col("domain") != rules.ORDERS) & (pl.col("time") >= job.start)
    if job.kept:
        units = units.join(units.filter(is_target), on="uid", how="semi")
    timelines = units.sort("uid", "known").with_row_index("row").collect()

    def first_row(*keys: str) -> pl.Expr:
        opens = pl.any_horizontal(pl.col(key).ne_missing(pl.col(key).shift()) for key in keys)
        return pl.when(opens).then(pl.col("row").cast(pl.Int64)).forward_fill()

    stop = first_row("uid", "known")
    start = pl.max_horizontal(first_row("uid"), stop - rules.MAX_UNITS)
    targets = timelines.select("row", start=start, stop=stop).filter(
        timelines.select(is_target).to_series()
    )
    columns = {name: timelines[name].to_numpy() for name in ("uid", "req", *UNIT)}
    columns |= {name: timelines[name].explode().to_numpy() for name in ITEM}
    offsets = np.concatenate([[0], columns["size"].cumsum(dtype=np.int64)])
    parts = list(targets.iter_slices(EXAMPLES_A_FILE))
    paths = (job.out / f"{number}.parquet" for number in range(len(parts)))
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        list(pool.map(partial(_write_file, columns, offsets), parts, paths))


def _write_file(
    columns: dict[str, NDArray[np.generic]],
    offsets: NDArray[np.int64],
    targets: pl.DataFrame,
    path: Path,
) -> None:
    def group(some: pl.DataFrame) -> pa.Table:
        row, start, stop = (column.to_numpy() for column in some)
        table = {name: pa.array(columns[name][row]) for name in ("uid", "req", *UNIT)}
        table |= {name: _slices(columns[name], offsets[row], offsets[row + 1]) for name in ITEM}
        table |= {f"history_{name}": _slices(columns[name], start, stop) for name in UNIT}
        for name in ITEM:
            table[f"history_{name}"] = _slices(columns[name], offsets[start], offsets[stop])
        fields = (pa.field(name, column.type, nullable=False) for name, column in table.items())
        return pa.table(table, schema=pa.schema(fields))

    # With no dictionary, zstd finds each copy of a history in the example before it.
    options = {"use_dictionary": False, "write_statistics": False, "write_batch_size": 65_536}
    schema = group(targets.head(1)).schema
    with pq.ParquetWriter(path, schema, compression="zstd", **options) as writer:
        for some in targets.iter_slices(EXAMPLES_A_GROUP):
            writer.write_table(group(some))


def _slices(
    values: NDArray[np.generic], starts: NDArray[np.int64], stops: NDArray[np.int64]
) -> pa.ListArray:
    copied = pa.LargeListViewArray.from_arrays(starts, stops - starts, values).flatten()
    offsets = np.concatenate([[0], (stops - starts).cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, copied, pa.list_(pa.field("item", copied.type, False)))


def main() -> None:
    job = Job.from_arguments()
    units = make_units(job)
    if job.kept:
        units.sink_parquet(job.kept / f"{job.last}.parquet")
        units = pl.scan_parquet(job.kept)
    if not job.units_only:
        write_examples(units, job)


if __name__ == "__main__":
    main()
