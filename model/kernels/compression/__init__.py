"""Context compression: scores each example's history units and keeps the best, packed anew.

Shapes: T tokens, U units, E examples, d width. A prime marks what is kept.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ctxunits.model.kernels.backend import uses_triton
from ctxunits.model.kernels.compression import plain
from ctxunits.model.kernels.segments import read_sizes


class Compressed(NamedTuple):
    tokens: Tensor  # [T', d]
    unit_offsets: Tensor  # int32 [U' + 1]
    example_offsets: Tensor  # int32 [E + 1]
    units: Tensor  # int64 [U']: where each kept unit was
    log_gates: Tensor  # [U']: all zero; the scores' gradient comes through them


def unit_means(tokens: Tensor, unit_offsets: Tensor) -> Tensor:
    """The mean of each unit's tokens, in at least float32: [U, d]."""
    means: Tensor = _steps(tokens).pool(tokens, unit_offsets)
    return means


def compress(
    tokens: Tensor,
    keys: Tensor,
    probes: Tensor,
    unit_offsets: Tensor,
    example_offsets: Tensor,
    keep_ratio: float,
    noise: Tensor | None = None,
    temperature: float = 1.0,
) -> Compressed:
    """Keeps each example's target, and the best k = `ceil(keep_ratio * n)` of its n history units.

    A unit's score is its key dotted with its example's probe, plus its noise. The later unit wins
    a tie, and kept units stay in order. The host waits once, for the sizes of the result.

    Each kept unit has a straight-through gate, which is 1 going forward. Going back it is
    `k * softmax(scores / temperature)` over the example's history, so dropped units learn too.

    Args:
        tokens: [T, d].
        keys: [U, d].
        probes: [E, d].
        unit_offsets: int32 [U + 1], each unit's tokens.
        example_offsets: int32 [E + 1], each example's units. The last is its target.
        keep_ratio: From 0 to 1, read to three decimals.
        noise: float32 [U].
    """
    if keys.dim() != 2 or probes.shape[1:] != keys.shape[1:]:
        raise ValueError("expected keys [U, d] and probes [E, d]")
    if not 0 <= keep_ratio <= 1:
        raise ValueError(f"keep_ratio must be from 0 to 1, got {keep_ratio}")

    # In whole thousandths, since 0.3 * 10 is more than 3 in floating point.
    steps, permille = _steps(tokens), round(keep_ratio * 1000)
    log_gates, kept = steps.choose(
        keys, probes, noise, unit_offsets, example_offsets, permille, temperature
    )[:2]
    slots = kept.cumsum(1, dtype=torch.int32)
    unit_count, token_count = read_sizes(*slots[:, -1])
    kept_tokens, offsets, units = steps.gather(tokens, unit_offsets, slots, unit_count, token_count)
    return Compressed(kept_tokens, offsets, slots[0][example_offsets], units, log_gates[units])


def _steps(tokens: Tensor) -> ModuleType:
    if uses_triton(tokens.device):
        from ctxunits.model.kernels.compression import fused

        return fused
    return plain
