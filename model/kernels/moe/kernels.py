"""The dense MoE's router-and-SwiGLU pass in Triton, inside the matrix product next to it.

With gate g, up u and router weight p, the activation is h = p * silu(g) * u. The forward pass
keeps g and h and never writes u, because every gradient can be had without it:

    d log p = sum(dh * h)      dg = dh * h * (1 / g + 1 - sigmoid(g))      du = dh * p * silu(g)

Floats keep their relative precision near zero, so h / g is as exact as u would be.
"""

import triton
import triton.language as tl


@triton.jit
def _product(
    left: tl.tensor,
    right: tl.tensor,
    rows: tl.tensor,
    right_stride: tl.constexpr,
    D: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Rows of `left` [T, D] times the columns that `right` points to, summed over D."""
    depth = tl.arange(0, STEP)
    left = left + rows[:, None] * D + depth[None, :]
    right = right[None, :] + depth[:, None] * right_stride
    product = tl.zeros([left.shape[0], right.shape[1]], tl.float32)
    for step in range(0, D, STEP):
        if D % STEP == 0:
            product = tl.dot(tl.load(left), tl.load(right), product)
        else:
            exists = depth < D - step
            a, b = tl.load(left, exists[None, :], 0.0), tl.load(right, exists[:, None], 0.0)
            product = tl.dot(a, b, product)
        left += STEP
        right += STEP * right_stride
    return product


@triton.jit
def _place(
    log_weights: tl.tensor,
    token_count: tl.tensor,
    X: tl.constexpr,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """A program's tokens, which of them exist, its tile of hidden units and their router weight."""
    rows = tl.program_id(0) // (F // COLUMNS) * ROWS + tl.arange(0, ROWS)
    tile = tl.program_id(0) % (F // COLUMNS)
    exists = (rows < token_count)[:, None]
    rows = tl.minimum(rows, token_count - 1).to(tl.int64)
    weight = tl.exp(tl.load(log_weights + rows * X + tile * COLUMNS // (F // X)))
    return rows, exists, tile, weight[:, None]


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
    rows, exists, tile, weight = _place(log_weights, token_count, X, F, ROWS, COLUMNS)
    pairs = tile * 2 * COLUMNS + tl.arange(0, 2 * COLUMNS)
    product = _product(tokens, gate_up + pairs * D, rows, 1, D, STEP)
    gate, up = tl.split(tl.reshape(product, [ROWS, COLUMNS, 2]))

    cells = rows[:, None] * F + (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    if gates is not None:
        # The backward pass divides by the stored gate, so it must not round to zero.
        TINY: tl.constexpr = 2.0**-14 if gates.dtype.element_ty == tl.float16 else 2.0**-60
        gate = tl.where(tl.abs(gate) < TINY, TINY, gate)
        tl.store(gates + cells, gate, exists)
    tl.store(activations + cells, weight * gate * tl.sigmoid(gate) * up, exists)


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
    """Back through the second product and the activation. Router gradients are summed by tile."""
    rows, exists, tile, weight = _place(log_weights, token_count, X, F, ROWS, COLUMNS)
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    grad = _product(output_grads, down + columns, rows, F, D, STEP)

    cells = rows[:, None] * F + columns[None, :]
    gate = tl.load(gates + cells).to(tl.float32)
    scaled = grad * tl.load(activations + cells).to(tl.float32)
    opening = tl.sigmoid(gate)
    gate_grad = scaled / gate + scaled * (1 - opening)
    up_grad = grad * weight * gate * opening

    pairs = rows[:, None] * 2 * F + (tile * 2 * COLUMNS + tl.arange(0, 2 * COLUMNS))[None, :]
    grads = tl.join(gate_grad, up_grad).to(gate_up_grads.dtype.element_ty)
    tl.store(gate_up_grads + pairs, tl.reshape(grads, [ROWS, 2 * COLUMNS]), exists)
    sums = log_weight_grads + rows[:, None] * (F // COLUMNS) + tile
    tl.store(sums, tl.sum(scaled, 1, keep_dims=True), exists)
