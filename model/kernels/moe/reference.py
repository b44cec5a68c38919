"""The specification of `dense_moe`: each expert by itself, and then their weighted sum."""

import torch
from torch import Tensor
from torch.nn import functional as F


def reference_moe(tokens: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    experts = zip(gate_up.chunk(len(router), dim=1), down.chunk(len(router), dim=1), strict=True)
    outputs = [
        (F.silu(tokens @ expert[0].T) * (tokens @ expert[1].T)) @ expert_down.T
        for expert, expert_down in experts
    ]
    return torch.einsum("tx,xtd->td", (tokens @ router.T).softmax(1), torch.stack(outputs))
