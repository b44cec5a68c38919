"""Says from when each version of an item or user counts, and which versions are new."""

from collections.abc import Collection
from typing import Literal

import polars as pl

from ctxunits.pipelines.stages.grouping import as_text
from ctxunits.pipelines.stages.units import feature_columns
from ctxunits.schemas.config import Config, Source
from ctxunits.schemas.tables import FEATURE, WEIGHTS

ALWAYS = -(2**62)
TIMES = ("time", "available_time")

Timing = Literal["own", "export", "unsure"]
"""From when a table's rows count.

own     From their own times, since the table is a history of versions, or looks like one.
export  From the export that held them. An overwritten row's time tells of a later update.
unsure  The same, for a source that has yet to say what is `static`. The first rows seen of an id
        count from their own time, which is sound as long as no unit is older than that.
"""

_HISTORY_SHARE = 0.01
"""A few ids that are repeated by accident do not make an overwritten table a history."""


def holds_history(rows: pl.DataFrame, key: str) -> bool:
    """Whether an export holds earlier versions of its ids, and not just the latest of each."""
    if "time" not in rows.columns or rows.is_empty():
        return False
    versions = rows.group_by(key).agg(several=pl.min("time") < pl.max("time"))
    return bool(versions["several"].sum() >= _HISTORY_SHARE * len(versions))


def timing_of(source: Source, is_history: bool) -> Timing:
    if is_history or "available_time" in source.columns:
        return "own"
    return "unsure" if source.static is None else "export"


def count_from_export(rows: pl.DataFrame, key: str, timing: Timing) -> pl.DataFrame:
    """Returns the rows with the time when each was `exported` worked into its `available_time`."""
    exported = pl.col("exported")
    if timing != "export" and "time" in rows.columns:
        is_later = pl.lit(False) if timing == "own" else exported > exported.min().over(key)
        exported = pl.when(pl.col("time").is_null() | is_later).then(exported)
    stated = [name for name in TIMES if name in rows.columns]
    return rows.with_columns(available_time=pl.max_horizontal(exported, *stated)).drop("exported")


def changed_versions(
    kept: pl.DataFrame, rows: pl.DataFrame, key: str, times: Collection[str] = TIMES
) -> pl.DataFrame:
    """Returns the rows of an export that differ from the last kept row of their id and `times`."""
    both = pl.concat([kept, rows], how="diagonal")
    identity = [key, *(name for name in times if name in both.columns)]
    features = [name for name in both.columns if name.startswith((FEATURE, WEIGHTS))]

    def in_force(part: pl.DataFrame) -> pl.DataFrame:
        if part.select(identity).is_duplicated().any():
            part = part.sort(pl.col("export").neg(), *as_text(part, features))
        return part.unique(identity, keep="first")

    old, new = in_force(both.head(len(kept))), in_force(both.slice(len(kept)))
    compared = [*identity, *features]
    changed = new.join(old.select(compared), on=compared, how="anti", nulls_equal=True)
    return changed.select(rows.columns)


def usable_versions(
    table: pl.DataFrame, key: str, config: Config, static: Collection[str] = ()
) -> pl.DataFrame:
    """Returns the versions that are ever the latest one available, in order of `available`."""
    features = feature_columns(config, table, "item" if key == "item_id" else "user")
    times = [pl.col(name) for name in TIMES if name in table.columns]
    always = pl.lit(ALWAYS, pl.Int64)
    versions = table.with_columns(
        stamp=pl.coalesce(*times, always), available=pl.max_horizontal(*times, always)
    )
    if not versions[key].is_unique().all():
        newest = (
            pl.col(n).neg() for n in ("stamp", "available", "export") if n in versions.columns
        )
        superseded_at = pl.col("available").cum_min().shift().over(key)
        versions = versions.sort(*newest, *as_text(versions, features), nulls_last=True)
        versions = versions.filter((pl.col("available") < superseded_at).fill_null(True))
    versions = versions.select(key, "available", *features).sort("available")
    fixed = [p + name for name in static for p in (FEATURE, WEIGHTS) if p + name in features]
    return _reach_back(versions, key, fixed, "time" in table.columns) if fixed else versions


def _reach_back(versions: pl.DataFrame, key: str, fixed: list[str], is_dated: bool) -> pl.DataFrame:
    """Gives the static columns a value at all times: the earliest, or with no dates the latest."""
    earliest = versions.with_columns(available=pl.lit(ALWAYS, pl.Int64))
    if versions[key].is_unique().all():
        if versions.width == len(fixed) + 2:
            return earliest
    else:
        known = pl.col(fixed).drop_nulls()
        values = versions.group_by(key).agg(known.first() if is_dated else known.last())
        filled = versions.select(key).join(values, on=key, how="left", maintain_order="left")
        versions = versions.with_columns(pl.coalesce(name, filled[name]) for name in fixed)
        earliest = values.with_columns(available=pl.lit(ALWAYS, pl.Int64))
    timeless = versions.filter(pl.col("available") == ALWAYS)
    earliest = earliest.select(key, "available", *fixed).join(timeless, on=key, how="anti")
    return pl.concat([earliest, versions], how="diagonal").select(versions.columns)
