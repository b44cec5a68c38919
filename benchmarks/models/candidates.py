"""Whether a model's mean score depends on how many candidates a `Scorer` is sent at once.

python -m benchmarks.models.candidates {ranklens,simulated} FOLDER RUN

FOLDER holds the `lake` that RUN was trained on. The same items are scored for the log's last few
users, in a random order and cut into requests of each size.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ctxunits import Scorer

SIZES = (10, 50, 300, 1500)
USERS = 5

Request = dict[str, Any]
Requests = Callable[[int], Iterator[Request]]


def ranklens(_: Path) -> Requests:
    events = pl.read_ndjson(
        Path(os.environ["CTXUNITS_DATA"], "ranklens", "events.jsonl.gz"),
        schema=dict.fromkeys(["event", "id", "user", "timestamp", "item"], pl.String),
    )
    films = events.filter(event="item").select(id="item").unique(maintain_order=True)
    rankings = events.filter(event="ranking").sort("timestamp", "id")
    last = rankings.unique("user", keep="last", maintain_order=True).tail(USERS).drop("item")
    return lambda size: (
        {"fields": fields | {"items": items.to_dicts()}}
        for fields, items in _cut(last, films, size)
    )


def simulated(folder: Path) -> Requests:
    """The shop has too few items, so they come again under new ids."""
    shown = pl.read_parquet(folder / "logs" / "feed" / "*.parquet").sort("ts", "req")
    known = shown.select("sku", "category", "price").unique("sku", maintain_order=True)
    copies = -(-max(SIZES) // len(known))
    items = pl.concat(known.with_columns(pl.col("sku") + n * 10**6) for n in range(copies))
    last = shown.drop_nulls("uid").unique("uid", keep="last", maintain_order=True).tail(USERS)
    last = last.select("uid", "ts", "device", surface=pl.lit("feed"))
    return lambda size: (
        {"fields": fields, "candidates": part} for fields, part in _cut(last, items, size)
    )


def _cut(
    requests: pl.DataFrame, items: pl.DataFrame, size: int
) -> Iterator[tuple[dict[str, Any], pl.DataFrame]]:
    for seed, fields in enumerate(requests.to_dicts()):
        for part in items.sample(max(SIZES), shuffle=True, seed=seed).iter_slices(size):
            yield fields, part


def main() -> None:
    logs = {"ranklens": ranklens, "simulated": simulated}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", choices=logs)
    parser.add_argument("folder", type=Path)
    parser.add_argument("run", type=Path)
    options = parser.parse_args()
    requests = logs[options.logs](options.folder)
    scorer = Scorer(options.run, lake=options.folder / "lake")
    for size in SIZES:
        scores = np.concatenate([scorer.score(request).click_at(0) for request in requests(size)])
        print(f"{size:5,} candidates: mean click probability {scores.mean():.4f}", flush=True)


if __name__ == "__main__":
    main()
