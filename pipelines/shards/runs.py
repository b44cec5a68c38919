"""Copying scattered rows into a packed array, which is most of the gather's time."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

AHEAD = 32
"""How many examples early a kernel asks for memory. At 8, short runs took twice as long."""

_NO_ROWS = np.empty(0, np.int64)
_CACHE_LINE = 64
# The processor follows a longer run by itself.
_LINES_AHEAD = 8


class Runs(NamedTuple):
    """Ranges of rows and single rows, each with its place among `total` rows. All are int64."""

    total: int
    starts: Array
    lengths: Array
    places: Array
    rows: Array = _NO_ROWS
    row_places: Array = _NO_ROWS

    @classmethod
    def end_to_end(cls, starts: Array, lengths: Array) -> "Runs":
        offsets = offsets_of(lengths)
        return cls(int(offsets[-1]), starts, lengths, offsets[:-1])

    def offsets(self) -> Array:
        """Where each range begins and the last ends, if they lie end to end."""
        return np.append(self.places, self.total).astype(np.int32)

    def row_numbers(self) -> Array:
        numbers = np.empty(self.total, np.int64)
        numbers[rows_of(self.places, self.lengths)] = rows_of(self.starts, self.lengths)
        numbers[self.row_places] = self.rows
        return numbers


def offsets_of(lengths: Array, dtype: DTypeLike = np.int64) -> Array:
    offsets = allocate(len(lengths) + 1, dtype)
    offsets[0] = 0
    lengths.cumsum(out=offsets[1:])
    return offsets


def rows_of(starts: Array, lengths: Array) -> Array:
    """The row numbers in those ranges."""
    offsets = offsets_of(lengths)
    rows: Array = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
    return rows


@njit(cache=True, nogil=True)
def first_at_least(values: Array, start: int, stop: int, least: int) -> int:
    """Where `least` belongs among the sorted `values[start:stop]`."""
    while start < stop:
        middle = (start + stop) // 2
        if values[middle] < least:
            start = middle + 1
        else:
            stop = middle
    return start


def allocate(count: int, dtype: DTypeLike) -> Array:
    """Like `np.empty`, but Arrow's pool reuses pages where malloc would fault in new ones."""
    dtype = np.dtype(dtype)
    return np.frombuffer(pa.allocate_buffer(count * dtype.itemsize), dtype)


def copy_runs(values: Array, runs: Runs) -> Array:
    """The rows that `runs` name, packed. Of a matrix it takes ranges, but no single rows."""
    if values.ndim == 2:
        width = values.shape[1]
        cells = Runs(runs.total * width, *(part * width for part in runs[1:4]))
        return copy_runs(values.ravel(), cells).reshape(-1, width)
    copied = allocate(runs.total, values.dtype)
    _copy_runs(values, copied, *runs[1:])
    return copied


def place_runs(values: Array, target: Array, runs: Runs) -> None:
    """Copies ranges of `values`, which are near each other, to places that are far apart."""
    _place_runs(values, target, *runs[1:4])


@njit(cache=True, nogil=True)
def _place_runs(values: Array, target: Array, starts: Array, lengths: Array, places: Array) -> None:
    for run in range(len(starts)):
        coming = min(run + AHEAD // 4, len(starts) - 1)
        prefetch(target, places[coming])
        prefetch(target, places[coming] + lengths[coming] // 2)
        prefetch(target, places[coming] + lengths[coming])
        _copy(target, places[run], values, starts[run], lengths[run])


@njit(cache=True, nogil=True)
def _copy_runs(
    values: Array,
    copied: Array,
    starts: Array,
    lengths: Array,
    places: Array,
    rows: Array,
    row_places: Array,
) -> None:
    per_line = _CACHE_LINE // values.itemsize
    for run in range(len(starts)):
        coming = min(run + AHEAD, len(starts) - 1)
        for line in range(_LINES_AHEAD):
            prefetch(values, starts[coming] + min(line * per_line, lengths[coming]))
        _copy(copied, places[run], values, starts[run], lengths[run])
    for single in range(len(rows)):
        copied[np.uint64(row_places[single])] = values[np.uint64(rows[single])]


@intrinsic
def _copy(_typing: Any, target: Any, place: Any, source: Any, start: Any, length: Any) -> Any:
    """`memcpy`. The loop that LLVM makes of a slice's copy mispredicts several branches a run."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to = _address(context, builder, target, *arguments[:2])
        origin = _address(context, builder, source, *arguments[2:4])
        size = context.get_abi_sizeof(context.get_data_type(source.dtype))
        cgutils.raw_memcpy(builder, to, origin, arguments[4], size)
        return context.get_dummy_value()

    return types.void(target, types.intp, source, types.intp, types.intp), generate


@intrinsic
def prefetch(_typing: Any, array: Any, place: Any) -> Any:
    """Starts loading `array[place]` and goes on. Any place is safe, even one out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.bitcast(_address(context, builder, array, *arguments), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep_near, data_cache = map(cgutils.int32_t, (0, 3, 1))
        builder.call(hint, [address, read, keep_near, data_cache])
        return context.get_dummy_value()

    return types.void(array, types.intp), generate


def _address(context: Any, builder: Any, kind: Any, array: Any, place: Any) -> Any:
    if kind.layout != "C":
        raise TypeError("the array must be contiguous")
    return builder.gep(context.make_array(kind)(context, builder, array).data, [place])
