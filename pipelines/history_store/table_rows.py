"""Rows of item and user tables that came as events, laid over the lake's tables.

A user's rows lie in that user's entry. The rows of items lie together under one key, which every
worker reads again when it has changed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from ctxunits.pipelines.history_store.entries import ITEMS, Entries, Entry
from ctxunits.pipelines.history_store.retention import CALL, fitted, stamp_of, without_repeats
from ctxunits.pipelines.sources.values import null_where
from ctxunits.pipelines.stages.grouping import Ints
from ctxunits.pipelines.stages.lookups import IndexedTable
from ctxunits.pipelines.stages.rows import size_of, stack
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import InputError

MOST_ITEM_ROWS, MOST_ITEM_BYTES = 100_000, 2**26
"""What may wait for the lake of each table of items."""


class UpdatedTable(IndexedTable):
    """A table whose versions of some ids are the lake's and newer ones together."""

    def __init__(
        self, config: Config, source: str, rows: pl.DataFrame, older: IndexedTable | None
    ) -> None:
        declared, self._older = config.sources[source], older
        rows = rows.with_columns(available_time=stamp_of(rows), export=pl.lit(1))
        if older is not None:
            stored = older.versions_of(rows[declared.table_key].unique())
            stored = stored.rename({"available": "time"}).with_columns(export=pl.lit(0))
            rows = stack([stored, rows])
        super().__init__(config, source, rows, declared.static or ())

    def join(self, rows: Mapping[str, pl.Series], times: Ints) -> dict[str, pl.Series]:
        joined = super().join(rows, times)
        if self._older is None:
            return joined
        others = null_where(rows[self.key], self.has(rows[self.key]))
        return joined | self._older.join({**rows, **joined, self.key: others}, times)


def updated(
    tables: Iterable[IndexedTable], rows: Mapping[str, pl.DataFrame], config: Config
) -> list[IndexedTable]:
    """Returns the tables with these rows laid over them, by source."""
    by_source = {table.source: table for table in tables}
    for name, own in rows.items():
        by_source[name] = UpdatedTable(config, name, own, by_source.get(name))
    return list(by_source.values())


def table_rows_in(entry: Entry, config: Config) -> dict[str, pl.DataFrame]:
    names = (name for name in entry.sources if name in config.sources_of("items", "users"))
    return {name: fitted(entry.rows(name), config) for name in names}


class ItemRows:
    """The store's rows of item tables, as they were when its entry was read."""

    def __init__(self, entry: Entry, config: Config) -> None:
        self.stamp, self.last_call = entry.stamp, int(entry.notes.get("calls", 0))
        self._rows, self._config = table_rows_in(entry, config), config
        self._laid: tuple[list[IndexedTable], list[IndexedTable]] | None = None
        self._times = [
            (rows[CALL].to_numpy(), rows.select(stamp_of(rows)).to_series().to_numpy())
            for rows in self._rows.values()
        ]

    def over(self, tables: list[IndexedTable]) -> list[IndexedTable]:
        """Returns the lake's tables with these rows laid over them."""
        if not self._rows:
            return tables
        if self._laid is None or self._laid[0] != tables:
            self._laid = tables, updated(tables, self._rows, self._config)
        return self._laid[1]

    def reach_back_to(self, time: int, call: int) -> bool:
        """Whether a row that came after that call counts for a unit of this time."""
        return call < self.last_call and any(
            np.any((calls > call) & (times <= time)) for calls, times in self._times
        )


def add_item_rows(entries: Entries, rows: Mapping[str, pl.DataFrame], config: Config) -> None:
    def add(_: str, entry: Entry) -> Entry:
        call, merged = int(entry.notes.get("calls", 0)) + 1, table_rows_in(entry, config)
        for name, new in rows.items():
            numbered = new.with_columns(pl.lit(call, pl.Int64).alias(CALL))
            both = stack([merged[name], numbered]) if name in merged else numbered
            merged[name] = without_repeats(both, config, name)
            if len(merged[name]) > MOST_ITEM_ROWS or size_of(merged[name]) > MOST_ITEM_BYTES:
                raise InputError(
                    f"events.{name}: at most {MOST_ITEM_ROWS:,} rows and {MOST_ITEM_BYTES >> 20} "
                    "MiB of a table of items may wait for the lake; let builds take them"
                )
        changed = entry.with_rows({name: merged[name] for name in rows})
        return replace(changed, notes={"calls": call})

    entries.update([ITEMS], add)
