import json
import math

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ctxunits.jobs.config import parse_config
from ctxunits.jobs.serving.parsing import parse_rows, with_shared
from ctxunits.pipelines.sources.json_lines import parse_block
from ctxunits.pipelines.sources.layout import Layout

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
    frames = parse_rows(rows, LAYOUT, "rows", 100), parse_block(lines, LAYOUT.json_schema, 64)[0]
    # Writers differ in whether an exponent has its sign.
    unsigned = pl.all().str.replace("e+", "e", literal=True)
    assert_frame_equal(*(frame.with_columns(unsigned) for frame in frames))


@pytest.mark.parametrize("own", [["7", None], [7, None], [7.0, None]])
def test_a_row_takes_a_shared_value_only_where_it_has_none(own):
    shared = pl.DataFrame({"shop": ["8"], "uid": ["ann"]})
    rows = with_shared(pl.DataFrame({"shop": own}), shared, "rows")
    assert rows.rows() == [("7", "ann"), ("8", "ann")]
