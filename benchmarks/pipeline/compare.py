"""`ctxunits build` beside the same job in Polars, DuckDB and Spark SQL, from raw logs.

    python -m benchmarks.pipeline.compare [backfill] [spark] [daily]

Each is timed as a whole process, and must give the same counts as the others.
"""

import shutil
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.pipeline.epochs import read_parquet, read_shards
from benchmarks.pipeline.measure import (
    HEADINGS,
    Usage,
    measure,
    megabytes,
    print_heading,
    print_row,
    size_of,
)
from benchmarks.pipeline.workloads import FEATURES, Bench, Workload, run_cases
from ctxunits.jobs.process import ALLOCATORS
from ctxunits.pipelines.shards.snapshot import Snapshot

PEERS = {"Polars with PyArrow": "polars_arrow", "DuckDB": "duckdb_sql", "Spark SQL": "spark_sql"}
EMBEDDED = ("Polars with PyArrow", "DuckDB")
PEER_ALLOCATORS = ALLOCATORS | {
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:10000,oversize_threshold:0",
    "MIMALLOC_PURGE_DELAY": "10000",
}
"""Ours, but freed memory is kept for longer, since the peers' steps are longer."""

Runs = Mapping[str, tuple[str, Mapping[str, str]]]
"""Builds of ours by name, each with one of `FEATURES` and its environment variables."""
PLAIN_RUNS: Runs = {f"ctxunits, {features}": (features, {}) for features in FEATURES}


def backfill(bench: Bench) -> None:
    _compare_backfills("Backfill of 30 days", bench.workload(), EMBEDDED, PLAIN_RUNS)


def spark(bench: Bench) -> None:
    """Under Connect a build starts a server of its own, which counts in its time and memory."""
    release = version("pyspark")
    server = "--conf spark.connect.grpc.binding.address=127.0.0.1"
    if release.startswith("3."):
        server += f" --packages org.apache.spark:spark-connect_2.12:{release}"
    connect = {"SPARK_REMOTE": "local[*]", "PYSPARK_SUBMIT_ARGS": f"{server} pyspark-shell"}
    runs = {"ctxunits through Connect, " + FEATURES[0]: (FEATURES[0], connect), **PLAIN_RUNS}
    title = f"The same on Spark {release}"
    _compare_backfills(title, bench.workload(), ["Spark SQL"], runs, "--engine", "spark")


def daily(bench: Bench) -> None:
    """Every tool starts from what it kept of 29 days. An epoch over the new day follows."""
    logs = bench.workload("daily", alter=_keep_peers_units, requests=200_000)
    *earlier, last = logs.days
    ours = {}
    for features in FEATURES:
        workload = logs.variant("daily", features)
        measure(workload.build("--as-of", f"{last}T08:00", "--day", earlier[-1]))
        # The last day's logs arrive after that build, so the day before has to be checked again.
        for path in logs.folder.glob(f"logs/*/{last}.parquet"):
            path.touch()
        before = size_of(workload.lake / "shards")
        usage = measure(workload.build("--day", last))
        written = size_of(workload.lake / "shards") - before
        ours[features] = usage, written, read_shards(workload.lake, last, last)
    counts = _count_shards(Snapshot.open(workload.lake, last))

    ratios = [
        f"{what} / ours, {kind}" for what in ("Its time", "With an epoch") for kind in FEATURES
    ]
    title = "One more day at 200,000 requests a day"
    print_heading(title, "", *HEADINGS, "Examples, MB", "Epoch, s", *ratios)
    for features, (usage, written, epoch) in ours.items():
        cells = (*usage.cells(), megabytes(written), f"{epoch.wall:.1f}", *[""] * len(ratios))
        print_row(f"ctxunits, {features}", *cells)
    for peer in EMBEDDED:
        theirs, out = _run_peer(peer, logs, [last], kept=True), logs.folder / "out"
        reading = read_parquet(out).wall
        alone = [theirs.wall / usage.wall for usage, _, _ in ours.values()]
        both = [(theirs.wall + reading) / (u.wall + epoch.wall) for u, _, epoch in ours.values()]
        figures = (f"{figure:.1f}" for figure in (reading, *alone, *both))
        print_row(peer, *theirs.cells(), megabytes(size_of(out)), *figures)
        _check_agrees(peer, out, counts)
    _print_agreed(counts)


