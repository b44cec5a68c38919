"""The specification of `compress`: one example at a time."""

import math
from fractions import Fraction
from itertools import pairwise

import torch
from torch import Tensor

from ctxunits.model.kernels.compression import Compressed
from ctxunits.model.kernels.segments import offsets_of


def reference_compress(
    tokens: Tensor,
    keys: Tensor,
    probes: Tensor,
    unit_offsets: Tensor,
    example_offsets: Tensor,
    keep_ratio: float,
    noise: Tensor | None = None,
) -> Compressed:
    spans = [slice(*bounds) for bounds in pairwise(unit_offsets.tolist())]
    scores, kept, counts = [], [], []
    for probe, (first, end) in zip(probes, pairwise(example_offsets.tolist()), strict=True):
        history, target = range(first, end - 1), end - 1
        scores += [keys[spans[unit]].mean(0) @ probe for unit in history]
        scores.append(0 * keys[0] @ probe)

        jitter = [0.0 if noise is None else float(noise[unit]) for unit in history]
        ranking = sorted((scores[unit].item() + jitter[unit - first], unit) for unit in history)
        dropped = len(history) - math.ceil(Fraction(str(keep_ratio)) * len(history))
        kept += [*sorted(unit for _, unit in ranking[dropped:]), target]
        counts.append(len(history) - dropped + 1)

    units = torch.tensor(kept, device=tokens.device)
    return Compressed(
        tokens=torch.cat([tokens[spans[unit]] for unit in kept]),
        unit_offsets=offsets_of(unit_offsets.diff()[units]),
        example_offsets=offsets_of(units.new_tensor(counts)),
        units=units,
        scores=torch.stack(scores),
    )
