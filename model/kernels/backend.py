"""Whether the operators run as Triton kernels or as plain PyTorch, for the whole process."""

import torch

from ctxunits.schemas.training import Kernels

_chosen: Kernels = "auto"


def choose(kernels: Kernels) -> None:
    global _chosen
    _chosen = kernels


def uses_triton(device: torch.device) -> bool:
    return _chosen == "triton" or (_chosen == "auto" and device.type == "cuda")
