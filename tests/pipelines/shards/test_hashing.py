import pyarrow as pa
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxunits.pipelines.shards.hashing import hash_id, hash_ids
from ctxunits.schemas.features import MISSING_ID


def reference_hash(text):
    if text is None:
        return MISSING_ID
    return int.from_bytes(xxhash.xxh64_digest(text.encode(), seed=42), "big", signed=True)


def test_every_length_matches_the_reference_library():
    texts = ["".join(chr(33 + (7 * i + n) % 90) for i in range(n)) for n in range(140)]
    assert hash_ids(pa.array(texts)).tolist() == [reference_hash(text) for text in texts]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    texts=st.lists(st.none() | st.text(max_size=50), max_size=12),
    kind=st.sampled_from([pa.string(), pa.large_string(), pa.string_view()]),
    cut=st.integers(0, 12),
)
def test_the_arrow_layout_changes_no_hash(texts, kind, cut):
    array = pa.array(texts, kind)
    expected = [reference_hash(text) for text in texts]
    assert hash_ids(array).tolist() == expected
    assert hash_ids(pa.chunked_array([array[:cut], array[cut:]])).tolist() == expected
    assert hash_ids(pa.array(texts, pa.string()).dictionary_encode()).tolist() == expected


@pytest.mark.spark
def test_the_hash_is_sparks(spark):
    texts = ["", "7", "007", "搜索", "home feed", "x" * 100]
    frame = spark.createDataFrame([(text,) for text in texts], "id string")
    hashes = [row[0] for row in frame.selectExpr("xxhash64(id)").collect()]
    assert hashes == [hash_id(text) for text in texts]
