"""How the embedded engine's cost follows the size and the shape of the logs.

python -m benchmarks.pipeline.scale [size] [shapes] [commands]
"""

from collections.abc import Callable
from datetime import date

from benchmarks.pipeline import shapes
from benchmarks.pipeline.measure import (
    HEADINGS,
    ctxunits,
    measure,
    megabytes,
    print_heading,
    print_row,
    size_of,
)
from benchmarks.pipeline.workloads import Bench, Workload, run_cases

_LONG_AGO = date(2025, 1, 1)

SHAPES: dict[str, Callable[[Bench], Workload]] = {
    "Standard": lambda bench: bench.workload(),
    "CSV": lambda bench: bench.workload("csv", 1, shapes.as_csv),
    "JSON Lines": lambda bench: bench.workload("json", 1, shapes.as_json_lines),
    "Ids of 32 characters": lambda bench: bench.workload("ids", 1, shapes.with_long_ids),
    "One user with 1% of rows": lambda bench: bench.workload("heavy", 1, shapes.with_heavy_user),
    "Pools of 300": lambda bench: bench.workload("pools", 0.025, pool=300, log_candidates=True),
    "100 features": lambda bench: bench.workload("wide", 0.1, shapes.with_100_features),
    "A year of small days": lambda bench: bench.workload("year", 0.02, days=365, start=_LONG_AGO),
}


def size(bench: Bench) -> None:
    _backfills(
        "Ten times the size",
        {"Standard": bench.workload(), "Ten times": bench.workload("tenfold", 10)},
    )


def shape(bench: Bench) -> None:
    _backfills("Shapes of logs", {name: make(bench) for name, make in SHAPES.items()})


def commands(bench: Bench) -> None:
    standard, year = bench.workload(), SHAPES["A year of small days"](bench)
    for workload in (standard, year):
        measure(workload.build())
    timed = {
        "`--help`": ctxunits("--help"),
        "`dump --request`": ctxunits("dump", standard.config, "--request", 1000),
        "`status`": ctxunits("status", standard.config),
        "`status`, a year": ctxunits("status", year.config),
        "`build` with nothing to do": standard.build(),
        "`build` with nothing to do, a year": year.build(),
    }
    print_heading("Commands", "", *HEADINGS[:2])
    for name, command in timed.items():
        print_row(name, *measure(command).cells()[:2])


def _backfills(title: str, workloads: dict[str, Workload]) -> None:
    print_heading(title, "", "Requests", "Logs, MB", *HEADINGS, "Shards, MB", "Units, MB")
    for name, workload in workloads.items():
        requests = workload.simulation.days * workload.simulation.requests
        logs, usage = megabytes(size_of(workload.folder / "logs")), workload.backfill()
        sizes = (megabytes(size_of(workload.lake / folder)) for folder in ("shards", "units"))
        print_row(name, f"{requests:,}", logs, *usage.cells(), *sizes)


if __name__ == "__main__":
    run_cases(__doc__, {"size": size, "shapes": shape, "commands": commands})
