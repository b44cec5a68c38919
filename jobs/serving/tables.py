"""Item and user tables, indexed once so that a request's join does not grow with them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.grouping import Ints, ints
from ctxunits.pipelines.stages.units import Units
from ctxunits.pipelines.stages.versions import usable_versions
from ctxunits.schemas.config import Config

Columns = dict[str, pa.Array]


class Table:
    """The versions of one source of items or users, from its canonical rows."""

    def __init__(
        self, config: Config, source: str, rows: pl.DataFrame, static: Sequence[str] = ()
    ) -> None:
        self.source = source
        self.key = config.sources[source].table_key
        versions = usable_versions(rows, self.key, config, static)
        hashes = hash_ids(versions[self.key].to_arrow())
        order = np.argsort(hashes, kind="stable")
        self._columns = columns_of(versions[order], versions.columns)
        self._features = [name for name in self._columns if name not in (self.key, "available")]
        self._hashes = hashes[order]
        self._times, ranks = np.unique(ints(versions["available"])[order], return_inverse=True)
        # One sorted number for each version: its id's first row, then the rank of its time.
        self._keys = np.searchsorted(self._hashes, self._hashes) * len(self._times) + ranks

    @property
    def versions(self) -> pl.DataFrame:
        """The id, the features, and when each version became `available`."""
        return pl.DataFrame(self._columns)

    def join(self, rows: Columns, times: Ints | int) -> Columns:
        """The rows' features, filled in from the latest version available at those times."""
        wanted = [name for name in self._features if name not in rows or rows[name].null_count]
        if not wanted or len(self._keys) == 0:
            return {}
        hashes = hash_ids(rows[self.key])
        keys = self._hashes.searchsorted(hashes) * len(self._times)
        found = self._keys.searchsorted(keys + self._times.searchsorted(times, "right")) - 1
        places = pa.array(found, mask=(found < 0) | (self._hashes[found] != hashes))
        joined = {name: self._columns[name].take(places) for name in wanted}
        return {
            name: pc.coalesce(rows[name], column) if name in rows else column
            for name, column in joined.items()
        }


def columns_of(frame: pl.DataFrame, names: Sequence[str]) -> Columns:
    """Column by column, since converting a whole frame waits for Polars' threads."""
    return {name: frame[name].to_arrow() for name in names}


def join_units(units: Units, tables: Sequence[Table]) -> Units:
    """Each unit and its shown items, joined as of the unit's time. An earlier table wins."""
    times = ints(units.units["time"])
    for table in tables:
        part = "units" if table.key == "user_id" else "items"
        rows: pl.DataFrame = getattr(units, part)
        of_rows = times if part == "units" else times[units.unit_of(part)]
        joined = table.join(columns_of(rows, rows.columns), of_rows)
        units = replace(units, **{part: pl.DataFrame(rows.to_dict() | joined)})
    return units
