"""Columns of timelines as NumPy arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit
from numpy.typing import DTypeLike

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.runs import Array, Runs, allocate, copy_runs, offsets_of, place_runs
from ctxunits.schemas.batch import Lists
from ctxunits.schemas.features import MISSING_ID, Feature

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
    """Tables laid end to end, and then put in `order`. A column that one lacks is null there.

    `arranged` are int64 columns that are in that order already, and stand for the tables' own.
    """

    def __init__(
        self,
        tables: Sequence[pa.Table],
        order: Array | Runs | None = None,
        arranged: Mapping[str, Array] | None = None,
    ) -> None:
        self._tables = tables
        self._names = [set(table.schema.names) for table in tables]
        self._order, self._arranged = order, arranged or {}

    def __contains__(self, name: str) -> bool:
        return any(name in names for names in self._names)

    def take(self, rows: Array) -> "Stack":
        """The same tables, with only these rows of the present order."""
        order = self._order.row_numbers() if isinstance(self._order, Runs) else self._order
        return Stack(self._tables, rows if order is None else order[rows])

    def numbers(
        self, name: str, dtype: DTypeLike, missing: float = 0, out: Array | None = None
    ) -> Array:
        if name in self._arranged:
            return self._arranged[name]
        return self._gather(self._columns(name), dtype, missing, out)

    def hashes(self, name: str) -> Array:
        """The hash of each text. A column of int64 is taken to be hashed already."""
        if name in self._arranged:
            return self._arranged[name]
        chunks = self._chunks(name)
        if self._order is None and len(chunks) == 1 and _is_plain_text(chunks[0]):
            return hash_ids(chunks[0])
        hashed = [[*map(_hashed, column)] for column in self._columns(name)]
        return self._gather(hashed, np.int64, MISSING_ID)

    def feature(self, feature: Feature) -> Column:
        if feature.outcome or not is_scalar(feature):
            return self.coded(feature)
        return self.scalars(feature)

    def scalars(self, feature: Feature) -> Array:
        return self.numbers(f"feature.{feature.name}", *_scalar_type(feature))

    def coded(self, feature: Feature) -> Coded:
        codes: list[list[pa.Array]] = []
        parts, rows = [], 0
        for column in self._columns(f"feature.{feature.name}"):
            codes.append([])
            for chunk in column:
                codes[-1].append(_codes_of(chunk, rows))
                parts.append(_table_of(chunk))
                rows += len(parts[-1])
        parts.append(pa.nulls(1))
        table: Values
        if feature.kind in ("ids", "text"):
            table = self._lists(feature, parts)
        elif is_scalar(feature):
            table = _numbers(parts, *_scalar_type(feature))
        else:
            table = np.concatenate([vectors(part, feature.width) for part in parts])
        return Coded(self._gather(codes, np.int32, -1), table)

    def _lists(self, feature: Feature, parts: list[pa.Array]) -> Lists[Array]:
        lengths, values = _flatten(parts, np.int64)
        if not feature.weighted:
            return Lists(values, offsets_of(lengths))
        tables = [_table_of(chunk) for chunk in self._chunks(f"weights.{feature.name}")]
        weight_lengths, weights = _flatten([*tables, pa.nulls(1)], np.float32)
        if not np.array_equal(weight_lengths, lengths):
            raise ValueError(f"`weights.{feature.name}` needs one weight for each id")
        return Lists(values, offsets_of(lengths), weights)

    def _columns(self, name: str) -> list[list[pa.Array]]:
        """Each table's chunks of a column."""
        return [
            table[name].chunks if name in names else [pa.nulls(len(table))]
            for table, names in zip(self._tables, self._names, strict=True)
        ]

    def _chunks(self, name: str) -> list[pa.Array]:
        return [chunk for column in self._columns(name) for chunk in column]

    def _gather(
        self,
        columns: list[list[pa.Array]],
        dtype: DTypeLike,
        missing: float,
        out: Array | None = None,
    ) -> Array:
        """The tables' columns as one array in `order`."""
        order, chunks = self._order, [chunk for column in columns for chunk in column]
        if order is None:
            return _numbers(chunks, dtype, missing, out)
        if out is None:
            out = allocate(order.total if isinstance(order, Runs) else len(order), dtype)
        is_null = [all(chunk.null_count == len(chunk) for chunk in column) for column in columns]
        if not isinstance(order, Runs) and not all(is_null):
            return _numbers(chunks, dtype, missing).take(order, out=out, mode="clip")
        if any(is_null):
            out[:] = missing
        # A table at a time, so that its column is still in the cache as it is dealt out.
        for number, column in enumerate(columns):
            if not is_null[number]:
                place_runs(_numbers(column, dtype, missing), out, self._runs_by_table[number])
        return out

    @cached_property
    def _runs_by_table(self) -> list[Runs]:
        """The runs of `order`, none of which spans two tables, as rows of each table."""
        assert isinstance(self._order, Runs)
        total, starts, lengths, places, *_ = self._order
        offsets = offsets_of(np.array([len(table) for table in self._tables], np.int64))
        owners = (np.searchsorted(offsets, starts, "right") - 1).astype(
            np.min_scalar_type(len(offsets))
        )
        ends = np.bincount(owners, minlength=len(self._tables)).cumsum()
        by_table = np.split(np.argsort(owners, kind="stable"), ends[:-1])
        return [
            Runs(total, starts[own] - first, lengths[own], places[own])
            for own, first in zip(by_table, offsets, strict=False)
        ]


