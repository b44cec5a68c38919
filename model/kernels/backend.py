"""Whether the operators run as kernels or as plain PyTorch, for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ctxunits.schemas.training import Kernels

_NUMBA_DTYPES = torch.float32, torch.int64, torch.bool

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


def uses_numba(*inputs: torch.Tensor) -> bool:
    """Whether an operator on these inputs may run as Numba kernels, which no graph can hold."""
    return (
        _chosen == "auto"
        and not torch.compiler.is_compiling()
        and all(part.is_cpu and part.dtype in _NUMBA_DTYPES for part in inputs)
    )
