"""`ctxunits build` beside the same job in Polars, DuckDB and Spark SQL, from raw logs.

    python -m benchmarks.pipeline.compare [backfill] [spark] [daily]

Each is timed as a whole process, and must give the same counts as the others.
"""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.pipeline.measure import (
    HEADINGS,
    Usage,
    measure,
    megabytes,
    print_heading,
    print_row,
    size_of,
)
from benchmarks.pipeline.workloads import Bench, Workload, run_cases
from ctxunits.jobs.process import ALLOCATORS
from ctxunits.pipelines.shards.index import day_number
from ctxunits.pipelines.shards.snapshot import Snapshot

PEERS = {"Polars with PyArrow": "polars_arrow", "DuckDB": "duckdb_sql", "Spark SQL": "spark_sql"}
EMBEDDED = ("Polars with PyArrow", "DuckDB")


def backfill(bench: Bench) -> None:
    workload = bench.workload()
    _compare("Backfill of 30 days", workload, workload.backfill(), workload.days, EMBEDDED)


def spark(bench: Bench) -> None:
    workload = bench.workload()
    ours = workload.backfill("--engine", "spark")
    _compare("Backfill of 30 days on Spark", workload, ours, workload.days, ["Spark SQL"])


def daily(bench: Bench) -> None:
    workload = bench.workload("daily", alter=_build_earlier_days, requests=200_000)
    shutil.rmtree(workload.lake, ignore_errors=True)
    shutil.copytree(workload.folder / "earlier", workload.lake, copy_function=os.link)
    last = workload.days[-1]
    ours = measure(workload.build("--day", last))
    _compare("One more day at 200,000 requests a day", workload, ours, [last], EMBEDDED, kept=True)


def _build_earlier_days(workload: Workload) -> None:
    *earlier, last = workload.days
    workload.backfill("--as-of", f"{last}T08:00", "--day", earlier[-1])
    # The last day's logs arrive after that build, so the day before has to be checked again.
    for path in workload.folder.glob(f"logs/*/{last}.parquet"):
        path.touch()
    workload.lake.rename(workload.folder / "earlier")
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
    return measure([*command, *arguments], ALLOCATORS)


def _compare(
    title: str,
    workload: Workload,
    ours: Usage,
    days: Sequence[date],
    peers: Sequence[str],
    *,
    kept: bool = False,
) -> None:
    snapshot = Snapshot.open(str(workload.lake), (str(days[0]), str(days[-1])))
    size = sum(size_of(workload.lake / "shards" / name) for name in {*snapshot.versions.values()})
    counts = _count_shards(snapshot)
    print_heading(title, "", *HEADINGS, "Examples, MB", "Its time / ours", "Its bytes / ours")
    print_row("ctxunits", *ours.cells(), megabytes(size), "", "")
    for peer in peers:
        theirs, out = _run_peer(peer, workload, days, kept=kept), workload.folder / "out"
        ratios = (f"{ratio:.1f}" for ratio in (theirs.wall / ours.wall, size_of(out) / size))
        print_row(peer, *theirs.cells(), megabytes(size_of(out)), *ratios)
        if (found := _count_parquet(out)) != counts:
            raise SystemExit(f"{peer} counts {found}, but the shards hold {counts}")
        shutil.rmtree(out)
    print("\nAll agree on", ", ".join(f"{count:,} {what}" for what, count in counts.items()))


def _count_shards(snapshot: Snapshot) -> Counter[str]:
    counts: Counter[str] = Counter()
    days = list(map(day_number, snapshot.days))
    for block in snapshot.blocks():
        index, timelines = snapshot.index(block), snapshot.timelines(block)
        wanted = np.isin(index.day, days)
        counts["examples"] += int(wanted.sum())
        counts["target items"] += int(index.candidates[wanted].sum())
        counts["history units"] += int(index.history_units[wanted].sum())
        is_target = np.isin(timelines.units["day"].cast("int32").fill_null(0), days)
        rows = np.repeat(is_target, timelines.units["rows"])
        counts["clicks"] += pc.count(timelines.items["action.click"].filter(rows)).as_py()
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
