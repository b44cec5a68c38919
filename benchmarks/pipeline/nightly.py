"""What a night costs as a lake ages, and what its layers cost to read.

    python -m benchmarks.pipeline.nightly [age] [month] [late] [year] [sparse] [long] [s3]

Each case runs with derived features off and with the default ones. Most set layers beside
`lake.standalone: true`, under which each night writes its users' histories again.
"""

import os
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta

import polars as pl
import s3fs

from benchmarks.pipeline.epochs import read_shards
from benchmarks.pipeline.measure import (
    HEADINGS,
    Usage,
    measure,
    megabytes,
    print_heading,
    print_row,
    size_of,
)
from benchmarks.pipeline.s3_server import BUCKET, counting_s3
from benchmarks.pipeline.workloads import FEATURES, Bench, Workload, run_cases
from ctxunits.jobs.build import build
from ctxunits.jobs.clean import clean
from ctxunits.jobs.compact import compact
from ctxunits.jobs.config import load_config
from ctxunits.pipelines.packing.reuse import MOST_LAYERS
from ctxunits.pipelines.shards.store import ShardStore

_LONG_AGO = date(2025, 1, 1)
_MONTH = 30
_STEP = 6
"""The most days that one build adds as layers, which sets a lake up sooner than nights do."""
_KINDS = {"Layers": False, "Standalone": True}


def age(bench: Bench) -> None:
    """Night 125 has the most layers behind it that any has, and the night after folds them."""
    logs = bench.workload("age", days=126, start=_LONG_AGO)
    days = logs.days
    for features in FEATURES:
        print_heading(f"Nights, {features}", "Night", *HEADINGS, "Shards, MB")
        young, old = (logs.variant(name, features) for name in ("young", "old"))
        _grow(young, days[:1], days[8])
        tenth, _ = _print_night(10, young, days[9])
        _grow(old, [days[124 - MOST_LAYERS]], days[123])
        usual, written = _print_night(125, old, days[124])
        _, with_base = _print_night("126, with a new base", old, days[125])
        pointers = ShardStore(old.lake).pointers(map(str, days[123:]))
        if len({pointer.sets[0] for pointer in pointers.values()}) != 2 or with_base < 2 * written:
            raise SystemExit("night 126 did not make the new base")
        backfilled = _backfilled_day(logs.variant("backfill", features, standalone=True))
        month = ((_MONTH - 1) * written + with_base) / _MONTH
        print(
            f"\nCPU after 125 days over that after 10: {usual.cpu / tenth.cpu:.2f}. Bytes over a "
            f"backfilled day's {backfilled / 1e6:.1f} MB: {written / backfilled:.1f}, and "
            f"{month / backfilled:.1f} over a month with its base."
        )


def month(bench: Bench) -> None:
    """Each day is built at 08:00 on the next, as a schedule would."""
    logs = bench.workload()
    first, last = logs.days[0], logs.days[-1]
    epochs = ("Epoch of 30 days, s", "Of the last day, s")
    print_heading("After 30 nightly builds", "Features", "Sets", "Shards, MB", *epochs)

    def print_state(features: str, state: str, workload: Workload) -> None:
        walls = (read_shards(workload.lake, start, last).wall for start in (first, last))
        size = megabytes(size_of(workload.lake / "shards"))
        print_row(features, state, size, *(f"{wall:.2f}" for wall in walls))

    for features in FEATURES:
        for kind, standalone in _KINDS.items():
            workload = logs.variant("month", features, standalone=standalone)
            config = load_config(workload.config)
            for day in logs.days:
                build(config, [day], as_of=datetime.combine(day + timedelta(1), time(8)))
            print_state(features, kind, workload)
        compact(config)
        clean(config, 0)
        print_state(features, "Compacted", workload)


def late(bench: Bench) -> None:
    """A file of clicks changes after 30 nights, so its day and all later ones are packed again."""
    logs = bench.workload("late")
    print_heading("A late file", "Features", "Days back", "Sets", *HEADINGS, "Shards, MB")
    for features in FEATURES:
        grown = logs.variant("grown", features)
        _grow(grown, logs.days[:1], logs.days[-1])
        for back in (3, 12):
            path = logs.folder / f"logs/clicks/{logs.days[-back]}.parquet"
            kept = path.rename(logs.folder / "kept.parquet")
            try:
                pl.read_parquet(kept).filter(pl.row_index() % 100 > 0).write_parquet(path)
                for kind, standalone in _KINDS.items():
                    workload = logs.variant("late", features, grown, standalone=standalone)
                    usage, written = _night(workload, logs.days[-1])
                    if not written:
                        raise SystemExit("the changed file made no new shards")
                    print_row(features, back, kind, *usage.cells(), _tenths(written))
            finally:
                kept.replace(path)


