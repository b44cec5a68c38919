"""The specification of `logits_by_position`, which is also its PyTorch path."""

from torch import Tensor
from torch.nn import functional as F


def reference_logits(hidden: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    # The product is spelled out to stay in float32, since bf16 logits would tie in the AUC.
    return (F.silu(hidden[:, None] + positions) * weights).sum(2)
