"""Context compression: scores each example's history units and keeps the best, packed anew.

Shapes: T tokens, U units, E examples, d width. A prime marks what is kept.
"""

from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from ctxunits.model.kernels.backend import uses_triton
from ctxunits.model.kernels.compression import plain
from ctxunits.model.kernels.segments import lengths_of, offsets_of, read_sizes, segment_ids


class Compressed(NamedTuple):
    tokens: Tensor  # [T', d]
    unit_offsets: Tensor  # int32 [U' + 1]
    example_offsets: Tensor  # int32 [E + 1]
    units: Tensor  # int64 [U']: where each kept unit was
    scores: Tensor  # [U], with no noise; 0 for a target


def compress(
    tokens: Tensor,
    keys: Tensor,
    probes: Tensor,
    unit_offsets: Tensor,
    example_offsets: Tensor,
    keep_ratio: float,
    noise: Tensor | None = None,
) -> Compressed:
    """Keeps each example's target, and the best `ceil(keep_ratio * n)` of its n history units.

    A unit's score is the mean of its keys, dotted with its example's probe. The later unit wins a
    tie, and kept units stay in order. The host waits once, for the sizes of the result.

    Args:
        tokens, keys: [T, d].
        probes: [E, d].
        unit_offsets: int32 [U + 1], each unit's tokens.
        example_offsets: int32 [E + 1], each example's units. The last is its target.
        keep_ratio: From 0 to 1, read to three decimals.
        noise: [U], added to the scores for ranking only.
    """
    if keys.shape != tokens.shape or probes.shape[1:] != tokens.shape[1:]:
        raise ValueError("tokens, keys and probes must have one width, and each token a key")
    if not 0 <= keep_ratio <= 1:
        raise ValueError(f"keep_ratio must be from 0 to 1, got {keep_ratio}")

    steps: ModuleType = plain
    if uses_triton(tokens.device):
        from ctxunits.model.kernels.compression import fused as steps

    examples = segment_ids(example_offsets, unit_offsets.shape[0] - 1)
    scores = steps.score(keys, probes, unit_offsets, example_offsets, examples)
    ranked = (scores if noise is None else scores + noise).detach().nan_to_num()
    # In whole thousandths, since 0.3 * 10 is more than 3 in floating point.
    kept = steps.select(ranked, example_offsets, examples, round(keep_ratio * 1000))

    unit_slots = offsets_of(kept)
    token_slots = offsets_of(kept * lengths_of(unit_offsets))
    unit_count, token_count = read_sizes(unit_slots[-1], token_slots[-1])
    kept_tokens, kept_offsets, units = steps.gather(
        tokens, unit_offsets, unit_slots, token_slots, unit_count, token_count
    )
    return Compressed(kept_tokens, kept_offsets, unit_slots[example_offsets], units, scores)
