"""The charts of one day, each with what is usual on the days that it was compared with."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Literal

from ctxunits.pipelines.quality.day import Counts, DayMetrics, added
from ctxunits.pipelines.quality.metrics import octave_start
from ctxunits.pipelines.quality.report.charts import COLOURS, TOTAL, Chart, abbreviated
from ctxunits.pipelines.quality.results import median_of

Curves = dict[str, Counts]
"""By series and key. Each key is a whole number."""

# A rate over fewer items than this is noise, and would set the chart's scale.
FEWEST_SHOWN = 30


class Profile:
    """A day's curves. They are worked out once, though the pages of many days draw on them."""

    def __init__(self, metrics: DayMetrics) -> None:
        self.metrics, self._domains = metrics, largest_domains([metrics])
        self.rate_by_position = self._rates("shown_at", "acted_at")
        for rates in self.rate_by_position.values():
            rates.pop("0", None)  # The position is unknown.
        self.rate_by_hour = self._rates("shown", "acted")
        self.requests = self._stacked("requests")
        self.list_lengths = self._stacked("list_length")
        # Shares and not counts, so that a small source's gap shows beside a large one.
        self.sources, self.delays = self._shares("logged"), self._shares("delay")

    def _by_domain(self, metric: str) -> Curves:
        return {
            name: added(self.metrics.counts(metric, domain) for domain in domains)
            for name, domains in self._domains.items()
        }

    def _stacked(self, metric: str) -> Curves:
        return self._by_domain(metric) | {TOTAL: self.metrics.counts(metric)}

    def _rates(self, whole: str, part: str) -> Curves:
        acted = self._by_domain(part)
        return {
            name: {k: acted[name].get(k, 0) / n for k, n in shown.items() if n >= FEWEST_SHOWN}
            for name, shown in self._by_domain(whole).items()
        }

    def _shares(self, metric: str) -> Curves:
        day = self.metrics
        largest = sorted(day.subjects(metric), key=lambda name: -day.total(metric, name))
        return {name: _as_shares(day.counts(metric, name)) for name in sorted(largest[:COLOURS])}


def day_charts(
    today: Profile, earlier: Sequence[Profile], action: str, history_lengths: Sequence[int]
) -> Iterator[Chart]:
    def chart(
        title: str,
        curves: Callable[[Profile], Curves],
        of: Literal["rates", "shares", "counts"],
        at_least: Iterable[int] = (),
        label: Callable[[str], str] = str,
    ) -> Chart:
        own, absent = curves(today), None if of == "rates" else 0
        drawn = [TOTAL] if of == "counts" else own
        before = {name: [c[name] for c in map(curves, earlier) if name in c] for name in drawn}
        keys = _keys([*own.values(), *(one for days in before.values() for one in days)], at_least)
        series = {n: [c.get(key, absent) for key in keys] for n, c in own.items() if n != TOTAL}
        usual = {
            name: [median_of([day.get(key, absent) for day in days]) for key in keys]
            for name, days in before.items()
            if days
        }
        labels, is_stacked = list(map(label, keys)), of == "counts"
        return Chart(
            title, labels, series, "stacks" if is_stacked else "lines", not is_stacked, usual
        )

    yield chart(f"Rate of {action} by position", attrgetter("rate_by_position"), "rates")
    yield chart(f"Rate of {action} by hour", attrgetter("rate_by_hour"), "rates", range(24))
    yield chart("Requests by hour", attrgetter("requests"), "counts", range(24))
    yield chart("Each source's rows by hour", attrgetter("sources"), "shares", range(24))
    yield chart("Requests by items shown", attrgetter("list_lengths"), "counts")
    yield _histories(history_lengths)
    yield chart("Actions by delay until known", attrgetter("delays"), "shares", label=_delay)


def drift_chart(feature: str, kind: str, today: DayMetrics, earlier: Iterable[DayMetrics]) -> Chart:
    """Returns a feature's values beside those of the earlier days, in the bins that judge drift."""
    is_hashed = kind in ("categorical", "text")
    start_of = int if is_hashed else lambda key: octave_start(int(key))
    sides = {
        "this day": today.counts("present", feature),
        "earlier days": added(day.counts("present", feature) for day in earlier),
    }
    starts = {key: start_of(key) for counts in sides.values() for key in counts}
    bins = sorted(set(starts.values()))
    series = {}
    for name, counts in sides.items():
        shares = dict.fromkeys(bins, 0.0)
        for key, share in _as_shares(counts).items():
            shares[starts[key]] += share
        series[name] = list(shares.values())
    by = "hash" if is_hashed else "value" if kind == "numeric" else "length"
    return Chart(
        f"{feature}, binned by {by}", list(map(abbreviated, bins)), series, "groups", percent=True
    )


def largest_domains(days: Iterable[DayMetrics]) -> dict[str, list[str]]:
    """Returns each series' name and domains: the largest stand alone, and the rest share one."""
    sizes = added(
        {name: day.total("requests", name) for name in day.subjects("requests")} for day in days
    )
    ranked = sorted(sizes, key=lambda name: -sizes[name])
    if len(ranked) <= COLOURS:
        return {name: [name] for name in sorted(ranked)}
    alone, rest = ranked[: COLOURS - 1], ranked[COLOURS - 1 :]
    return {name: [name] for name in sorted(alone)} | {f"{len(rest)} other domains": rest}


def _as_shares(counts: Counts) -> Counts:
    total = sum(counts.values()) or 1
    return {key: count / total for key, count in counts.items()}


def _keys(curves: Iterable[Mapping[str, float]], at_least: Iterable[int]) -> list[str]:
    """Returns every whole number from the least key to the greatest."""
    used = [*at_least, *map(int, set[str]().union(*curves))]
    return [str(key) for key in range(min(used, default=0), max(used, default=-1) + 1)]


def _histories(lengths: Sequence[int]) -> Chart:
    """Lengths are grouped by powers of two: 0, 1, 2–3, 4–7 and so on."""
    starts = [0, *(2**power for power in range(max(len(lengths) - 1, 0).bit_length()))]
    spans = [(start, min(max(2 * start, 1), len(lengths))) for start in starts if len(lengths)]
    labels = [str(start) if stop == start + 1 else f"{start}–{stop - 1}" for start, stop in spans]
    examples = [float(sum(lengths[start:stop])) for start, stop in spans]
    return Chart("Examples by units of history", labels, {"examples": examples}, "stacks")


def _delay(power: str) -> str:
    seconds = 2 ** int(power)
    length, unit = next(
        pair for pair in ((86_400, "d"), (3600, "h"), (60, "m"), (1, "s")) if seconds >= pair[0]
    )
    return f"<{float(f'{seconds / length:.2g}'):g}{unit}"
