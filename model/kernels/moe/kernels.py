"""The dense MoE's router-and-SwiGLU pass in Triton, inside the matrix product next to it.

With gate g, up u and router weight p, the activation is h = p * silu(g) * u. The forward pass
keeps g and h and never writes u, because every gradient can be had without it:

    d log p = sum(dh * h)      dg = dh * h * (1 / g + 1 - sigmoid(g))      du = dh * p * silu(g)

Floats keep their relative precision near zero, so h / g is as exact as u would be.
"""

import triton
import triton.language as tl

from ctxunits.model.kernels.tiles import dot


@triton.jit
def _product(
    left: tl.tensor, right: tl.tensor, STRIDE: tl.constexpr, D: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """The rows that `left` points to, times the columns that `right` points to. Both are D long."""
    depth = tl.arange(0, STEP)
    left, right = left[:, None] + depth[None, :], right[None, :] + depth[:, None] * STRIDE
    product = tl.zeros([left.shape[0], right.shape[1]], tl.float32)
    for step in range(0, D, STEP):
        if D % STEP == 0:
            product = dot(tl.load(left), tl.load(right), product)
        else:
            exists = depth < D - step
            a, b = tl.load(left, exists[None, :], 0.0), tl.load(right, exists[:, None], 0.0)
            product = dot(a, b, product)
        left += STEP
        right += STEP * STRIDE
    return product


@triton.jit
def _place(token_count: tl.tensor, ROWS: tl.constexpr, TILES: tl.constexpr) -> tl.tuple:
    """A program's first token, which is 64-bit, its rows from there, and its tile of hidden units.

    Rows past the end repeat the last one. They store the same values again, so need no mask.
    """
    first = tl.program_id(0) // TILES * ROWS
    rows = tl.minimum(tl.arange(0, ROWS), tl.cast(token_count, tl.int32) - 1 - first)
    return first.to(tl.int64), rows, tl.program_id(0) % TILES


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """The sigmoid, computed with no division, whose range checks would hold up the tensor cores."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def activate(
    tokens: tl.tensor,
    log_weights: tl.tensor,
    gate_up: tl.tensor,
    activations: tl.tensor,
    gates: tl.tensor,
    token_count: tl.tensor,
    X: tl.constexpr,
    F: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The first product and the activation. Inference passes no `gates`, and saves that write."""
    first, rows, tile = _place(token_count, ROWS, F // COLUMNS)
    weight = tl.exp(tl.load(log_weights + (first + rows) * X + tile * COLUMNS // (F // X)))
    both = tl.arange(0, 2 * COLUMNS)
    both = both // COLUMNS * F + tile * COLUMNS + both % COLUMNS
    product = _product(tokens + first * D + rows * D, gate_up + both * D, 1, D, STEP)
    gate, up = tl.split(tl.permute(tl.reshape(product, [ROWS, 2, COLUMNS]), [0, 2, 1]))

    cells = rows[:, None] * F + tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if gates is not None:
        # The backward pass divides by the stored gate, so it must not round to zero.
        TINY: tl.constexpr = 2.0**-14 if gates.dtype.element_ty == tl.float16 else 2.0**-60
        gate = tl.where(tl.abs(gate) < TINY, TINY, gate)
        tl.store(gates + first * F + cells, gate)
    tl.store(activations + first * F + cells, weight[:, None] * gate * _sigmoid(gate) * up)


@triton.jit
def activate_backward(
    output_grads: tl.tensor,
    log_weights: tl.tensor,
    down: tl.tensor,
    activations: tl.tensor,
    gates: tl.tensor,
    gate_up_grads: tl.tensor,
    log_weight_grads: tl.tensor,
    token_count: tl.tensor,
    X: tl.constexpr,
    F: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The gradients of the second product and the activation. The router's are summed by tile."""
    first, rows, tile = _place(token_count, ROWS, F // COLUMNS)
    weight = tl.exp(tl.load(log_weights + (first + rows) * X + tile * COLUMNS // (F // X)))
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    grad = _product(output_grads + first * D + rows * D, down + columns, F, D, STEP)
    # Narrowed, it is the one tile that Triton moves between layouts, instead of the four others.
    grad = grad.to(gates.dtype.element_ty).to(tl.float32)

    cells = rows[:, None] * F + columns[None, :]
    gate = tl.load(gates + first * F + cells).to(tl.float32)
    scaled = grad * tl.load(activations + first * F + cells).to(tl.float32)
    opening, inverse_size = _sigmoid(gate), tl.rsqrt(gate * gate)

    grads = gate_up_grads + first * 2 * F + (rows[:, None] * 2 * F + columns[None, :])
    tl.store(grads, scaled * (inverse_size * inverse_size * gate + 1 - opening))
    tl.store(grads + F, grad * weight[:, None] * gate * opening)
    tl.store(log_weight_grads + (first + rows) * (F // COLUMNS) + tile, tl.sum(scaled, 1))
