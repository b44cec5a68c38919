import json
import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctxunits.pipelines.sources import SourceFile, SourceReader, values
from ctxunits.pipelines.sources.formats import format_of
from ctxunits.schemas.errors import InputError
from tests.pipelines.sources.reading import COLUMNS, FORMATS, NESTED, ROW, config_of, items, read


@pytest.mark.parametrize("name", NESTED)
def test_a_list_of_structs_gives_positions_before_where(write, name):
    shown = [{"id": sku, "about": {"ad": sku == "b"}} for sku in "abc"]
    path = write(name, [{**ROW, "items": shown}, {**ROW, "items": []}])
    source = {"explode": "items", "columns": {**COLUMNS, "item_id": "items.id"}}
    assert read(path, **source).reasons == ["nothing shown"]
    result = read(path, where="NOT items.about.ad", **source)
    assert result.rows.select("item_id", "position").rows() == [("a", 1), ("c", 3)]
    assert "position" not in read(path, shuffled=True, **source).rows


@pytest.mark.parametrize("name", FORMATS)
def test_parallel_lists(write, name):
    rows = [
        {**ROW, "sku": ["a", "b"], "price": [1.5, 2.0], "hit": [0, 1]},
        {**ROW, "sku": ["c"], "price": None, "hit": [0]},
        {**ROW, "sku": ["d", "e"], "price": [1.0], "hit": [0, 0]},
    ]
    source = {"explode": ["sku", "price", "hit"], "labels": {"click": "hit"}}
    result = read(write(name, rows), items(price="numeric"), **source)
    assert result.rows.select("item_id", "feature_price", "label_click").rows() == [
        ("a", 1.5, False),
        ("b", 2.0, True),
        ("c", None, False),
    ]
    assert result.rejected["detail"].to_list() == ["sku and price and hit differ in length"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_label_from_a_list_of_clicked_items(write, name):
    path = write(name, [{**ROW, "sku": [7, 8], "clicked": [8]}])
    result = read(path, explode="sku", labels={"click": "ARRAY_CONTAINS(clicked, sku)"})
    assert result["label_click"] == [False, True]


@pytest.mark.parametrize("name", NESTED)
@pytest.mark.parametrize(
    ("columns", "positions"),
    [
        ({}, [1, 2, 3]),
        ({"position_offset": "pages.skip"}, [1, 2, 11]),
        ({"request_id": "pages.skip"}, [1, 2, 1]),
    ],
)
def test_lists_inside_lists(write, name, columns, positions):
    pages = [{"skip": 0, "hits": [{"id": 1}, {"id": 2}]}, {"skip": 10, "hits": [{"id": 3}]}]
    columns = {**COLUMNS, "item_id": "pages.hits.id", **columns}
    path = write(name, [{**ROW, "pages": pages}])
    result = read(path, explode=["pages", "pages.hits"], columns=columns)
    assert (result["item_id"], result["position"]) == (["1", "2", "3"], positions)


def test_positions_from_zero_and_page_offsets(write):
    path = write("log.csv", [{**ROW, "pos": pos, "page": 2} for pos in (0, 1, "", -1)])
    columns = {**COLUMNS, "position": "pos", "position_offset": "(page - 1) * 10"}
    assert read(path, columns=columns, first_position=0)["position"] == [11, 12, None, None]
    with pytest.raises(InputError, match=r"first_position: .* has the position 0"):
        read(path, columns=columns)


def test_delimited_text(write):
    path = write("log.csv", [{**ROW, "sku": "N1-0  N2-1", "tags": "x| 7.0"}])
    result = read(
        path,
        items(tags="ids"),
        split={"sku": " ", "tags": "|"},
        explode="sku",
        columns={**COLUMNS, "item_id": "SPLIT_PART(sku, '-', 1)"},
        labels={"click": "SPLIT_PART(sku, '-', 2) = '1'"},
    )
    assert result.rows.select("item_id", "label_click", "feature_tags").rows() == [
        ("N1", False, ["x", "7"]),
        ("N2", True, ["x", "7"]),
    ]


def test_named_values_of_mixed_types(write):
    fields = [{"name": "price", "value": 2.5e3}, {"name": "tags", "value": ['a, "b"', 7]}]
    path = write("log.jsonl", [{**ROW, "fields": fields}, {**ROW, "fields": []}])
    columns = {**COLUMNS, "price": "fields.price", "tags": "fields.tags"}
    result = read(path, items(price="numeric", tags="ids"), pairs={"fields": {}}, columns=columns)
    assert result["feature_price"] == [2500, None]
    assert result["feature_tags"] == [['a, "b"', "7"], None]


def test_a_parquet_map(tmp_path):
    extra = pa.array([[("price", 3)]], pa.map_(pa.string(), pa.int64()))
    pq.write_table(
        pa.Table.from_pylist([ROW]).append_column("extra", extra), tmp_path / "m.parquet"
    )
    columns = {**COLUMNS, "price": "extra.price"}
    assert read(tmp_path, items(price="numeric"), columns=columns)["feature_price"] == [3]


@pytest.mark.parametrize("name", NESTED)
def test_a_member_of_each_entry_is_a_list(write, name):
    path = write(name, [{**ROW, "tags": [{"id": 1}, {"id": 2}]}])
    result = read(path, items(tags="ids"), columns={**COLUMNS, "tags": "tags.id"})
    assert result["feature_tags"] == [["1", "2"]]


@pytest.mark.parametrize("name", FORMATS)
def test_json_inside_a_text_column(write, name):
    body = json.dumps({"user": {"id": 2**63 - 1}, "hits": [{"id": "a\\b"}, {"id": "é"}]}, indent=1)
    path = write(name, [{**ROW, "body": body}, {**ROW, "body": '{"hits": ['}])
    columns = {**COLUMNS, "user_id": "body.user.id", "item_id": "body.hits.id"}
    result = read(path, json_text="body", explode="body.hits", columns=columns)
    assert (result["item_id"], result["user_id"]) == (["a\\b", "é"], [str(2**63 - 1)] * 2)
    assert result.rejected["detail"].to_list() == ["body is not JSON"]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "printed", [repr, lambda hits: str(np.array(hits)), lambda hits: repr(np.array(hits))]
)
def test_a_list_of_dicts_as_python_prints_it(write, name, printed):
    ids = ["it's", '27" None', "a\\b) {é} {\x07", "'\""]
    prices = [np.float64(2.5), float("nan"), None, Decimal("3")]
    hits = [
        {"id": sku, "price": price, "ad": sku == "it's", "sizes": np.array([1.0])}
        for sku, price in zip(ids, prices, strict=True)
    ]
    cut = "[{'id': 'a'} ... {'id': 'z'}]"
    path = write(name, [{**ROW, "hits": printed(hits)}, {**ROW, "hits": cut}])
    source = {"columns": {**COLUMNS, "item_id": "hits.id", "price": "hits.price"}}
    source |= {"json_text": "hits", "explode": "hits", "labels": {"click": "hits.ad"}}
    result = read(path, items(price="numeric"), **source)
    assert (result["item_id"], result["feature_price"]) == (ids, [2.5, None, None, 3])
    assert (result["label_click"], result.reasons) == ([True, False, False, False], ["unreadable"])


