import json
import math

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from ctxunits.jobs.config import parse_config
from ctxunits.jobs.serving.parsing import parse_rows, with_shared
from ctxunits.pipelines.sources.json_lines import parse_block
from ctxunits.pipelines.sources.layout import Layout

COLUMNS = {"user_id": "uid", "item_id": "sku", "time": "ts"}
SOURCE = {"role": "exposures", "path": "log", "columns": COLUMNS, "labels": {"click": "clicked"}}
LAYOUT = Layout.of(parse_config({"sources": {"log": SOURCE}}, "pipeline.yaml"), "log")

VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.sampled_from(
        [7.0, 1e15, 1.23e18, math.nan, "NaN", "007", " 7", "é\n", "[1]", [1, "a"], {"sku": 1}]
    ),
)
ROWS = st.lists(st.dictionaries(st.sampled_from(["sku", "ts", "other"]), VALUES), min_size=1)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(ROWS)
def test_rows_are_read_as_the_lines_of_a_log_would_be(rows):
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
