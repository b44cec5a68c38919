"""Reads the newest logs, as far as a few seconds allow, and builds the units of some users."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial

import polars as pl

from ctxunits.jobs.engines.shuffle_blocks import ShuffleBlock, deal, unpack
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.planning.daily_files import dump_time
from ctxunits.pipelines.planning.exports import export_time, read_kept_tables
from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.planning.source_index import logs_of
from ctxunits.pipelines.sources import Arrivals, SourceFile, SourceReader, find_files
from ctxunits.pipelines.sources.listing import find_exposures
from ctxunits.pipelines.stages.context_units import ContextUnits, make_context_units
from ctxunits.pipelines.stages.coverage import Coverage, find_coverage
from ctxunits.pipelines.stages.days import day_start, days_of
from ctxunits.pipelines.stages.ledger import Origins
from ctxunits.pipelines.stages.lookups import Lookup
from ctxunits.pipelines.stages.rows import Rows, stack
from ctxunits.pipelines.stages.users import settle_users
from ctxunits.pipelines.stages.versions import count_from_export, holds_history, timing_of
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import REJECTED, Reason

_DAYS = 3
MOST_READ = 3_000_000
"""Rows of one source."""


@dataclass
class SourceSample:
    """What the reader made of the part of a source that was read."""

    files: int = 0
    read: int = 0
    set_aside: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    """The detail of one rejected row for each reason."""
    rows: pl.DataFrame = field(default_factory=pl.DataFrame)
    cut_short: bool = False


def newest_days(config: Config) -> list[date] | None:
    """Returns the last few days of the exposures, or None if that would leave nothing out."""
    held = (_unfinished(config, name) for name in config.sources_of("exposures"))
    days = sorted({file.day for file in set(find_exposures(config)).difference(*held) if file.day})
    return days[-_DAYS:] if len(days) > _DAYS else None


def read_source(config: Config, name: str, days: list[date] | None, most: int) -> SourceSample:
    reader, sample, frames = SourceReader(config, name), SourceSample(), [pl.DataFrame()]
    files = sorted(set(find_files(config, name, days)) - _unfinished(config, name))
    for file in reversed(files):
        sample.files += 1
        for mapped in reader.read(file):
            if sample.cut_short or (sample.read >= most and mapped.read):
                sample.cut_short = True
                break
            sample.read += mapped.read
            sample.set_aside += Counter({Reason.FILTERED.value: len(mapped.filtered)})
            reasons = mapped.rejected.group_by("reason").agg(pl.len(), pl.first("detail"))
            for reason, count, detail in reasons.rows():
                sample.set_aside[reason] += count
                sample.examples.setdefault(reason, detail)
            frames.append(_dated(config, name, file, mapped.rows))
        if sample.cut_short:
            break
    sample.rows = stack(frames)
    return sample


def _unfinished(config: Config, name: str) -> set[SourceFile]:
    """Returns the files that may be half written, unless the source has no other to show."""
    source = config.sources[name]
    if not (source.marker or source.min_files):
        return set()
    arrivals = Arrivals(config, name)
    return set(arrivals.unfinished if arrivals.files else ())


def _dated(config: Config, name: str, file: SourceFile, rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the rows, with when they became available if they are a day's dump of a table."""
    source = config.sources[name]
    if not (source.is_table and file.day and len(rows)):
        return rows
    dumped = dump_time(config, source, file, lambda *span: rows["time"].is_between(*span).any())
    return rows.with_columns(available_time=pl.lit(dumped, pl.Int64)) if dumped else rows


def build_sample(
    config: Config, samples: dict[str, SourceSample], days: list[date] | None, size: int
) -> tuple[ContextUnits, pl.DataFrame, int]:
    """Builds the units of one user in every N, by the stages that `build` runs.

    It returns them, a ledger in which an action is kept only if it matched, and that N.
    """
    no_rejected = pl.DataFrame(schema=pl.Schema(REJECTED))
    start = day_start(days[0], config.timezone) if days else 0
    # An undated log of actions also holds those of the days that were not read.
    recent = (pl.col("time") >= start).fill_null(True)
    rows = Rows.concat(
        Rows.of_source(config, name, 0, sample.rows, no_rejected)
        for name, sample in samples.items()
        if len(sample.rows) and not config.sources[name].is_table
    )
    rows = replace(rows, actions=rows.actions.filter(recent))
    rows = settle_users(rows, config)
    one_in = max(1, -(-len(rows.listed) // size))
    # With a few heavy users, a range of the hash may be empty, so the middle one by size is taken.
    shares = deal([ShuffleBlock.of(rows)], "user", one_in)
    buckets = sorted((unpack([share]) for _, share in shares), key=len) or [rows]
    buckets = [bucket for bucket in buckets if len(bucket.listed)] or buckets
    bucket, origins = [buckets[len(buckets) // 2]], Origins(config, [""], [None])
    coverage = _coverage(config, samples)
    units = make_context_units(bucket, origins, coverage, lookups=_lookups(config, samples, rows))
    if not any(source.unmatched_domain for source in config.sources.values()):
        return units, units.ledger, one_in
    strict = {
        name: source.model_copy(update={"unmatched_domain": None})
        for name, source in config.sources.items()
    }
    origins = replace(origins, config=config.model_copy(update={"sources": strict}))
    return units, make_context_units(bucket, origins, coverage).ledger, one_in


def _coverage(config: Config, samples: dict[str, SourceSample]) -> Coverage:
    """Returns how far the logs reach, with no gaps: a sample cannot tell one from unread rows."""
    facts = (
        FileFacts(source=name, path="", version="", mapping="", path_day=None, newest_kept=newest)
        for name in config.sources_of("actions")
        if len(rows := samples[name].rows) and (newest := int(rows["time"].to_numpy().max()))
    )
    return find_coverage(config, logs_of(config, facts), as_of=int(time.time() * 1000))


def _lookups(config: Config, samples: dict[str, SourceSample], rows: Rows) -> list[Lookup]:
    """Joins each table as a first build would, and refuses it only if the lake has not kept it."""
    times = pl.concat([rows.listed["time"], rows.events["time"], rows.actions["time"]])
    days = days_of(times, config.timezone).drop_nulls().unique().to_list()
    lookups = []
    for name, source in config.sources_of("items", "users").items():
        table, files = samples[name].rows, find_files(config, name)
        if not len(table):
            continue
        lookup = Lookup(name, days, partial(_versions_of, table), source.static or ())
        if not any(file.day for file in files):
            timing = timing_of(source, holds_history(table, source.table_key))
            exported = export_time(files, table, None)
            table = table.with_columns(exported=pl.lit(exported, pl.Int64))
            read = partial(_versions_of, count_from_export(table, source.table_key, timing))
            lookup = replace(lookup, read=read, timing=timing)
            if name not in read_kept_tables(Lake(config.output)):
                # A table that was read in part lacks ids for that reason alone.
                lookup = replace(lookup, exported=0 if samples[name].cut_short else exported)
        lookups.append(lookup)
    return lookups


def _versions_of(table: pl.DataFrame, key: str, ids: pl.Series) -> pl.DataFrame:
    return table.filter(pl.col(key).is_in(ids.implode()))
