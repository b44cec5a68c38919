"""A run's randomness is a function of its seed and its place, so it has no state to lose."""

import torch
import xxhash


def derive_seed(*parts: int | str) -> int:
    return xxhash.xxh64_intdigest(repr(parts).encode()) >> 1


def seed_device(device: torch.device, *parts: int | str) -> None:
    """Like `torch.manual_seed`, which is too slow to call for each batch."""
    seed = derive_seed(*parts)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