def plain(column: pa.ChunkedArray) -> pa.Array:
    """The column as one array, with any dictionary decoded."""
    chunks = [
        chunk.dictionary_decode() if pa.types.is_dictionary(chunk.type) else chunk
        for chunk in column.chunks or [pa.array([], column.type)]
    ]
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def is_scalar(feature: Feature) -> bool:
    return feature.kind == "categorical" or (feature.kind == "numeric" and feature.width == 1)


def vectors(lists: pa.Array, width: int) -> Array:
    """Lists of one length as a matrix. A null list is a row of NaN."""
    if pa.types.is_fixed_size_list(lists.type) and not lists.null_count:
        values = lists.values.slice(lists.offset * width, len(lists) * width)
        return _numbers([values], np.float32, np.nan).reshape(-1, width)
    rows = np.full((len(lists), width), np.nan, np.float32)
    if lists.null_count < len(lists):
        values = _numbers([lists.flatten()], np.float32, np.nan)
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


def _codes_of(chunk: pa.Array, first: int) -> pa.Array:
    """Each row's place in `_table_of(chunk)`, counted from `first`."""
    if pa.types.is_dictionary(chunk.type):
        return pc.add(chunk.indices, pa.scalar(first, pa.int32()))
    if pa.types.is_null(chunk.type):
        return chunk
    return pa.array(np.arange(first, first + len(chunk), dtype=np.int32))


def _table_of(chunk: pa.Array) -> pa.Array:
    """The values that a column's codes stand for. One that its table lacks needs none."""
    if pa.types.is_null(chunk.type):
        return chunk[:0]
    return chunk.dictionary if pa.types.is_dictionary(chunk.type) else chunk


def _scalar_type(feature: Feature) -> tuple[DTypeLike, float]:
    return (np.int64, MISSING_ID) if feature.kind == "categorical" else (np.float32, np.nan)


def _is_plain_text(column: pa.Array) -> bool:
    return not pa.types.is_dictionary(column.type) and column.type != pa.int64()


def _hashed(texts: pa.Array) -> pa.Array:
    if texts.type in (pa.int64(), pa.null()):
        return texts
    if _is_plain_text(texts):
        return pa.array(hash_ids(texts))
    if len(texts.dictionary) > len(texts):
        return pa.array(hash_ids(texts.dictionary_decode()))
    return pa.DictionaryArray.from_arrays(texts.indices, hash_ids(texts.dictionary), safe=False)


def _numbers(
    chunks: Sequence[pa.Array], dtype: DTypeLike, missing: float, out: Array | None = None
) -> Array:
    """The chunks copied into one array, since Numba would compile anew for read-only ones."""
    numbers = allocate(sum(map(len, chunks)), dtype) if out is None else out
    start = 0
    for chunk in chunks:
        part = numbers[start : start + len(chunk)]
        start += len(chunk)
        if chunk.null_count == len(chunk):
            part[:] = missing
        elif pa.types.is_dictionary(chunk.type):
            table = _numbers([chunk.dictionary, pa.nulls(1)], dtype, missing)
            codes = _numbers([chunk.indices], np.int32, len(table) - 1)
            table.take(codes, out=part, mode="clip")
        elif chunk.null_count:
            chunk = _as_type(chunk, dtype)
            validity, data = chunk.buffers()
            whole = pa.Array.from_buffers(chunk.type, len(chunk), [None, data], 0, chunk.offset)
            part[:] = whole.to_numpy(zero_copy_only=False)
            _fill_nulls(
                part,
                np.frombuffer(validity, np.uint8).copy(),
                chunk.offset,
                part.dtype.type(missing),
            )
        else:
            part[:] = _as_type(chunk, dtype).to_numpy(zero_copy_only=False)
    return numbers


def _as_type(chunk: pa.Array, dtype: DTypeLike) -> pa.Array:
    """The chunk cast if it must be: a needless cast costs more than copying a request's column."""
    kind = pa.from_numpy_dtype(dtype)
    if chunk.type == pa.date32() and kind == pa.int32():
        return chunk.view(kind)
    return chunk if chunk.type == kind else chunk.cast(kind)


@njit(cache=True, nogil=True)
def _fill_nulls(numbers: Array, validity: Array, offset: int, missing: float) -> None:
    """Sets the null rows to `missing`. Arrow's `fill_null` is slow where nulls are scattered."""
    for row in range(len(numbers)):
        bit = np.uint64(offset + row)
        valid = validity[bit >> np.uint64(3)] >> (bit & np.uint64(7)) & np.uint64(1)
        numbers[row] = (missing, numbers[row])[valid]


def _flatten(parts: list[pa.Array], dtype: DTypeLike) -> tuple[Array, Array]:
    """The lengths of lists, and their values."""
    lengths = [
        part if pa.types.is_null(part.type) else pc.list_value_length(part) for part in parts
    ]
    values = [part.flatten() for part in parts if not pa.types.is_null(part.type)]
    return _numbers(lengths, np.int64, 0), _numbers(values, dtype, 0)
