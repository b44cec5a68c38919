import csv
import gzip
import io
import json
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from ctxunits.pipelines.sources.formats.parquet import read_parquet
from ctxunits.schemas.errors import InputError
from tests.pipelines.sources.reading import COLUMNS, T, read

ROW = {"req": "r1", "uid": "ann", "sku": "a", "ts": T}
PRICED = {"features": {"item": {"price": "numeric"}}}
CLEAN = f'req,uid,sku,ts,price,hit\nr1,7,"a,b",{T},1234.5,1\nr2,,é,{T},-0.25,0\n'
SAVED = {
    "byte order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "header case": CLEAN.replace("req,uid,sku,ts", " REQ , Uid,S K U,Ts"),
    "blank rows": "\n" + CLEAN.replace("\nr2", "\n\n,,,,,\n  \nr2") + ",,\n\n",
    "title": "Export of 1 March, 2026\n\n" + CLEAN,
    "flag words": CLEAN.replace(",1\n", ",YES\n").replace(",0\n", ",False\n"),
    "tabs": f"req\tuid\tsku\tts\tprice\thit\nr1\t7\ta,b\t{T}\t1234.5\t1\nr2\t\té\t{T}\t-.25\t\n",
    "nul": f"req|uid|sku|ts|price|hit\nr1|7|a,b\0|{T}|1234.5|1\nr2||é|{T}|-.25|\n",
    "european": (
        f"sep=;\nreq;uid;sku;ts;price;hit\nr1;7;a,b;{T};1.234,50 €;TRUE\nr2;;é;{T};-0,25;no\n"
    ),
    "thousands": CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "(0.25)"),
    "spare separators": CLEAN.replace(",1\n", ",1,,\n").replace(",0\n", ",0,\n"),
    "space after commas": CLEAN.replace(',"a', ', "a').replace(",é", ', "é"'),
    "float ids": CLEAN.replace(",7,", ",7.0,"),
    "index column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("saved", SAVED)
def test_csv_as_people_save_it(write, saved):
    result = read(write("log.csv", SAVED[saved]), PRICED, labels={"click": "hit"})
    assert sorted(result.rows.rows()) == [
        ("r1", "7", "a,b", T, True, 1234.5),
        ("r2", None, "é", T, False, -0.25),
    ]
    assert result.reasons == []


def test_a_number_that_reads_two_ways_needs_the_decimal_mark(write):
    path = write("log.csv", f"req;uid;sku;ts;price\nr;u;a;{T};1,234\n")
    with pytest.raises(InputError, match=r"columns\.price: .*1,234.*csv\.decimal"):
        read(path, PRICED)
    assert read(path, PRICED, csv={"decimal": ","})["feature_price"] == [1.234]
    assert read(path, PRICED, csv={"decimal": "."})["feature_price"] == [1234]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(write, encoding):
    path = write("log.csv", CLEAN.encode(encoding))
    with pytest.raises(InputError, match=r"log\.csv: .*csv\.encoding"):
        read(path)
    assert read(path, csv={"encoding": encoding})["item_id"] == ["a,b", "é"]


def test_no_header_and_no_quoting(write):
    path = write("log.tsv", f'r\tu\t"a\t{T}\nr\tu\tb\t{T}\n')
    assert read(path, csv={"names": list(ROW), "quote": None})["item_id"] == ['"a', "b"]


def test_a_file_with_no_header_says_so(write):
    with pytest.raises(InputError, match=r"set csv\.names"):
        read(write("log.csv", f"r,u,a,{T}\n"))


def test_an_uneven_row_is_kept_among_the_rejected(write):
    result = read(write("log.csv", CLEAN + "r3,cut\n"))
    assert len(result.rows) == 2
    assert result.rejected["detail"].to_list() == ["not 6 fields: r3,cut"]


@pytest.mark.parametrize("row", [f'r,u,"a,{T},1,1\n', f'r,u,a,{T},1,"1\n'])
def test_an_open_quote_cannot_swallow_rows(write, row):
    with pytest.raises(InputError, match="a quote is left open"):
        read(write("log.csv", CLEAN + row + f"r,u,b,{T},1,1\n"))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize(
    ("first", "last", "column"),
    [('r,u,"a,{},x', 'r,u,c",{},x', "sku"), ('r,u,a,{},"x', 'r,u",c,{},x', "note")],
)
def test_nor_can_two_stray_quotes(write, end, separator, first, last, column):
    lines = ["req,uid,sku,ts,note", first, "r,u,b,{},x", last, "r,u,d,{},x"]
    path = write("log.csv", end.join(lines).replace("{}", str(T)).replace(",", separator))
    with pytest.raises(InputError, match=rf"log\.csv: .*lines 2 to 4, from column {column}; set"):
        read(path)
    assert len(read(path, csv={"quote": None}).rows) == 4
    assert read(path, csv={"quote": '"'})["item_id"][-1] == "d"


