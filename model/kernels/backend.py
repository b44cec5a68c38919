"""Whether the operators run as Triton kernels or as plain PyTorch, for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ctxunits.schemas.training import Kernels

_chosen: Kernels = "auto"


def choose(kernels: Kernels) -> None:
    global _chosen
    _chosen = kernels


@contextmanager
def chosen(kernels: Kernels) -> Iterator[None]:
    """Chooses the kernels for the length of the block."""
    before = _chosen
    choose(kernels)
    try:
        yield
    finally:
        choose(before)


def uses_triton(device: torch.device) -> bool:
    return _chosen == "triton" or (_chosen == "auto" and device.type == "cuda")
