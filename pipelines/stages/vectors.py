"""Vectors from item and user tables, which memory holds once however many rows have them.

| In                 | A vector is                                                     |
| ------------------ | --------------------------------------------------------------- |
| Files              | A list of float32 in every row                                  |
| Polars             | Its bytes, since rows of bytes are views that share one buffer  |
| Arrow, as `SHARED` | A code into a dictionary of such bytes                          |
"""

from collections.abc import Collection

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import FEATURE

SHARED = pa.dictionary(pa.int32(), pa.large_binary())

_NULL_BITS = np.uint32(0x7FC0_4E55)
"""Stands for a null among a vector's numbers. It is a NaN that no arithmetic gives."""


def shared_columns(config: Config) -> list[str]:
    """Returns the columns of the vectors that a table may give."""
    roles = {source.role for source in config.sources.values() if source.is_table}
    features = (pair for role in sorted(roles) for pair in config.features_of(role).items())
    return [FEATURE + name for name, feature in features if feature.kind == "vector"]


def with_bytes(rows: pl.DataFrame, columns: Collection[str]) -> pl.DataFrame:
    """Returns the rows with those of these columns that hold lists as bytes."""
    lists = [c for c in rows if c.name in columns and c.dtype != pl.Binary]
    return rows.with_columns(pl.Series(c.name, _to_bytes(c.to_arrow())) for c in lists)


def as_lists(vectors: pl.Series) -> pl.Series:
    """Returns vectors that are bytes as lists of numbers."""
    return pl.Series(vectors.name, to_lists(pc.dictionary_encode(vectors.to_arrow())))


def to_lists(shared: pa.DictionaryArray) -> pa.LargeListArray:
    """Returns each row's own copy of its vector."""
    return distinct_lists(shared).take(shared.indices)


def to_shared(vectors: pa.Array) -> pa.DictionaryArray:
    """Returns lists of numbers, or their bytes, as `SHARED`."""
    is_bytes = pa.types.is_binary_view(vectors.type)
    coded = pc.dictionary_encode(vectors if is_bytes else _to_bytes(vectors))
    return pa.DictionaryArray.from_arrays(coded.indices, coded.dictionary.cast(pa.large_binary()))


def distinct_lists(shared: pa.DictionaryArray) -> pa.LargeListArray:
    """Returns the dictionary as lists of numbers, which its codes number."""
    values = shared.dictionary
    if not len(values):
        return pa.array([], pa.large_list(pa.float32()))
    _, offsets, data = values.buffers()
    ends = np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset) // 4
    bits = np.frombuffer(data, np.uint32, ends[-1])
    is_null = bits == _NULL_BITS
    numbers = pa.array(bits.view(np.float32), mask=is_null if is_null.any() else None)
    return pa.LargeListArray.from_arrays(ends, numbers)


def _to_bytes(lists: pa.Array) -> pa.LargeBinaryArray:
    numbers = lists.flatten().cast(pa.float32())
    bits = numbers.to_numpy(zero_copy_only=False).view(np.uint32)
    if numbers.null_count:
        bits = np.where(numbers.is_null(), _NULL_BITS, bits)
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)
    offsets = np.append(0, 4 * lengths.cumsum())
    valid = np.packbits(np.asarray(lists.is_valid()), bitorder="little")
    buffers = list(map(pa.py_buffer, (valid, offsets, bits)))
    return pa.Array.from_buffers(pa.large_binary(), len(lists), buffers)
