"""How many buckets the rows need, once the item and user tables are joined to them."""

from collections.abc import Iterable
from functools import partial

import polars as pl

from ctxunits.jobs.engines.base import BUCKET_BYTES, Engine, choose_buckets
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import TableCopy
from ctxunits.pipelines.lake.table_copies import count_rows
from ctxunits.pipelines.stages.rows import size_of
from ctxunits.pipelines.stages.vectors import shared_columns
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import FEATURE, WEIGHTS

_SAMPLE_ROWS = 1024
_WORTH_HALVING = 2**30
_DAY_BYTES = 2**23
"""From this size on, the fixed costs of a bucket's day are small beside the others."""
_COPIES = 2
"""A bucket holds its vectors as they were read, and again as its units share them."""


def choose_unit_buckets(size: int, days: int, engine: Engine) -> int:
    """Returns how many buckets make the units of rows of this size, on so many days.

    Buckets of half the size take half the memory, but twice the files, which small days feel.
    """
    buckets = choose_buckets(size, engine)
    return 2 * buckets if size > _WORTH_HALVING and size > _DAY_BYTES * days * buckets else buckets


def joined_size(lake: Lake, config: Config, copies: Iterable[TableCopy], rows: int) -> int:
    """Returns about how many bytes these tables add to so many rows, in all buckets together.

    Most features are copied to each row. A vector is held once for each id in a bucket.
    """
    newest = {copy.source: copy for copy in copies if copy.paths}
    return round(sum(_added_by(lake, config, copy, rows) for copy in newest.values()))


def _added_by(lake: Lake, config: Config, copy: TableCopy, rows: int) -> float:
    with lake.open_parquet(copy.paths[0]) as parquet:
        sample = pl.DataFrame(next(parquet.iter_batches(_SAMPLE_ROWS, use_threads=False), None))
    features = sample.select(pl.selectors.starts_with(FEATURE, WEIGHTS))
    shared = features.select(pl.selectors.by_name(shared_columns(config), require_all=False))
    copied = rows * size_of(features.drop(shared.columns)) / max(len(sample), 1)
    if not shared.width:
        return copied
    widths = (config.features.declared[name.removeprefix(FEATURE)].width for name in shared.columns)
    each = 4 * sum(width or 0 for width in widths)
    versions = sum(lake.read_each(copy.paths, partial(count_rows, lake)).values())
    if config.sources[copy.source].role == "users":
        return copied + _COPIES * each * min(versions, rows)
    # Any bucket may need any item. That is no matter while all of them fit beside its rows.
    return copied + (0 if each * versions <= BUCKET_BYTES / _COPIES else _COPIES * each * rows)
