import json
import pickle
from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctxunits.pipelines.sources import SourceFile, SourceReader, values
from ctxunits.pipelines.sources.files import format_of
from ctxunits.schemas.errors import ConfigError, InputError
from tests.pipelines.sources.reading import COLUMNS, T, config_of, read

ROW = {"req": "r1", "uid": "ann", "sku": "a", "ts": T}
FORMATS = ["log.parquet", "log.jsonl", "log.csv"]
NESTED = ["log.parquet", "log.jsonl"]


def items(**features):
    return {"features": {"item": features}}


@pytest.mark.parametrize(
    ("logged", "ids"),
    [
        (pl.Series([7, None, 2**63 - 1]), ["7", None, "9223372036854775807"]),
        (pl.Series([2**64 - 1], dtype=pl.UInt64), ["18446744073709551615"]),
        (pl.Series([7.0, 7.5, float("nan"), 1e15]), ["7", "7.5", None, "1000000000000000"]),
        (pl.Series([Decimal("70.00"), Decimal("7.50")]), ["70", "7.5"]),
        (pl.Series([" 7 ", "007", "Ann", "", "\xa0", "NA"]), ["7", "007", "Ann", None, None, "NA"]),
        (pl.Series(["b ", "a"], dtype=pl.Categorical), ["b", "a"]),
    ],
)
def test_an_id_is_its_text(write, logged, ids):
    frame = pl.DataFrame({"uid": logged}).with_columns(req=1, sku=1, ts=T)
    assert read(write("log.parquet", frame))["user_id"] == ids


def test_ids_that_stand_in_runs_keep_their_rows(write):
    users = [None if run % 7 == 0 else run for run in range(1000) for _ in range(run % 9)]
    frame = pl.DataFrame({"uid": users}).with_columns(req=1, sku=1, ts=T)
    assert read(write("log.parquet", frame))["user_id"] == [user and str(user) for user in users]


def test_types_that_change_between_files_keep_the_id(write):
    write("logs/a.csv", f"req,uid,sku,ts\nr,7.0,a,{T}\n")
    write("logs/b.jsonl", [{**ROW, "uid": uid} for uid in (7, 7.0, "7")])
    write("logs/c.parquet", [{**ROW, "uid": 7.0}])
    assert read(write("logs/d.parquet", [{**ROW, "uid": 7}]).parent)["user_id"] == ["7"] * 6


def test_an_id_that_lost_digits_is_rejected(write):
    write("logs/a.csv", f"req,uid,sku,ts\nr,1.23457E+18,a,{T}\n")
    result = read(write("logs/b.parquet", [{**ROW, "uid": 2.0**60}]).parent)
    assert result.reasons == ["unreadable"] * 2


@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
@pytest.mark.parametrize("written", ["1.2345678901234568e+18", "-1.5E18", "9007199254740993.0"])
@pytest.mark.parametrize("user", ["uid", "NULLIF(uid, 0)"])
def test_so_is_one_written_as_a_float_in_text(write, name, written, user):
    note = f'a "b": {written}, c'
    rows = [{**ROW, "uid": uid, "price": "@", "note": note} for uid in ("@", 2**63 - 1)]
    text = write(name, rows).read_text().replace('"@"', written).replace("@", written)
    top = items(price="numeric", note="text")
    result = read(write(name, text), top, columns={**COLUMNS, "user_id": user})
    assert result.rows.select("user_id", "feature_price", "feature_note").rows() == [
        (str(2**63 - 1), pytest.approx(float(written)), note)
    ]
    assert result.rejected["detail"].to_list() == [f"columns.user_id: {written}"]


@pytest.mark.parametrize("name", FORMATS)
def test_and_one_in_a_list(write, name):
    path = write(name, [{**ROW, "tags": tags} for tags in ([7.0, None], [7.0, 2.0**60])])
    result = read(path, items(tags="ids"))
    assert (result["feature_tags"], result.reasons) == ([["7", None]], ["unreadable"])


