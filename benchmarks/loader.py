"""`ShardLoader` against loaders of history that is copied into each example, on one core.

    python -m benchmarks.loader

All yield the same columns of the same simulated logs, as packed tensors. The peers read a sample
of the examples, with the future hidden beforehand, and are not charged for writing it.
`ShardLoader` is timed over a whole epoch: planning, checksums, decoding, shuffling and hiding.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
from rich.console import Console
from rich.table import Table

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.model.loader import ShardLoader
from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.simulator import WORKLOADS, simulate
from ctxunits.schemas.batch import Batch

SIMULATIONS = {
    "long": replace(WORKLOADS["standard"], requests=30_000, users=6_000),
    "short": replace(WORKLOADS["standard"], requests=30_000, max_units=8),
}
PARQUET_EXAMPLES, WEBDATASET_EXAMPLES = 100_000, 5_000
REPEATS = 3

Levels = dict[str, tuple[Array, dict[str, Array]]]
"""For units, items and candidates: each example's offsets, and the columns."""


def build_lake(folder: Path, name: str) -> str:
    config = load_config(simulate(folder, SIMULATIONS[name]).config)
    # The peers would have to store derived features too, so the comparison leaves them out.
    features = config.features.model_validate({**dict(config.features), "derived": False})
    build(config.model_copy(update={"features": features}))
    return config.output


def levels_of(batch: Batch[Any]) -> Levels:
    units, items, labels = batch.units, batch.items, batch.labels
    per_unit = {"sizes": np.diff(units.item_offsets), "ages": units.ages, **units.features}
    per_item = {"positions": items.positions, "feedback": items.feedback, **items.features}
    return {
        "units": (batch.example_offsets, per_unit),
        "items": (units.item_offsets[batch.example_offsets], per_item),
        "labels": (labels.offsets, {"click": labels.actions[:, 0], "shown_at": labels.positions}),
    }


def stored_order(lake: str, count: int, size: int) -> Iterator[Levels]:
    """The first examples, user by user: the order in which copies of history compress best."""
    snapshot = Snapshot.open(lake)
    for block in snapshot.blocks():
        gatherer = snapshot.gatherer(block)
        for start in range(0, len(gatherer) - size, size):
            yield levels_of(gatherer.batch(np.arange(start, start + size)))
            count -= size
            if count <= 0:
                return


