"""The stages as functions from DataFrame to DataFrame, for use in a Spark job of your own."""

from collections.abc import Iterator, Mapping
from datetime import datetime

import polars as pl
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema

from ctxunits.jobs.engines.spark import (
    Batches,
    Shuffled,
    buckets_in,
    mapped_columns,
    results_of,
    scan_frame,
    to_frame,
    union_of,
)
from ctxunits.jobs.engines.spark_versions import supported_release
from ctxunits.jobs.engines.user_shuffles import shuffle_to_users
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import ForgottenUsers
from ctxunits.pipelines.lake.table_copies import lookup_of
from ctxunits.pipelines.lake.units_table import file_shares
from ctxunits.pipelines.planning.exports import add_export
from ctxunits.pipelines.planning.file_facts import FileFacts
from ctxunits.pipelines.planning.scan import Scan
from ctxunits.pipelines.planning.source_index import logs_of
from ctxunits.pipelines.sources import SourceFile, SourceReader
from ctxunits.pipelines.stages.context_units import make_context_units
from ctxunits.pipelines.stages.coverage import find_coverage
from ctxunits.pipelines.stages.days import milliseconds
from ctxunits.pipelines.stages.ledger import Origins
from ctxunits.pipelines.stages.links import with_stand_in
from ctxunits.pipelines.stages.nesting import conform, logged_features, table_schema
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.tables import LABEL, ROWS, feature_fields


def canonical_rows(raw: DataFrame, config: Config, source: str) -> DataFrame:
    """Returns the rows that one source's mapping keeps, in the columns of `ROWS`."""
    supported_release(raw.sparkSession.version)
    reader, mapping = SourceReader(config, source), config.sources[source]
    features = (f for f in logged_features(config) if f.name in config.features_of(mapping.role))
    labels = (pa.field(LABEL + action, pa.bool_()) for action in mapping.labels)
    schema = pa.schema([*ROWS, *labels, *feature_fields(features)])
    empty = pl.DataFrame(schema.empty_table())

    def work(batches: Batches) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            rows = reader.map(to_frame(batch), source).rows
            yield from pl.concat([empty, rows], how="diagonal").to_arrow().cast(schema).to_batches()

    return mapped_columns(raw, reader).mapInArrow(work, from_arrow_schema(schema))


def context_units(
    raw: Mapping[str, DataFrame], config: Config, buckets: int, as_of: datetime | None = None
) -> DataFrame:
    """Returns rows of the units table, from a DataFrame of raw rows for each source of the config.

    The DataFrames are read once now, to learn how far the logs reach, and again with the result.
    Item and user tables are copied under the config's `output`, where the tasks look them up.
    One that is no history of versions counts as exported now: only what is `static` reaches back.
    """
    if raw.keys() != config.sources.keys():
        raise ConfigError(f"{config.file}: sources: give a DataFrame for each of them, by name")
    supported_release(next(iter(raw.values())).sparkSession.version)
    lake, now = Lake(config.output), milliseconds(as_of, config)
    forgotten = with_stand_in(ForgottenUsers.load(lake).user_hashes, config)
    blocks = {
        name: scan_frame(
            raw[name], Scan(config, name, SourceFile(name, "catalog"), i, now, forgotten)
        )
        for i, name in enumerate(config.sources)
    }
    facts: list[FileFacts] = [found for frame in blocks.values() for _, found in results_of(frame)]
    lookups = []
    for name in config.sources_of("items", "users"):
        files = tuple(path for found in facts if found.source == name for path in found.snapshot)
        table = add_export(lake, config, name, {SourceFile(name, "catalog"): files})
        lookups.append(lookup_of(lake, table.snapshot))
        del blocks[name]
    origins = Origins(config, list(config.sources), [None] * len(config.sources))
    coverage = find_coverage(config, logs_of(config, facts), now)

    def work(batches: Batches) -> Iterator[pa.RecordBatch]:
        for _, pieces in buckets_in(batches):
            made = make_context_units(pieces, origins, coverage, None, lookups, forgotten)
            for share in file_shares(made.units):
                yield from conform(share, table_schema(config)).to_batches()

    scanned = Shuffled.of(union_of(blocks.values()))
    rows = shuffle_to_users(scanned, config, facts, buckets, forgotten)
    assert isinstance(rows, Shuffled)
    return rows.by_bucket("user", buckets).mapInArrow(work, from_arrow_schema(table_schema(config)))
