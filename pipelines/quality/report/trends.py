"""The charts of the index: requests, each action and each source, from day to day."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import cache, partial

from ctxunits.pipelines.quality.baseline import JudgedDay, compared_days
from ctxunits.pipelines.quality.day import DayMetrics
from ctxunits.pipelines.quality.report.charts import TOTAL, Chart, Values
from ctxunits.pipelines.quality.report.profiles import FEWEST_SHOWN, largest_domains
from ctxunits.pipelines.quality.results import median_of
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import KEPT

Measure = Callable[[DayMetrics], float | None]

_MOST_DAYS = 90
"""More would be too thin to see, and would make each night's build slower than the last."""


class Trends:
    """The charts of the newest days, which are in order. Stopped days are shaded."""

    def __init__(self, judged: Mapping[date, JudgedDay], config: Config) -> None:
        self._judged, self._config = judged, config
        self._days = list(judged)[-_MOST_DAYS:]
        self._earlier = [compared_days(day, judged, config.quality) for day in self._days]
        outcomes = (judged[day].verdict.outcome for day in self._days)
        self._stopped = [place for place, outcome in enumerate(outcomes) if outcome == "stopped"]

    def of_domains(self) -> list[Chart]:
        groups = largest_domains(self._judged[day].metrics for day in self._days)
        requests = {name: partial(_total, "requests", group) for name, group in groups.items()}
        rates = {name: partial(_main_rate, group) for name, group in groups.items()}
        return [
            self._stacks("Requests", requests, lambda day: day.total("requests")),
            self._lines(f"Rate of {self._config.action_names[0]} by domain", rates, percent=True),
        ]

    def of_actions(self) -> list[Chart]:
        """Each rate has a chart of its own, since one may be a hundred times another."""
        names = self._config.actions
        rates = [
            self._lines(
                f"Rate of {name}, where not masked", {name: partial(_rate, name)}, percent=True
            )
            for name in names
        ]
        masked = {name: self._values(partial(_masked_share, name)) for name in names}
        return [
            *rates,
            Chart("Masked labels", self._labels, masked, "lines", True, {}, self._stopped),
        ]

    def of_sources(self) -> list[Chart]:
        return [
            self._lines(f"Age of {name} in days", {name: partial(_age, name)})
            if source.is_table
            else self._stacks(
                f"Rows of {name}",
                {"kept": partial(_kept, name), "set aside": partial(_set_aside, name)},
                partial(DayMetrics.rows_read, source=name),
            )
            for name, source in self._config.sources.items()
        ]

    @property
    def _labels(self) -> Sequence[str]:
        return [str(day)[5:] for day in self._days]

    def _values(self, measure: Measure) -> Values:
        return [measure(self._judged[day].metrics) for day in self._days]

    def _usual(self, measure: Measure) -> Values:
        on_day = cache(lambda day: measure(self._judged[day].metrics))
        return [median_of(map(on_day, days)) for days in self._earlier]

    def _stacks(self, title: str, parts: Mapping[str, Measure], total: Measure) -> Chart:
        series = {name: self._values(measure) for name, measure in parts.items()}
        usual = {TOTAL: self._usual(total)}
        return Chart(title, self._labels, series, "stacks", False, usual, self._stopped)

    def _lines(self, title: str, lines: Mapping[str, Measure], percent: bool = False) -> Chart:
        series = {name: self._values(measure) for name, measure in lines.items()}
        usual = {name: self._usual(measure) for name, measure in lines.items()}
        return Chart(title, self._labels, series, "lines", percent, usual, self._stopped)


def _total(metric: str, domains: Sequence[str], day: DayMetrics) -> float:
    return sum(day.total(metric, domain) for domain in domains)


def _main_rate(domains: Sequence[str], day: DayMetrics) -> float | None:
    shown = _total("shown", domains, day)
    return _total("acted", domains, day) / shown if shown >= FEWEST_SHOWN else None


def _rate(action: str, day: DayMetrics) -> float | None:
    return day.unmasked_rate(action) if day.unmasked(action) >= FEWEST_SHOWN else None


def _masked_share(action: str, day: DayMetrics) -> float | None:
    shown = day.total("shown")
    return day.total("masked", action) / shown if shown else None


def _kept(source: str, day: DayMetrics) -> float:
    return day.rows(source, KEPT)


def _set_aside(source: str, day: DayMetrics) -> float:
    return day.rows_read(source) - day.rows(source, KEPT)


def _age(table: str, day: DayMetrics) -> float | None:
    return round(day.total("table_age", table), 1) if table in day.subjects("table_age") else None
