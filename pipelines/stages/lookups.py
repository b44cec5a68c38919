"""Joins item and user tables as of each unit's time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.units import Units
from ctxunits.pipelines.stages.versions import ALWAYS, usable_versions
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.tables import FEATURE


@dataclass(frozen=True)
class Lookup:
    """The versions of one table that the units of some days, or of all, use."""

    source: str
    days: Sequence[date] | None
    read: Callable[[str, pl.Series], pl.DataFrame]
    """The table's canonical rows in which this column has one of these ids."""
    static: Sequence[str] = ()
    """The features whose values also reach the time before they were available."""
    is_undecided: bool = False
    """Whether the source must say what is `static`, if a unit is older than a version it needs."""


def join_tables(units: Units, lookups: Sequence[Lookup], config: Config) -> Units:
    """A value in the log's own row wins over a table's, and an earlier table over a later."""
    too_late: dict[str, set[str]] = {}
    for lookup in lookups:
        key, parts = "user_id", {"units": np.arange(len(units.units))}
        if config.sources[lookup.source].role == "items":
            key, parts = "item_id", {name: units.unit_of(name) for name in ("items", "candidates")}
        frames = {name: getattr(units, name) for name in parts}
        ids = pl.concat([frame[key] for frame in frames.values()]).unique()
        versions = usable_versions(lookup.read(key, ids), key, config, lookup.static)
        time = units.units["time"]
        if lookup.days is not None:
            time = time.set(~units.units["day"].is_in(list(lookup.days)), None)
        for name in parts if lookup.is_undecided else ():
            if missing := _too_late(frames[name], time.gather(parts[name]), versions, key):
                too_late.setdefault(lookup.source, set()).update(missing)
        joined = {name: _join(frames[name], time, parts[name], versions, key) for name in parts}
        units = replace(units, **joined)
    if too_late:
        raise ConfigError("\n".join(_ask_for_static(config, *one) for one in too_late.items()))
    return units


def _too_late(rows: pl.DataFrame, times: pl.Series, versions: pl.DataFrame, key: str) -> list[str]:
    """The features that some row lacks only because its id's first version is newer than it."""
    first = versions.unique(key, keep="first")
    ids = rows.select(key).with_columns(at=times).with_row_index("row")
    early = ids.join(first.select(key, "available").with_row_index("version"), on=key)
    early = early.filter(pl.col("at") < pl.col("available"))
    missing = []
    for name in (name for name in first.columns if name.startswith(FEATURE)):
        is_lost = first[name].is_not_null().gather(early["version"])
        if name in rows.columns:
            is_lost &= rows[name].is_null().gather(early["row"])
        missing += [name.removeprefix(FEATURE)] * is_lost.any()
    return missing


def _ask_for_static(config: Config, name: str, features: set[str]) -> str:
    history = (
        " If the table does hold every version, map its time as `available_time` too."
        if "time" in config.sources[name].columns
        else ""
    )
    return (
        f"{config.file}: sources.{name}.static: the table is newer than some of the logs, and "
        f"cannot say what these were then: {', '.join(sorted(features))}. List under `static` "
        "the features that never change, which then reach earlier days, or write `static: []`. "
        f"The others count from each export on, and are missing before the first.{history}"
    )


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
            .with_columns(pl.col("at").fill_null(ALWAYS - 1))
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
