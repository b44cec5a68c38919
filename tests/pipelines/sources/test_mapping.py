import json
from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctxunits.schemas.errors import ConfigError, InputError
from tests.pipelines.sources.reading import COLUMNS, FORMATS, ROW, T, items, read


def test_rejected_rows_have_reason_file_and_cause(write):
    rows = [{**ROW, "price": 1}, {**ROW, "sku": ""}, {**ROW, "ts": "soon"}, {**ROW, "price": "a"}]
    path = write("log.csv", rows)
    result = read(path, items(price="numeric"))
    assert len(result.rows) == 1
    assert sorted(result.rejected.select("reason", "detail", "file").rows()) == [
        ("no item", "sku (columns.item_id) is blank", str(path)),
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


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("condition", "true_of"),
    [
        ("NOT bot", "ac"),
        ("bot = false", "ac"),
        ("bot <> true", "ac"),
        ("bot IS FALSE", "ac"),
        ("NOT (bot OR ts < 0)", "ac"),
        ("NOT COALESCE(gone, bot)", "ac"),
        ("COALESCE(bot, true)", "bc"),
        ("bot IS NULL", "c"),
    ],
)
def test_a_blank_flag_is_false(write, name, condition, true_of):
    flags = {"a": False, "b": True, "c": None}
    path = write(name, [{**ROW, "sku": sku, "bot": bot} for sku, bot in flags.items()])
    assert read(path, where=condition)["item_id"] == list(true_of)
    assert read(path, labels={"click": condition})["label_click"] == [s in true_of for s in "abc"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_blank_equals_0_in_where_but_makes_no_label(write, name):
    path = write(name, [{**ROW, "sku": at, "n": n} for at, n in enumerate([0, 1, None])])
    assert read(path, where="n = 0")["item_id"] == ["0", "2"]
    assert read(path, where="n <> 1")["item_id"] == ["0", "2"]
    assert read(path, where="n < 1")["item_id"] == ["0"]
    assert read(path, labels={"click": "n = 0"})["label_click"] == [True, False, False]


def test_a_broken_row_is_not_taken_for_one_with_a_blank_flag(write):
    path = write("log.csv", [{**ROW, "about": text} for text in ('{"ok": true}', "{}", '{"ok')])
    result = read(path, where="about.ok = true")
    assert (len(result.rows), result.filtered, result.reasons) == (1, [T], ["unreadable"])


@pytest.mark.parametrize("name", FORMATS)
def test_each_row_with_no_user_and_no_request_is_a_request(write, name):
    for file in "12":
        folder = write(f"logs/{file}/{name}", [{"skus": ["a", "b"], "ts": T}] * 40).parents[1]
    columns = {"item_id": "skus", "time": "ts"}
    rows = read(folder, batch_values=64, explode="skus", columns=columns).rows
    assert rows.group_by("request_id").agg("item_id")["item_id"].to_list() == [["a", "b"]] * 80
    assert rows.equals(read(folder, explode="skus", columns=columns).rows)


@pytest.mark.parametrize("form", ["%m-%d %H:%M", "yyyy-MM-dd HH:mm"])
def test_a_time_format_needs_a_year(write, form):
    with pytest.raises(ConfigError, match=r"time_format: .*no year"):
        read(write("log.csv", [ROW]), time_format=form)
