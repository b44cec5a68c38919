"""Times one epoch in this process, with two threads: over a lake's shards, or a peer's Parquet."""

import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
import torch

from ctxunits.model.loader import ShardLoader

_THREADS = 2
_PARQUET_BATCH = 1_024


class Epoch(NamedTuple):
    wall: float
    cpu: float
    examples: int


def read_shards(lake: object, first: date, last: date, repeats: int = 2) -> Epoch:
    """From opening the lake to the last shuffled batch."""

    def read() -> int:
        return sum(map(len, ShardLoader(str(lake), days=(first, last), threads=_THREADS)))

    return _best(read, repeats)


def read_parquet(folder: Path) -> Epoch:
    """Every column as a tensor, in the stored order, which spares Parquet any shuffle."""

    def read_file(path: Path) -> int:
        examples = 0
        for rows in pq.ParquetFile(path).iter_batches(_PARQUET_BATCH, use_threads=False):
            for column in rows.columns:
                values = getattr(column, "values", column)
                torch.from_numpy(values.to_numpy(zero_copy_only=False))
            examples += len(rows)
        return examples

    def read() -> int:
        with ThreadPoolExecutor(_THREADS) as pool:
            return sum(pool.map(read_file, folder.glob("*.parquet")))

    with warnings.catch_warnings(action="ignore"):  # torch warns of Arrow's read-only arrays
        return _best(read, 2)


def _best(read: Callable[[], int], repeats: int) -> Epoch:
    """The quickest of some passes, since the first may load or compile kernels."""
    epochs = []
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        examples = read()
        epochs.append(Epoch(time.perf_counter() - wall, time.process_time() - cpu, examples))
    return min(epochs)
