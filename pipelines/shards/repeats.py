"""Finds the history units that a batch holds more than once, so that a network computes each once.

A user's examples have most units in common. But a unit shows more as time passes, so two of its
copies are the same only if nothing more of it became known between their examples' times.
"""

import numpy as np
from numba import njit

from ctxunits.pipelines.shards.runs import Array, copy_runs
from ctxunits.pipelines.shards.visibility import Selection


def find_originals(selection: Selection, numbers: Array, outcomes_known: list[Array]) -> Array:
    """Returns `Units.originals`, looking for each unit in the example before its own.

    `numbers` counts all stored units from 0. Each of `outcomes_known` is bool [I].
    """
    known = sum(outcomes_known, selection.feedback.astype(np.int32))
    rows = copy_runs(numbers, selection.units)
    originals: Array = _originals(rows, selection.example_offsets, selection.item_offsets, known)
    return originals


@njit(cache=True, nogil=True)
def _originals(rows: Array, example_offsets: Array, item_offsets: Array, known: Array) -> Array:
    # Whatever becomes known of a unit raises this sum, and nothing lowers it.
    progress = np.zeros(len(rows), np.int64)
    for unit in range(len(rows)):
        for item in range(item_offsets[unit], item_offsets[unit + 1]):
            progress[unit] += 1 + known[item]
    originals = np.arange(len(rows)).astype(np.int32)
    for example in range(1, len(example_offsets) - 1):
        earlier, end = example_offsets[example - 1], example_offsets[example] - 1
        for unit in range(example_offsets[example], example_offsets[example + 1] - 1):
            while earlier < end and rows[earlier] < rows[unit]:
                earlier += 1
            if earlier < end and (rows[earlier], progress[earlier]) == (rows[unit], progress[unit]):
                originals[unit] = originals[earlier]
    return originals
