import shutil
import uuid
from datetime import UTC, datetime

import pyarrow as pa
import pytest
from pyiceberg.manifest import DataFileContent
from pyiceberg.types import LongType, StringType
from pyiceberg.utils.config import Config

from ctxunits.schemas.errors import ConfigError, InputError
from tests.pipelines.sources.iceberg_tables import create, mark_deleted
from tests.pipelines.sources.reading import COLUMNS, ROW, T, items, read

ROWS = [ROW | {"sku": sku} for sku in "abc"]


def first_file(table):
    return next(iter(table.scan().plan_files())).file


def test_deletes_are_honoured(tmp_path):
    table = create(tmp_path, ROWS)
    table.delete("sku = 'a'")
    mark_deleted(table, first_file(table), 0)
    assert read(tmp_path / "db/log", format="iceberg")["item_id"] == ["c"]


def test_columns_are_followed_through_renames_drops_and_wider_types(tmp_path):
    old = {"sku": "old", "name": "a", "shelf": "dropped", "more": {"price": 3}}
    rows = pa.Table.from_pylist([ROW | old]).append_column("n", pa.array([1], pa.int32()))
    table = create(tmp_path, rows)
    with table.update_schema() as change:
        change.rename_column("sku", "former").rename_column("more.price", "cost")
        change.delete_column("shelf").update_column("n", LongType())
    with table.update_schema() as change:
        change.rename_column("name", "sku").add_column("shelf", StringType())
    new = ROW | {"sku": "b", "shelf": "top", "more": {"cost": 4}, "n": 2**40}
    table.append(pa.Table.from_pylist([new], table.schema().as_arrow()))
    features = items(shelf="categorical", price="numeric", n="numeric")
    columns = COLUMNS | {"price": "more.cost"}
    found = read(tmp_path / "db/log", features, format="iceberg", columns=columns).rows
    wanted = ["item_id", *(f"feature_{name}" for name in ("shelf", "price", "n"))]
    assert sorted(found.select(wanted).rows()) == [("a", None, 3, 1), ("b", "top", 4, 2**40)]


def test_uuids_and_zoned_times_read_as_in_other_formats(tmp_path):
    user = uuid.UUID(int=7)
    rows = pa.Table.from_pylist([ROW | {"ts": datetime.fromtimestamp(T / 1000, UTC)}])
    create(
        tmp_path, rows.drop_columns("uid").append_column("uid", pa.array([user.bytes], pa.uuid()))
    )
    found = read(tmp_path / "db/log", format="iceberg")
    assert (found["user_id"], found["time"]) == ([str(user)], [T])


def test_the_catalog_or_a_metadata_file_says_which_version_counts(tmp_path, monkeypatch):
    table = create(tmp_path, ROWS[:1])
    first = table.metadata_location
    table.append(pa.Table.from_pylist(ROWS[1:2]))
    with pytest.raises(ConfigError, match="catalog alone knows the last commit"):
        read(tmp_path / "db/log")
    assert read(first)["item_id"] == ["a"]

    metadata = tmp_path / "db/log/metadata"
    shutil.copy(first.removeprefix("file://"), metadata / "00002-failed.metadata.json")
    with pytest.raises(ConfigError, match="failed commits"):
        read(tmp_path / "db/log", format="iceberg")
    monkeypatch.setenv("PYICEBERG_CATALOG__SHOP__URI", f"sqlite:///{tmp_path}/catalog.db")
    monkeypatch.setattr("pyiceberg.catalog._ENV_CONFIG", Config())
    assert sorted(read("iceberg://shop/db.log")["item_id"]) == ["a", "b"]
    with pytest.raises(
        InputError, match=r"iceberg://shop/db\.none: cannot be read: Table does not"
    ):
        read("iceberg://shop/db.none")


def test_the_folder_of_a_hadoop_catalog_needs_no_format(tmp_path):
    create(tmp_path, ROWS)
    for number, path in enumerate(sorted(tmp_path.rglob("*.metadata.json")), 9):
        path.rename(path.with_name(f"v{number}.metadata.json"))
    assert read(tmp_path / "db/log")["item_id"] == ["a", "b", "c"]


def test_what_would_be_misread_is_refused(tmp_path):
    table = create(tmp_path, ROWS)
    with pytest.raises(InputError, match="reaches into the Iceberg table"):
        read(tmp_path / "db/log/data")
    with pytest.raises(InputError, match="copied or moved"):
        read(shutil.copytree(tmp_path / "db/log", tmp_path / "copy"), format="iceberg")
    with pytest.raises(InputError, match="has no column item"):
        read(tmp_path / "db/log", format="iceberg", columns=COLUMNS | {"item_id": "item"})
    mark_deleted(table, first_file(table), 0, DataFileContent.EQUALITY_DELETES)
    with pytest.raises(InputError, match="equality deletes, which PyIceberg cannot apply"):
        read(tmp_path / "db/log", format="iceberg")


def test_another_folder_named_metadata_makes_no_table(write, tmp_path):
    write("metadata/notes.json", "{}")
    assert read(write("logs/a.parquet", ROWS).parent)["item_id"] == ["a", "b", "c"]


def test_a_table_on_s3(tmp_path, s3):
    create(tmp_path, ROWS, warehouse=s3, **{"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"})
    assert read(f"{s3}/db/log", format="iceberg")["item_id"] == ["a", "b", "c"]
