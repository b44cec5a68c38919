"""A day's page and the index over days. Templates escape all text, so a log's stays text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

from jinja2 import Environment, PackageLoader, StrictUndefined

from ctxunits.pipelines.quality.baseline import JudgedDay
from ctxunits.pipelines.quality.checks import missing_share
from ctxunits.pipelines.quality.day import Counts, DayMetrics, added
from ctxunits.pipelines.quality.report.charts import Chart
from ctxunits.pipelines.stages.days import describe_days
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import SECOND
from ctxunits.schemas.tables import KEPT, MISPLACED, OTHER_USER, READ, Reason

_MOST_SERIES = 6
# A rate over fewer items than this is noise, and would set the chart's scale.
_FEWEST_SHOWN = 30


def day_page(
    day: JudgedDay,
    config: Config,
    history_lengths: Sequence[int],
    rejected: Sequence[Mapping[str, Any]],
) -> str:
    """Renders a day's report. `history_lengths` counts its examples by their history units."""
    metrics, action = day.metrics, config.action_names[0]
    used = {entry for rows in metrics.ledger.values() for entry in rows}
    charts = [
        _rates(metrics, "shown_at", "acted_at", f"Rate of {action} by position", first=1),
        _rates(metrics, "shown", "acted", f"Rate of {action} by hour", first=0),
        _by_domain(metrics, "requests", "Requests by hour", range(24)),
        _sources(metrics),
        _by_domain(metrics, "list_length", "Requests by items shown", ()),
        _histories(history_lengths),
        _delays(metrics),
    ]
    return _render(
        "day.html",
        config,
        metrics=metrics,
        verdict=day.verdict,
        entries=[entry for entry in (READ, KEPT, *Reason, MISPLACED, OTHER_USER) if entry in used],
        charts=[chart for chart in charts if chart],
        missing={name: missing_share(metrics, name) for name in config.features.declared},
        rejected=rejected,
    )


def index_page(days: Sequence[JudgedDay], config: Config) -> str:
    """Renders the page that lists all `days`, which are in order."""
    labels = [f"{day.metrics.day:%m-%d}" for day in days]
    names = _largest_domains(day.metrics for day in days)

    def series(value: Callable[[DayMetrics, list[str]], float | None]) -> dict[str, list[Any]]:
        return {name: [value(day.metrics, group) for day in days] for name, group in names.items()}

    def total(metrics: DayMetrics, domains: list[str], metric: str = "requests") -> float:
        return sum(metrics.total(metric, domain) for domain in domains)

    def rate(metrics: DayMetrics, domains: list[str]) -> float | None:
        return _rate(total(metrics, domains, "acted"), total(metrics, domains, "shown"))

    charts = [
        Chart("Requests by day", labels, series(total)),
        Chart(f"Rate of {config.action_names[0]} by day", labels, series(rate), "lines", True),
    ]
    return _render("index.html", config, days=days, charts=[chart for chart in charts if chart])


def _render(template: str, config: Config, **values: Any) -> str:
    def moment(time: int | None) -> str:
        if time is None:
            return ""
        try:
            local = datetime.fromtimestamp(time // SECOND, UTC).astimezone(
                ZoneInfo(config.timezone)
            )
        except (OverflowError, ValueError):
            return str(time)  # a rejected row's time may lie beyond any calendar
        return f"{local:%Y-%m-%d %H:%M:%S}"

    page = _templates().get_template(template)
    return page.render(config=config, action=config.action_names[0], moment=moment, **values)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["whole"] = "{:,.0f}".format
    templates.filters["of"] = lambda part, whole: f"{part / whole:.1%}" if whole else "–"
    templates.filters["spans"] = _hour_spans
    templates.globals["describe_days"] = describe_days
    return templates


def _rate(acted: float, shown: float) -> float | None:
    return acted / shown if shown >= _FEWEST_SHOWN else None