def test_a_stray_quote_that_closes_inside_a_value_is_an_error(write):
    path = write("log.tsv", f'req\tsku\tuid\tts\nr\t"a\tu\t{T}\nr\t5" nail\tu\t{T}\n')
    with pytest.raises(InputError, match=r"a quote is left open, .* at or before line 3"):
        read(path)


def test_true_texts_of_several_lines_are_kept(write):
    notes = ["soft\nwarm", "one\n\ntwo, three", "blue,\nred", "a,b,c\nd,e,f"]
    path = write("log.csv", [{"req": 1, "uid": 1, "sku": note, "ts": T, "x": 1} for note in notes])
    assert read(path)["item_id"] == notes


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_dot_may_mark_thousands_where_commas_do_not_part_the_fields(write, separator):
    def prices(*written, **csv):
        lines = ["req;uid;sku;ts;price", *(f"r;u;a;{T};{price}" for price in written)]
        path = write("log.csv", "\n".join(lines).replace(";", separator))
        return read(path, PRICED, csv=csv)["feature_price"]

    with pytest.raises(InputError, match=r"columns\.price: .*log\.csv, 1\.234 .*csv\.decimal"):
        prices(*[999] * 200, "1.234")
    assert prices(999, "1.234", decimal=",") == [999, 1234]
    assert prices(999, "1.234", decimal=".") == [999, 1.234]
    assert prices("0.125", "1.234") == [0.125, 1.234]
    assert prices("19,99", "2.500", "1,234", decimal=",") == [19.99, 2500, 1.234]
    assert prices("19.99", "2.500", "1,234", decimal=".") == [19.99, 2.5, 1234]
    for neighbours in (("19,99", "2.500"), ("19.99", "1,234"), ("1.234.567", "2.500")):
        with pytest.raises(InputError, match=r"csv\.decimal"):
            prices(*neighbours)
    with pytest.raises(InputError, match=r"csv\.decimal"):
        prices("19.99", "0,5", "2.500")
    with pytest.raises(InputError, match=r"csv\.decimal"):
        prices("1.500", "k.A.", "2.000")


def test_a_stray_decimal_comma_makes_no_thousands_of_a_comma_separated_file(write):
    rows = [{"req": 1, "uid": 1, "sku": 1, "ts": T, "price": p} for p in ("1.234", "3,4", "7.125")]
    with pytest.raises(InputError, match=r"csv\.decimal"):
        read(write("log.csv", rows), PRICED)


def test_nor_is_the_id_1000_then_taken_for_1(write):
    rows = "".join(f"r;{user};a;{T};1,000\n" for user in ("1.000", "1.0", "1"))
    result = read(write("log.csv", f"req;uid;sku;ts;hit\n{rows}"), labels={"click": "hit"})
    assert (result["user_id"], result["label_click"]) == (["1.000", "1", "1"], [True] * 3)


@pytest.mark.parametrize("size", [50, 2**20])
def test_polars_and_arrow_read_plain_parquet_alike(tmp_path, size):
    count = pa.array([*range(99), None])
    numbers = (pa.uint8(), pa.uint64(), pa.int16(), pa.float16(), pa.float32(), pa.bool_())
    stamps = (pa.timestamp("s"), pa.timestamp("ns", "Asia/Tokyo"), pa.duration("s"))
    columns = [count.cast(kind) for kind in (*numbers, *stamps, pa.string(), pa.large_string())]
    columns.append(count.cast(pa.int32()).cast(pa.date32()))
    table = pa.table(columns, [str(column.type) for column in columns])
    pq.write_table(table, path := tmp_path / "a [1].parquet", row_group_size=7)
    (packed := tmp_path / "a.parquet.gz").write_bytes(gzip.compress(path.read_bytes()))
    by_polars, by_arrow = (
        pl.concat(batch.frame for batch in read_parquet(str(file), list, size))
        for file in (path, packed)
    )
    assert_frame_equal(by_polars, by_arrow)
    assert len(by_polars) == 100


def test_a_parquet_file_with_a_ruined_page_is_an_error(write):
    path = write("log.parquet", [{**ROW, "req": index} for index in range(5000)])
    sound = path.read_bytes()
    path.write_bytes(sound[:4] + bytes(500) + sound[504:])
    with pytest.raises(InputError, match=r"log\.parquet: cannot be read"):
        read(path)


