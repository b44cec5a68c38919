import json
import math

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ctxunits.jobs.config import parse_config
from ctxunits.jobs.serving.requests import Request
from ctxunits.pipelines.online.raw_rows import parse_rows, with_shared
from ctxunits.pipelines.online.request_reader import RequestReader
from ctxunits.pipelines.sources.json_lines import parse_block
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.schemas.errors import InputError

COLUMNS = {"user_id": "uid", "item_id": "sku", "time": "ts"}
SOURCE = {"role": "exposures", "path": "log", "columns": COLUMNS, "labels": {"click": "clicked"}}
LAYOUT = Layout.of(parse_config({"sources": {"log": SOURCE}}, "pipeline.yaml"), "log")

INTEGERS = [7, -7, 2**64 - 1, 10**30, 10**60]
FLOATS = [7.0, -0.0, 0.1, 1e-7, 1e15, 9.9e15, 1.23e18, 1e300, math.nan, math.inf]
OTHERS = [None, True, "", "007", " 7", "é\n", "3e10", "[1]", [1.0, "a"], {"sku": 1}]


@pytest.mark.parametrize("value", [*INTEGERS, *FLOATS, *OTHERS], ids=repr)
@pytest.mark.parametrize("beside", [{}, {"sku": "a"}, {"sku": 2**63 + 1}, {"sku": 0.5}], ids=repr)
def test_rows_are_read_as_the_lines_of_a_log_would_be(value, beside):
    rows = [beside, {"sku": value}]
    lines = "\n".join(map(json.dumps, rows)).encode()
    frames = parse_rows(rows, LAYOUT, "rows", 100).frame, parse_block(lines, LAYOUT)[0]
    # Writers differ in whether an exponent has its sign.
    unsigned = pl.all().str.replace("e+", "e", literal=True)
    assert_frame_equal(*(frame.with_columns(unsigned) for frame in frames))


@pytest.mark.parametrize("own", [["7", None], [7, None], [7.0, None]])
def test_a_row_takes_a_shared_value_only_where_it_has_none(own):
    shared = pl.DataFrame({"shop": ["8"], "uid": ["ann"]})
    rows = with_shared(pl.DataFrame({"shop": own}), shared, "rows")
    assert rows.rows() == [("7", "ann"), ("8", "ann")]


def candidates(rows, **source):
    written = {"sources": {"log": SOURCE | source}, "features": {"item": {"price": "numeric"}}}
    reader = RequestReader(parse_config(written, "pipeline.yaml"))
    return reader.candidates(Request({"uid": "ann", "ts": 1_772_359_200}, rows))


@pytest.mark.parametrize(("mark", "text"), [(",", 2500), (".", 2.5)])
def test_text_is_read_by_the_sources_decimal_mark_and_numbers_as_they_are(mark, text):
    rows = [{"sku": 1, "price": price} for price in ("2.500", 2.5, 1.234, -1.234)]
    prices = candidates(rows, csv={"decimal": mark}).rows["feature_price"]
    assert prices.to_list() == [text, 2.5, 1.234, -1.234]


@pytest.mark.parametrize("price", ["2.500", "€ 12.000", "-1.234 "])
@pytest.mark.parametrize("form", [list, pl.DataFrame])
def test_with_no_decimal_mark_text_that_depends_on_one_is_refused(price, form):
    rows = [{"sku": "a", "price": "0.5"}, {"sku": '27" \\', "price": price}]
    with pytest.raises(InputError, match=r"price: .*set sources\.log\.csv\.decimal"):
        candidates(form(rows))


def test_with_no_decimal_mark_numbers_ids_and_plain_text_are_read():
    for prices, read in (([1.234, "0.125", "2.5"], [1.234, 0.125, 2.5]), (["19,99"], [19.99])):
        rows = candidates([{"sku": "2.500", "price": price} for price in prices]).rows
        assert (rows["item_id"][0], rows["feature_price"].to_list()) == ("2.500", read)


@pytest.mark.parametrize(("sku", "text"), [(b"\xff\x01", "ff01"), (b"\0A", "0041"), (b"a", "a")])
def test_a_binary_id_has_the_text_that_a_build_gives_it(sku, text):
    for rows in ([{"sku": sku}], pl.DataFrame({"sku": [sku]})):
        assert candidates(rows).rows["item_id"].to_list() == [text]


def test_a_log_with_no_user_and_no_request_is_served():
    found = candidates([{"sku": "a"}, {"sku": "b"}], columns={"item_id": "sku", "time": "ts"})
    assert (found.request_id, found.user_id, len(found.rows)) == (None, None, 2)
