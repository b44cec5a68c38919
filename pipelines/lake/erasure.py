"""Tasks that each find some users in one file, or take them out. A user is their id's hash."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import DayRecord
from ctxunits.pipelines.lake.units_table import UnitsFile, write_units
from ctxunits.pipelines.shards.hashing import hash_id, hash_ids
from ctxunits.pipelines.shards.reader import read_block
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.stages.grouping import Mask
from ctxunits.pipelines.stages.screening import without_users
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import ADOPTED

Users = frozenset[int]


class Traces(NamedTuple):
    """What one file holds of the users."""

    users: Users
    requests: frozenset[str]


def find_traces(lake: Lake, users: Users, path: str) -> Traces:
    """Looks through a file of units, of rejected rows or of a table."""
    with lake.open_parquet(path) as parquet:
        names = [n for n in ("user_id", "request_id", ADOPTED) if n in parquet.schema_arrow.names]
        if "user_id" not in names:
            return Traces(frozenset(), frozenset())
        rows = parquet.read(names, use_threads=False)
    rows = rows.filter(_of_users(rows, users))
    requests = rows["request_id"].drop_null().to_pylist() if "request_id" in names else ()
    return Traces(frozenset(hash_ids(rows["user_id"]).tolist()), frozenset(requests))


def has_nameless(lake: Lake, requests: frozenset[str], file: UnitsFile) -> bool:
    """Whether a file has a unit with no user under one of these request ids."""
    with lake.open_parquet(file.path) as parquet:
        ids = parquet.read(["user_id", "request_id"], use_threads=False)
    return bool(_nameless(ids, requests).any())


def erase_from_units(
    lake: Lake, users: Users, requests: frozenset[str], file: UnitsFile
) -> UnitsFile | None:
    """Writes the other users' units to a new file, and returns it unless there are none."""
    with lake.open_parquet(file.path) as parquet:
        units = parquet.read(use_threads=False)
    units = units.filter(~_of_users(units, users) & ~_nameless(units, requests))
    dated = units.append_column("day", pa.repeat(pa.scalar(file.day), len(units)))
    return write_units(lake, file.day, dated) if len(units) else None


def erase_from_rows(lake: Lake, users: Users, requests: frozenset[str], path: str) -> None:
    """Rewrites rejected rows, or a copy of a table, under the same name.

    A rejected row that names no user goes too, if it has the id of one of their `requests`.
    """
    with lake.open_parquet(path) as parquet:
        if "user_id" not in parquet.schema_arrow.names:
            return
        stored = parquet.read(use_threads=False)
    rows = without_users(before := pl.DataFrame(stored), users)
    if "request_id" in rows.columns:
        rows = rows.filter(~_nameless(rows.to_arrow(), requests))
    if not rows.equals(before):
        lake.replace_parquet(path, rows.to_arrow().cast(stored.schema))


def inspect_set(store: ShardStore, users: Users, name: str) -> set[str] | None:
    """Returns the days of a shard set, or None if it holds one of the users or cannot be read."""
    try:
        shards = store.manifest(name).shards
        blocks = (
            read_block(store, shard, block)
            for shard in shards
            for block in shard.blocks
            if any(block.hashes[0] <= user <= block.hashes[1] for user in users)
        )
        if any(_of_users(block.units, users).any() for block in blocks):
            return None
    except InputError:
        return None
    return {day for shard in shards for day in shard.days}


def without_names(users: Users, record: DayRecord) -> DayRecord:
    """Returns the record without these users among the heaviest, or in values that it quotes."""

    def unquoted(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: unquoted(v) for k, v in value.items() if "partial_unexpected" not in k}
        if isinstance(value, list):
            return list(map(unquoted, value))
        return None if isinstance(value, str) and hash_id(value) in users else value

    metrics = dict(record.measured["metrics"])
    if "user_units" in metrics:
        heaviest = metrics["user_units"][""].items()
        metrics["user_units"] = {"": {u: n for u, n in heaviest if hash_id(u) not in users}}
    changes = {
        "measured": record.measured | {"metrics": metrics},
        "judged": record.judged | {"results": unquoted(record.judged["results"])},
    }
    blanked = record.model_copy(update=changes)
    return record if blanked == record else blanked


def _nameless(rows: pa.Table, requests: frozenset[str]) -> Mask:
    ids = pl.DataFrame(rows.select(["user_id", "request_id"]))
    is_theirs = ids["user_id"].is_null() & ids["request_id"].is_in(list(requests))
    return is_theirs.fill_null(False).to_numpy()


def _of_users(rows: pa.Table, users: Users) -> Mask:
    """Marks the rows that are one of the users', or copies of a unit that was."""
    names = [name for name in ("user_id", ADOPTED) if name in rows.column_names]
    found = [np.isin(hash_ids(rows[name].cast(pa.string())), list(users)) for name in names]
    return np.asarray(np.any(found, axis=0))
