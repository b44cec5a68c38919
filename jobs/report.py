"""`report`: the quality pages of a lake's days, from the records that its builds left."""

from collections.abc import Collection
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import polars as pl

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.names import page_path
from ctxunits.pipelines.lake.records import DayRecord, Records
from ctxunits.pipelines.quality.baseline import JudgedDay
from ctxunits.pipelines.quality.report.pages import Pages
from ctxunits.pipelines.shards.chains import stored_blocks
from ctxunits.pipelines.shards.index import day_number
from ctxunits.pipelines.shards.reader import read_index
from ctxunits.pipelines.shards.snapshot import read_manifests
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import DamagedFile, InputError
from ctxunits.schemas.tables import REJECTED

_SAMPLED_FILES = 16
_ROWS_PER_REASON = 3


def report(config: Config, day: date | None = None) -> str:
    """Writes the pages of one day or of all, and returns where to start reading."""
    lake = Lake(config.output)
    built = Records.load(lake).latest
    if not built:
        raise InputError(f"{config.output}: no day is built; run `ctxunits build` first")
    if day and day not in built:
        raise InputError(f"{config.output}: {day} is not built; see `ctxunits status`")
    _write_pages(config, lake, built, [day] if day else built)
    return lake.url(page_path(day or "index"))


def write_missing_pages(config: Config, lake: Lake, records: Records) -> None:
    """Brings the report up to date, since whatever changes a day discards its page."""
    pages = lake.find("reports")
    if days := [day for day in records.latest if page_path(day) not in pages]:
        _write_pages(config, lake, records.latest, days)


def _write_pages(
    config: Config, lake: Lake, latest: dict[date, DayRecord], days: Collection[date]
) -> None:
    judged = {day: JudgedDay(record.metrics, record.verdict) for day, record in latest.items()}
    pages = Pages(judged, config)
    # The index comes first, since only a missing page shows that the work is unfinished.
    lake.store.write(page_path("index"), pages.index().encode())
    histories = _history_lengths(lake, [day for day in days if not judged[day].verdict.stopped])
    for day in days:
        rejected = _sample_rejected(lake, latest[day])
        page = pages.day(day, histories.get(day, []), rejected)
        lake.store.write(page_path(day), page.encode())


def _history_lengths(lake: Lake, days: Collection[date]) -> dict[date, list[int]]:
    """Each published day's examples, counted by units of history. Only indexes are read."""
    lengths: dict[date, list[int]] = {}
    pointers = lake.store.pointers(map(str, days))
    for manifest in read_manifests(lake.store, {p.shard_set for p in pointers.values()}).values():
        served = [day for day, pointer in pointers.items() if pointer.shard_set == manifest.name]
        counts = {day: np.zeros(manifest.rules.max_units + 1, np.int64) for day in served}
        for part in (part for part in stored_blocks(manifest, served) if part.days):
            index = read_index(lake.store, part.shard, part.entry)
            for day in part.days:
                units = index.history_units[index.day == day_number(day)]
                counts[day] += np.bincount(units, minlength=len(counts[day]))
        lengths |= {
            date.fromisoformat(day): np.trim_zeros(found, "b").tolist()
            for day, found in counts.items()
        }
    return lengths


def _sample_rejected(lake: Lake, record: DayRecord) -> list[dict[str, Any]]:
    """Returns a few rows for each reason, reading by batches since a flood leaves millions."""
    keys, sample = ["source", "reason"], pl.DataFrame(REJECTED.empty_table())
    for path in record.rejected[:: max(1, len(record.rejected) // _SAMPLED_FILES)]:
        with suppress(DamagedFile), lake.open_parquet(path) as parquet:
            for batch in parquet.iter_batches(columns=REJECTED.names, use_threads=False):
                rows = pl.concat([sample, pl.DataFrame(batch)], rechunk=True)
                sample = rows.group_by(keys).head(_ROWS_PER_REASON).select(REJECTED.names)
    return sample.sort(*keys, "time").to_dicts()