def _largest_domains(days: Iterable[DayMetrics]) -> dict[str, list[str]]:
    """Returns each series' name and domains: the largest stand alone, and the rest share one."""
    sizes = added(
        {name: day.total("requests", name) for name in day.subjects("requests")} for day in days
    )
    ranked = sorted(sizes, key=lambda name: -sizes[name])
    if len(ranked) <= _MOST_SERIES:
        return {name: [name] for name in sorted(ranked)}
    alone, rest = ranked[: _MOST_SERIES - 1], ranked[_MOST_SERIES - 1 :]
    return {name: [name] for name in sorted(alone)} | {f"{len(rest)} other domains": rest}


def _domain_counts(metrics: DayMetrics, metric: str) -> dict[str, Counts]:
    return {
        name: added(metrics.counts(metric, domain) for domain in domains)
        for name, domains in _largest_domains([metrics]).items()
    }


def _keys(series: Mapping[str, Counts], at_least: Iterable[int] = ()) -> list[str]:
    """Returns every whole number from the least key to the greatest."""
    used = [*at_least, *(int(key) for counts in series.values() for key in counts)]
    return [str(key) for key in range(min(used, default=0), max(used, default=-1) + 1)]


def _by_domain(metrics: DayMetrics, metric: str, title: str, at_least: Iterable[int]) -> Chart:
    series = _domain_counts(metrics, metric)
    keys = _keys(series, at_least)
    return Chart(
        title, keys, {name: list(map(counts.get, keys)) for name, counts in series.items()}
    )


def _sources(metrics: DayMetrics) -> Chart:
    """Shares and not counts, so that a small source's gap shows beside a large one."""
    largest = sorted(metrics.subjects("logged"), key=lambda name: -metrics.total("logged", name))
    series = {name: metrics.counts("logged", name) for name in sorted(largest[:_MOST_SERIES])}
    keys = _keys(series, range(24))
    return Chart("Each source's rows by hour", keys, _shares(series, keys), "lines", percent=True)


def _shares(series: Mapping[str, Counts], keys: list[str]) -> dict[str, list[float]]:
    return {
        name: [counts.get(key, 0) / (sum(counts.values()) or 1) for key in keys]
        for name, counts in series.items()
    }


def _hour_spans(hours: Iterable[str]) -> str:
    """Hours that follow each other are joined: 9, 10 and 21 are "09:00–11:00, 21:00–22:00"."""
    numbers = set(map(int, hours))
    starts = sorted(hour for hour in numbers if hour - 1 not in numbers)
    stops = sorted(hour + 1 for hour in numbers if hour + 1 not in numbers)
    return ", ".join(f"{a:02}:00–{b:02}:00" for a, b in zip(starts, stops, strict=True))


def _rates(metrics: DayMetrics, whole: str, part: str, title: str, first: int) -> Chart:
    shown, acted = _domain_counts(metrics, whole), _domain_counts(metrics, part)
    keys = [key for key in _keys(shown) if int(key) >= first]
    rates = {
        name: [_rate(acted[name].get(key, 0), counts.get(key, 0)) for key in keys]
        for name, counts in shown.items()
    }
    return Chart(title, keys, rates, "lines", percent=True)


def _histories(lengths: Sequence[int]) -> Chart:
    """Lengths are grouped by powers of two: 0, 1, 2–3, 4–7 and so on."""
    starts = [0, *(2**power for power in range(max(len(lengths) - 1, 0).bit_length()))]
    spans = [(start, min(max(2 * start, 1), len(lengths))) for start in starts if len(lengths)]
    labels = [str(start) if stop == start + 1 else f"{start}–{stop - 1}" for start, stop in spans]
    examples = [float(sum(lengths[start:stop])) for start, stop in spans]
    return Chart("Examples by units of history", labels, {"examples": examples})


def _delays(metrics: DayMetrics) -> Chart:
    series = {action: metrics.counts("delay", action) for action in metrics.subjects("delay")}
    keys = _keys(series)
    labels = [f"<{_span(2 ** int(key))}" for key in keys]
    return Chart(
        "Actions by delay until known", labels, _shares(series, keys), "lines", percent=True
    )


def _span(seconds: int) -> str:
    length, unit = next(
        pair for pair in ((86_400, "d"), (3600, "h"), (60, "m"), (1, "s")) if seconds >= pair[0]
    )
    return f"{float(f'{seconds / length:.2g}'):g}{unit}"