def test_null_ids_are_missing(write):
    path = write("log.csv", [{**ROW, "uid": uid} for uid in ("-1", "guest", "0")])
    assert read(path, {"null_ids": [-1, "guest"]})["user_id"] == [None, None, "0"]


def test_rejected_rows_have_reason_file_and_cause(write):
    rows = [{**ROW, "price": 1}, {**ROW, "sku": ""}, {**ROW, "ts": "soon"}, {**ROW, "price": "a"}]
    path = write("log.csv", rows)
    result = read(path, items(price="numeric"))
    assert len(result.rows) == 1
    assert sorted(result.rejected.select("reason", "detail", "file").rows()) == [
        ("no item", "columns.item_id is blank", str(path)),
        ("no time", "columns.time: soon", str(path)),
        ("unreadable", "columns.price: a", str(path)),
    ]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("is_bot = false", "a"),
        ("NOT is_bot", "a"),
        ("is_bot IS TRUE", "b"),
        ("is_bot = 0", "a"),
        ("n > 9", "b"),
        ("n > m", "b"),
        ("n = '10'", "b"),
        ("n IN (9, 11)", "a"),
        ("n BETWEEN 10 AND 20", "b"),
        ("n % 2 = 0 AND n / 4 = 2.5", "b"),
        ("user = 'ann'", "a"),
        ("user <> 0", "a"),
        ("big = 9007199254740993", "a"),
        ("n LIKE '1%'", "b"),
        ("CASE WHEN is_bot THEN m ELSE n END < 10", "ab"),
        ("COALESCE(maybe, 0) + 1 > 1", "b"),
        ("maybe IS NULL", "a"),
        ("CAST(n AS INT) * 1000000000 > 9000000000", "b"),
        ('"odd name" = 1', "a"),
        ("ARRAY_CONTAINS(codes, 2)", "b"),
        ("true", "ab"),
    ],
)
def test_where_means_the_same_in_every_format(write, name, where, kept):
    first = {"sku": "a", "is_bot": False, "n": 9, "m": 10, "user": "ann", "big": 2**53 + 1}
    second = {"sku": "b", "is_bot": True, "n": 10, "m": 9, "user": "0", "big": 2**53}
    rows = [
        {**ROW, **first, "maybe": None, "odd name": 1, "codes": [1]},
        {**ROW, **second, "maybe": 0.5, "odd name": 2, "codes": [1, 2]},
    ]
    result = read(write(name, rows), where=where)
    assert result["item_id"] == list(kept)
    assert result.filtered == [T] * (2 - len(kept))


