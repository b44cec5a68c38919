"""Builds by `spark-submit` on a standalone cluster on loopback, whose workers have one core each.

python -m benchmarks.pipeline.cluster [workers] [driver] [loss]
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import psutil
import pyarrow as pa
import pyspark

from benchmarks.pipeline.measure import Usage, measure, megabytes, print_heading, print_row
from benchmarks.pipeline.workloads import Bench, Workload, run_cases
from ctxunits.pipelines.shards.snapshot import Snapshot

HOST = "127.0.0.1"
SPARK = Path(pyspark.__file__).parent
ENVIRONMENT = {
    "SPARK_HOME": str(SPARK),
    "SPARK_LOCAL_IP": HOST,
    "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
    "PYSPARK_PYTHON": sys.executable,
}


@dataclass(frozen=True)
class Cluster:
    master: str
    workers: list[psutil.Process]

    def backfill(self, workload: Workload, *options: object) -> Usage:
        """Measures the driver alone, since executors are the workers' children."""
        shutil.rmtree(workload.lake, ignore_errors=True)
        driver = workload.folder / "driver.py"
        driver.write_text("from ctxunits.jobs.cli import main\n\nmain()\n")
        submit = [
            *(SPARK / "bin/spark-submit", "--master", self.master),
            *("--driver-memory", "1g", "--executor-memory", "1g", "--executor-cores", 1),
            *("--total-executor-cores", len(self.workers)),
            *("--conf", "spark.scheduler.minRegisteredResourcesRatio=1"),
        ]
        build = ["build", workload.config, "--engine", "spark", *options]
        return measure([*submit, driver, *build], ENVIRONMENT)


def workers(bench: Bench) -> None:
    """The standard workload is mostly start-up on a cluster, so a busier one stands beside it."""
    _print_backfills("A backfill by one worker and by two", _busier(bench), [1, 2])


def driver(bench: Bench) -> None:
    _print_backfills("The same at the standard size", bench.workload(), [2])


def _busier(bench: Bench) -> Workload:
    return bench.workload("busier", requests=200_000)


def _print_backfills(title: str, workload: Workload, counts: list[int]) -> None:
    print_heading(
        title, "Requests", "Workers", "Wall, s", "Driver's Python, MB", "With its JVM, MB"
    )
    requests = workload.simulation.days * workload.simulation.requests
    for count in counts:
        with _cluster(count) as cluster:
            usage = cluster.backfill(workload)
        memory = map(megabytes, (usage.own_peak, usage.peak))
        print_row(f"{requests:,}", count, f"{usage.wall:.1f}", *memory)


def loss(bench: Bench) -> None:
    """An executor is killed once units are being written, and takes its shuffle files along."""
    workload, buckets = bench.workload(), ("--buckets", 12)
    workload.backfill(*buckets)
    expected = _digest(workload)
    shutil.rmtree(workload.lake)
    with _cluster(2) as cluster, ThreadPoolExecutor(1) as pool:
        build = pool.submit(cluster.backfill, workload, *buckets)
        while not any(workload.lake.glob("units/day=*/*.parquet")) and not build.done():
            time.sleep(0.1)
        (executor,) = cluster.workers[0].children()
        executor.kill()
        build.result()
    if _digest(workload) != expected:
        raise SystemExit("the build that lost an executor gave other units or shards")
    print("\nAfter losing an executor, the units and shards are those of the embedded engine")


def _digest(workload: Workload) -> list[int]:
    """Sums of row hashes: of the units table, and of the units and the items in the shards."""
    units = pl.read_delta(str(workload.lake / "units")).hash_rows().sum()
    snapshot = Snapshot.open(str(workload.lake))
    blocks = map(snapshot.timelines, snapshot.blocks())
    sums = ((_hash_rows(block.units), _hash_rows(block.items)) for block in blocks)
    return [int(units), *map(sum, zip(*sums, strict=True))]


def _hash_rows(table: pa.Table) -> int:
    rows = pl.DataFrame(table).with_columns(pl.col(pl.Categorical).cast(pl.String))
    return int(rows.hash_rows().sum())


@contextmanager
def _cluster(workers: int) -> Iterator[Cluster]:
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    master = f"spark://{HOST}:{port}"
    with ExitStack() as stack:
        stack.enter_context(_daemon("master.Master", "elected leader", "--port", port))
        options = ("--cores", 1, "--memory", "2g", master)
        started = (_daemon("worker.Worker", "registered with", *options) for _ in range(workers))
        yield Cluster(master, list(map(stack.enter_context, started)))


@contextmanager
def _daemon(name: str, ready: str, *options: object) -> Iterator[psutil.Process]:
    """Runs one of Spark's daemons, from when its log says `ready`."""
    command = [SPARK / "bin/spark-class", f"org.apache.spark.deploy.{name}"]
    command += map(str, ("--host", HOST, "--webui-port", 0, *options))
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        folders = dict.fromkeys(("SPARK_WORKER_DIR", "SPARK_LOCAL_DIRS"), folder)
        process = psutil.Popen(
            command, env=os.environ | ENVIRONMENT | folders, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            while ready not in log.read_text():
                if process.poll() is not None:
                    raise SystemExit(f"Spark's {name} did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait()


if __name__ == "__main__":
    run_cases(__doc__, {"workers": workers, "driver": driver, "loss": loss})
