import uuid
from base64 import b64encode
from datetime import datetime

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctxunits.pipelines.sources.formats.parquet import read_parquet
from tests.pipelines.sources.reading import COLUMNS, ROW, T, items, read

TEN = datetime(2026, 3, 1, 10)
ID = uuid.UUID("f81d4fae-7dec-11d0-a765-00a0c91e6bf6")


def save(path, columns, **options):
    pq.write_table(
        pa.table({key: [value] for key, value in ROW.items()} | columns), path, **options
    )
    return path


@pytest.mark.parametrize(
    ("stored", "time", "explode"),
    [
        ([{"n": 1, "at": TEN}], "event.at", []),
        ([[TEN]], "event", "event"),
        ([[{"n": [1], "at": TEN}]], "event.at", "event"),
        (pa.array([[("at", TEN)]], pa.map_(pa.string(), pa.timestamp("us"))), "event.at", []),
    ],
)
def test_int96_is_an_instant_at_any_depth(tmp_path, stored, time, explode):
    old = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    path = save(tmp_path / "a.parquet", {"event": stored}, **old)
    columns = COLUMNS | {"time": time}
    assert read(path, timezone="Asia/Tokyo", columns=columns, explode=explode)["time"] == [T]


@pytest.mark.parametrize(
    ("stored", "text"),
    [
        (ID.bytes, str(ID)),
        (bytes(15) + b"\x07", "00000000-0000-0000-0000-000000000007"),
        (b"\xff\x01", "ff01"),
        (b"\0\0\0A", "00000041"),
        (bytes(4), "00000000"),
        ("café".encode(), "café"),
        (b"ann\0\0", "ann"),
    ],
)
@pytest.mark.parametrize("fixed", [False, True])
def test_a_binary_id_does_not_depend_on_its_neighbours(tmp_path, stored, text, fixed):
    kind = pa.binary(len(stored)) if fixed else pa.binary()
    for other in (b"x", b"\xfe"):
        users = pa.array([stored, other * len(stored), None], kind)
        table = pa.Table.from_pylist([ROW] * 3).set_column(1, "uid", users)
        pq.write_table(table, path := tmp_path / "a.parquet")
        assert read(path)["user_id"][::2] == [text, None]


@pytest.mark.parametrize("kind", [pa.binary(), pa.uuid()])
def test_a_binary_id_in_a_struct_or_a_list(tmp_path, kind):
    ids = pa.array([ID.bytes], kind)
    nested = {
        "item": pa.StructArray.from_arrays([ids], ["id"]),
        "tags": pa.ListArray.from_arrays([0, 1], ids),
    }
    path = save(tmp_path / "a.parquet", nested)
    result = read(path, items(tags="ids"), columns=COLUMNS | {"item_id": "item.id"})
    assert (result["item_id"], result["feature_tags"]) == ([str(ID)], [[str(ID)]])


def test_a_footer_that_counts_no_rows_loses_none(tmp_path):
    pq.write_table(pa.table({"n": range(5)}), path := tmp_path / "a.parquet")
    # In Thrift: the file's count, 5, and then its list of one row group.
    data, count = path.read_bytes(), b"\x16\x0a\x19\x1c"
    path.write_bytes(data.replace(count, b"\x16\x00\x19\x1c", 1))
    assert pq.read_metadata(path).num_rows == 0
    frames = [batch.frame for batch in read_parquet(str(path), list, 2)]
    assert pl.concat(frames)["n"].to_list() == [*range(5)]


@pytest.mark.parametrize("accepted", [0, 2])
def test_arrow_goes_on_where_polars_gives_up(tmp_path, monkeypatch, accepted):
    pq.write_table(pa.table({"n": range(50)}), path := tmp_path / "a.parquet", row_group_size=11)
    slices, sound = iter(range(accepted)), pl.LazyFrame.slice

    def strict(table, *where):
        if next(slices, None) is None:
            raise pl.exceptions.ComputeError("parquet: File out of specification")
        return sound(table, *where)

    monkeypatch.setattr(pl.LazyFrame, "slice", strict)
    frames = [batch.frame for batch in read_parquet(str(path), list, 7)]
    assert pl.concat(frames)["n"].to_list() == [*range(50)]


@pytest.mark.parametrize("view", [pa.list_view, pa.large_list_view])
def test_a_list_view_is_a_list(tmp_path, view):
    def table_of(kind):
        tags = pa.array([["a", "b"], None, [], ["c"]], kind(pa.string()))
        ids = pa.array([[[ID.bytes]], [None], None, []], kind(kind(pa.binary(16))))
        return pa.table({"tags": tags, "in": pa.StructArray.from_arrays([ids], ["ids"])})

    def written_as_views(rows):
        """The oldest PyArrow cannot write views. Later ones write lists, and note the schema."""
        noted = b64encode(table_of(view).schema.serialize())
        with pq.ParquetWriter(tmp_path / "a.parquet", rows.schema, store_schema=False) as writer:
            writer.write_table(rows)
            writer.add_key_value_metadata({"ARROW:schema": noted})
        return str(tmp_path / "a.parquet")

    table = table_of(pa.list_)
    frames = [batch.frame for batch in read_parquet(written_as_views(table), list, 5)]
    assert pl.concat(frames).to_dicts() == table.to_pylist()
    assert next(read_parquet(written_as_views(table[:0]), list, 5)).frame.schema == frames[0].schema


def test_what_has_been_read_is_not_held(tmp_path):
    numbers = pa.array(np.random.default_rng(0).random(2**21))
    table = pa.table({"n": pa.StructArray.from_arrays([numbers], ["n"])})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=2**16)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in read_parquet(str(path), list, 2**16)]
    assert max(held) < path.stat().st_size / 3
