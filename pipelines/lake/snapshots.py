"""The rows of item and user tables, kept in the lake so that a day can be built again from them."""

import polars as pl

from ctxunits.pipelines.lake.files import Lake, row_groups_within
from ctxunits.pipelines.lake.records import Snapshot
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.schemas.tables import FEATURE, WEIGHTS

_ROW_GROUP_ROWS = 32_768


def write_snapshot(lake: Lake, rows: pl.DataFrame) -> str:
    """In order of the id's hash, so that a bucket of users reads only its share of a user table."""
    key = "item_id" if "item_id" in rows.columns else "user_id"
    table = rows.with_columns(hash=hash_ids(rows[key].to_arrow())).sort("hash").to_arrow()
    return lake.write_parquet("snapshots", table, row_group_size=_ROW_GROUP_ROWS)[0]


def read_snapshot(lake: Lake, snapshot: Snapshot, key: str, ids: pl.Series) -> pl.DataFrame:
    """The versions of these items or users, with the snapshot's features."""
    ids = ids.drop_nulls()
    hashes = hash_ids(ids.to_arrow())
    features = [prefix + name for name in snapshot.features for prefix in (FEATURE, WEIGHTS)]
    wanted = {key, "time", "available_time", *features}
    frames = [pl.DataFrame(schema={key: pl.String})]
    for path in snapshot.files if len(ids) else ():
        with lake.open_parquet(path) as parquet:
            names = [name for name in parquet.schema_arrow.names if name in wanted]
            groups = row_groups_within(parquet, "hash", (hashes.min(), hashes.max()))
            rows = pl.DataFrame(parquet.read_row_groups(groups, names, use_threads=False))
        frames.append(rows.filter(pl.col(key).is_in(ids.implode())))
    return pl.concat(frames, how="diagonal")
