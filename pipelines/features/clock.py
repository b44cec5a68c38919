"""Times in the pipeline's zone: the hour, the weekday, and the periods of item statistics."""

from datetime import timedelta
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit
from numpy.typing import NDArray

from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.stages.days import day_of, day_start, days_between
from ctxunits.pipelines.stages.grouping import ints
from ctxunits.schemas.config.base import DAY, HOUR

_THURSDAY = 4  # of 1 January 1970


def hour_and_weekday(
    times: NDArray[np.int64], timezone: str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The hashes of the hour, "0" to "23", and of the weekday, "1" for Monday to "7"."""
    local, numbers = times, _number_hashes()
    if timezone != "UTC":
        instants = pa.array(times, pa.timestamp("ms", timezone))
        local = pc.local_timestamp(instants).view(pa.int64()).to_numpy()
    return numbers[local // HOUR % 24], numbers[(local // DAY + _THURSDAY - 1) % 7 + 1]


@cache
def _number_hashes() -> NDArray[np.int64]:
    return hash_ids(pa.array(map(str, range(24)), pa.string()))


def period_starts(times: NDArray[np.int64], period: int, timezone: str) -> NDArray[np.int64]:
    """When the period of each time began. A period of a day is the whole day, of 25 hours too."""
    if len(times) == 0:
        return times
    first, last = (day_of(int(edge), timezone) for edge in (times.min(), times.max()))
    days = days_between(first, last + timedelta(2))
    midnights = [day_start(day, timezone) for day in days]
    step = period if period < DAY else 2 * DAY
    starts: NDArray[np.int64] = _floor(ints(times), ints(np.array(midnights)), step)
    return starts


@njit(cache=True, nogil=True)
def _floor(times: NDArray[np.int64], midnights: NDArray[np.int64], step: int) -> NDArray[np.int64]:
    starts = np.empty(len(times), np.int64)
    start = stop = 0
    for row, instant in enumerate(times):
        if not start <= instant < stop:  # neighbouring rows mostly share their period
            day = np.searchsorted(midnights, instant, side="right") - 1
            start = instant - (instant - midnights[day]) % step
            stop = min(start + step, midnights[day + 1])
        starts[row] = start
    return starts
