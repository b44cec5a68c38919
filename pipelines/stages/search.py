"""For each of many moments, the nearest earlier row that agrees with it, or one just after."""

from dataclasses import dataclass
from enum import IntEnum

import numba
import numpy as np
import polars as pl

from ctxunits.pipelines.stages.days import NEAR_MISS
from ctxunits.pipelines.stages.grouping import (
    Ints,
    Mask,
    break_ties,
    group_ids,
    group_offsets,
    hashes,
    ints,
    order_by,
    run_starts,
)


class Tier(IntEnum):
    """How good a match is."""

    NONE = 0
    MISSED = 1
    EARLY = 2
    WITHIN = 3


@dataclass(frozen=True)
class Matches:
    tier: Ints
    row: Ints
    """-1 below `Tier.EARLY`."""
    several_users: Mask
    """Whether the rows of that tier belong to several users. Only a search by request tells."""
    decisive: Mask
    """Up to three rows for each seeker, which can stand for all these rows in a wider search."""


def search(
    rows: pl.DataFrame,
    seekers: pl.DataFrame,
    *,
    by_request: bool,
    window: int,
    early: int,
) -> Matches:
    """Matches each seeker with the latest row within `window` before it, or the next in `early`.

    Both frames have `item_id`, `request_id`, `user_id`, `user_hash`, `domain` and `time`. Rows are
    looked up by item and by either request id or `user_hash`. The other ids must agree as far as
    both sides have them. Ties go to the last by domain and request id.
    """
    both = [rows, seekers]

    def keys(column: str) -> Ints:
        return ints(np.concatenate([hashes(frame[column]) for frame in both]))

    request, user, domain = keys("request_id"), keys("user_id"), keys("domain")
    groups = group_ids(request if by_request else keys("user_hash"), keys("item_id"))
    time = ints(pl.concat([frame["time"] for frame in both]))
    of_rows = groups[: len(rows)]
    order = order_by(of_rows, time[: len(rows)])
    starts = run_starts(of_rows[order], time[order])
    order = break_ties(order, starts, rows, [pl.col("domain"), pl.col("request_id")])
    offsets = group_offsets(of_rows, groups.max(initial=-1) + 1)
    return Matches(
        *_search(order, offsets, groups, time, request, user, domain, by_request, window, early)
    )


def matched_rows(rows: pl.DataFrame, found: Matches) -> pl.DataFrame:
    """Returns the row that each seeker found, or nulls."""
    places = pl.Series(found.row)
    return rows.select(pl.all().gather(places.set(places < 0, None)))


@numba.njit(cache=True, nogil=True)
def any_between(times: Ints, offsets: Ints, groups: Ints, first: Ints, last: Ints) -> Mask:
    """Marks each seeker whose group has a time from `first` to `last`.

    `offsets` cuts `times` into groups, each in order.
    """
    found = np.zeros(len(groups), np.bool_)
    for seeker, group in enumerate(groups):
        own = times[offsets[group] : offsets[group + 1]]
        place = np.searchsorted(own, first[seeker])
        found[seeker] = place < len(own) and own[place] <= last[seeker]
    return found


@numba.njit(cache=True, nogil=True)
def _agree(row: int, seeker: int, request: Ints, user: Ints, domain: Ints) -> bool:
    for ids in (request, user, domain):
        if ids[row] != ids[seeker] and ids[row] != 0 and ids[seeker] != 0:
            return False
    by_request = request[row] != 0 and request[seeker] != 0
    return bool(by_request or (user[row] != 0 and user[seeker] != 0))


@numba.njit(cache=True, nogil=True)
def _search(
    order: Ints,
    offsets: Ints,
    groups: Ints,
    time: Ints,
    request: Ints,
    user: Ints,
    domain: Ints,
    by_request: bool,
    window: int,
    early: int,
) -> tuple[Ints, Ints, Mask, Mask]:
    """Finds each seeker's match. Seekers follow the rows in every array but `order`."""
    count = len(groups) - len(order)
    tiers = np.zeros(count, np.int64)
    found = np.full(count, -1, np.int64)
    several = np.zeros(count, np.bool_)
    decisive = np.zeros(len(order), np.bool_)
    sorted_time = time[order]
    for index in range(count):
        seeker = len(order) + index
        start, stop, now = offsets[groups[seeker]], offsets[groups[seeker] + 1], time[seeker]
        split = start + np.searchsorted(sorted_time[start:stop], now, "right")
        tier, best, missed = Tier.NONE.value, -1, -1
        for place in range(split - 1, start - 1, -1):
            row, age = order[place], now - sorted_time[place]
            if age > window + NEAR_MISS or (best >= 0 and (age > window or not by_request)):
                break
            if _agree(row, seeker, request, user, domain):
                if age > window:
                    tier, missed = Tier.MISSED.value, row
                    break
                if best < 0:
                    tier, best = Tier.WITHIN.value, row
                if user[row] != user[best]:
                    several[index] = decisive[row] = True
                    break
        for place in range(split, stop if best < 0 else split):
            row, lead = order[place], sorted_time[place] - now
            if lead > early + NEAR_MISS or (lead > early and tier > Tier.NONE.value):
                break
            if _agree(row, seeker, request, user, domain):
                if lead > early or request[row] == 0 or request[seeker] == 0:
                    tier, missed = max(tier, Tier.MISSED.value), row
                    continue
                if best >= 0 and user[row] != user[best] and not several[index]:
                    several[index] = decisive[row] = decisive[best] = True
                if best < 0 or time[row] == time[best]:
                    tier, best = Tier.EARLY.value, row
        tiers[index], found[index] = tier, best
        if tier > Tier.NONE.value:
            decisive[best if best >= 0 else missed] = True
    return tiers, found, several, decisive
