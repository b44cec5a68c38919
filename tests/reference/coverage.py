"""Rule 13: the time that a log of actions covers. Times here are whole minutes of the zone."""

from collections import Counter
from datetime import date
from math import inf, log

from tests.reference.rows import midnight

MINUTE, DAY = 60_000, 1440
SILENT, ALIVE = 20, 4


class Minutes:
    def __init__(self, zone):
        self.phase = midnight(date(2026, 1, 1), zone) % (60 * MINUTE)

    def of(self, times):
        return Counter((time - self.phase) // MINUTE for time in times)

    def start(self, minute):
        return minute * MINUTE + self.phase


def reached(times, zone):
    """The newest row, unless it is one of a few that come after an unlikely silence."""
    clock = Minutes(zone)
    busy = sorted(clock.of(times))
    for last in range(max(0, len(busy) - 4), len(busy) - 1):
        missing = last / max(busy[last] - busy[0], DAY) * (busy[last + 1] - busy[last])
        if missing >= (5 if last >= 10 else SILENT):
            return clock.start(busy[last])
    return max(times, default=-inf)


def silences(action_times, shown_times, zone):
    """The gaps of a log that spans less than a week, so that all of it shows what is usual."""
    clock = Minutes(zone)
    busy, shown = clock.of(action_times), clock.of(shown_times)

    if not busy or not shown:
        return []
    open_hours = Counter(minute // 60 for minute in shown)
    dark = [hour for hour in range(min(open_hours), max(open_hours)) if hour not in open_hours]
    days = max(*busy, *shown) // DAY - min(*busy, *shown) // DAY + 1

    def evidence(minute):
        if minute in busy:
            return -ALIVE
        if minute not in shown:
            return sum(other % DAY // 60 == minute % DAY // 60 for other in busy) / (60 * days)
        alike = [other for other in shown if other % DAY // 60 == minute % DAY // 60]
        today = [other for other in alike if other // DAY == minute // DAY]
        usual = shown if alike == today else alike
        hours = {other // 60 for other in usual}
        at_once = sum(other in busy for other in usual) / (len(usual) + 1)
        at_all = sum(other // 60 in hours for other in busy) / (len(usual) + 1)
        now, then = (sum(shown[other] for other in some) / len(some) for some in (today, alike))
        return max(-log(1 - at_once), at_all) * min(1, now / then)

    # The best reading so far that ends with the log up, and with it down: its worth, its gaps.
    up, down = (0, ()), (-inf, ())
    for minute in sorted({*busy, *shown, *(60 * hour + n for hour in dark for n in range(60))}):
        up = max(up, down, key=lambda reading: reading[0])
        if down[0] <= up[0] - SILENT:
            down = up[0] - SILENT, (*up[1], (minute, minute))
        down = down[0] + evidence(minute), (*down[1][:-1], (down[1][-1][0], minute))
    return [
        (
            max((clock.start(other) for other in busy if other < first), default=-inf),
            min((clock.start(other + 1) for other in busy if other > last), default=inf),
        )
        for first, last in max(up, down, key=lambda reading: reading[0])[1]
    ]