@pytest.mark.parametrize("text", ["req,uid,sku,ts", "req,uid,sku,ts\n"])
def test_a_header_alone_has_no_rows(write, text):
    assert read(write("log.csv", text)).rows.is_empty()


def test_a_repeated_column_is_an_error(write):
    with pytest.raises(InputError, match="column sku twice"):
        read(write("log.csv", f"req,uid,sku,ts,sku\nr,u,a,{T},b\n"))


def test_a_csv_row_past_the_limit_stops_the_file(write):
    path = write("log.csv", CLEAN + f"r,u,{'x' * 5000},{T},1,1\n")
    with pytest.raises(InputError, match=r"limits\.line_length"):
        read(path, {"limits": {"line_length": 1000}})


@pytest.mark.parametrize(
    ("line", "detail"),
    [
        (b'{"req": "r2", "sku', "not JSON"),
        (b'{"req": "\xff"}', "not JSON"),
        (b"INFO started", "not JSON"),
        (b'{"a":' + b"[" * 400 + b"]" * 400 + b"}", "limits.nesting"),
        (b'{"a":"' + b"x" * 5000 + b'"}', "limits.line_length"),
    ],
)
def test_a_bad_json_line_is_kept_among_the_rejected(write, line, detail):
    good = json.dumps({**ROW, "note": "[" * 100, "price": float("nan")}).encode()
    path = write("log.jsonl", b"\xef\xbb\xbf" + b"\r\n".join([good, line, b"", good]))
    result = read(path, {"limits": {"line_length": 1000}})
    assert len(result.rows) == 2
    assert [found.split(":")[0] for found in result.rejected["detail"]] == [detail]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("log.parquet", b"PAR1 cut", "cannot be read"),
        ("log.json", json.dumps([ROW, ROW]), "JSON array"),
        ("log.json", json.dumps(ROW, indent=1), "no row can be read"),
    ],
)
def test_an_unreadable_file_is_an_error(write, name, content, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read(write(name, content))


@pytest.mark.parametrize("name", ["log.csv.gz", "log.jsonl.gz"])
def test_a_cut_gzip_file_is_an_error(write, name):
    path = write(name, [{**ROW, "req": index} for index in range(5000)])
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=f"{name}: cannot be read"):
        read(path)


@pytest.mark.parametrize(("suffix", "codec"), [("bz2", "bz2"), ("zst", "zstd"), ("lz4", "lz4")])
def test_other_compressions(tmp_path, suffix, codec):
    with pa.output_stream(tmp_path / f"log.csv.{suffix}", codec) as stream:
        stream.write(CLEAN.encode())
    assert read(tmp_path)["item_id"] == ["a,b", "é"]