def _keep_peers_units(workload: Workload) -> None:
    earlier = workload.days[:-1]
    for peer in EMBEDDED:
        for start in range(0, len(earlier), 5):
            _run_peer(peer, workload, earlier[start : start + 5], "--units-only", kept=True)


def _run_peer(
    peer: str, workload: Workload, days: Sequence[date], *options: str, kept: bool
) -> Usage:
    folder, module = workload.folder, PEERS[peer]
    shutil.rmtree(folder / "out", ignore_errors=True)
    command = [sys.executable, "-m", f"benchmarks.pipeline.peers.{module}"]
    keeping = ["--kept", folder / module] if kept else []
    arguments = [folder / "logs", folder / "out", days[0], days[-1], *keeping, *options]
    return measure([*command, *arguments], PEER_ALLOCATORS)


def _compare_backfills(
    title: str, logs: Workload, peers: Sequence[str], runs: Runs, *options: str
) -> None:
    print_heading(title, "", *HEADINGS, "Examples, MB")
    walls, counts = {}, {}
    for name, (features, environment) in runs.items():
        workload = logs.variant("backfill", features)
        ours = measure(workload.build(*options), environment)
        print_row(name, *ours.cells(), megabytes(size_of(workload.lake / "shards")))
        walls[name] = ours.wall
        counts[name] = _count_shards(Snapshot.open(workload.lake, (logs.days[0], logs.days[-1])))
    agreed, *others = counts.values()
    if any(other != agreed for other in others):
        raise SystemExit(f"the shards differ: {counts}")
    ratios = []
    for peer in peers:
        theirs, out = _run_peer(peer, logs, logs.days, kept=False), logs.folder / "out"
        print_row(peer, *theirs.cells(), megabytes(size_of(out)))
        ratios.append([peer, *(f"{theirs.wall / wall:.1f}" for wall in walls.values())])
        _check_agrees(peer, out, agreed)
    print_heading("Its time / ours", "", *walls)
    for row in ratios:
        print_row(*row)
    _print_agreed(agreed)


def _check_agrees(peer: str, out: Path, counts: Counter[str]) -> None:
    if (found := _count_parquet(out)) != counts:
        raise SystemExit(f"{peer} counts {found}, but the shards hold {counts}")
    shutil.rmtree(out)


def _print_agreed(counts: Counter[str]) -> None:
    print("\nAll agree on", ", ".join(f"{count:,} {what}" for what, count in counts.items()))


def _count_shards(snapshot: Snapshot) -> Counter[str]:
    counts: Counter[str] = Counter()
    for block in snapshot.blocks():
        index, gatherer = snapshot.index(block), snapshot.gatherer(block)
        counts["examples"] += len(index.time)
        counts["target items"] += int(index.candidates.sum())
        counts["history units"] += int(index.history_units.sum())
        counts["clicks"] += int((gatherer.items.feedback[gatherer.examples.shown_rows] & 1).sum())
    return counts


def _count_parquet(folder: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for path in folder.glob("*.parquet"):
        for batch in pq.ParquetFile(path).iter_batches(columns=["action", "history_size"]):
            counts["examples"] += len(batch)
            counts["target items"] += len(batch["action"].flatten())
            counts["history units"] += len(batch["history_size"].flatten())
            counts["clicks"] += pc.sum(batch["action"].flatten()).as_py()
    return counts


if __name__ == "__main__":
    run_cases(__doc__, {"backfill": backfill, "spark": spark, "daily": daily})