def write_parquet(lake: str, path: Path, size: int) -> None:
    tables = (
        pa.table(
            {
                name: pa.ListArray.from_arrays(offsets, values)
                for offsets, columns in levels.values()
                for name, values in columns.items()
            }
        )
        for levels in stored_order(lake, PARQUET_EXAMPLES, 4 * size)
    )
    first = next(tables)
    with pq.ParquetWriter(path, first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def read_parquet(path: Path, size: int) -> Iterator[int]:
    for rows in pq.ParquetFile(path).iter_batches(size, use_threads=False):
        for column in rows.columns:
            torch.from_numpy(column.values.to_numpy(zero_copy_only=False))
            torch.from_numpy(column.offsets.to_numpy())
        yield len(rows)


def write_samples(lake: str, arrays: Path, raw: Path) -> dict[str, np.dtype[Any]]:
    """A sample per example: as usual with an `.npy` per column, and tuned, as three raw members."""
    with webdataset.TarWriter(str(arrays)) as usual, webdataset.TarWriter(str(raw)) as tuned:
        for number, levels in enumerate(stored_order(lake, WEBDATASET_EXAMPLES, 1)):
            key = {"__key__": str(number)}
            columns = {name: part for _, parts in levels.values() for name, part in parts.items()}
            usual.write(key | {f"{name}.npy": values for name, values in columns.items()})
            records = {
                level: np.rec.fromarrays(list(parts.values()), names=list(parts))
                for level, (_, parts) in levels.items()
            }
            tuned.write(key | {level: rows.tobytes() for level, rows in records.items()})
    return {level: rows.dtype for level, rows in records.items()}


def read_arrays(path: Path, size: int) -> Iterator[int]:
    samples = webdataset.WebDataset(str(path), shardshuffle=False).shuffle(1000).decode()
    for batch in samples.listed(size):
        for name in batch[0]:
            if name.endswith(".npy"):
                torch.from_numpy(np.concatenate([sample[name] for sample in batch]))
                torch.from_numpy(np.cumsum([len(sample[name]) for sample in batch]))
        yield len(batch)


def read_raw(path: Path, types: dict[str, np.dtype[Any]], size: int) -> Iterator[int]:
    for batch in webdataset.WebDataset(str(path), shardshuffle=False).shuffle(1000).listed(size):
        for level, dtype in types.items():
            records = np.frombuffer(b"".join(sample[level] for sample in batch), dtype)
            torch.from_numpy(np.cumsum([len(sample[level]) // dtype.itemsize for sample in batch]))
            for name in dtype.names or ():
                torch.from_numpy(records[name].copy())
        yield len(batch)


def rate(sizes: Callable[[], Iterable[int]]) -> float:
    """Examples a second of CPU time, over all threads: the best of a few passes."""
    rates = []
    for _ in range(REPEATS):
        start = time.process_time()
        examples = sum(sizes())
        rates.append(examples / (time.process_time() - start))
    return max(rates)


def describe_mixing(lake: str) -> tuple[int, float, str]:
    """A batch's examples, their history units, and how well users are mixed."""
    snapshot = Snapshot.open(lake)
    parts = [
        (g.examples.ids, g.units.users[g.examples.units])
        for g in map(snapshot.gatherer, snapshot.blocks())
    ]
    ids, users = map(np.concatenate, zip(*parts, strict=True))
    by_id = np.argsort(ids)
    places, units = [], 0
    for batch in ShardLoader(lake):
        places.append(by_id[np.searchsorted(ids, batch.example_ids.numpy(), sorter=by_id)])
        units += len(batch.units.ages) - len(batch)
    order = np.concatenate(places)
    cuts = np.cumsum([len(batch) for batch in places])[:-1]

    def users_in_a_batch(order: Array) -> float:
        return float(np.mean([len(np.unique(batch)) for batch in np.split(users[order], cuts)]))

    stored = np.arange(len(ids))
    mixing = (
        f"Users in a batch: {users_in_a_batch(order):,.0f}, against "
        f"{users_in_a_batch(np.random.default_rng(0).permutation(stored)):,.0f} in a full shuffle "
        f"and {users_in_a_batch(stored):,.0f} in stored order."
    )
    return len(ids) // len(places), units / len(ids), mixing


def compare(lake: str, scratch: Path) -> Table:
    size, units, mixing = describe_mixing(lake)
    parquet, arrays, raw = scratch / "copies.parquet", scratch / "arrays.tar", scratch / "raw.tar"
    write_parquet(lake, parquet, size)
    types = write_samples(lake, arrays, raw)
    ours = rate(lambda: map(len, ShardLoader(lake)))
    peers = {
        "WebDataset, a sample per example, .npy columns": rate(lambda: read_arrays(arrays, size)),
        "WebDataset, a sample per example, raw records": rate(lambda: read_raw(raw, types, size)),
        "Parquet, history copied, unshuffled": rate(lambda: read_parquet(parquet, size)),
    }
    title = f"{units:.0f} units of history, {size:,} examples a batch"
    table = Table("Loader", "Examples/s", "ShardLoader is", title=title, caption=mixing)
    table.add_row("ShardLoader", f"{ours:,.0f}")
    for name, theirs in peers.items():
        table.add_row(name, f"{theirs:,.0f}", f"{ours / theirs:,.1f}×")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lake", help="measure this lake, whose features must all be scalars")
    # Arrow's arrays are read-only. The peer is spared the copy that this warning asks for.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    given = parser.parse_args().lake
    with tempfile.TemporaryDirectory() as scratch:
        lakes = [given] if given else [build_lake(Path(scratch, n), n) for n in SIMULATIONS]
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for lake in lakes:
            Console().print(compare(lake, Path(scratch)))


if __name__ == "__main__":
    main()
