"""An action's tower at every position, which has more activations than the rest of a tiny network.

Shapes: C candidates, P positions, h hidden size.
"""

from torch import Tensor

from ctxunits.model.kernels.backend import uses_numba
from ctxunits.model.kernels.towers.reference import reference_logits

_HIDDEN_STEP = 16


def logits_by_position(hidden: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of `silu(hidden + position)`, for each candidate at each position.

    Args:
        hidden: [C, h].
        positions: [P, h].
        weights: [1, h].

    Returns:
        [C, P].
    """
    size = hidden.shape[1]
    if positions.shape[1:] != (size,) or weights.shape != (1, size):
        raise ValueError("expected hidden [C, h], positions [P, h] and weights [1, h]")
    if uses_numba(hidden, positions, weights) and size % _HIDDEN_STEP == 0:
        from ctxunits.model.kernels.towers.on_cpu import CpuLogits

        logits: Tensor = CpuLogits.apply(hidden, positions, weights)
        return logits
    return reference_logits(hidden, positions, weights)
