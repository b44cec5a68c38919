"""`tally` as a Numba kernel, which looks the many rows up in a hash table of the few asked for."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from ctxunits.model.kernels.lanes import as_arrays
from ctxunits.pipelines.shards.runs import Array

_EMPTY = -1


def cpu_tally(keys: Tensor, marks: Tensor, asked: Tensor) -> Tensor:
    counts = torch.zeros(*asked.shape, marks.shape[1], dtype=torch.int32)
    # Most look-ups miss, and in a sparse table they end at the first slot.
    _tally(*as_arrays(keys, marks, asked, counts), (8 * asked.shape[1] + 1).bit_length())
    return counts


@njit(cache=True, nogil=True)
def _tally(keys: Array, marks: Array, asked: Array, counts: Array, bits: int) -> None:
    slots = np.empty(2**bits, np.int32)
    for feature in range(len(keys)):
        wanted, own = asked[feature], counts[feature]
        slots[:] = _EMPTY
        for place, key in enumerate(wanted):
            slots[_slot_of(key, slots, wanted, bits)] = place
        for row, key in enumerate(keys[feature]):
            place = slots[_slot_of(key, slots, wanted, bits)]
            for kind in range(0 if place == _EMPTY else marks.shape[1]):
                own[place, kind] += marks[row, kind]
        # A key that is asked for twice was counted at its last place.
        for place, key in enumerate(wanted):
            last = slots[_slot_of(key, slots, wanted, bits)]
            for kind in range(marks.shape[1]):
                own[place, kind] = own[last, kind]


@njit(forceinline=True)
def _slot_of(key: int, slots: Array, wanted: Array, bits: int) -> int:
    # The product spreads keys that differ only in their low bits.
    slot = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)
    while slots[slot] != _EMPTY and wanted[slots[slot]] != key:
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return slot  # type: ignore[return-value]
