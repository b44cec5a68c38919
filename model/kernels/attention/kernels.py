"""Segment attention in Triton.

A program owns a fixed tile of packed rows of one head. Each row has its own `[start, end)` range
of rows on the other side, and the program steps through the union of those ranges. So a tile may
hold a dozen units or a slice of one long example, and a window is just a narrower range.

Logits are kept in base 2. Tiles lie on grid axis 0, the only one that passes 65,535.
"""

import triton
import triton.language as tl

from ctxunits.model.kernels.tiles import dot, find_segments


@triton.jit
def find_ranges(
    own_offsets: tl.tensor,
    other_offsets: tl.tensor,
    ranges: tl.tensor,
    row_count: tl.tensor,
    offset_count: tl.tensor,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes each row's range: its segment, cut to a window around the row that faces it."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    segment = find_segments(own_offsets, offset_count, rows)
    start = tl.load(other_offsets + segment)
    end = tl.load(other_offsets + segment + 1)
    if BEFORE is not None:
        facing = end - (tl.load(own_offsets + segment + 1) - rows)
        start = tl.maximum(start, facing - BEFORE)
        end = tl.maximum(start, tl.minimum(end, facing + AFTER + 1))
    tl.store(ranges + 2 * rows, start, rows < row_count)
    tl.store(ranges + 2 * rows + 1, end, rows < row_count)


@triton.jit
def _cells(
    first: tl.tensor,
    row_count: tl.tensor,
    ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """The addresses of a tile of one head, which are 64-bit, and which of them exist."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    cells = first.to(tl.int64) * STRIDE + (rows * STRIDE + columns)
    return cells, (first + rows < row_count) & (columns < D)


@triton.jit
def _walk(
    ranges: tl.tensor,
    first: tl.tensor,
    row_count: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """A tile's ranges, the span of their union, and where the steps that need no mask end.

    Ranges never move backwards, so the first and last rows bound the rest.
    """
    rows = tl.minimum(first + tl.arange(0, TILE), row_count - 1)
    last = tl.minimum(first + TILE, row_count) - 1
    low, high = tl.load(ranges + 2 * first), tl.load(ranges + 2 * last + 1)
    shared = tl.where(tl.load(ranges + 2 * last) == low, tl.load(ranges + 2 * first + 1) - low, 0)
    starts, ends = tl.load(ranges + 2 * rows), tl.load(ranges + 2 * rows + 1)
    return starts[:, None], ends[:, None], low, low + shared // STEP * STEP, high


@triton.jit
def _load_bias(key_bias: tl.tensor, keys: tl.tensor, key_count: tl.tensor) -> tl.tensor:
    return tl.load(key_bias + keys, keys < key_count, 0.0) * 1.4426950408889634


@triton.jit
def attend(
    queries: tl.tensor,
    keys_values: tl.tensor,
    key_bias: tl.tensor,
    query_ranges: tl.tensor,
    outputs: tl.tensor,
    log_totals: tl.tensor,
    query_count: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PHASES: tl.constexpr,
) -> None:
    """The forward pass. With two PHASES, the steps that every row sees whole run with no mask."""
    SCALE: tl.constexpr = 1.4426950408889634 / D**0.5
    query_count = tl.cast(query_count, tl.int32)  # Inductor may pass sizes as 64-bit.
    first, head = tl.program_id(0) // H * TILE, tl.program_id(0) % H
    starts, ends, low, middle, high = _walk(query_ranges, first, query_count, TILE, STEP)
    own, own_exists = _cells(first, query_count, TILE, H * D, D, WIDTH)
    q = tl.load(queries + head * D + own, own_exists, 0.0)

    peak = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for phase in tl.static_range(PHASES):
        stop = high if phase == PHASES - 1 else middle
        for step in range(low, stop, STEP):
            keys = step + tl.arange(0, STEP)
            cells, exists = _cells(tl.cast(step, tl.int32), high, STEP, 2 * H * D, D, WIDTH)
            k = tl.load(keys_values + head * D + cells, exists, 0.0)
            v = tl.load(keys_values + (H + head) * D + cells, exists, 0.0)
            logits = dot(q, tl.trans(k)) * SCALE
            if key_bias is not None:
                logits += _load_bias(key_bias, keys, high)[None, :]
            if phase == PHASES - 1:
                visible = (starts <= keys[None, :]) & (keys[None, :] < ends)
                logits = tl.where(visible, logits, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            mixed = dot(weights.to(v.dtype), v, mixed * decay[:, None])
            peak = new_peak
        low = stop

    total = tl.maximum(total, 1.0)  # Less only for a row with no keys.
    rows = first + tl.arange(0, TILE)
    tl.store(outputs + head * D + own, mixed * (1 / total)[:, None], own_exists)
    tl.store(log_totals + head * query_count + rows, peak + tl.log2(total), rows < query_count)


@triton.jit
def find_baselines(
    outputs: tl.tensor,
    output_grads: tl.tensor,
    baselines: tl.tensor,
    query_count: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each output's dot product with its gradient, which softmax's gradient subtracts."""
    first, head = tl.program_id(0) // H * TILE, tl.program_id(0) % H
    cells, exists = _cells(first, query_count, TILE, H * D, D, WIDTH)
    output = tl.load(outputs + head * D + cells, exists, 0.0).to(tl.float32)
    grad = tl.load(output_grads + head * D + cells, exists, 0.0).to(tl.float32)
    rows = first + tl.arange(0, TILE)
    tl.store(baselines + head * query_count + rows, tl.sum(output * grad, 1), rows < query_count)


@triton.jit
def attend_backward(
    queries: tl.tensor,
    keys_values: tl.tensor,
    key_bias: tl.tensor,
    query_ranges: tl.tensor,
    key_ranges: tl.tensor,
    log_totals: tl.tensor,
    baselines: tl.tensor,
    output_grads: tl.tensor,
    query_grads: tl.tensor,
    key_value_grads: tl.tensor,
    bias_grads: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PHASES: tl.constexpr,
) -> None:
    """The gradients of a tile of keys, then of the same tile of queries, with no atomics.

    In self-attention the second half finds its rows in cache, so they leave memory only once.
    """
    SCALE: tl.constexpr = 1.4426950408889634 / D**0.5
    first, head = tl.program_id(0) // H * TILE, tl.program_id(0) % H
    query_count, key_count = tl.cast(query_count, tl.int32), tl.cast(key_count, tl.int32)
    rows = first + tl.arange(0, TILE)
    log_totals += head * query_count
    baselines += head * query_count

    if first < key_count:
        starts, ends, low, middle, high = _walk(key_ranges, first, key_count, TILE, STEP)
        own, own_exists = _cells(first, key_count, TILE, 2 * H * D, D, WIDTH)
        own_k = tl.load(keys_values + head * D + own, own_exists, 0.0)
        own_v = tl.load(keys_values + (H + head) * D + own, own_exists, 0.0)
        if key_bias is not None:
            own_bias = _load_bias(key_bias, rows, key_count)[:, None]
        k_grad = tl.zeros([TILE, WIDTH], tl.float32)
        v_grad = tl.zeros([TILE, WIDTH], tl.float32)
        bias_grad = tl.zeros([TILE], tl.float32)
        for phase in tl.static_range(PHASES):
            stop = high if phase == PHASES - 1 else middle
            for step in range(low, stop, STEP):
                others = step + tl.arange(0, STEP)
                cells, exists = _cells(tl.cast(step, tl.int32), high, STEP, H * D, D, WIDTH)
                q = tl.load(queries + head * D + cells, exists, 0.0)
                grad = tl.load(output_grads + head * D + cells, exists, 0.0)
                logits = dot(own_k, tl.trans(q)) * SCALE
                logits -= tl.load(log_totals + others, others < high, 0.0)[None, :]
                if key_bias is not None:
                    logits += own_bias
                weights = tl.exp2(logits)
                if phase == PHASES - 1:
                    visible = (starts <= others[None, :]) & (others[None, :] < ends)
                    weights = tl.where(visible, weights, 0.0)
                v_grad = dot(weights.to(grad.dtype), grad, v_grad)
                baseline = tl.load(baselines + others, others < high, 0.0)[None, :]
                logit_grads = weights * (dot(own_v, tl.trans(grad)) - baseline)
                k_grad = dot(logit_grads.to(q.dtype), q, k_grad)
                if key_bias is not None:
                    bias_grad += tl.sum(logit_grads, 1)
            low = stop
        tl.store(key_value_grads + head * D + own, k_grad * (D**-0.5), own_exists)
        tl.store(key_value_grads + (H + head) * D + own, v_grad, own_exists)
        if key_bias is not None:
            tl.store(bias_grads + head * key_count + rows, bias_grad, rows < key_count)

    if first < query_count:
        starts, ends, low, middle, high = _walk(query_ranges, first, query_count, TILE, STEP)
        own, own_exists = _cells(first, query_count, TILE, H * D, D, WIDTH)
        own_q = tl.load(queries + head * D + own, own_exists, 0.0)
        own_grad = tl.load(output_grads + head * D + own, own_exists, 0.0)
        own_log_total = tl.load(log_totals + rows, rows < query_count, 0.0)[:, None]
        own_baseline = tl.load(baselines + rows, rows < query_count, 0.0)[:, None]
        q_grad = tl.zeros([TILE, WIDTH], tl.float32)
        for phase in tl.static_range(PHASES):
            stop = high if phase == PHASES - 1 else middle
            for step in range(low, stop, STEP):
                others = step + tl.arange(0, STEP)
                cells, exists = _cells(tl.cast(step, tl.int32), high, STEP, 2 * H * D, D, WIDTH)
                k = tl.load(keys_values + head * D + cells, exists, 0.0)
                v = tl.load(keys_values + (H + head) * D + cells, exists, 0.0)
                logits = dot(own_q, tl.trans(k)) * SCALE - own_log_total
                if key_bias is not None:
                    logits += _load_bias(key_bias, others, high)[None, :]
                weights = tl.exp2(logits)
                if phase == PHASES - 1:
                    visible = (starts <= others[None, :]) & (others[None, :] < ends)
                    weights = tl.where(visible, weights, 0.0)
                logit_grads = weights * (dot(own_grad, tl.trans(v)) - own_baseline)
                q_grad = dot(logit_grads.to(k.dtype), k, q_grad)
            low = stop
        tl.store(query_grads + head * D + own, q_grad * (D**-0.5), own_exists)