def year(bench: Bench) -> None:
    logs = bench.workload("look-back", 0.1, days=400, users=50_000, start=_LONG_AGO)
    _last_night("A full year's look-back, at 5,000 requests a day", logs)


def sparse(bench: Bench) -> None:
    logs = bench.workload("sparse", 0.4, days=45, users=470_000)
    _last_night("A tenth of the users come on a day, at 20,000 requests a day", logs)


def long(bench: Bench) -> None:
    logs = bench.workload("long", 0.2, days=90, users=1_000, max_units=4_096, start=_LONG_AGO)
    _last_night("Histories of 4,096 units, at 10,000 requests a day", logs)


def s3(bench: Bench) -> None:
    logs = bench.workload()
    last = logs.days[-1]
    columns = ("Requests", "Read, MB", "Written, MB")
    print_heading("The 30th day on S3", "Features", "Sets", "", *columns)
    with counting_s3() as counts:

        def print_counts(*names: str) -> None:
            print_row(
                *names, counts["requests"], _tenths(counts["read"]), _tenths(counts["written"])
            )
            counts.clear()

        for number, features in enumerate(FEATURES):
            grown = logs.variant("grown", features)
            _grow(grown, logs.days[:1], logs.days[-2])
            for kind, standalone in _KINDS.items():
                lake = f"s3://{BUCKET}/{kind}{number}"
                workload = logs.variant("s3", features, standalone=standalone, output=lake)
                _upload(grown, lake)
                counts.clear()
                measure(_night_command(workload, last))
                print_counts(features, kind, "The night")
                read_shards(lake, last, last, repeats=1)
                print_counts(features, kind, "An epoch over its day")


def _upload(workload: Workload, lake: str) -> None:
    """Copies the lake's files in the order in which they were written."""
    files = (path for path in workload.lake.rglob("*") if path.is_file())
    for path in sorted(files, key=os.path.getmtime):
        s3fs.S3FileSystem().pipe_file(
            f"{lake}/{path.relative_to(workload.lake)}", path.read_bytes()
        )


def _last_night(title: str, logs: Workload) -> None:
    """The night and an epoch over its day, with a base and half a month of layers behind it."""
    *earlier, last = logs.days
    print_heading(title, "Features", "Sets", *HEADINGS, "Shards, MB", "Epoch of the day, s")
    for features in FEATURES:
        grown = logs.variant("grown", features)
        _grow(grown, [earlier[-15]], earlier[-1])
        for kind, standalone in _KINDS.items():
            workload = logs.variant("night", features, grown, standalone=standalone)
            usage, written = _night(workload, last)
            epoch = read_shards(workload.lake, last, last)
            print_row(features, kind, *usage.cells(), _tenths(written), f"{epoch.wall:.2f}")


def _grow(workload: Workload, base: Sequence[date], last: date) -> None:
    """Publishes these days as a base, and then a layer for each day up to the last."""
    config, days = load_config(workload.config), workload.days
    later = days[days.index(base[-1]) + 1 : days.index(last) + 1]
    for step in (base, *(later[start : start + _STEP] for start in range(0, len(later), _STEP))):
        build(config, step, as_of=datetime.combine(step[-1] + timedelta(1), time()))


def _night_command(workload: Workload, day: date) -> Sequence[object]:
    """A build at midnight. The day before had open labels, so it is made and written again."""
    return workload.build("--day", day, "--as-of", day + timedelta(1))


def _night(workload: Workload, day: date) -> tuple[Usage, int]:
    """The cost of a night, and the bytes of the shards that it wrote."""
    before = size_of(workload.lake / "shards")
    usage = measure(_night_command(workload, day))
    return usage, size_of(workload.lake / "shards") - before


def _print_night(name: object, workload: Workload, day: date) -> tuple[Usage, int]:
    usage, written = _night(workload, day)
    print_row(name, *usage.cells(), _tenths(written))
    return usage, written


def _backfilled_day(workload: Workload) -> float:
    """The bytes of a day in a backfill of the first month, which repeats no earlier history."""
    build(load_config(workload.config), workload.days[:_MONTH])
    return size_of(workload.lake / "shards") / _MONTH


def _tenths(size: float) -> str:
    return f"{size / 1e6:,.1f}"


if __name__ == "__main__":
    cases = (age, month, late, year, sparse, long, s3)
    run_cases(__doc__, {case.__name__: case for case in cases})
