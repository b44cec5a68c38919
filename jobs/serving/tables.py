"""Item and user tables, indexed once so that a request's join does not grow with them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.grouping import Ints, ints
from ctxunits.pipelines.stages.lookups import usable_versions
from ctxunits.pipelines.stages.units import Units
from ctxunits.schemas.config import Config


class Table:
    """The versions of one source of items or users, from its canonical rows."""

    def __init__(self, config: Config, source: str, rows: pl.DataFrame) -> None:
        self.source = source
        self.key = "item_id" if config.sources[source].role == "items" else "user_id"
        versions = usable_versions(rows, self.key, config)
        hashes = hash_ids(versions[self.key].to_arrow())
        order = np.argsort(hashes, kind="stable")
        self.versions = versions[order]
        """The id, the features, and when each version became `available`."""
        self._hashes = hashes[order]
        self._times, ranks = np.unique(ints(self.versions["available"]), return_inverse=True)
        # One sorted number for each version: its id's first row, then the rank of its time.
        self._keys = np.searchsorted(self._hashes, self._hashes) * len(self._times) + ranks
        self._features = self.versions.drop(self.key, "available").get_columns()

    def join(self, rows: pl.DataFrame, times: Ints) -> pl.DataFrame:
        """The rows, with what they lack taken from the latest version available at those times."""
        if self.versions.is_empty():
            return rows
        hashes = hash_ids(rows[self.key].to_arrow())
        keys = np.searchsorted(self._hashes, hashes) * len(self._times)
        found = np.searchsorted(self._keys, keys + np.searchsorted(self._times, times, "right")) - 1
        absent = (found < 0) | (self._hashes[found] != hashes)
        places = pl.Series(np.maximum(found, 0)).scatter(np.flatnonzero(absent), None)
        columns = rows.to_dict()
        for feature in self._features:
            own, joined = columns.get(feature.name), feature.gather(places)
            columns[feature.name] = (
                joined if own is None else own.zip_with(own.is_not_null(), joined)
            )
        return pl.DataFrame(columns)


def join_units(units: Units, tables: Sequence[Table]) -> Units:
    """Each unit and its shown items, joined as of the unit's time. An earlier table wins."""
    times = ints(units.units["time"])
    for table in tables:
        if table.key == "user_id":
            units = replace(units, units=table.join(units.units, times))
        else:
            units = replace(units, items=table.join(units.items, times[units.unit_of("items")]))
    return units
