"""A batch in one buffer, so that it is pinned once and reaches a device in one copy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctxunits.pipelines.shards.runs import Array
from ctxunits.schemas.batch import Batch

# Triton compiles a kernel anew for pointers that are not aligned to 16 bytes.
_ALIGNMENT = 64


class _Slot(NamedTuple):
    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size


class BufferedBatch:
    def __init__(self, batch: Batch[Array], *, pin: bool) -> None:
        placed: list[tuple[_Slot, Array]] = []

        def place(array: Array) -> _Slot:
            start = -(-placed[-1][0].stop // _ALIGNMENT) * _ALIGNMENT if placed else 0
            tensor = torch.from_numpy(array)
            placed.append((_Slot(start, start + array.nbytes, tensor.dtype, tensor.shape), array))
            return placed[-1][0]

        self._slots = batch.map(place)
        self._buffer = torch.empty(placed[-1][0].stop, dtype=torch.uint8, pin_memory=pin)
        memory = self._buffer.numpy()
        for slot, array in placed:
            memory[slot.start : slot.stop] = array.ravel().view(np.uint8)

    def to(self, device: torch.device | None) -> Batch[Tensor]:
        """Views of the buffer, after one copy to that device that the host does not wait for."""
        buffer = self._buffer.to(device, non_blocking=True)
        return self._slots.map(
            lambda slot: buffer[slot.start : slot.stop].view(slot.dtype).view(slot.shape)
        )
