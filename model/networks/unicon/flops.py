"""Counts the matrix-product FLOPs of UniCon's blocks, which are nearly all of its work."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctxunits.model.networks.unicon.config import UniConConfig


def forward_flops(
    config: UniConConfig,
    unit_sizes: NDArray[np.int32],
    example_offsets: NDArray[np.int32],
    extra_tokens: int,
) -> float:
    """Estimates a forward pass's FLOPs, taking kept units to be of their example's mean size."""
    width = config.width
    per_key = 4 * width * width
    per_query = 4 * width * width + 6 * width * config.experts * config.expert_size

    def layer(queries: NDArray[np.float64], keys: NDArray[np.float64], pairs: ArrayLike) -> float:
        return float(per_query * queries.sum() + per_key * keys.sum() + 4 * width * np.sum(pairs))

    sizes = unit_sizes.astype(np.float64)
    target = sizes[example_offsets[1:] - 1]
    units = np.diff(example_offsets) - 1.0
    mean_size = (np.add.reduceat(sizes, example_offsets[:-1]) - target) / np.maximum(units, 1)

    total = 0.0
    for ratio in (*config.keep_ratios, None):
        tokens = units * mean_size + target
        total += layer(tokens, tokens, units @ mean_size**2 + target @ target)
        if ratio is None:
            queries = target - extra_tokens
        else:
            units = np.ceil(units * ratio)
            queries = units * mean_size + target
        total += layer(queries, tokens, queries @ tokens)
    return total
