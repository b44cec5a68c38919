"""Sixteen float32 values as one Numba value, with the arithmetic that the CPU kernels need.

LLVM maps such a value to the processor's own registers: one with AVX-512, two with AVX2 and four
with NEON. Left to vectorise plain loops, it neither keeps a matrix product's sums in registers
nor vectorises `exp`. Numba does not see that a cached kernel depends on this file, so remove the
kernels' `__pycache__` after changing it.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from torch import Tensor

from ctxunits.pipelines.shards.runs import Array

LANES = 16
Lanes = Any
"""How `LANES` values are annotated. They exist only in compiled code."""

_FLOATS, _INTEGERS = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), ir.IntType(32)))


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _spread(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """Emits lanes as they are, and a number in every lane."""
    if kind == _LANES:
        return value
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_FLOATS(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _operation(emit: Callable[..., Any], result: Any = _LANES) -> Callable[..., Any]:
    """Makes the typing rule of an intrinsic whose arguments are each lanes or a number."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_spread(context, builder, *pair) for pair in pairs))

    return lambda *kinds: (result(*kinds), generate)


def _call(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"{name}.v{LANES}f32")
    return builder.call(function, values, **flags)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    matrix = context.make_array(signature.args[0])(context, builder, values[0])
    row_bytes = builder.extract_value(matrix.strides, 0)
    row = cgutils.pointer_add(builder, matrix.data, builder.mul(values[1], row_bytes))
    return builder.bitcast(builder.gep(row, [values[2]]), _FLOATS.as_pointer())


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Returns `matrix[row, column : column + LANES]`. The columns must be adjacent in memory."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return _LANES(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    """Writes where `load` reads."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _address(context, builder, signature, values), align=4)

    return types.none(matrix, types.intp, types.intp, _LANES), generate


@intrinsic
def spread(_: Any, number: Any) -> Any:
    """Returns the number in every lane."""
    return _operation(lambda builder, lanes: lanes)(number)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    def emit(builder: Any, *lanes: Any) -> Any:
        return _call(builder, "llvm.fmuladd", _FLOATS, *lanes)

    return _operation(emit)(left, right, addend)


@intrinsic
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Returns `then` in each lane where `left < right`, and `otherwise` in the rest."""

    def emit(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)

    return _operation(emit)(left, right, then, otherwise)


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    """Returns the sum of the lanes."""

    def emit(builder: Any, lanes: Any) -> Any:
        zero = ir.FloatType()(0)
        name = "llvm.vector.reduce.fadd"
        return _call(builder, name, zero.type, zero, lanes, fastmath=("reassoc", "nsz"))

    return _operation(emit, types.float32)(lanes)


@intrinsic
def _low_bits_as_exponent(_: Any, lanes: Any) -> Any:
    def emit(builder: Any, lanes: Any) -> Any:
        shifted = builder.shl(builder.bitcast(lanes, _INTEGERS), _INTEGERS([23] * LANES))
        return builder.bitcast(shifted, _FLOATS)

    return _operation(emit)(lanes)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _operation(lambda builder, *pair: getattr(builder, instruction)(*pair))(left, right)

    @overload(function)
    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares the signatures.
        return (lambda left, right: apply(left, right)) if _LANES in (left, right) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

_ROUNDER = 1.5 * 2**23 + 127
"""Adding this rounds a float32 to a whole number, whose low bits are then an exponent."""
_TAYLOR = tuple(math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1))
_EXPONENT_LIMIT = 60


@njit(forceinline=True)
def exp(lanes: Lanes) -> Lanes:
    """Returns the exponentials, up to 2**60. Those below 2**-60 are 0, to avoid denormals."""
    powers = lanes * math.log2(math.e)
    powers = if_less(_EXPONENT_LIMIT, powers, _EXPONENT_LIMIT, powers)
    rounded = powers + _ROUNDER
    fraction, series = powers - (rounded - _ROUNDER), spread(_TAYLOR[0])
    for coefficient in _TAYLOR[1:]:
        series = multiply_add(series, fraction, coefficient)
    return if_less(powers, -_EXPONENT_LIMIT, 0, series * _low_bits_as_exponent(rounded))


@njit(forceinline=True)
def sigmoid(lanes: Lanes) -> Lanes:
    return 1 / (1 + exp(0 - lanes))


def as_arrays(*tensors: Tensor) -> list[Array]:
    """Returns the tensors as a kernel takes them. One that it writes to must be contiguous."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


_MATRIX = types.float32[:, :]


@njit(types.none(_MATRIX, _MATRIX, _MATRIX, types.boolean), cache=True, nogil=True)
def product(left: Array, right: Array, out: Array, adds: bool) -> None:
    """Writes `left @ right` to `out`, or adds it. `right` has a multiple of `LANES` columns.

    Four rows go together, so that their sums hide the latency of one another's multiply-adds.
    Past the end they all repeat the last row.
    """
    last, zero = np.uint64(len(left) - 1), spread(0)
    for column in range(0, right.shape[1], LANES):
        for row in range(0, len(left), 4):
            # Unsigned places spare the check for negative indexes.
            a, b = np.uint64(row), min(np.uint64(row + 1), last)
            c, d = min(np.uint64(row + 2), last), min(np.uint64(row + 3), last)
            sum_a = sum_b = sum_c = sum_d = zero
            if adds:
                sum_a, sum_b = load(out, a, column), load(out, b, column)
                sum_c, sum_d = load(out, c, column), load(out, d, column)
            for inner in range(np.uint64(left.shape[1])):
                lanes = load(right, inner, column)
                sum_a = multiply_add(left[a, inner], lanes, sum_a)
                sum_b = multiply_add(left[b, inner], lanes, sum_b)
                sum_c = multiply_add(left[c, inner], lanes, sum_c)
                sum_d = multiply_add(left[d, inner], lanes, sum_d)
            store(out, a, column, sum_a)
            store(out, b, column, sum_b)
            store(out, c, column, sum_c)
            store(out, d, column, sum_d)
