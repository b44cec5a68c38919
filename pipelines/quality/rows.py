"""The flat tables that users' row-level expectations read."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.pipelines.stages.nesting import without_adopted
from ctxunits.schemas.tables import FEATURE


def sampled_units(read: Callable[[int], pa.Table], units: float, wanted: int) -> pa.Table:
    """Returns about `wanted` of a day's `units`. Files are sorted by user hash, so few are read."""
    return without_adopted(read(int(min(wanted / units, 1) * 2**64) - 2**63 - 1))


def row_table(units: pa.Table, table: str) -> pa.Table:
    """Returns a row per unit for `units`, and for `items` one per shown item, with its ids.

    Features go by their own names, and a unit's lists become `items` and `candidates` counts.
    """
    if table == "units":
        columns = {name: units[name] for name in units.column_names}
        for name in ("items", "candidates"):
            columns[name] = pc.fill_null(pc.list_value_length(units[name]), 0)
    else:
        lists = units["items"].combine_chunks()
        items, owners = lists.flatten(), pc.list_parent_indices(lists)
        ids = ("user_id", "request_id", "domain", "event")
        columns = {name: units[name].take(owners) for name in ids}
        columns |= {name: items.field(name) for name in items.type.names}
    return pa.table({name.removeprefix(FEATURE): column for name, column in columns.items()})
