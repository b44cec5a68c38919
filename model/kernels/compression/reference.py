"""The specification of `unit_means` and `compress`: one unit or example at a time."""

import math
from fractions import Fraction
from itertools import pairwise

import torch
from torch import Tensor

from ctxunits.model.kernels.compression import Compressed
from ctxunits.model.kernels.segments import offsets_of


def reference_means(tokens: Tensor, unit_offsets: Tensor) -> Tensor:
    return torch.stack([unit.mean(0) for unit in tokens.split(unit_offsets.diff().tolist())])


def reference_compress(
    tokens: Tensor,
    keys: Tensor,
    probes: Tensor,
    unit_offsets: Tensor,
    example_offsets: Tensor,
    keep_ratio: float,
    noise: Tensor | None = None,
    temperature: float = 1.0,
) -> Compressed:
    kept, gates = [], []
    for probe, (first, end) in zip(probes, pairwise(example_offsets.tolist()), strict=True):
        history = slice(first, end - 1)
        scores = keys[history] @ probe + (0 if noise is None else noise[history])
        places = math.ceil(Fraction(str(keep_ratio)) * len(scores))
        best = scores.argsort(stable=True)[len(scores) - places :].sort().values
        kept.append(torch.cat([first + best, best.new_tensor([end - 1])]))

        relaxed = places * (scores / temperature).softmax(0)[best]
        gates += [1 + (relaxed - relaxed.detach()), scores.new_ones(1)]

    units, by_unit = torch.cat(kept), tokens.split(unit_offsets.diff().tolist())
    return Compressed(
        tokens=torch.cat([by_unit[unit] for unit in units.tolist()]),
        unit_offsets=offsets_of(unit_offsets.diff()[units]),
        example_offsets=offsets_of(units.new_tensor([len(example) for example in kept])),
        units=units,
        log_gates=torch.cat(gates).log(),
    )