@pytest.mark.parametrize("name", FORMATS)
def test_expressions_map_columns(write, name):
    rows = [{**ROW, "uid": uid, "shop-id": 3, "@at": T // 1000} for uid in (-1, 5)]
    columns = {
        "request_id": "shop-id",
        "user_id": "NULLIF(uid, -1)",
        "item_id": "\"shop-id\" || ':' || sku",
        "time": "@at",
        "domain": "'home feed'",
    }
    assert read(write(name, rows), columns=columns).rows.rows() == [
        ("3", None, "3:a", "home feed", T),
        ("3", "5", "3:a", "home feed", T),
    ]


def test_narrow_seconds_do_not_wrap(write):
    frame = pl.DataFrame([{**ROW, "ts": T // 1000}]).cast({"ts": pl.Int32})
    assert read(write("log.parquet", frame), columns={**COLUMNS, "time": "ts * 1000"})["time"] == [
        T
    ]


@pytest.mark.parametrize(
    "sql", ["MAX(ts)", "ts - AVG(ts)", "ROW_NUMBER() OVER ()", "RANDOM()", "NOW()", "(SELECT 1)"]
)
def test_what_depends_on_other_rows_is_refused(write, sql):
    with pytest.raises(InputError, match=r"sources\.log\.columns\.position.*one row only"):
        read(write("log.csv", [ROW]), columns={**COLUMNS, "position": sql})


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            {"columns": {**COLUMNS, "user_id": "usr"}},
            r"columns\.user_id: .*log\.\w+ has no column usr",
        ),
        ({"where": "bot = 1"}, r"where: .* has no column bot"),
        ({"explode": "skus"}, r"explode: .* has no column skus"),
        ({"where": "uid = = 1"}, r"where: .* has no column uid = = 1"),
    ],
)
def test_a_missing_column_names_key_and_file(write, name, source, message):
    with pytest.raises(InputError, match=r"pipeline\.yaml: sources\.log\." + message):
        read(write(name, [ROW]), **source)


def test_a_feature_may_be_missing_from_some_files_but_not_all(write):
    write("logs/2.csv", [ROW])
    folder = write("logs/1.csv", [{**ROW, "price": 2}]).parent
    assert read(folder, items(price="numeric"))["feature_price"] == [2, None]
    with pytest.raises(ConfigError, match=r"features\.item\.cost: no source"):
        read(folder, items(cost="numeric"))


def test_a_json_field_that_first_appears_late_is_read(write):
    path = write("log.jsonl", [ROW] * 30_000 + [{**ROW, "extra": {"price": 2}}])
    columns = {**COLUMNS, "price": "extra.price"}
    assert read(path, items(price="numeric"), 2**16, columns=columns)["feature_price"][-2:] == [
        None,
        2,
    ]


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
def test_vectors_and_weights_must_fit(write, name):
    good = {**ROW, "v": [0.5, 1.0], "tags": ["x", "y"], "w": [1.0, 2.0]}
    path = write(name, [good, {**good, "v": [1.0]}, {**good, "w": [1.0]}, {**good, "v": None}])
    top = items(v={"kind": "vector", "width": 2}, tags={"kind": "ids", "weights": "w"})
    result = read(path, top)
    assert result["feature_v"] == [[0.5, 1.0], None]
    assert result["weights_tags"] == [[1.0, 2.0]] * 2
    assert result.reasons == ["unreadable"] * 2


def test_an_outcome_is_never_read_from_candidates(write):
    top = items(watched={"kind": "numeric", "outcome": True})
    path = write("log.csv", [{**ROW, "watched": 3}])
    assert read(path, top)["feature_watched"] == [3]
    assert "feature_watched" not in read(path, top, role="candidates").rows


def test_when_labels_are_known(write):
    path = write("log.csv", [{**ROW, "c": 1, "at": T + 5}, {**ROW, "c": 0, "at": 0}])
    labels = {"click": "c"}
    assert read(path, labels=labels, label_delay="1s")["outcome_time"] == [T + 1000] * 2
    stated = read(path, labels=labels, columns={**COLUMNS, "label_time": "at"})
    assert stated["outcome_time"] == [T + 5, None]


def test_undeclared_actions_are_set_aside(write):
    path = write("log.csv", [{**ROW, "type": kind} for kind in ("click", "hover", "")])
    result = read(path, role="actions", columns={**COLUMNS, "action": "type"})
    assert (result["action"], result.reasons) == (["click"], ["unknown action"] * 2)


def test_events_need_a_user_and_have_their_own_domain(write):
    path = write("log.csv", [ROW, {**ROW, "uid": ""}])
    columns = {"user_id": "uid", "item_id": "sku", "time": "ts"}
    result = read(path, role="events", action="order", columns=columns)
    assert (result["domain"], result.reasons) == (["log"], ["no user"])


def test_a_version_dated_by_day_is_available_from_the_next_midnight(write):
    folder = write("items/dt=2026-03-01/0.parquet", [{"sku": 1, "on": date(2026, 3, 1)}]).parents[1]
    midnight = int(datetime.fromisoformat("2026-03-02T00:00+09:00").timestamp() * 1000)
    top = {"timezone": "Asia/Tokyo"}
    for path, time in (
        (folder / "dt={day}", {}),
        (folder, {"time": "dt"}),
        (folder, {"time": "on"}),
    ):
        result = read(path, top, role="items", columns={"item_id": "sku", **time})
        assert result["time"] == [midnight]
    assert "time" not in read(folder, role="items", columns={"item_id": "sku"}).rows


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
    columns = reader.raw_columns(pl.read_parquet_schema(path))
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
    ("keys", "at_end"),
    [
        ({"role": "events"}, True),
        ({"role": "actions", "action": "order"}, True),
        ({"role": "actions", "action": "click", "unmatched_domain": "clicks"}, True),
        ({"role": "actions", "action": "click"}, False),
        ({"role": "exposures"}, False),
    ],
)
def test_behaviour_dated_only_by_day_is_hidden_from_that_day(write, keys, at_end):
    path = write("log.csv", [{**ROW, "ts": "2026-03-01"}])
    actions = {"actions": {"click": {}, "order": {"window": "7d"}}}
    columns = {"user_id": "uid", "item_id": "sku", "time": "ts"}
    [time] = read(path, actions, columns=columns, **keys)["time"]
    assert time == (T + 14 * 3_600_000 - 1 if at_end else T - 10 * 3_600_000)


UUID = "f81d4fae-7dec-11d0-a765-00a0c91e6bf6"


@pytest.mark.parametrize(
    "stored",
    [
        {"ts": pa.array([T], pa.timestamp("ms", "+05:30"))},
        {"req": pa.array([bytes.fromhex(UUID.replace("-", ""))], pa.uuid())},
        {"uid": pa.array([Decimal(7)], pa.decimal256(76, 38))},
        {"hits": pa.array(['[{"id": "a"}]'], pa.json_())},
        {"hits": pa.array([[{"id": "a", "at": pa.scalar(T, pa.timestamp("ms", "Z"))}]])},
        {"length": pa.array([1500], pa.duration("ms"))},
        {"length": pa.array([1_500_000_000], pa.duration("ns"))},
    ],
)
def test_parquet_types_of_other_writers(tmp_path, stored):
    plain = {"req": [UUID], "uid": [7], "ts": [T], "hits": [[{"id": "a"}]], "length": [1.5]}
    pq.write_table(pa.table(plain | stored), path := tmp_path / "log.parquet")
    columns = COLUMNS | {"item_id": "hits.id"}
    result = read(path, items(length="numeric"), explode="hits", columns=columns)
    assert result.rows.rows() == [(UUID, "7", "a", T, 1, 1.5)]


def test_a_parquet_file_that_was_compressed_whole(write):
    packed = write("log.parquet.gz", write("log.parquet", [ROW]).read_bytes())
    assert read(packed)["item_id"] == ["a"]


def test_a_parquet_column_that_stands_twice_is_named(tmp_path):
    table = pa.Table.from_pylist([ROW]).append_column("sku", [["b"]])
    pq.write_table(table, path := tmp_path / "log.parquet")
    with pytest.raises(InputError, match="the column sku twice"):
        read(path)


def test_a_bad_time_in_a_last_line_with_no_end_costs_one_row(write):
    lines = (json.dumps({**ROW, "ts": time}) for time in (T, "2026-13-45"))
    result = read(write("log.jsonl", "\n".join(lines)))
    assert (result["time"], result.reasons) == ([T], ["no time"])


def test_a_json_array_with_an_object_on_each_line_is_refused(write):
    with pytest.raises(InputError, match="JSON array"):
        read(write("log.json", f"[\n{json.dumps(ROW)},\n{json.dumps(ROW)}\n]\n"))


def test_a_json_key_may_recur_elsewhere_with_another_shape(write):
    one, many = {"id": 'a "b"'}, [{"id": "c"}]
    row = {**ROW, "one": one, "many": many, "other": {"one": many, "many": one}}
    columns = COLUMNS | {"item_id": "one.id", "tags": "many.id"}
    result = read(write("log.jsonl", [row]), items(tags="ids"), columns=columns)
    assert (result["item_id"], result["feature_tags"]) == (['a "b"'], [["c"]])


def test_times_that_a_spreadsheet_rounded_are_not_believed(write):
    rounded = {**ROW, "ts": "1.77236E+12"}
    assert read(write("log.csv", [ROW, rounded])).reasons == ["no time"]
    with pytest.raises(InputError, match="a spreadsheet has rounded"):
        read(write("log.csv", [rounded]))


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
