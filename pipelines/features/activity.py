"""The dynamic user token: what a user had seen and done, as known strictly before each unit.

A window holds the units that a history with that look-back and no cap would hold. Counts are laid
out by group (all domains, the unit's own, then each named one), then by window, then as the items
shown and each action's count. The seconds since the last unit close the row.
"""

from collections.abc import Sequence

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ctxunits.pipelines.shards.columns import NEVER, Stack
from ctxunits.pipelines.shards.derived import NO_LAST_UNIT
from ctxunits.pipelines.shards.hashing import hash_id, hash_ids
from ctxunits.pipelines.shards.runs import offsets_of
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.config.base import SECOND
from ctxunits.schemas.config.features import Activity
from ctxunits.schemas.features import MISSING_ID

Ints = NDArray[np.int64]

_ALL, _OWN, _NAMED = 0, 1, 2


def count_activity(
    timelines: Timelines, actions: Sequence[str], activity: Activity
) -> NDArray[np.float32]:
    """A row of whole numbers for each unit."""
    units, items = timelines.units, timelines.items
    users = hash_ids(units["user_id"])
    starts_user = users == MISSING_ID
    starts_user[1:] |= users[1:] != users[:-1]
    starts_user[:1] = True

    of_units, of_items = Stack([units]), Stack([items])
    lengths = of_units.numbers("rows", np.int64)
    events = of_units.numbers("event", np.bool_).repeat(lengths)
    shown = of_items.numbers("time", np.int64)
    shown[events | of_items.numbers("candidate", np.bool_)] = NEVER
    counts: NDArray[np.float32] = _count(
        np.append(np.flatnonzero(starts_user), len(units)),
        of_units.numbers("time", np.int64),
        of_units.numbers("known", np.int64),
        hash_ids(units["domain"]),
        offsets_of(lengths),
        (shown, *(of_items.numbers(f"action.{action}", np.int64, NEVER) for action in actions)),
        np.array(activity.windows, np.int64),
        np.array([hash_id(domain) for domain in activity.domains], np.int64),
    )
    return counts


@njit(cache=True, nogil=True)
def _count(
    user_offsets: Ints,
    times: Ints,
    known: Ints,
    domains: Ints,
    row_offsets: Ints,
    stamps: tuple[Ints, ...],
    windows: Ints,
    named: Ints,
) -> NDArray[np.float32]:
    """`stamps` has when each row was shown, and then when each action on it became known."""
    width = len(windows) * len(stamps)
    counts = np.zeros((len(times), (_NAMED + len(named)) * width + 1), np.float32)
    longest = windows.max()
    for user in range(len(user_offsets) - 1):
        first, stop = user_offsets[user], user_offsets[user + 1]
        # A timeline is in order of `known`, which for an event is later than its time.
        order = first + np.argsort(times[first:stop], kind="mergesort")
        moments = times[order]

        last = first - 1
        for unit in order:
            while last + 1 < stop and known[last + 1] < times[unit]:
                last += 1
            gap = times[unit] - known[last] if last >= first else NEVER
            counts[unit, -1] = gap // SECOND if gap <= longest else NO_LAST_UNIT
        if stop - first == 1:
            continue

        for domain in np.unique(domains[first:stop]):
            members = first + np.flatnonzero(domains[first:stop] == domain)
            tallies = _tally(moments, members, known, row_offsets, stamps, windows)
            for moment, unit in enumerate(order):
                for cell in range(width):
                    tally = tallies[moment, cell]
                    counts[unit, _ALL * width + cell] += tally
                    if domains[unit] == domain:
                        counts[unit, _OWN * width + cell] = tally
            for group in np.flatnonzero(named == domain):
                start = (_NAMED + group) * width
                counts[order, start : start + width] = tallies[:-1]
    return counts


@njit
def _tally(
    moments: Ints,
    units: Ints,
    known: Ints,
    row_offsets: Ints,
    stamps: tuple[Ints, ...],
    windows: Ints,
) -> NDArray[np.int32]:
    """What these units add to each window at each of the sorted moments.

    A stamp counts over a run of moments: from the first after it until its unit leaves the window.
    So only the two ends of each run are marked, and a running sum fills in the rest.
    """
    kinds = len(stamps)
    tallies = np.zeros((len(moments) + 1, len(windows) * kinds), np.int32)
    leaves = np.zeros(len(windows), np.int64)
    enters = 0
    for unit in units:
        enters = _first_after(moments, known[unit], enters)
        for window, span in enumerate(windows):
            leaves[window] = _first_after(moments, known[unit] + span, leaves[window])
        for kind in range(kinds):
            of_kind = stamps[kind]
            for row in range(row_offsets[unit], row_offsets[unit + 1]):
                if of_kind[row] == NEVER:
                    continue
                begins = _first_after(moments, of_kind[row], enters)
                for window in range(len(windows)):
                    if begins < leaves[window]:
                        tallies[begins, window * kinds + kind] += 1
                        tallies[leaves[window], window * kinds + kind] -= 1
    for moment in range(1, len(moments)):
        for cell in range(tallies.shape[1]):
            tallies[moment, cell] += tallies[moment - 1, cell]
    return tallies


@njit(inline="always")
def _first_after(moments: Ints, time: int, start: int) -> int:
    """The first place from `start` on whose moment is after `time`. It is usually near."""
    step = 1
    while start < len(moments) and moments[start] <= time:
        far = start + step
        if far < len(moments) and moments[far] <= time:
            start, step = far, 2 * step
        else:
            start, step = start + 1, 1
    return start
