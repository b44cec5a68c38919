"""Every check that was made on a day, passed or not, with its value, limits and usual value."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

from ctxunits.pipelines.quality.comparison import USUAL
from ctxunits.pipelines.quality.verdict import Limits, Verdict
from ctxunits.schemas.config.quality import Checks, Floor, Quality, Severity

Result = Literal["pass", "warn", "block"]

_GRAVEST_FIRST: tuple[Result, ...] = ("block", "warn", "pass")
_NOT_WRITTEN = ("batch_id", "column")


@dataclass(slots=True)
class CheckResult:
    check: str
    """A built-in check's name, or `expectations.N` for the config's own."""
    subject: str
    """A domain, source, action, feature or column. It is blank for the whole day."""
    result: Result
    value: float | None
    """Of an expectation, the share of rows that fail it or the number that it observed, if any."""
    limits: Limits
    usual: float | None
    """The median of the value on the days that this one was compared with."""
    relative_to: float | None = None
    """The usual quantity that the value is a share of, or a rise from, in such a check."""
    expectation: str = ""
    """An expectation's type, table and arguments."""


def check_results(
    verdict: Verdict, earlier: Sequence[Verdict], quality: Quality
) -> list[CheckResult]:
    """Returns a day's checks, the failed ones first. `earlier` are those it was compared with."""
    written, before = list(_written(verdict)), [one for v in earlier for one in _written(v)]
    for one in written:
        same = (one.subject, one.expectation)
        one.usual = median_of(b.value for b in before if (b.subject, b.expectation) == same)
    found = [*_built_in(verdict, earlier, quality), *written]
    return sorted(found, key=lambda one: _GRAVEST_FIRST.index(one.result))


def median_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def limits_of(checks: Checks) -> dict[str, Limits]:
    """Returns the limits that a config gives each built-in check."""
    return {
        check: {
            severity: {"min" if isinstance(limits, Floor) else "max": limit}
            for severity, limit in limits
            if limit is not None
        }
        for check, limits in checks
    }


def _built_in(
    verdict: Verdict, earlier: Sequence[Verdict], quality: Quality
) -> Iterator[CheckResult]:
    all_limits = verdict.limits or _limits_of_first_release(verdict) or limits_of(quality.checks)
    failed = {finding.check for finding in verdict.findings}
    for check in Checks.model_fields:
        if not (values := verdict.readings.get(check)):
            continue
        limits, bases = all_limits.get(check, {}), verdict.readings.get(USUAL + check, {})
        before = [other.readings.get(check, {}) for other in earlier]
        for subject, value in values.items():
            result = _result(value, limits) if check in failed else "pass"
            usual = median_of([of_day.get(subject) for of_day in before])
            yield CheckResult(check, subject, result, value, limits, usual, bases.get(subject))


def _result(value: float, limits: Limits) -> Result:
    for severity in _GRAVEST_FIRST:
        bounds = limits.get(severity, {})
        if not bounds.get("min", value) <= value <= bounds.get("max", value):
            return severity
    return "pass"


def _limits_of_first_release(verdict: Verdict) -> dict[str, Limits]:
    """Release 0.1.0 kept no limits, but made an expectation of each."""
    limits: dict[str, Limits] = {}
    for key, _, outcome in _outcomes(verdict, "quality.checks."):
        check, severity = key.split(".")
        limits.setdefault(check, {})[severity] = _bounds(outcome["expectation_config"]["kwargs"])
    return limits


def _written(verdict: Verdict) -> Iterator[CheckResult]:
    outcomes = _outcomes(verdict, "quality.expectations.")
    for index, table, outcome in sorted(outcomes, key=lambda one: int(one[0])):
        config, found = outcome["expectation_config"], outcome["result"]
        kwargs, value = config["kwargs"], _number(found.get("observed_value"))
        bounds = {} if value is None else _bounds(kwargs)
        if (percent := _number(found.get("unexpected_percent"))) is not None:
            value, bounds = percent / 100, {"max": round(1 - kwargs.get("mostly", 1), 12)}
        severity: Severity = "block" if config["severity"] == "critical" else "warn"
        arguments = (f"{key}: {kwargs[key]}" for key in sorted(kwargs) if key not in _NOT_WRITTEN)
        yield CheckResult(
            f"expectations.{index}",
            str(kwargs.get("column", "")),
            "pass" if outcome["success"] else severity,
            value,
            {severity: bounds},
            usual=None,
            expectation=", ".join([f"{config['type']} on {table}", *arguments]),
        )


def _outcomes(verdict: Verdict, prefix: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields the rest of the key, the table and the outcome of each expectation under a prefix."""
    for table, suite in verdict.results.items():
        for outcome in suite["results"]:
            key = outcome["expectation_config"]["meta"]["key"] or ""
            if key.startswith(prefix):
                yield key.removeprefix(prefix), table, outcome


def _bounds(kwargs: dict[str, Any]) -> dict[str, float]:
    """Returns the range that an expectation's arguments allow the number that it observes."""
    ends = {end: _number(kwargs.get(f"{end}_value", kwargs.get("value"))) for end in ("min", "max")}
    return {end: limit for end, limit in ends.items() if limit is not None}


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) else None
