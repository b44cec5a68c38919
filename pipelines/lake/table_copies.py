"""The rows of item and user tables, kept in the lake so that a day can be built again from them."""

from collections.abc import Iterable, Sequence
from datetime import date
from functools import partial

import polars as pl

from ctxunits.pipelines.lake.files import Lake, row_groups_within
from ctxunits.pipelines.lake.records import TableCopy
from ctxunits.pipelines.lake.units_table import ALL_HASHES
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.lookups import Lookup
from ctxunits.pipelines.stages.versions import TIMES, count_from_export
from ctxunits.schemas.tables import FEATURE, WEIGHTS

_ROW_GROUP_ROWS = 32_768


def write_copy(lake: Lake, rows: pl.DataFrame) -> str:
    """In order of the id's hash, so that a bucket of users reads only its share of a user table."""
    key = "item_id" if "item_id" in rows.columns else "user_id"
    table = rows.with_columns(hash=hash_ids(rows[key].to_arrow())).sort("hash").to_arrow()
    return lake.write_parquet("snapshots", table, row_group_size=_ROW_GROUP_ROWS)[0]


def count_rows(lake: Lake, path: str) -> int:
    with lake.open_parquet(path) as parquet:
        return int(parquet.metadata.num_rows)


def read_rows(
    lake: Lake,
    snapshot: TableCopy,
    key: str,
    hashes: tuple[int, int],
    ids: pl.Series | None = None,
) -> pl.DataFrame:
    """Returns the snapshot's rows within a range of the id's hash, with their exports.

    `export` is the number of a row's export, and `exported` its time.
    """

    def read(paths: Iterable[str], without: Sequence[str] = ()) -> pl.DataFrame:
        features = (name for name in snapshot.features if name not in without)
        wanted = {key, "hash", *TIMES, *(p + name for name in features for p in (FEATURE, WEIGHTS))}
        is_wanted = pl.col("hash").is_between(*hashes)
        if ids is not None:
            is_wanted = pl.col(key).is_in(ids.implode())
        frames = [pl.DataFrame(schema={key: pl.String})]
        for path in paths:
            with lake.open_parquet(path) as parquet:
                names = [name for name in parquet.schema_arrow.names if name in wanted]
                groups = row_groups_within(parquet, "hash", hashes)
                rows = pl.DataFrame(parquet.read_row_groups(groups, names, use_threads=False))
            frames.append(rows.filter(is_wanted).drop("hash"))
        return pl.concat(frames, how="diagonal")

    exports = [
        read(export.files, export.outdated).with_columns(
            export=pl.lit(number, pl.Int32), exported=pl.lit(export.time, pl.Int64)
        )
        for number, export in enumerate(snapshot.exports)
    ]
    return pl.concat([read(snapshot.files), *exports], how="diagonal")


def read_copy(
    lake: Lake, snapshot: TableCopy, key: str, ids: pl.Series | None = None
) -> pl.DataFrame:
    """Returns the versions of these items or users, or of all, timed as the snapshot says."""
    bounds = ALL_HASHES
    if ids is not None:
        ids = ids.drop_nulls()
        if not len(ids):
            return pl.DataFrame(schema={key: pl.String})
        hashes = hash_ids(ids.to_arrow())
        bounds = int(hashes.min()), int(hashes.max())
    rows = read_rows(lake, snapshot, key, bounds, ids)
    return count_from_export(rows, key, snapshot.timing) if snapshot.exports else rows


def lookup_of(lake: Lake, snapshot: TableCopy, days: Sequence[date] | None = None) -> Lookup:
    """Returns how a task joins the snapshot to the units of these days, or of all."""
    read = partial(read_copy, lake, snapshot)
    exported = max((export.time for export in snapshot.exports), default=None)
    return Lookup(snapshot.source, days, read, snapshot.static, snapshot.timing, exported)
