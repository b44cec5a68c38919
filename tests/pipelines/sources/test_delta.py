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


def commit(table, version, *actions):
    (table / "_delta_log").mkdir(exist_ok=True)
    (table / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def mapped_table(table):
    """Writes two partitions as Spark does under column mapping, and returns their actions."""
    fields = [
        {
            "name": name,
            "type": "string",
            "nullable": True,
            "metadata": {
                "delta.columnMapping.id": number,
                "delta.columnMapping.physicalName": f"col-{name}",
            },
        }
        for number, name in enumerate([*ROW, "dt"], 1)
    ]
    features = ["columnMapping", "deletionVectors"]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": features, "writerFeatures": features}
    metadata = {
        "id": "log",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": ["dt"],
        "configuration": {
            "delta.columnMapping.mode": "name",
            "delta.columnMapping.maxColumnId": str(len(fields)),
        },
    }
    added = []
    for sku, day in (("a", "2026-03-01"), ("b", "2026-03-02")):
        row, path = ROW | {"sku": sku}, table / f"{sku}.parquet"
        pl.DataFrame({f"col-{name}": [str(row[name])] for name in row}).write_parquet(path)
        file = {"path": path.name, "size": path.stat().st_size, "partitionValues": {"col-dt": day}}
        added.append(
            file | {"modificationTime": 0, "dataChange": True, "stats": '{"numRecords":1}'}
        )
    commit(table, 0, {"protocol": protocol}, {"metaData": metadata}, *({"add": a} for a in added))
    return added


def test_partitions_go_by_their_present_names_under_column_mapping(tmp_path):
    mapped_table(tmp_path)
    assert parts_of(config_of(tmp_path)) == {"dt=2026-03-01": ["a"], "dt=2026-03-02": ["b"]}


def test_a_deletion_vector_changes_the_version_of_its_part_alone(tmp_path):
    def versions():
        (table,), layout = find_files(config, "log"), SourceReader(config, "log").layout
        return [part.version for part in sorted(READERS["delta"].parts(table, layout))]

    (first, _), config = mapped_table(tmp_path), config_of(tmp_path)
    before = versions()
    vector = {"storageType": "p", "pathOrInlineDv": (tmp_path / "vector.bin").as_uri()}
    vector |= {"offset": 1, "sizeInBytes": 34, "cardinality": 1}
    commit(tmp_path, 1, {"remove": first}, {"add": first | {"deletionVector": vector}})
    assert [old == new for old, new in zip(before, versions(), strict=True)] == [False, True]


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
