"""Tasks that each take some users out of one file."""

from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.pipelines.features import count_items
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.units_table import UnitsFile, read_units, write_units
from ctxunits.pipelines.quality.metrics import measure
from ctxunits.pipelines.shards.manifest import Manifest, ShardEntry
from ctxunits.pipelines.shards.reader import read_block
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.pipelines.shards.writer import write_shards
from ctxunits.pipelines.stages.grouping import Mask
from ctxunits.pipelines.stages.nesting import conform, table_schema, whole
from ctxunits.schemas.config import Config


@dataclass(frozen=True)
class ErasedFile:
    file: UnitsFile | None
    """None if no unit is left."""
    metrics: pa.Table
    counts: str


def units_hold(lake: Lake, users: frozenset[str], file: UnitsFile) -> bool:
    with lake.open_parquet(file.path) as parquet:
        return bool(_of_users(parquet.read(["user_id"], use_threads=False), users).any())


def erase_from_units(
    lake: Lake, config: Config, schema: pa.Schema, users: frozenset[str], file: UnitsFile
) -> ErasedFile:
    """Also measures and counts the units that are left."""
    stored = read_units(lake, [file], schema)
    kept = stored.filter(~_of_users(stored, users))
    units = conform(kept, table_schema(config))
    counts, _ = lake.write_parquet(f"counts/{file.day}", count_items(units, config))
    left: UnitsFile | None = file
    if len(kept) < len(stored):
        left = write_units(lake, file.day, kept.sort_by("user_hash")) if len(kept) else None
    return ErasedFile(left, measure(units, config), counts)


def shard_holds(store: ShardStore, users: frozenset[str], shard: ShardEntry) -> bool:
    blocks = (read_block(store, shard, block) for block in shard.blocks)
    return any(_of_users(block.units, users).any() for block in blocks)


def erase_from_shard(
    store: ShardStore, into: Manifest, users: frozenset[str], task: tuple[ShardEntry, bool]
) -> list[ShardEntry]:
    """Copies a shard into another set, block by block if it holds any of the users."""
    shard, holds = task
    if not holds:
        path = f"shards/{into.name}/{PurePosixPath(shard.path).name}"
        store.write(path, store.read(shard.path))
        return [replace(shard, path=path)]
    shards = []
    for entry in shard.blocks:
        block = read_block(store, shard, entry)
        kept = ~_of_users(block.units, users)
        rows = np.repeat(kept, block.units["rows"].to_numpy())
        rest = Timelines(_filter(block.units, kept), _filter(block.items, rows))
        if kept.any():
            shards += write_shards(store, into.name, rest, into.schema, into.rules)
    return shards


def erase_from_rows(lake: Lake, users: frozenset[str], path: str) -> None:
    """Rewrites a file of rejected rows or a snapshot under its own name."""
    with lake.open_parquet(path) as parquet:
        if "user_id" not in parquet.schema_arrow.names:
            return
        stored = parquet.read(use_threads=False)
    rows = pl.DataFrame(stored.filter(~_of_users(stored, users)))
    if "detail" in rows.columns:
        # A line that could not be read has no user, but is quoted.
        quotes = pl.col("user_id").is_null() & pl.col("detail").str.contains_any(list(users))
        rows = rows.with_columns(detail=pl.when(~quotes).then("detail"))
    if not rows.equals(pl.DataFrame(stored)):
        lake.replace_parquet(path, rows.to_arrow().cast(stored.schema))


def _of_users(rows: pa.Table, users: frozenset[str]) -> Mask:
    ids = pl.Series(rows["user_id"].cast(pa.string()))
    return ids.is_in(list(users)).fill_null(False).to_numpy()


def _filter(rows: pa.Table, kept: Mask) -> pa.Table:
    """A dictionary would keep the values that no row has any more."""
    columns = (whole(column).filter(kept) for column in rows.columns)
    plain = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in columns]
    return pa.table(plain, rows.column_names)
