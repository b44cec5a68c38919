"""Ways to alter simulated logs into the shapes that strain a pipeline."""

from collections.abc import Callable, Sequence

import polars as pl

from benchmarks.pipeline.workloads import Workload

_EXTRA_FEATURES = 96


def as_csv(workload: Workload) -> None:
    _convert(workload, "csv", pl.DataFrame.write_csv)


def as_json_lines(workload: Workload) -> None:
    _convert(workload, "jsonl", pl.DataFrame.write_ndjson)


def with_long_ids(workload: Workload) -> None:
    """Text of 32 characters or more, as UUIDs are, in place of small integers."""
    ids = pl.selectors.by_name("req", "uid", "sku", require_all=False)
    text = ids.hash(1).cast(pl.String).str.zfill(20) + ids.hash(2).cast(pl.String).str.head(12)
    _rewrite(workload, [text])


def with_heavy_user(workload: Workload) -> None:
    """One user gets every hundredth request, with its clicks."""
    user = pl.when(pl.col("req") % 100 == 0).then(0).otherwise("uid").alias("uid")
    _rewrite(workload, [user], ("search", "feed", "clicks"))


def with_100_features(workload: Workload) -> None:
    """Of the further ones, half are of items and half of contexts, and half of each are numbers."""
    columns = []
    with workload.editing_config() as config:
        for number in range(_EXTRA_FEATURES):
            scope, key = ("item", "sku") if number % 2 else ("context", "req")
            kind = "numeric" if number % 4 < 2 else "categorical"
            value = pl.col(key).hash(number) % 1000
            value = value / 8 if kind == "numeric" else value.cast(pl.String)
            columns.append(value.alias(f"f{number}"))
            config["features"][scope][f"f{number}"] = kind
    _rewrite(workload, columns, ("search", "feed"))


def _rewrite(workload: Workload, columns: list[pl.Expr], logs: Sequence[str] = ("*",)) -> None:
    for path in (path for log in logs for path in workload.folder.glob(f"logs/{log}/*.parquet")):
        pl.read_parquet(path.read_bytes()).with_columns(columns).write_parquet(path)


def _convert(workload: Workload, suffix: str, write: Callable[..., object]) -> None:
    for path in list(workload.folder.glob("logs/*/*.parquet")):
        write(pl.read_parquet(path), path.with_suffix(f".{suffix}"))
        path.unlink()
    with workload.editing_config() as config:
        for source in config["sources"].values():
            source["path"] = source["path"].replace(".parquet", f".{suffix}")
