"""A run's randomness is a function of its seed and its place, so it has no state to lose."""

from contextlib import AbstractContextManager

import torch
import xxhash


def derive_seed(*parts: int | str) -> int:
    return xxhash.xxh64_intdigest(repr(parts).encode()) >> 1


def seed_device(device: torch.device, *parts: int | str) -> None:
    """Seeds the CPU and this device. `torch.manual_seed` is too slow to call for each batch."""
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def own_random_state(device: torch.device) -> AbstractContextManager[None]:
    """A block after which the generators that `seed_device` seeds are as they were before it."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")
