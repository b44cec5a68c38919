"""The dense mixture of SwiGLU experts, as one wide SwiGLU.

Shapes: T tokens, d width, X experts, F hidden size of all experts together.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ctxunits.model.kernels.backend import uses_numba, uses_triton

EXPERT_SIZE_STEP = 16
NUMBA_WIDTHS = (16, 32, 48, 64)
"""Wider tokens belong to networks that gain from torch's threads."""


def dense_moe(tokens: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The sum of all experts' outputs, each weighted by the router's softmax.

    Args:
        tokens: [T, d].
        router: [X, d].
        gate_up: [2, F, d]: the gate rows, expert by expert, and then the up rows.
        down: [d, F].

    Returns:
        [T, d].
    """
    experts, hidden = router.shape[0], down.shape[1]
    if gate_up.shape != (2, hidden, tokens.shape[1]) or down.shape[0] != tokens.shape[1]:
        shapes = f"{tuple(gate_up.shape)} and {tuple(down.shape)}"
        raise ValueError(f"expected gate_up [2, F, d] and down [d, F], got {shapes}")
    if hidden % (experts * EXPERT_SIZE_STEP):
        raise ValueError(f"each expert's hidden size must be a multiple of {EXPERT_SIZE_STEP}")

    logits = F.linear(tokens, router)
    precise = torch.promote_types(logits.dtype, torch.float32)
    if uses_triton(tokens.device):
        from ctxunits.model.kernels.moe.fused import fused_experts

        # The router's product ran under autocast, if that is on, so its dtype is the one to use.
        tokens, gate_up, down = (part.to(logits.dtype) for part in (tokens, gate_up, down))
        return fused_experts(tokens, logits.log_softmax(1, precise), gate_up, down)

    if uses_numba(logits, gate_up, down) and tokens.shape[1] in NUMBA_WIDTHS:
        from ctxunits.model.kernels.moe.on_cpu import cpu_experts

        return cpu_experts(tokens, logits.softmax(1), gate_up, down)

    gates, ups = (F.linear(tokens, weight) for weight in gate_up.unbind())
    activations = (F.silu(gates) * ups).unflatten(1, (experts, hidden // experts))
    weights = logits.softmax(1, precise).to(activations.dtype)
    return F.linear((activations * weights[:, :, None]).flatten(1), down)
