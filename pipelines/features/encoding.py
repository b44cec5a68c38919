"""Logged values to what shards store. Nothing is fitted, so a value always encodes the same way.

| kind        | logged         | encoded                                       | missing      |
| ----------- | -------------- | --------------------------------------------- | ------------ |
| categorical | text           | its hash                                      | `MISSING_ID` |
| numeric     | float64        | float32, at most the largest finite one       | NaN          |
| ids         | list of text   | list of hashes, and of weights if it has them | empty        |
| text        | text           | list of its tokens' hashes                    | empty        |
| vector      | list of floats | `width` float32                               | all NaN      |

Vectors that rows share stay a dictionary.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctxunits.pipelines.features.text import hash_tokens
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.nesting import lengths_of, whole
from ctxunits.pipelines.stages.vectors import SHARED, distinct_lists
from ctxunits.schemas.config.features import Declared
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.features import Feature, Kind
from ctxunits.schemas.tables import feature_fields

_LARGEST = np.finfo(np.float32).max


def encode_features(table: pa.Table, features: Mapping[str, Declared]) -> pa.Table:
    """Encodes the columns `feature.NAME` and `weights.NAME`. An absent one counts as missing."""
    columns = dict(zip(table.column_names, table.columns, strict=True))

    def logged(column: str, kind: Kind) -> pa.Array:
        if column not in columns or columns[column].null_count == len(table):
            return pa.nulls(len(table), feature_fields([Feature(column, "item", kind)])[0].type)
        return whole(columns[column])

    for name, feature in features.items():
        values = logged(f"feature.{name}", feature.kind)
        if feature.weights is not None:
            weights = logged(f"weights.{name}", "vector")
            columns[f"weights.{name}"] = _encode_weights(name, values, weights, feature.max_length)
        columns[f"feature.{name}"] = _encode(name, values, feature)
    return pa.table(columns)


def fixed_lists(matrix: NDArray[np.float32]) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(matrix.reshape(-1), matrix.shape[1])


def _encode(name: str, values: pa.Array, feature: Declared) -> pa.Array:
    match feature.kind:
        case "categorical":
            return pa.array(hash_ids(values))
        case "numeric":
            return pa.array(_finite(values))
        case "ids":
            kept, offsets = _kept_ids(values, feature.max_length)
            return pa.LargeListArray.from_arrays(offsets, hash_ids(values.flatten())[kept])
        case "text":
            # An item's title repeats in every list that shows it.
            distinct = pc.dictionary_encode(values.cast(pa.large_string()), null_encoding="encode")
            return hash_tokens(distinct.dictionary, feature.max_length).take(distinct.indices)
        case "vector" if values.type == SHARED:
            lists = distinct_lists(values)
            with_missing = pa.concat_arrays([lists, pa.nulls(1, lists.type)])
            codes = values.indices.fill_null(len(lists))
            vectors = _encode_vectors(name, with_missing, feature.width or 1)
            return pa.DictionaryArray.from_arrays(codes, vectors)
        case "vector":
            return _encode_vectors(name, values, feature.width or 1)


def _finite(numbers: pa.Array) -> NDArray[np.float32]:
    """The numbers as float32, with infinities as the extremes, so that they spoil no sum."""
    values = numbers.to_numpy(zero_copy_only=False)
    return np.clip(values, -_LARGEST, _LARGEST, out=np.empty(len(values), np.float32))


def _kept_ids(
    lists: pa.Array, max_length: int
) -> tuple[NDArray[np.bool_] | slice, NDArray[np.int64]]:
    """Which entries are among the first `max_length` ids of their list, and the new offsets."""
    ids, lengths = lists.flatten(), lengths_of(lists)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    if ids.null_count == 0 and lengths.max(initial=0) <= max_length:
        return slice(None), offsets
    present = ids.is_valid().to_numpy(zero_copy_only=False)
    before = np.concatenate([[0], np.cumsum(present)])
    kept = present & (before[:-1] - np.repeat(before[offsets[:-1]], lengths) < max_length)
    return kept, np.concatenate([[0], np.cumsum(kept)])[offsets]


def _encode_weights(name: str, ids: pa.Array, weights: pa.Array, max_length: int) -> pa.Array:
    """A weight for each id that is kept. A missing weight is 1."""
    lengths, given = lengths_of(ids), lengths_of(weights)
    if ((given > 0) & (given != lengths)).any():
        raise InputError(f"feature {name}: a row has more or fewer weights than ids")
    aligned = np.ones(lengths.sum(), np.float32)
    aligned[np.repeat(given > 0, lengths)] = np.nan_to_num(_finite(weights.flatten()), nan=1)
    kept, offsets = _kept_ids(ids, max_length)
    return pa.LargeListArray.from_arrays(offsets, aligned[kept])


def _encode_vectors(name: str, vectors: pa.Array, width: int) -> pa.Array:
    lengths = lengths_of(vectors)
    if len(wrong := lengths[(lengths > 0) & (lengths != width)]):
        raise InputError(f"feature {name}: a vector has {wrong[0]} numbers, not its width {width}")
    matrix = np.full((len(vectors), width), np.nan, np.float32)
    matrix[lengths > 0] = vectors.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    matrix[~np.isfinite(matrix).all(axis=1)] = np.nan
    return fixed_lists(matrix)
