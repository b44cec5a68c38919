"""Random numbers for a forward pass that may run beside others, on a thread of its own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_this_thread = threading.local()


def uniform(count: int, device: torch.device) -> Tensor:
    """Returns numbers from 0 to 1, by this thread's generator if it has one, or else by torch's."""
    generator = getattr(_this_thread, "generator", None)
    if generator is None or device.type != "cpu":
        return torch.rand(count, device=device)
    return torch.rand(count, generator=generator)


@contextmanager
def drawing_from(seed: int) -> Iterator[None]:
    """Gives this thread a CPU generator, which draws what torch's would after the same seed."""
    _this_thread.generator = torch.Generator().manual_seed(seed)
    try:
        yield
    finally:
        _this_thread.generator = None
