"""The dynamic user token: what a user had seen and done, as known strictly before each unit.

A window holds the units that a history with that look-back and no cap would hold. Counts are laid
out by group (all domains, the unit's own, then each named one), then by window, then as the items
shown and each action's count. The seconds since the last unit close the row.
"""

from collections.abc import Sequence

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ctxunits.pipelines.shards.columns import NEVER
from ctxunits.pipelines.shards.derived import NO_LAST_UNIT
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.join import Joined
from ctxunits.pipelines.shards.outline import FOLDED_ACTION, FOLDED_ROWS
from ctxunits.pipelines.shards.runs import offsets_of
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.config.base import SECOND
from ctxunits.schemas.config.features import Activity
from ctxunits.schemas.features import MISSING_ID

Ints = NDArray[np.int64]

_ALL, _OWN, _NAMED = 0, 1, 2


def count_activity(
    timelines: Timelines | Joined,
    actions: Sequence[str],
    activity: Activity,
    wanted: NDArray[np.bool_] | None = None,
) -> NDArray[np.float32]:
    """A row of whole numbers for each unit, or for each that is `wanted`.

    Some of the timelines' parts may be outlines, whose folded rows count from their unit's `known`.
    That is exact for units of later days, which are all that may be wanted then.
    """
    joined = Joined.of(timelines)
    units, items = joined.units, joined.items
    users = units.hashes("user_id")
    starts_user = users == MISSING_ID
    starts_user[1:] |= users[1:] != users[:-1]
    starts_user[:1] = True

    lengths, events = units.numbers("rows", np.int64), units.numbers("event", np.bool_)
    shown = items.numbers("time", np.int64)
    shown[events.repeat(lengths) | items.numbers("candidate", np.bool_)] = NEVER
    folded = np.zeros((1 + len(actions), len(users) if FOLDED_ROWS in units else 0), np.int32)
    if folded.size:
        folded[0] = units.numbers(FOLDED_ROWS, np.int32) * ~events
        for tally, action in zip(folded[1:], actions, strict=True):
            tally[:] = units.numbers(FOLDED_ACTION + action, np.int32)
    counts: NDArray[np.float32] = _count(
        np.append(np.flatnonzero(starts_user), len(users)),
        np.arange(len(users)) if wanted is None else np.flatnonzero(wanted),
        units.numbers("time", np.int64),
        units.numbers("known", np.int64),
        units.hashes("domain"),
        offsets_of(lengths),
        (shown, *(items.numbers(f"action.{action}", np.int64, NEVER) for action in actions)),
        folded,
        np.array(activity.windows, np.int64),
        np.array([hash_id(domain) for domain in activity.domains], np.int64),
    )
    return counts


@njit(cache=True, nogil=True)
def _count(
    user_offsets: Ints,
    wanted: Ints,
    times: Ints,
    known: Ints,
    domains: Ints,
    row_offsets: Ints,
    stamps: tuple[Ints, ...],
    folded: NDArray[np.int32],
    windows: Ints,
    named: Ints,
) -> NDArray[np.float32]:
    """The counts of the wanted units.

    `stamps` has when each row was shown, and then when each action on it became known.
    """
    width = len(windows) * len(stamps)
    counts = np.zeros((len(wanted), (_NAMED + len(named)) * width + 1), np.float32)
    longest, end = windows.max(), 0
    for user in range(len(user_offsets) - 1):
        first, stop, begin = user_offsets[user], user_offsets[user + 1], end
        while end < len(wanted) and wanted[end] < stop:
            end += 1
        if begin == end:
            continue
        # A timeline is in order of `known`, which for an event is later than its time.
        rows = begin + np.argsort(times[wanted[begin:end]], kind="mergesort")
        moments = times[wanted[rows]]
        first += np.searchsorted(known[first:stop], moments[0] - longest)

        last = first - 1
        for moment, row in enumerate(rows):
            while last + 1 < stop and known[last + 1] < moments[moment]:
                last += 1
            gap = moments[moment] - known[last] if last >= first else NEVER
            counts[row, -1] = gap // SECOND if gap <= longest else NO_LAST_UNIT

        members, waiting = np.arange(first, last + 1), last + 1 - first
        while waiting:
            domain = domains[members[0]]
            own, waiting = _take_domain(members[:waiting], domains, domain)
            tallies = _tally(moments, own, known, row_offsets, stamps, folded, windows)
            for moment, row in enumerate(rows):
                for cell in range(width):
                    tally = tallies[moment, cell]
                    counts[row, _ALL * width + cell] += tally
                    if domains[wanted[row]] == domain:
                        counts[row, _OWN * width + cell] = tally
            for group in range(len(named)):
                if named[group] == domain:
                    start = (_NAMED + group) * width
                    counts[rows, start : start + width] = tallies[:-1]
    return counts


@njit(inline="always")
def _take_domain(members: Ints, domains: Ints, domain: int) -> tuple[Ints, int]:
    """The members of one domain, and how many others there are, which move to the front."""
    own, taken, left = np.empty_like(members), 0, 0
    for place in range(len(members)):
        unit = own[taken] = members[left] = members[place]
        taken += domains[unit] == domain
        left = place + 1 - taken
    return own[:taken], left


@njit
def _tally(
    moments: Ints,
    units: Ints,
    known: Ints,
    row_offsets: Ints,
    stamps: tuple[Ints, ...],
    folded: NDArray[np.int32],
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
            for kind in range(kinds if folded.size and enters < leaves[window] else 0):
                tallies[enters, window * kinds + kind] += folded[kind, unit]
                tallies[leaves[window], window * kinds + kind] -= folded[kind, unit]
        for kind in range(kinds if row_offsets[unit] < row_offsets[unit + 1] else 0):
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
