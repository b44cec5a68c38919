"""The peak memory of a build under default settings, on logs that strain it.

python -m benchmarks.pipeline.memory [vectors] [items] [floods] [--scale 10]

Set BENCHMARK_ENGINE=spark to measure local Spark instead.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import yaml

from benchmarks.pipeline.measure import (
    HEADINGS,
    ctxunits,
    measure,
    megabytes,
    print_heading,
    print_row,
    size_of,
)
from benchmarks.pipeline.workloads import Bench, run_cases

_FIRST, _DAYS, _DAY = date(2026, 3, 1), 3, 86_400_000
_START = (_FIRST - date(1970, 1, 1)).days * _DAY
_LIST, _WIDTH, _FILE_ROWS, _ROWS_A_CLICK = 10, 128, 2_000_000, 47
_COLUMNS = {"request_id": "req", "user_id": "uid", "item_id": "sku", "time": "ts"}

Alter = Callable[[pl.DataFrame], pl.DataFrame]
_ROW = pl.col("row")
_LIST_NUMBER = _ROW // _LIST


def vectors(bench: Bench) -> None:
    rows, ids = round(3_000_000 * bench.scale), round(10_000 * bench.scale)
    _heading(f"A vector of {_WIDTH} numbers from a table")
    for role, key, count in (("items", "item_id", ids), ("users", "user_id", rows // 100)):
        folder = bench.folder / f"vectors-{role}"
        config = _write_logs(folder, rows, ids)
        values = np.random.default_rng(0).standard_normal((count, _WIDTH), np.float32)
        table = pl.DataFrame({"id": np.arange(count), "wide": values})
        table.cast({"wide": pl.List(pl.Float32)}).write_parquet(folder / "table.parquet")
        source = {"role": role, "path": "table.parquet", "columns": {key: "id"}, "static": ["wide"]}
        config["sources"]["table"] = source
        config["features"] = {role[:-1]: {"wide": {"kind": "vector", "width": _WIDTH}}}
        _build(f"Of {count:,} {role}", folder, config, rows)


def items(bench: Bench) -> None:
    rows, folder = round(20_000_000 * bench.scale), bench.folder / "items"
    _heading("Item statistics")
    config = _write_logs(folder, rows, 1, lambda shown: shown.with_columns(sku=_ROW))
    _build(f"{rows:,} items", folder, config, rows)


def floods(bench: Bench) -> None:
    """In each, all rows but those of every hundredth list are the flood's."""
    rows, folder = round(10_000_000 * bench.scale), bench.folder / "floods"
    is_flood = _LIST_NUMBER % 100 > 0

    def flooded(**columns: object) -> Alter:
        return lambda shown: shown.with_columns(
            pl.when(is_flood).then(pl.lit(value)).otherwise(name).alias(name)
            for name, value in columns.items()
        )

    def lacking_both(shown: pl.DataFrame) -> pl.DataFrame:
        named = shown.with_columns(pl.when(_LIST_NUMBER % 1000 > 0).then("uid"))
        return flooded(uid=-1, req=None)(named)

    _heading("Floods")
    cases: dict[str, tuple[Alter, Alter]] = {
        "One request id, of many users": (flooded(req=-1), lambda clicks: clicks.drop("uid")),
        "One request id, of no user": (flooded(req=-1, uid=None), lambda clicks: clicks),
        "One user, in logs that lack both ids": (lacking_both, lambda clicks: clicks),
        "One user, with logins": (
            flooded(uid=-1),
            lambda clicks: clicks.with_columns(pl.col("uid") + (_ROW % 1000 == 0)),
        ),
    }
    for name, (of_shown, of_clicks) in cases.items():
        _build(name, folder, _write_logs(folder, rows, 10_000, of_shown, of_clicks), rows)


def _lists(rows: int, items: int) -> Iterator[tuple[date, pl.DataFrame]]:
    """Yields lists that are spread evenly over the days, in frames of one day each."""
    lists, users = rows // _LIST, max(1, rows // 100)
    for day in range(_DAYS):
        first, stop = (lists * number // _DAYS * _LIST for number in (day, day + 1))
        for start in range(first, stop, _FILE_ROWS):
            numbers = pl.DataFrame({"row": np.arange(start, min(start + _FILE_ROWS, stop))})
            shown = numbers.with_columns(
                req=_LIST_NUMBER,
                uid=(_LIST_NUMBER.hash(1) % users).cast(pl.Int64),
                sku=(_ROW.hash(2) % items).cast(pl.Int64),
                ts=_START + _LIST_NUMBER * (_DAYS * _DAY - 60_000) // lists,
            )
            yield _FIRST + timedelta(day), shown


def _write_logs(
    folder: Path,
    rows: int,
    items: int,
    of_shown: Alter = lambda shown: shown,
    of_clicks: Alter = lambda clicks: clicks,
) -> dict[str, Any]:
    """Writes a log of exposures and one of clicks, and returns their config."""
    shutil.rmtree(folder, ignore_errors=True)
    sources: dict[str, Any] = {}
    for number, (day, lists) in enumerate(_lists(rows, items)):
        shown = of_shown(lists)
        clicks = shown.filter(_ROW % _ROWS_A_CLICK == 0).with_columns(pl.col("ts") + 5_000)
        for role, frame in (("exposures", shown), ("actions", of_clicks(clicks))):
            frame.drop("row").write_parquet(folder / role / f"{day}/{number}.parquet", mkdir=True)
            columns = {key: name for key, name in _COLUMNS.items() if name in frame.columns}
            sources[role] = {"role": role, "path": f"{role}/*/*.parquet", "columns": columns}
    sources["actions"]["action"] = "click"
    return {"sources": sources}


def _heading(title: str) -> None:
    print_heading(title, "Case", "Rows", *HEADINGS, "Without Java, MB", "Lake, MB")


def _build(name: str, folder: Path, config: dict[str, Any], rows: int) -> None:
    (file := folder / "pipeline.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    engine = os.environ.get("BENCHMARK_ENGINE", "local")
    # The gate stops a flood, and then the build would not be measured to its end.
    used = measure(ctxunits("build", file, "--engine", engine, "--override", "a benchmark"))
    sizes = map(megabytes, (used.own_peak, size_of(folder / "lake")))
    print_row(name, f"{rows:,}", *used.cells(), *sizes)
    shutil.rmtree(folder)


if __name__ == "__main__":
    run_cases(__doc__, {"vectors": vectors, "items": items, "floods": floods})
