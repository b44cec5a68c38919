import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxunits.pipelines.features.encoding import encode_features
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.schemas.config.features import Declared
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.features import MISSING_ID

INF, NAN, LARGEST = np.inf, np.nan, float(np.finfo(np.float32).max)


def encoded(values, **declared):
    table = encode_features(pa.table({"feature.x": values}), {"x": Declared(**declared)})
    return table["feature.x"].to_pylist()


def test_categories_are_hashed():
    assert encoded(["tea", None], kind="categorical") == [hash_id("tea"), MISSING_ID]


def test_numbers_are_finite_or_missing():
    numbers = encoded([1.5, None, NAN, INF, -INF, -1e300], kind="numeric")
    np.testing.assert_array_equal(numbers, [1.5, NAN, NAN, LARGEST, -LARGEST, -LARGEST])


def test_repeated_texts_keep_their_rows():
    tea, cake = hash_id("tea"), hash_id("cake")
    texts = pa.array(["Tea", None, "cake tea", "Tea"])
    for column in (texts, texts.dictionary_encode(), pa.chunked_array([texts[:1], texts[1:]])):
        assert encoded(column, kind="text") == [[tea], [], [cake, tea], [tea]]


def test_a_vector_with_any_gap_is_missing_as_a_whole():
    vectors = pa.array([[1, 2], None, [], [3, None], [INF, 4]], pa.list_(pa.float32()))
    expected = [[1, 2], *[[NAN, NAN]] * 4]
    np.testing.assert_array_equal(encoded(vectors, kind="vector", width=2), expected)


def test_a_vector_of_another_width_is_refused():
    with pytest.raises(InputError, match="feature x: a vector has 3 numbers, not its width 2"):
        encoded([[1.0, 2.0, 3.0]], kind="vector", width=2)


def test_weights_that_do_not_line_up_are_refused():
    table = pa.table({"feature.x": [["a", "b"]], "weights.x": [[1.0]]})
    with pytest.raises(InputError, match="feature x: a row has more or fewer weights"):
        encode_features(table, {"x": Declared(kind="ids", weights="w")})


@pytest.mark.parametrize("rows", [0, 2])
def test_absent_columns_are_missing(rows):
    features = {kind: Declared(kind=kind) for kind in ("categorical", "numeric", "text")}
    features |= {"ids": Declared(kind="ids", weights="w"), "v": Declared(kind="vector", width=1)}
    table = encode_features(pa.table({"time": pa.array(range(rows), pa.int64())}), features)
    missing = {
        "weights.ids": [],
        "feature.categorical": MISSING_ID,
        "feature.numeric": NAN,
        "feature.text": [],
        "feature.ids": [],
        "feature.v": [NAN],
    }
    np.testing.assert_equal(table.drop("time").to_pylist(), [missing] * rows)


PAIRS = st.lists(
    st.tuples(st.sampled_from([None, "a", "b", "7"]), st.sampled_from([None, 0.5, 3.0])), max_size=5
)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    st.lists(st.tuples(st.none() | PAIRS, st.booleans()), min_size=1, max_size=6), st.integers(1, 5)
)
def test_id_lists_stay_aligned_with_their_weights(rows, length):
    ids = [pairs and [id for id, _ in pairs] for pairs, _ in rows]
    weights = [[w for _, w in pairs] if pairs and given else None for pairs, given in rows]
    table = pa.table(
        {
            "feature.x": pa.array([["cut"], *ids], pa.list_(pa.string())),
            "weights.x": pa.array([[9], *weights], pa.list_(pa.float32())),
        }
    )[1:]

    table = encode_features(table, {"x": Declared(kind="ids", weights="w", max_length=length)})

    for row, (pairs, given_weights) in zip(table.to_pylist(), rows, strict=True):
        kept = [(id, w if given_weights and w else 1) for id, w in pairs or [] if id][:length]
        assert row["feature.x"] == [hash_id(id) for id, _ in kept]
        assert row["weights.x"] == [weight for _, weight in kept]
