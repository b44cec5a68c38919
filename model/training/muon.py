"""Muon for a CPU, where torch's own takes longer than a small network's whole step.

That one works in bf16, which most processors only emulate, and on one matrix at a time. This makes
the same update in float32, and has the same state, so a run may resume on either device.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_SMALLEST_GRAM = 16


class CpuMuon(torch.optim.Muon):
    """Muon with Nesterov's momentum, and updates of the size of AdamW's."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            directions = [self._direction(weight, group["momentum"]) for weight in weights]
            updates = orthogonalised(
                directions, group["ns_coefficients"], group["ns_steps"], group["eps"]
            )
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-0.2 * group["lr"] * math.sqrt(max(weight.shape)))

    def _direction(self, weight: Any, momentum: float) -> Tensor:
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        average = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
        return torch.lerp(weight.grad, average, momentum)


def orthogonalised(
    matrices: list[Tensor], coefficients: tuple[float, float, float], steps: int, least_norm: float
) -> list[Tensor]:
    """Returns each matrix after Newton-Schulz steps, which bring its singular values near 1.

    A step multiplies X by a polynomial of its Gram matrix X Xᵀ. So the steps can be taken on that
    small square alone, and for all squares of one size at once.
    """
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    by_size = defaultdict(list)
    for place, matrix in enumerate(wide):
        by_size[len(matrix) + -len(matrix) % _SMALLEST_GRAM].append(place)
    a, b, c = coefficients
    results = list(matrices)
    for size, places in by_size.items():
        squares = (wide[place] @ wide[place].T for place in places)
        grams = torch.stack([F.pad(gram, (0, size - len(gram)) * 2) for gram in squares])
        norms = grams.diagonal(0, 1, 2).sum(1).sqrt().clamp(min=least_norm)[:, None, None]
        grams, factors = grams / norms.square(), torch.eye(size) / norms
        for _ in range(steps):
            polynomials = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
            polynomials.diagonal(0, 1, 2).add_(a)
            factors, grams = polynomials @ factors, polynomials @ grams @ polynomials
        for place, factor in zip(places, factors, strict=True):
            rows = len(wide[place])
            result = factor[:rows, :rows] @ wide[place]
            results[place] = result if wide[place] is matrices[place] else result.T
    return results
