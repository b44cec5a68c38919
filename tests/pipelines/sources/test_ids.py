from decimal import Decimal

import polars as pl
import pytest

from tests.pipelines.sources.reading import COLUMNS, FORMATS, ROW, T, items, read


@pytest.mark.parametrize(
    ("logged", "ids"),
    [
        (pl.Series([7, None, 2**63 - 1]), ["7", None, "9223372036854775807"]),
        (pl.Series([2**64 - 1], dtype=pl.UInt64), ["18446744073709551615"]),
        (pl.Series([7.0, 7.5, float("nan"), 1e15]), ["7", "7.5", None, "1000000000000000"]),
        (pl.Series([Decimal("70.00"), Decimal("7.50")]), ["70", "7.5"]),
        (pl.Series([" 7 ", "007", "Ann", "", "\xa0", "NA"]), ["7", "007", "Ann", None, None, "NA"]),
        (pl.Series(["b ", "a"], dtype=pl.Categorical), ["b", "a"]),
        (pl.Series([b"ann", b"", b" ", b"\xff\x01"]), ["ann", None, None, "ff01"]),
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


def test_a_json_integer_of_any_length_is_an_id(write):
    text = write("log.jsonl", [{**ROW, "uid": 10**60 + 1}, ROW])
    assert read(text)["user_id"] == [str(10**60 + 1), "ann"]


@pytest.mark.parametrize(
    ("written", "ids"),
    [
        ("1234567890123456.0", ["1234567890123456"]),
        ('"1.5e10"', ["1.5e10"]),
        ("1e18", []),
        ("12.5e17", []),
    ],
)
@pytest.mark.parametrize("in_text", [False, True])
def test_only_a_json_float_that_lost_digits_is_rejected(write, written, ids, in_text):
    if in_text:
        log = write("log.parquet", [{**ROW, "uid": f'{{"id": {uid}}}'} for uid in (written, 7)])
    else:
        rows = [{**ROW, "uid": {"id": uid}} for uid in ("@", 7)]
        log = write("log.jsonl", write("log.jsonl", rows).read_text().replace('"@"', written))
    assert read(log, columns={**COLUMNS, "user_id": "uid.id"})["user_id"] == [*ids, "7"]
