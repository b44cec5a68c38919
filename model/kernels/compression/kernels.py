"""Context compression in Triton. A program takes one unit, or ranks one tile of units."""

import triton
import triton.language as tl


@triton.jit
def _cells(
    first: tl.tensor, end: tl.tensor, D: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The addresses of the next tokens of a unit, and which of them exist."""
    rows, columns = (first + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)[None, :]
    return rows.to(tl.int64) * D + columns, (rows < end) & (columns < D)


@triton.jit
def score_units(
    keys: tl.tensor,
    probes: tl.tensor,
    unit_offsets: tl.tensor,
    example_offsets: tl.tensor,
    examples: tl.tensor,
    scores: tl.tensor,
    means: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    unit, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    example = tl.load(examples + unit)
    start, end = tl.load(unit_offsets + unit), tl.load(unit_offsets + unit + 1)
    end = tl.where(unit + 1 == tl.load(example_offsets + example + 1), start, end)  # A target.

    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(start, end, ROWS):
        cells, exists = _cells(first, end, D, WIDTH, ROWS)
        total += tl.load(keys + cells, exists, 0.0).to(tl.float32)
    mean = tl.sum(total, 0) / tl.maximum(end - start, 1)
    probe = tl.load(probes + example * D + columns, columns < D, 0.0)
    tl.store(scores + unit, tl.sum(mean * probe))
    tl.store(means + unit * D + columns, mean, columns < D)


@triton.jit
def score_units_backward(
    score_grads: tl.tensor,
    probes: tl.tensor,
    unit_offsets: tl.tensor,
    example_offsets: tl.tensor,
    examples: tl.tensor,
    key_grads: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    unit, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    example = tl.load(examples + unit)
    start, end = tl.load(unit_offsets + unit), tl.load(unit_offsets + unit + 1)
    is_target = unit + 1 == tl.load(example_offsets + example + 1)
    share = tl.where(is_target, 0.0, tl.load(score_grads + unit) / tl.maximum(end - start, 1))
    grad = share * tl.load(probes + example * D + columns, columns < D, 0.0)
    for first in range(start, end, ROWS):
        cells, exists = _cells(first, end, D, WIDTH, ROWS)
        tl.store(key_grads + cells, grad, exists)


@triton.jit
def select_units(
    scores: tl.tensor,
    example_offsets: tl.tensor,
    examples: tl.tensor,
    kept: tl.tensor,
    unit_count: tl.tensor,
    PERMILLE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Top-k with no sort: a unit stays if fewer than k of its example's units beat it."""
    units = tl.minimum(tl.program_id(0) * TILE + tl.arange(0, TILE), unit_count - 1)
    example = tl.load(examples + units)
    starts = tl.load(example_offsets + example)
    targets = tl.load(example_offsets + example + 1) - 1
    own = tl.load(scores + units)[:, None]

    beaten = tl.zeros([TILE], tl.int32)
    for first in range(tl.min(starts), tl.max(targets), TILE):
        rivals = (first + tl.arange(0, TILE))[None, :]
        theirs = tl.load(scores + rivals, rivals < unit_count, 0.0)
        wins = (theirs > own) | ((theirs == own) & (rivals > units[:, None]))
        wins &= (starts[:, None] <= rivals) & (rivals < targets[:, None])
        beaten += tl.sum(wins.to(tl.int32), 1)
    places = ((targets - starts) * PERMILLE + 999) // 1000
    tl.store(kept + units, (beaten < places) | (units == targets))


@triton.jit
def gather_units(
    tokens: tl.tensor,
    unit_offsets: tl.tensor,
    unit_slots: tl.tensor,
    token_slots: tl.tensor,
    kept_tokens: tl.tensor,
    kept_offsets: tl.tensor,
    kept_units: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    unit = tl.program_id(0)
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
    token_slots: tl.tensor,
    token_grads: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    unit = tl.program_id(0)
    start, end = tl.load(unit_offsets + unit), tl.load(unit_offsets + unit + 1)
    slot = tl.load(token_slots + unit)
    stays = tl.load(token_slots + unit + 1) > slot
    shift = (slot - start).to(tl.int64) * D
    for first in range(start, end, ROWS):
        cells, exists = _cells(first, end, D, WIDTH, ROWS)
        grad = tl.load(kept_grads + shift + cells, exists & stays, 0.0)
        tl.store(token_grads + cells, grad, exists)
