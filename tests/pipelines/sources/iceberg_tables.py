"""Writes Iceberg tables, through a catalog in SQLite."""

import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat


def catalog_in(folder, warehouse=None, **properties):
    uri = f"sqlite:///{folder}/catalog.db"
    catalog = SqlCatalog("shop", uri=uri, warehouse=warehouse or f"file://{folder}", **properties)
    catalog.create_namespace_if_not_exists("db")
    return catalog


def create(folder, rows, name="log", **options):
    rows = pa.Table.from_pylist(rows) if isinstance(rows, list) else rows
    table = catalog_in(folder, **options).create_table(f"db.{name}", rows.schema)
    table.append(rows)
    return table


def mark_deleted(table, data_file, position, content=DataFileContent.POSITION_DELETES):
    """Commits a file of deletes, as Spark and Flink do. PyIceberg would rewrite the data file."""
    path = Path(table.location().removeprefix("file://"), "data", f"{uuid.uuid4()}.parquet")
    pq.write_table(pa.table({"file_path": [data_file.file_path], "pos": [position]}), path)
    own_path = {2147483546: data_file.file_path.encode()}
    deletes = DataFile.from_args(
        content=content,
        file_path=str(path),
        file_format=FileFormat.PARQUET,
        partition=data_file.partition,
        record_count=1,
        file_size_in_bytes=path.stat().st_size,
        lower_bounds=own_path,
        upper_bounds=own_path,
    )
    deletes.spec_id = data_file.spec_id
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(deletes)
