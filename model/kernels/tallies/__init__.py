"""Counts the marks of the rows that hold some keys, as when history is searched for a candidate.

Shapes: F features, N rows, M keys that are asked for, K kinds of mark.
"""

import torch
from torch import Tensor

from ctxunits.model.kernels.backend import uses_numba
from ctxunits.model.kernels.segments import equal_range, running_counts


def tally(keys: Tensor, marks: Tensor, asked: Tensor) -> Tensor:
    """For each key that is asked for, how many rows with that key have each mark.

    Args:
        keys: int64 [F, N], which are hashes.
        marks: bool [N, K].
        asked: int64 [F, M].

    Returns:
        int32 [F, M, K].
    """
    if keys.shape != (asked.shape[0], marks.shape[0]):
        raise ValueError("expected keys [F, N], marks [N, K] and asked [F, M]")
    if uses_numba(keys, marks, asked):
        from ctxunits.model.kernels.tallies.on_cpu import cpu_tally

        return cpu_tally(keys, marks, asked)
    # Once sorted, the rows with one key lie together, and a running count tallies them.
    ordered, order = keys.sort(dim=1)
    so_far = running_counts(marks[order])
    features = torch.arange(keys.shape[0], device=keys.device)[:, None]
    first, end = equal_range(ordered, asked)
    return so_far[features, end] - so_far[features, first]
