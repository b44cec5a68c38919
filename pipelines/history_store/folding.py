"""Makes a user's history of the lake's units and of all the rows that bear on it.

A fold starts from the lake's units each time, so the order in which rows came changes nothing.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import polars as pl
import pyarrow as pa

from ctxunits.pipelines.history_store.entries import Encoding, Entries, Entry, hash_in, user_key
from ctxunits.pipelines.history_store.retention import RECEIVED, fitted, fitted_units
from ctxunits.pipelines.history_store.table_rows import ItemRows, table_rows_in, updated
from ctxunits.pipelines.online.devices import loans_to
from ctxunits.pipelines.online.history_arrays import HistoryArrays
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.online.user_timeline import Timeline
from ctxunits.pipelines.planning.fingerprints import fingerprint
from ctxunits.pipelines.stages.links import NO_LINKS
from ctxunits.pipelines.stages.lookups import IndexedTable, in_order
from ctxunits.pipelines.stages.nesting import logged_features, table_schema
from ctxunits.pipelines.stages.rows import stack
from ctxunits.schemas.config import Config


def encoded_features(config: Config) -> list[str]:
    """Returns a short fingerprint of each feature and action that the config encodes."""
    declared = config.features.declared
    features = ((f.name, f.scope, declared[f.name]) for f in logged_features(config))
    return [fingerprint(*one)[:8] for one in (*features, *zip(config.action_names))]


class Folder:
    """Folds entries under one config and one version of the lake."""

    def __init__(self, entries: Entries, config: Config, lake: LakeView) -> None:
        self._entries, self._config, self._lake = entries, config, lake
        self._features, self._schema = encoded_features(config), table_schema(config)

    def is_current(self, entry: Entry, items: ItemRows) -> bool:
        """Whether the entry's encoded history is what a fold would make now."""
        made = entry.encoding
        if made is None or not set(made.features).issuperset(self._features):
            return False
        if made.lake is None:
            return True
        return made.lake == self._lake.version and not items.reach_back_to(made.newest, made.items)

    def fold(self, user_id: str, entry: Entry, items: ItemRows) -> HistoryArrays:
        """Returns a user's history, and stores it unless their entry has changed meanwhile."""
        tables = self.tables(entry, items, None)
        timeline, newest = self.timeline(user_id, entry, tables)
        made = Encoding(self._features)
        if newest is not None:
            made = Encoding(self._features, self._lake.version, items.last_call, newest)
        folded = replace(entry.with_history(timeline.arrays, made), user_id=user_id)
        self._entries.store.swap([folded.change(user_key(user_id))])
        return timeline.arrays

    def tables(self, entry: Entry, items: ItemRows, time: int | None) -> list[IndexedTable]:
        """Returns the lake's tables for a request at this time, with the store's rows over them."""
        tables = items.over(self._lake.tables(time))
        if entry.is_forgotten:  # A view of the lake from before the erasure still has their row.
            tables = [table for table in tables if table.key != "user_id"]
        if rows := table_rows_in(entry, self._config):
            tables = updated(tables, rows, self._config)
        return in_order(tables, self._config)

    def timeline(
        self,
        user_id: str,
        entry: Entry,
        tables: Sequence[IndexedTable],
        earlier: Timeline | None = None,
    ) -> tuple[Timeline, int | None]:
        """Returns a user's timeline, and the time of the newest row in it if there is one.

        An `earlier` timeline of the lake stands in for the entry's own units.
        """
        config, drawn = self._config, self._drawn_on(user_key(user_id), entry)
        rows = self._rows_in(drawn)
        links = pl.concat([NO_LINKS, *(one.links for one in drawn.values() if one.has_links)])
        if earlier is not None:
            units, links = earlier.units, pl.concat([links, earlier.links])
        else:
            lenders = loans_to(user_id, links)["device"].to_list() if rows and len(links) else []
            held = [entry, *(one for key, one in drawn.items() if hash_in(key) in lenders)]
            units = pa.concat_tables([self._units(one) for one in held])
        timeline = Timeline(config, user_id, units, links)
        if not rows:
            return timeline, None
        newest = max(cast(int, own["time"].max() or 0) for own in rows.values())
        return timeline.extended(rows, tables, is_mixed=True), newest

    def _drawn_on(self, key: str, entry: Entry) -> dict[str, Entry]:
        """Returns by key the entry, its devices' and requests', and those devices' requests'."""
        drawn, wanted = {key: entry}, list(entry.linked)
        while wanted := [other for other in wanted if other not in drawn]:
            found = self._entries.read(wanted)
            drawn |= zip(wanted, found, strict=True)
            wanted = list({k for one in found for k in one.linked if k.startswith("r:")})
        return drawn

    def _rows_in(self, drawn: Mapping[str, Entry]) -> dict[str, pl.DataFrame]:
        sources, found = self._config.sources, defaultdict(list)
        for entry in drawn.values():
            for name in entry.sources:
                if name not in sources or sources[name].is_table:
                    continue
                rows = fitted(entry.rows(name), self._config).drop(RECEIVED, strict=False)
                if entry.owners and sources[name].role == "actions" and "user_id" in rows.columns:
                    # An action whose own user has since made this request stays that user's.
                    named = (user is not None and user_key(user) for user in rows["user_id"])
                    rows = rows.filter(pl.Series([key not in entry.owners for key in named]))
                found[name].append(rows)
        return {name: rows for name, parts in found.items() if len(rows := stack(parts))}

    def _units(self, entry: Entry) -> pa.Table:
        return fitted_units(entry.units or self._schema.empty_table(), self._schema)
