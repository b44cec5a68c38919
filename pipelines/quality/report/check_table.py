"""The rows of a day's table of checks. Each feature adds three, so they are written in Python."""

from collections.abc import Sequence
from html import escape
from itertools import groupby

from markupsafe import Markup

from ctxunits.pipelines.quality.results import CheckResult
from ctxunits.schemas.config.quality import Checks

_WORDS = {"pass": "passes", "warn": "warns", "block": "blocks"}
_SIGNS = {"min": "&lt;&nbsp;", "max": "&gt;&nbsp;"}

# How to write the usual quantity of each check whose value is relative to one.
_QUANTITIES = {
    **dict.fromkeys(
        ["volume", "suspect_volume", "volume_surge", "domain_volume"], "{:,.0f} requests"
    ),
    **dict.fromkeys(
        ["action_rate", "action_surge", "overall_rate", "overall_surge"], "rate {:.2%}"
    ),
    "source_volume": "{:,.0f} rows",
    "list_length": "{:.1f} items",
    "anonymous": "{:.1%} with no user",
    "missing_rise": "{:.1%} missing",
    "table_delay": "{:.1f} days old",
}


def check_rows(checks: Sequence[CheckResult]) -> Markup:
    """Returns a row for each check and subject. Those that came out alike share their limits."""
    rows = []
    for (check, result), group in groupby(checks, lambda one: (one.check, one.result)):
        first, *others = group
        span = f'rowspan="{1 + len(others)}"'
        meaning = first.expectation or _meaning(check)
        limits = (_limit(first, severity) for severity in ("warn", "block"))
        rows += [
            f'<tr class="{result}"><td {span} class="text">{check}',
            f'<p class="note">{escape(meaning[:300])}</p></td>',
            f'<td {span} class="text tone">{_WORDS[result]}</td>{_cells(first)}',
            *(f"<td {span}>{limit}</td>" for limit in limits),
            "</tr>\n",
            *(f"<tr>{_cells(one)}</tr>\n" for one in others),
        ]
    return Markup("".join(rows))


def unmade_checks(checks: Sequence[CheckResult]) -> list[str]:
    made = {one.check for one in checks}
    return [check for check in Checks.model_fields if check not in made]


def _meaning(check: str) -> str:
    return (Checks.model_fields[check].description or "").replace("`", "")


def _cells(one: CheckResult) -> str:
    is_relative = one.relative_to is not None
    usual = _QUANTITIES[one.check].format(one.relative_to) if is_relative else _number(one.usual)
    subject, value = escape(one.subject), _number(one.value)
    return f'<td class="text">{subject}</td><td>{value}</td><td>{usual}</td>'


def _limit(one: CheckResult, severity: str) -> str:
    if severity not in one.limits:
        return ""
    bounds = [_SIGNS[end] + _number(limit) for end, limit in one.limits[severity].items()]
    return " or ".join(bounds) or "if it fails"


def _number(value: float | None) -> str:
    """Writes three significant digits, and large numbers in full. A year must take no comma."""
    if value is None:
        return "–"
    if abs(value) >= 100:
        return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.0f}"
    return f"{value:.3g}" if abs(value) >= 0.01 else f"{value:.2g}"
