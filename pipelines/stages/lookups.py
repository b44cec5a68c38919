"""Joins item and user tables as of each unit's time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.grouping import Ints, as_text
from ctxunits.pipelines.stages.units import Units, feature_columns
from ctxunits.schemas.config import Config

_ALWAYS = -(2**62)


@dataclass(frozen=True)
class Lookup:
    """The versions of one table that the units of some days, or of all, use."""

    source: str
    days: Sequence[date] | None
    read: Callable[[str, pl.Series], pl.DataFrame]
    """The table's canonical rows in which this column has one of these ids."""


def join_tables(units: Units, lookups: Sequence[Lookup], config: Config) -> Units:
    """A value in the log's own row wins over a table's, and an earlier table over a later."""
    for lookup in lookups:
        key, parts = "user_id", {"units": np.arange(len(units.units))}
        if config.sources[lookup.source].role == "items":
            key, parts = "item_id", {name: units.unit_of(name) for name in ("items", "candidates")}
        frames = {name: getattr(units, name) for name in parts}
        ids = pl.concat([frame[key] for frame in frames.values()]).unique()
        versions = usable_versions(lookup.read(key, ids), key, config)
        time = units.units["time"]
        if lookup.days is not None:
            time = time.set(~units.units["day"].is_in(list(lookup.days)), None)
        joined = {name: _join(frames[name], time, parts[name], versions, key) for name in parts}
        units = replace(units, **joined)
    return units


def usable_versions(table: pl.DataFrame, key: str, config: Config) -> pl.DataFrame:
    """The versions that are ever the latest one available, in order of `available`."""
    features = feature_columns(config, table, "item" if key == "item_id" else "user")
    times = [pl.col(name) for name in ("time", "available_time") if name in table.columns]
    always = pl.lit(_ALWAYS, pl.Int64)
    table = table.with_columns(
        stamp=pl.coalesce(*times, always), available=pl.max_horizontal(*times, always)
    ).select(key, "stamp", "available", *features)
    if table[key].is_unique().all():
        return table.drop("stamp").sort("available")
    by = [pl.col("stamp").neg(), pl.col("available").neg(), *as_text(table, features)]
    superseded_at = pl.col("available").cum_min().shift().over(key)
    table = table.sort(by).filter((pl.col("available") < superseded_at).fill_null(True))
    return table.drop("stamp").sort("available")


def _join(
    rows: pl.DataFrame, unit_time: pl.Series, unit: Ints, versions: pl.DataFrame, key: str
) -> pl.DataFrame:
    wanted = rows.select(key).with_columns(at=unit_time.gather(unit))
    places = versions.select(key, "available").with_row_index("version")
    if versions[key].is_unique().all():
        found = wanted.join(places, on=key, how="left", maintain_order="left")
    else:
        found = (
            wanted.with_row_index("row")
            .with_columns(pl.col("at").fill_null(_ALWAYS - 1))
            .sort("at")
            .join_asof(places, left_on="at", right_on="available", by=key, check_sortedness=False)
            .sort("row")
        )
    version = found.select(pl.when(pl.col("available") <= pl.col("at")).then("version")).to_series()
    values: Mapping[str, pl.Series] = versions.drop(key, "available").to_dict()
    return rows.with_columns(
        pl.coalesce(name, column.gather(version))
        if name in rows.columns
        else column.gather(version)
        for name, column in values.items()
    )
