import json
from datetime import UTC, datetime, timedelta

import polars as pl
import pyarrow as pa
import pytest
from deltalake import write_deltalake

from ctxunits.jobs.status import status
from ctxunits.pipelines.sources import READERS, SourceReader, find_files, verify_columns
from ctxunits.schemas.errors import ConfigError, InputError
from tests.pipelines.sources.reading import COLUMNS, ROW, config_of, items, read

TIMES = [datetime(2026, 3, 1, tzinfo=UTC) + timedelta(hours=hour) for hour in (0, 23.9, 24, 50)]


def parts_of(config):
    (table,), reader = find_files(config, "log"), SourceReader(config, "log")
    return {
        part.path.partition("#")[2]: sorted(
            item for mapped in reader.read(part) for item in mapped.rows["item_id"]
        )
        for part in READERS["delta"].parts(table, reader.layout)
    }


@pytest.mark.parametrize(
    "written",
    [
        lambda time: time,
        lambda time: time.replace(tzinfo=None),
        lambda time: time.date(),
        lambda time: time.isoformat(),
        lambda time: int(time.timestamp()),
        lambda time: int(time.timestamp()) * 10**6,
    ],
)
def test_a_table_is_divided_by_the_days_of_any_kind_of_time(tmp_path, written):
    rows = [ROW | {"sku": sku, "ts": written(t)} for sku, t in zip("abcd", TIMES, strict=True)]
    for some in (rows[:1], rows[1:3], rows[3:]):
        table = pa.Table.from_pylist(some).rename_columns({"ts": "Event Time"})
        write_deltalake(tmp_path, table, mode="append")
    config = config_of(tmp_path, columns=COLUMNS | {"time": "event_time"})
    assert parts_of(config) == {"2026-03-01": ["a", "b"], "2026-03-02": ["c"], "2026-03-03": ["d"]}


@pytest.mark.parametrize("value", [TIMES[0].date(), 20260301, "03"])
def test_a_null_partition_is_a_part_too(tmp_path, value):
    rows = pl.DataFrame([ROW | {"day": value}, ROW | {"sku": "b", "day": None}])
    write_deltalake(tmp_path, rows, partition_by=["day"])
    assert parts_of(config_of(tmp_path)) == {f"day={value}": ["a"], "day=": ["b"]}


@pytest.mark.parametrize("feature", ["typeWidening", "ofALaterRelease"])
def test_a_feature_that_only_spark_has_is_refused_only_when_rows_are_read(tmp_path, feature):
    table = tmp_path / "table"
    write_deltalake(table, pa.Table.from_pylist([ROW]))
    features = {"readerFeatures": [feature], "writerFeatures": [feature]}
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    (table / f"_delta_log/{1:020}.json").write_text(json.dumps(protocol))
    config = config_of(table, {"output": str(tmp_path / "lake")})
    verify_columns(config)
    assert status(config) == []
    with pytest.raises(InputError, match="build with --engine spark"):
        read(table)
    if feature == "typeWidening":
        with pytest.raises(InputError, match="has no column item"):
            verify_columns(config_of(table, columns=COLUMNS | {"item_id": "item"}))
        with pytest.raises(ConfigError, match="has a column price"):
            verify_columns(config_of(table, items(price="numeric")))
