"""Which units are in a target's history. What shows within them is for `visibility` to say."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba import njit

from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.join import Joined
from ctxunits.pipelines.shards.runs import (
    AHEAD,
    Array,
    first_at_least,
    offsets_of,
    prefetch,
    rows_of,
)
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.schemas.features import MISSING_ID

NO_DAY = np.iinfo(np.int32).min


class Histories(NamedTuple):
    """Target t sees the units from `starts[r]` up to `stops[r]`, for r in its range of `offsets`.

    Only domain caps leave gaps, so there is mostly one range a target.
    """

    offsets: Array
    starts: Array
    stops: Array


class UnitArrays:
    """The columns of some timelines' units that decide their histories."""

    def __init__(self, timelines: Timelines | Joined, rules: ExampleRules) -> None:
        joined = Joined.of(timelines)
        self.rules = rules
        self.columns = joined.units
        self.users = self.columns.hashes("user_id")
        self.domains = self.columns.hashes("domain")
        self.times = self.columns.numbers("time", np.int64)
        self.known = self.columns.numbers("known", np.int64)
        self.days = self.columns.numbers("day", np.int32, NO_DAY)
        self.rows = self.columns.numbers("rows", np.int64)
        self.targets = np.flatnonzero(self.days != NO_DAY)

        opens = self.users == MISSING_ID
        opens[1:] |= self.users[1:] != self.users[:-1]
        opens[joined.breaks[joined.breaks < len(opens)]] = True
        self.firsts: Array = np.maximum.accumulate(np.where(opens, np.arange(len(opens)), 0))
        """The first unit of each unit's timeline."""

    def in_order(self) -> bool:
        """Whether each timeline ascends by `known`, and no unit is known before its time."""
        follows = self.firsts[1:] == self.firsts[:-1]
        falls = follows & (self.known[1:] < self.known[:-1])
        return not falls.any() and bool(np.all(self.known >= self.times))

    def histories(self, targets: Array) -> Histories:
        rules = self.rules
        span = len(self.times) if rules.domain_caps else rules.max_units
        starts, stops = _reach(
            targets, self.firsts, self.times, self.known, span, rules.lookback_ms
        )
        return self._within_caps(starts, stops)

    def tails(self, time: int, window: int) -> Array:
        """The units that can matter to a target from `time` on, or to a count over `window`.

        A unit that has left its user's history never comes back, so of the earlier units those
        are the history at that very time, and any that became known within the window.
        """
        kept = np.where(self.users == MISSING_ID, self.days != NO_DAY, self.known >= time - window)
        firsts = np.flatnonzero(self.firsts == np.arange(len(kept)))
        firsts = firsts[self.users[firsts] != MISSING_ID]
        starts, stops = (
            firsts + np.bincount(self.firsts[self.known < limit], minlength=len(kept))[firsts]
            for limit in (time - self.rules.lookback_ms, time)
        )
        if not self.rules.domain_caps:
            starts = np.maximum(starts, stops - self.rules.max_units)
        _, starts, stops = self._within_caps(starts, stops)
        kept[rows_of(starts, stops - starts)] = True
        return np.flatnonzero(kept)

    def _within_caps(self, starts: Array, stops: Array) -> Histories:
        if not self.rules.domain_caps:
            return Histories(np.arange(len(starts) + 1), starts, stops)
        return Histories(*_capped(starts, stops, *self._cap_groups, self.rules.max_units))

    @cached_property
    def _cap_groups(self) -> tuple[Array, Array, Array]:
        """The units of each capped domain and then the rest, their offsets, and their caps."""
        caps = self.rules.domain_caps
        groups = np.full(len(self.domains), len(caps), np.int16)
        for group, domain in enumerate(caps):
            groups[self.domains == hash_id(domain)] = group
        offsets = offsets_of(np.bincount(groups, minlength=len(caps) + 1))
        limits = np.array([*caps.values(), self.rules.max_units])
        return np.argsort(groups, kind="stable"), offsets, limits


@njit(cache=True, nogil=True)
def _reach(
    targets: Array, firsts: Array, times: Array, known: Array, span: int, lookback: int
) -> tuple[Array, Array]:
    """The last `span` units known before each target's time, as far as the look-back goes."""
    starts, stops = np.empty_like(targets), np.empty_like(targets)
    for row in range(len(targets)):
        coming = targets[min(row + AHEAD, len(targets) - 1)]
        prefetch(firsts, coming)
        prefetch(known, coming - 1)
        prefetch(known, coming - span)
        stop = targets[row]
        start, time = firsts[stop], times[stop]
        if start < stop and known[stop - 1] >= time:
            stop = first_at_least(known, start, stop, time)
        start = max(start, stop - span)
        if start < stop and known[start] < time - lookback:
            start = first_at_least(known, start, stop, time - lookback)
        starts[row], stops[row] = start, stop
    return starts, stops


@njit(cache=True, nogil=True)
def _capped(
    starts: Array, stops: Array, members: Array, groups: Array, caps: Array, max_units: int
) -> tuple[Array, Array, Array]:
    """Merges the groups' units from the newest back, so that units past a cap cost nothing."""
    room = np.minimum(stops - starts, max_units).sum()
    run_starts, run_stops = np.empty(room, np.int64), np.empty(room, np.int64)
    offsets = np.empty(len(starts) + 1, np.int64)
    heads, ends = np.empty_like(caps), np.empty_like(caps)
    at = offsets[-1] = room
    for row in range(len(starts) - 1, -1, -1):
        for group in range(len(caps)):
            heads[group] = first_at_least(members, groups[group], groups[group + 1], stops[row])
            ends[group] = max(groups[group], heads[group] - caps[group])
        for _ in range(max_units):
            unit, chosen = starts[row] - 1, -1
            for group in range(len(caps)):
                if heads[group] > ends[group] and members[heads[group] - 1] > unit:
                    unit, chosen = members[heads[group] - 1], group
            if chosen < 0:
                break
            heads[chosen] -= 1
            if at == offsets[row + 1] or run_starts[at] != unit + 1:
                at -= 1
                run_stops[at] = unit + 1
            run_starts[at] = unit
        offsets[row] = at
    return offsets - at, run_starts[at:], run_stops[at:]
