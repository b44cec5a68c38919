"""Arithmetic on packed rows, where `offsets` [S + 1] bounds S segments."""

import torch
from torch import Tensor
from torch.nn import functional as F


def read_sizes(*counts: Tensor, least: int = 1) -> list[int]:
    """Reads sizes off the device, which the host waits for, and tells the compiler their bounds."""
    sizes: list[int] = torch.stack([count.long() for count in counts]).tolist()
    for size in sizes:
        torch._check(size >= least)
        torch._check(size < 2**31)
    return sizes


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def lengths_of(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def segment_ids(offsets: Tensor, rows: int) -> Tensor:
    """The segment of each row: `[0, 2, 2, 5]` gives `[0, 0, 2, 2, 2]`."""
    positions = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, positions, right=True) - 1


def ranges(starts: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """Runs that begin at `starts` and are as long as the segments, end to end.

    Starts `[10, 20]` and offsets `[0, 2, 5]` give `[10, 11, 20, 21, 22]`.
    """
    shifts = starts - offsets[:-1]
    return torch.arange(rows, device=offsets.device) + shifts[segment_ids(offsets, rows)]


def segment_sum(values: Tensor, ids: Tensor, segments: int) -> Tensor:
    """Sums each segment's rows, in at least float32, since a long segment would saturate bf16."""
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return values.new_zeros(segments, *values.shape[1:]).index_add(0, ids, values)


def segment_softmax(logits: Tensor, ids: Tensor, segments: int) -> Tensor:
    floor = logits.new_full((segments,), torch.finfo(logits.dtype).min)
    peaks = floor.scatter_reduce(0, ids, logits.detach(), "amax")
    weights = (logits - peaks[ids]).exp()
    return weights / segment_sum(weights, ids, segments).index_select(0, ids)


def running_counts(marks: Tensor) -> Tensor:
    """How many rows before each, and before the end, have each mark: [·, N, K] to [·, N + 1, K]."""
    # Along any axis but the last, CUDA has one thread walk all the rows of a column.
    return F.pad(marks.mT.cumsum(-1, dtype=torch.int32), (1, 0)).mT.contiguous()


def equal_range(ordered: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where each key's run begins and ends among the sorted keys."""
    return torch.searchsorted(ordered, keys), torch.searchsorted(ordered, keys, right=True)