def test_printed_dicts_may_hold_tuples_times_and_numbered_keys(write):
    hit = {"id": "a", "at": datetime(2026, 3, 1, 10, tzinfo=UTC), "ad": np.True_}
    hit |= {"sizes": (np.int64(38), 40), "one": (1,), "stock": {38: 2, 40: 0}, "since": date.min}
    columns = {**COLUMNS, "item_id": "hits.id", "time": "hits.at", "sizes": "hits.sizes"}
    source = {"json_text": "hits", "explode": "hits", "labels": {"click": "hits.ad"}}
    path = write("log.csv", [{**ROW, "hits": repr([hit])}])
    result = read(path, items(sizes="ids"), columns=columns, **source)
    assert result.rows.select("time", "label_click", "feature_sizes").rows() == [
        (ROW["ts"], True, ["38", "40"])
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_vectors_and_weights_must_fit(write, name):
    good = {**ROW, "v": [0.5, 1.0], "tags": ["x", "y"], "w": [1.0, 2.0]}
    path = write(name, [good, {**good, "v": [1.0]}, {**good, "w": [1.0]}, {**good, "v": None}])
    top = items(v={"kind": "vector", "width": 2}, tags={"kind": "ids", "weights": "w"})
    result = read(path, top)
    assert result["feature_v"] == [[0.5, 1.0], None]
    assert result["weights_tags"] == [[1.0, 2.0]] * 2
    assert result.reasons == ["unreadable"] * 2


@pytest.mark.parametrize("name", FORMATS)
def test_rows_past_a_limit_are_set_aside_by_name(write, name):
    good = {**ROW, "sku": ["a"], "tags": ["x"]}
    rows = [good, {**good, "sku": list("abcd")}, {**good, "tags": list("abcd")}]
    path = write(name, [*rows, {**good, "uid": "u" * 21}])
    top = {**items(tags="ids"), "limits": {"list_length": 3, "text_length": 20}}
    result = read(path, top, explode="sku")
    assert len(result.rows) == 1
    assert sorted(result.rejected["detail"]) == [
        "limits.list_length: columns.tags",
        "limits.list_length: sku",
        "limits.text_length: columns.user_id",
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_list_shares_is_read_once_and_is_not_copied_for_its_items(write, monkeypatch, name):
    good = {**ROW, "sku": list("abc"), "q": "shoes", "tags": ["x"]}
    rows = [good, {**good, "q": "q" * 21}, {**good, "tags": ["t" * 21]}, {**good, "q": "hats"}]
    features = {"context": {"q": "text", "tags": "ids"}}
    config = config_of("/", {"features": features, "limits": {"text_length": 20}}, explode="sku")
    converted, to_text = [], values.to_text
    monkeypatch.setattr(
        values, "to_text", lambda raw, **how: converted.extend(raw) or to_text(raw, **how)
    )
    path = str(write(name, rows))
    [mapped] = SourceReader(config, "log").read(SourceFile(path, format_of(path)))
    assert mapped.rows["feature_q"].to_list() == ["shoes"] * 3 + ["hats"] * 3
    assert mapped.rejected.select("item_id", "detail").rows() == [
        (item, f"limits.text_length: columns.{key}") for key in ("q", "tags") for item in "abc"
    ]
    assert converted.count("hats") == 1
    assert not {"q" * 21, "t" * 21} & set(converted)


def test_a_scanned_batch_maps_like_its_file(write):
    path = write("logs/surface=home%20feed/0.parquet", [{**ROW, "unused": 1}])
    source = {"columns": {**COLUMNS, "domain": "surface"}}
    reader = pickle.loads(pickle.dumps(SourceReader(config_of(path.parents[1], **source), "log")))
    columns = reader.layout.columns_among(pl.read_parquet_schema(path))
    rows = reader.map(pl.read_parquet(path, columns=columns), str(path)).rows
    assert columns == list(ROW)
    assert rows["domain"].to_list() == ["home feed"]
    assert rows.equals(read(path.parents[1], **source).rows)


@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
def test_a_list_is_never_taken_for_an_id(write, name):
    result = read(write(name, [{**ROW, "sku": ["a", "b"]}, {**ROW, "uid": "[deleted]"}]))
    assert (result["user_id"], result.reasons) == (["[deleted]"], ["unreadable"])


def test_a_struct_is_never_taken_for_an_id(write):
    with pytest.raises(InputError, match=r"columns\.item_id: .*Struct"):
        read(write("log.parquet", [{**ROW, "sku": [{"id": 1}]}]), explode="sku")


def test_one_value_counts_as_a_list(write):
    path = write("log.jsonl", [ROW, {**ROW, "sku": ["b", 7]}])
    assert read(path, explode="sku")["item_id"] == ["a", "b", "7"]


def test_a_json_field_at_another_depth_is_missing_but_a_null_one_is_not(write):
    path = write("log.jsonl", [{**ROW, "user": {"id": 1}, "guest": None}])
    with pytest.raises(InputError, match="has no column id"):
        read(path, columns={**COLUMNS, "user_id": "id"})
    assert read(path, columns={**COLUMNS, "user_id": "guest"})["user_id"] == [None]


@pytest.mark.parametrize("file", FORMATS)
@pytest.mark.parametrize("name", ["*", "^a.*$", "^b$"])
def test_a_name_that_looks_like_a_pattern_is_a_name(write, file, name):
    path = write(file, [{**ROW, name: " x "}])
    columns = COLUMNS | {"item_id": name, "brand": f'UPPER("{name}")'}
    result = read(path, items(brand="categorical"), columns=columns)
    assert (result["item_id"], result["feature_brand"]) == (["x"], ["X"])


@pytest.mark.parametrize("file", NESTED)
@pytest.mark.parametrize("name", ["*", "^b$"])
def test_so_is_that_of_a_member(write, file, name):
    entry = {"other": "o", name: "x"}
    path = write(file, [{**ROW, "one": entry, "many": [entry]}])
    columns = COLUMNS | {"item_id": f'one."{name}"', "tags": f'many."{name}"'}
    result = read(path, items(tags="ids"), columns=columns)
    assert (result["item_id"], result["feature_tags"]) == (["x"], [["x"]])


@pytest.mark.parametrize(
    ("printed", "tags"),
    [
        ("[New York, Oslo]", ["New York", "Oslo"]),
        ("[New York]", ["New York"]),
        ("[7 Up]", ["7 Up"]),
        ("[ 1 20\n -3]", ["1", "20", "-3"]),
        ("['New York' 'Paris, TX']", ["New York", "Paris, TX"]),
        ("[]", []),
    ],
)
def test_a_list_as_spark_or_numpy_prints_it(write, printed, tags):
    path = write("log.csv", [{**ROW, "tags": printed}])
    assert read(path, items(tags="ids"))["feature_tags"] == [tags]


@pytest.mark.parametrize("source", [{}, {"explode": "tags"}])
def test_a_list_printed_without_its_middle_is_rejected(write, source):
    path = write("log.csv", [{**ROW, "tags": "[1 2 3 ... 7 8 9]"}])
    assert read(path, items(tags="ids"), **source).reasons == ["unreadable"]
