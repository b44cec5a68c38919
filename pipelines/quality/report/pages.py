"""A day's page and the index over days. Templates escape all text, so a log's stays text."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

from jinja2 import Environment, PackageLoader, StrictUndefined

from ctxunits.pipelines.quality.baseline import JudgedDay, compared_days
from ctxunits.pipelines.quality.checks import missing_share
from ctxunits.pipelines.quality.report.check_table import check_rows, unmade_checks
from ctxunits.pipelines.quality.report.profiles import Profile, day_charts, drift_chart
from ctxunits.pipelines.quality.report.trends import Trends
from ctxunits.pipelines.quality.results import check_results
from ctxunits.pipelines.stages.days import describe_days
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import SECOND
from ctxunits.schemas.tables import KEPT, MISPLACED, OTHER_USER, READ, Reason


class Pages:
    """Renders the pages of a lake's days, which are in order."""

    def __init__(self, judged: Mapping[date, JudgedDay], config: Config) -> None:
        self._judged, self._config = judged, config
        self._profile = cache(lambda day: Profile(judged[day].metrics))

    def index(self) -> str:
        trends = Trends(self._judged, self._config)
        return self._render("index.html", days=list(self._judged.values()), trends=trends)

    def day(
        self, day: date, history_lengths: Sequence[int], rejected: Sequence[Mapping[str, Any]]
    ) -> str:
        """`history_lengths` counts the day's examples by their units of history."""
        config, metrics, verdict = (
            self._config,
            self._judged[day].metrics,
            self._judged[day].verdict,
        )
        days = compared_days(day, self._judged, config.quality)
        earlier, features = [self._judged[other] for other in days], config.features.declared
        checks = check_results(verdict, [other.verdict for other in earlier], config.quality)
        profiles = self._profile(day), list(map(self._profile, days))
        drifting = [one.subject for one in checks if one.check == "drift" and one.result != "pass"]
        used = {entry for rows in metrics.ledger.values() for entry in rows}
        return self._render(
            "day.html",
            metrics=metrics,
            verdict=verdict,
            compared_with=describe_days(days),
            entries=[one for one in (READ, KEPT, *Reason, MISPLACED, OTHER_USER) if one in used],
            charts=day_charts(*profiles, config.action_names[0], history_lengths),
            drifts=[
                drift_chart(name, features[name].kind, metrics, (one.metrics for one in earlier))
                for name in drifting
                if name in features
            ],
            checks=checks,
            check_rows=check_rows(checks),
            unmade=unmade_checks(checks),
            missing={name: missing_share(metrics, name) for name in features},
            rejected=rejected,
        )

    def _render(self, template: str, **values: Any) -> str:
        config, page = self._config, _templates().get_template(template)
        return page.render(
            values, config=config, action=config.action_names[0], moment=self._moment
        )

    def _moment(self, time: int | None) -> str:
        if time is None:
            return ""
        try:
            local = datetime.fromtimestamp(time // SECOND, UTC).astimezone(
                ZoneInfo(self._config.timezone)
            )
        except (OverflowError, ValueError):
            return str(time)  # a rejected row's time may lie beyond any calendar
        return f"{local:%Y-%m-%d %H:%M:%S}"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters["whole"] = "{:,.0f}".format
    templates.filters["of"] = lambda part, whole: f"{part / whole:.1%}" if whole else "–"
    templates.filters["spans"] = _hour_spans
    return templates


def _hour_spans(hours: Iterable[str]) -> str:
    """Hours that follow each other are joined: 9, 10 and 21 are "09:00–11:00, 21:00–22:00"."""
    numbers = set(map(int, hours))
    starts = sorted(hour for hour in numbers if hour - 1 not in numbers)
    stops = sorted(hour + 1 for hour in numbers if hour + 1 not in numbers)
    return ", ".join(f"{a:02}:00–{b:02}:00" for a, b in zip(starts, stops, strict=True))
