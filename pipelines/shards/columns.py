"""Columns of timelines as NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.runs import Array, Runs, allocate, copy_runs, offsets_of
from ctxunits.schemas.batch import Lists
from ctxunits.schemas.features import DOMAIN, ITEM_ID, MISSING_ID, Feature

Values = Array | Lists[Array]

NEVER = np.iinfo(np.int64).max
"""The time of what has not happened."""


@dataclass(frozen=True)
class Coded:
    """A column as row numbers in a table of values, whose last row is the missing value.

    Wide values stay this way until they enter a batch, so an item's vector is held once.
    """

    codes: Array  # int32
    table: Values


Column = Array | Coded


class Stack:
    """Tables laid end to end, and then put in `order`. A column that one lacks is null there."""

    def __init__(self, tables: Sequence[pa.Table], order: Array | None = None) -> None:
        self._tables = tables
        self._order = order

    def has(self, name: str) -> bool:
        return any(name in table.schema.names for table in self._tables)

    def numbers(self, name: str, dtype: DTypeLike, missing: float = 0) -> Array:
        chunks = self._chunks(name)
        return self._join([_numbers(chunk, dtype, missing) for chunk in chunks], dtype)

    def hashes(self, name: str) -> Array:
        return self._join([hash_ids(chunk) for chunk in self._chunks(name)], np.int64)

    def feature(self, feature: Feature) -> Column:
        if feature in (ITEM_ID, DOMAIN):
            return self.hashes(feature.name)
        if feature.outcome or not is_scalar(feature):
            return self.coded(feature)
        return self.scalars(feature)

    def scalars(self, feature: Feature) -> Array:
        return self.numbers(f"feature.{feature.name}", *_scalar_type(feature))

    def coded(self, feature: Feature) -> Coded:
        codes, parts, rows = [], [], 0
        for chunk in self._chunks(f"feature.{feature.name}"):
            if pa.types.is_dictionary(chunk.type):
                own = _numbers(chunk.indices, np.int32, -1)
                codes.append(np.where(own < 0, -1, own + rows) if chunk.null_count else own + rows)
            else:
                codes.append(np.arange(rows, rows + len(chunk), dtype=np.int32))
            parts.append(_table_of(chunk))
            rows += len(parts[-1])
        parts.append(pa.nulls(1))
        table: Values
        if feature.kind in ("ids", "text"):
            table = self._lists(feature, parts)
        elif is_scalar(feature):
            table = np.concatenate([_numbers(part, *_scalar_type(feature)) for part in parts])
        else:
            table = np.concatenate([vectors(part, feature.width) for part in parts])
        return Coded(self._join(codes, np.int32), table)

    def _lists(self, feature: Feature, parts: list[pa.Array]) -> Lists[Array]:
        lengths, values = _flatten(parts, np.int64)
        if not feature.weighted:
            return Lists(values, offsets_of(lengths))
        weights = [_table_of(chunk) for chunk in self._chunks(f"weights.{feature.name}")]
        return Lists(values, offsets_of(lengths), _flatten(weights, np.float32)[1])

    def _chunks(self, name: str) -> list[pa.Array]:
        chunks: list[pa.Array] = []
        for table in self._tables:
            chunks += table[name].chunks if name in table.schema.names else [pa.nulls(len(table))]
        return chunks

    def _join(self, parts: list[Array], dtype: DTypeLike) -> Array:
        # Always a fresh array: Numba would compile everything again for Arrow's read-only ones.
        joined = allocate(sum(map(len, parts)), dtype)
        np.concatenate([joined[:0], *parts], out=joined)
        return joined if self._order is None else joined[self._order]


def is_scalar(feature: Feature) -> bool:
    return feature.kind == "categorical" or (feature.kind == "numeric" and feature.width == 1)


def vectors(lists: pa.Array, width: int) -> Array:
    """Lists of one length as a matrix. A null list is a row of NaN."""
    rows = np.full((len(lists), width), np.nan, np.float32)
    if lists.null_count < len(lists):
        values = _numbers(lists.flatten(), np.float32, np.nan)
        rows[lists.is_valid().to_numpy(zero_copy_only=False)] = values.reshape(-1, width)
    return rows


def take_runs(column: Column, runs: Runs) -> Values:
    if isinstance(column, Coded):
        return decode(column.table, copy_runs(column.codes, runs))
    return copy_runs(column, runs)


def decode(table: Values, codes: Array) -> Values:
    """The rows of a coded column's table. Code -1 is the missing value."""
    if not isinstance(table, Lists):
        return table.take(codes, axis=0)
    starts = table.offsets[:-1].take(codes)
    runs = Runs.end_to_end(starts, table.offsets[1:].take(codes) - starts)
    weights = None if table.weights is None else copy_runs(table.weights, runs)
    return Lists(copy_runs(table.values, runs), runs.offsets(), weights)


def _table_of(chunk: pa.Array) -> pa.Array:
    return chunk.dictionary if pa.types.is_dictionary(chunk.type) else chunk


def _scalar_type(feature: Feature) -> tuple[DTypeLike, float]:
    return (np.int64, MISSING_ID) if feature.kind == "categorical" else (np.float32, np.nan)


def _numbers(chunk: pa.Array, dtype: DTypeLike, missing: float) -> Array:
    if chunk.null_count == len(chunk):
        return np.full(len(chunk), missing, dtype)
    if pa.types.is_dictionary(chunk.type):
        table = np.append(_numbers(chunk.dictionary, dtype, missing), np.array(missing, dtype))
        return table.take(_numbers(chunk.indices, np.int32, -1))
    chunk = chunk.cast(pa.from_numpy_dtype(dtype))
    if chunk.null_count:
        chunk = chunk.fill_null(np.array(missing, dtype).item())
    numbers: Array = chunk.to_numpy(zero_copy_only=False)
    return numbers


def _flatten(parts: list[pa.Array], dtype: DTypeLike) -> tuple[Array, Array]:
    """The lengths of lists, and their values."""
    lengths, values = [np.empty(0, np.int64)], [np.empty(0, dtype)]
    for part in parts:
        if pa.types.is_null(part.type):
            lengths.append(np.zeros(len(part), np.int64))
        else:
            lengths.append(_numbers(pc.list_value_length(part), np.int64, 0))
            values.append(_numbers(part.flatten(), dtype, 0))
    return np.concatenate(lengths), np.concatenate(values)
