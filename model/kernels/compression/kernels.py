"""Context compression in Triton. A program moves one unit's tokens, or ranks one example."""

import triton
import triton.language as tl


@triton.jit
def _cells(
    first: tl.tensor, end: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The addresses of the next rows of a segment, and which of them exist."""
    rows, columns = (first + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None, :]
    return rows.to(tl.int64) * D + columns, (rows < end) & (columns < D)


@triton.jit
def pool_units(
    tokens: tl.tensor,
    unit_offsets: tl.tensor,
    means: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    unit, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    start, end = tl.load(unit_offsets + unit), tl.load(unit_offsets + unit + 1)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(start, end, ROWS):
        cells, exists = _cells(first, end, D, WIDTH, ROWS)
        total += tl.load(tokens + cells, exists, 0.0).to(tl.float32)
    tl.store(means + unit * D + columns, tl.sum(total, 0) / tl.maximum(end - start, 1), columns < D)


@triton.jit
def pool_units_backward(
    mean_grads: tl.tensor,
    unit_offsets: tl.tensor,
    token_grads: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    unit, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    start, end = tl.load(unit_offsets + unit), tl.load(unit_offsets + unit + 1)
    grad = tl.load(mean_grads + unit * D + columns, columns < D, 0.0) / tl.maximum(end - start, 1)
    for first in range(start, end, ROWS):
        cells, exists = _cells(first, end, D, WIDTH, ROWS)
        tl.store(token_grads + cells, grad, exists)


@triton.jit
def _history(example_offsets: tl.tensor, PERMILLE: tl.constexpr) -> tl.tuple:
    """The first unit of this program's example, its target, and how many of the others stay."""
    start = tl.load(example_offsets + tl.program_id(0))
    target = tl.load(example_offsets + tl.program_id(0) + 1) - 1
    return start, target, ((target - start) * PERMILLE + 999) // 1000


@triton.jit
def choose_units(
    keys: tl.tensor,
    probes: tl.tensor,
    noise: tl.tensor,
    unit_offsets: tl.tensor,
    example_offsets: tl.tensor,
    scores: tl.tensor,
    log_gates: tl.tensor,
    kept: tl.tensor,
    unit_count: tl.tensor,
    PERMILLE: tl.constexpr,
    TILE: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Scores the units and keeps the top k with no sort: one stays if fewer than k beat it."""
    start, target, places = _history(example_offsets, PERMILLE)
    columns = tl.arange(0, WIDTH)[None, :]
    probe = tl.load(probes + tl.program_id(0).to(tl.int64) * D + columns, columns < D, 0.0)
    for first in range(start, target, ROWS):
        cells, exists = _cells(first, target, D, WIDTH, ROWS)
        scored = first + tl.arange(0, ROWS)
        score = tl.sum(tl.load(keys + cells, exists, 0.0).to(tl.float32) * probe, 1)
        if noise is not None:
            score += tl.load(noise + scored, scored < target, 0.0)
        tl.store(scores + scored, tl.where(score == score, score, 0.0), scored < target)
    tl.debug_barrier()

    for first in range(start, target + 1, TILE):
        units = first + tl.arange(0, TILE)
        own = tl.load(scores + units, units < target, 0.0)[:, None]
        beaten = tl.zeros([TILE], tl.int32)
        for other in range(start, target, TILE):
            rivals = (other + tl.arange(0, TILE))[None, :]
            theirs = tl.load(scores + rivals, rivals < target, 0.0)
            wins = (theirs > own) | ((theirs == own) & (rivals > units[:, None]))
            beaten += tl.sum((wins & (rivals < target)).to(tl.int32), 1)
        stays, inside = ((beaten < places) | (units == target)).to(tl.int32), units <= target
        size = tl.load(unit_offsets + units + 1, inside, 0) - tl.load(
            unit_offsets + units, inside, 0
        )
        tl.store(kept + 1 + units, stays, inside)
        tl.store(kept + unit_count + 2 + units, stays * size, inside)
        tl.store(log_gates + units, 0.0, inside)
    tl.store(kept, 0, tl.program_id(0) == 0)
    tl.store(kept + unit_count + 1, 0, tl.program_id(0) == 0)


@triton.jit
def choose_units_backward(
    gate_grads: tl.tensor,
    keys: tl.tensor,
    probes: tl.tensor,
    example_offsets: tl.tensor,
    scores: tl.tensor,
    key_grads: tl.tensor,
    probe_grads: tl.tensor,
    PERMILLE: tl.constexpr,
    TEMPERATURE: tl.constexpr,
    TILE: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The gradients of the scores and the relaxed top-k, whose softmax is computed only here."""
    start, target, places = _history(example_offsets, PERMILLE)
    peaks = tl.full([TILE], -1e30, tl.float32)
    for first in range(start, target, TILE):
        units = first + tl.arange(0, TILE)
        peaks = tl.maximum(peaks, tl.load(scores + units, units < target, -1e30))
    peak, totals, mixed = tl.max(peaks), tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for first in range(start, target, TILE):
        units = first + tl.arange(0, TILE)
        weights = tl.exp((tl.load(scores + units, units < target, -1e30) - peak) / TEMPERATURE)
        totals += weights
        mixed += weights * tl.load(gate_grads + units, units < target, 0.0)
    total = tl.maximum(tl.sum(totals), 1.0)  # Less only with no history.
    baseline = tl.sum(mixed) / total

    columns = tl.arange(0, WIDTH)
    own = tl.program_id(0).to(tl.int64) * D + columns
    probe = tl.load(probes + own, columns < D, 0.0).to(tl.float32)
    probe_grad = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(start, target + 1, ROWS):
        cells, exists = _cells(first, target + 1, D, WIDTH, ROWS)
        rows = (first + tl.arange(0, ROWS))[:, None]
        weight = tl.exp((tl.load(scores + rows, rows < target, -1e30) - peak) / TEMPERATURE)
        gain = tl.load(gate_grads + rows, rows < target, 0.0) - baseline
        score_grad = places / (total * TEMPERATURE) * weight * gain
        tl.store(key_grads + cells, score_grad * probe[None, :], exists)
        probe_grad += score_grad * tl.load(keys + cells, exists, 0.0).to(tl.float32)
    tl.store(probe_grads + own, tl.sum(probe_grad, 0), columns < D)


@triton.jit
def gather_units(
    tokens: tl.tensor,
    unit_offsets: tl.tensor,
    slots: tl.tensor,
    kept_tokens: tl.tensor,
    kept_offsets: tl.tensor,
    kept_units: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    unit, unit_slots, token_slots = tl.program_id(0), slots, slots + tl.num_programs(0) + 1
    slot = tl.load(unit_slots + unit)
    start, end = tl.load(token_slots + unit), tl.load(token_slots + unit + 1)
    shift = (tl.load(unit_offsets + unit) - start).to(tl.int64) * D
    for first in range(start, end, ROWS):
        cells, exists = _cells(first, end, D, WIDTH, ROWS)
        tl.store(kept_tokens + cells, tl.load(tokens + shift + cells, exists), exists)

    stays = tl.load(unit_slots + unit + 1) > slot
    tl.store(kept_units + slot, unit, stays)
    tl.store(kept_offsets + slot + 1, end, stays)
    tl.store(kept_offsets, 0, unit == 0)


@triton.jit
def gather_units_backward(
    kept_grads: tl.tensor,
    unit_offsets: tl.tensor,
    slots: tl.tensor,
    token_grads: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    unit, token_slots = tl.program_id(0), slots + tl.num_programs(0) + 1
    start, end = tl.load(unit_offsets + unit), tl.load(unit_offsets + unit + 1)
    slot = tl.load(token_slots + unit)
    kept_end = start + tl.load(token_slots + unit + 1) - slot  # A dropped unit's is its start.
    shift = (slot - start).to(tl.int64) * D
    for first in range(start, end, ROWS):
        cells, exists = _cells(first, end, D, WIDTH, ROWS)
        grad = tl.load(kept_grads + shift + cells, _cells(first, kept_end, D, WIDTH, ROWS)[1], 0.0)
        tl.store(token_grads + cells, grad, exists)