def test_old_spark_timestamps_are_instants(tmp_path):
    table = pa.Table.from_pylist([{**ROW, "ts": datetime(2026, 3, 1, 10)}])
    pq.write_table(
        table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert read(tmp_path, {"timezone": "Asia/Tokyo"})["time"] == [T]


def test_a_delta_folder_is_read_as_a_table(tmp_path):
    write_deltalake(tmp_path / "t", pa.Table.from_pylist([ROW, {**ROW, "sku": "gone"}]))
    DeltaTable(tmp_path / "t").delete("sku = 'gone'")
    assert read(tmp_path / "t")["item_id"] == ["a"]
    with pytest.raises(InputError, match="Delta table"):
        read(tmp_path / "t" / "*.parquet")


TEXT = st.text(st.sampled_from("ab 搜é,;\t\"'\\\n[]{}|"), max_size=6)
RECORD = st.fixed_dictionaries(
    {
        "req": TEXT,
        "uid": st.none() | st.integers(-(2**63), 2**63 - 1),
        "sku": TEXT,
        "ts": st.none() | st.integers(T, T + 10**10),
        "price": st.none() | st.floats(allow_nan=False, allow_infinity=False, width=32),
    }
)
SPELL_TIME = st.sampled_from(
    [int, str, lambda ms: ms * 10**6, lambda ms: datetime.fromtimestamp(ms / 1000, UTC).isoformat()]
)


def save(records, path, separator):
    if path.suffix == ".parquet":
        pl.DataFrame(records, infer_schema_length=None).write_parquet(path, row_group_size=2)
    elif ".jsonl" in path.suffixes:
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    else:
        text = io.StringIO()
        rows = [[*records[0], "last"], *([*map(record.get, records[0]), "-"] for record in records)]
        csv.writer(text, delimiter=separator).writerows(rows)
        path.write_text(text.getvalue(), encoding="utf-8", newline="")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log.parquet", "log.jsonl.gz", "log.csv"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(RECORD, min_size=1, max_size=8),
    SPELL_TIME,
    st.sampled_from(",;\t|"),
    st.integers(8, 400),
)
def test_every_format_and_batch_size_gives_the_same_rows(name, records, spell, separator, size):
    expected = [
        (
            r["req"].strip() or None,
            None if r["uid"] is None else str(r["uid"]),
            sku,
            r["ts"],
            r["price"],
        )
        for r in records
        if r["ts"] and (sku := r["sku"].strip())
    ]
    with tempfile.TemporaryDirectory() as folder:
        save(
            [{**r, "ts": r["ts"] and spell(r["ts"])} for r in records],
            Path(folder, name),
            separator,
        )
        result = read(folder, PRICED, batch_values=size)
    assert result.rows.rows() == expected
    assert len(result.rejected) == len(records) - len(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log.parquet", "log.jsonl.gz"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.lists(st.integers(0, 99), max_size=3), max_size=3), max_size=5))
def test_exploding_agrees_with_nested_loops(name, requests):
    requests = [*requests, [[1]]]
    records = [
        {**ROW, "req": req, "pages": [{"hits": hits} for hits in pages]}
        for req, pages in enumerate(requests)
    ]
    expected = [
        (str(req), str(item), position)
        for req, pages in enumerate(requests)
        for position, item in enumerate((item for hits in pages for item in hits), 1)
    ]
    source = {"explode": ["pages", "pages.hits"], "columns": {**COLUMNS, "item_id": "pages.hits"}}
    with tempfile.TemporaryDirectory() as folder:
        save(records, Path(folder, name), ",")
        result = read(folder, batch_values=50, **source)
    assert result.rows.select("request_id", "item_id", "position").rows() == expected


QUERIES = {"features": {"context": {"query": "text"}}}
AS_SPARK_WRITES = {
    r'"27\" monitor"': '27" monitor',
    r'"the \"big\", red one"': 'the "big", red one',
    r'"\"tea\""': '"tea"',
    r'"{\"a\":1,\"b\":\"c\"}"': '{"a":1,"b":"c"}',
    '"a \\"b\\"\nc, d\\\\"': 'a "b"\nc, d\\',
}


@pytest.mark.parametrize(("written", "query"), AS_SPARK_WRITES.items())
def test_quotes_with_backslashes_need_the_escape(write, written, query):
    rows = (f"r,u,{cell},a,{T}\n" for cell in (written, "C:\\dir\\", '""') * 500)
    path = write("log.csv", "req,uid,query,sku,ts\n" + "".join(rows))
    with pytest.raises(InputError, match=r"set csv\.escape"):
        read(path, QUERIES)
    top = QUERIES | {"limits": {"line_length": 1000}}
    assert (
        read(path, top, csv={"escape": "\\"})["feature_query"] == [query, "C:\\dir\\", None] * 500
    )


def test_backslashes_beside_doubled_quotes_need_none(write):
    queries = ["C:\\a, b\\", json.dumps('27" monitor'), '\\"']
    path = write("log.csv", [{**ROW, "query": query} for query in queries])
    assert read(path, QUERIES)["feature_query"] == queries


@pytest.mark.parametrize("between", ["", " "])
def test_json_objects_need_no_line_breaks(write, between):
    text = between.join(json.dumps({**ROW, "sku": sku}) for sku in ("a", "}{", "c"))
    assert read(write("log.json", text))["item_id"] == ["a", "}{", "c"]


@pytest.mark.parametrize("rest", [" junk", ',{"sku": "b"}', '{"sku'])
def test_nothing_after_a_json_object_is_lost_in_silence(write, rest):
    result = read(write("log.json", f"{json.dumps(ROW)}\n{json.dumps(ROW)}{rest}\n"))
    assert result.reasons == ["unreadable"]


def test_json_numbers_keep_their_dots_under_a_decimal_comma(write):
    about = json.dumps({"size": 1.234})
    write("logs/a.csv", [{**ROW, "price": "1.234", "about": about, "shape": [1.234, 2]}])
    path = write("logs/b.jsonl", [{**ROW, "price": 1.234, "about": about, "shape": [1.234, 2]}])
    kinds = {"price": "numeric", "size": "numeric", "shape": {"kind": "vector", "width": 2}}
    source = {"columns": COLUMNS | {"size": "about.size"}, "json_text": "about"}
    result = read(path.parent, {"features": {"item": kinds}}, csv={"decimal": ","}, **source)
    assert (result["feature_price"], result["feature_size"]) == ([1234, 1.234], [1.234] * 2)
    assert result["feature_shape"] == [pytest.approx([1.234, 2])] * 2
