"""The gate: suites made from the config, validated by Great Expectations, read into a verdict."""

from calendar import SATURDAY
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from math import nan
from typing import Any

import pyarrow as pa

from ctxunits.pipelines.quality.baseline import Baseline
from ctxunits.pipelines.quality.checks import FACTS, PHRASES, readings
from ctxunits.pipelines.quality.day import DayMetrics
from ctxunits.pipelines.quality.results import limits_of
from ctxunits.pipelines.quality.rows import row_table, sampled_units
from ctxunits.pipelines.quality.validator import ExpectationError, Json, shared_validator
from ctxunits.pipelines.quality.verdict import Finding, Limits, Verdict
from ctxunits.pipelines.shards.manifest import DayCounts
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.quality import Severity
from ctxunits.schemas.errors import ConfigError

Values = dict[str, dict[str, float]]
Columns = dict[str, list[Any]]
ReadUnits = Callable[[int], pa.Table]
"""Reads the day's units whose `user_hash` is at most the given number."""

_GX_SEVERITY = {"block": "critical", "warn": "warning"}

# Each column of limits, with the pair of columns in which the first must not be the lesser.
_LIMITS: dict[str, tuple[Severity, tuple[str, str]]] = {
    "warn_floor": ("warn", ("value", "warn_floor")),
    "warn_ceiling": ("warn", ("warn_ceiling", "value")),
    "block_floor": ("block", ("value", "block_floor")),
    "block_ceiling": ("block", ("block_ceiling", "value")),
}
# An expectation costs the same for one row or a thousand, so these four hold all the checks.
_BUILT_IN: list[Json] = [
    {
        "type": "expect_column_pair_values_a_to_be_greater_than_b",
        "kwargs": {
            "column_A": greater,
            "column_B": lesser,
            "or_equal": True,
            "ignore_row_if": "either_value_is_missing",
        },
        "severity": _GX_SEVERITY[severity],
        "meta": {"key": column},
    }
    for column, (severity, (greater, lesser)) in _LIMITS.items()
]


class Gate:
    """Judges days by the built-in checks and by the config's own expectations."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def judge(
        self, today: DayMetrics, baseline: Baseline, override: str | None, units: ReadUnits
    ) -> Verdict:
        """Returns the day's verdict.

        `units` is called only if the config has expectations on rows.
        """
        values: Values = {}
        for check, subject, value in readings(today, baseline, self._config):
            values.setdefault(check, {})[subject] = value
        limits = {k: v for k, v in limits_of(self._config.quality.checks).items() if k in values}
        checks = _checks_table(values, limits)
        results = {"metrics": self._validate("metrics", checks, _BUILT_IN, list_rows=True)}
        findings = list(self._failed_checks(results["metrics"], checks))

        for table, rows, suite in self._written_suites(today, values, units):
            result = self._validate(table, rows, suite)
            findings += [self._finding(one) for one in result["results"] if not one["success"]]
            results[table] = _joined(results[table], result) if table in results else result

        order = [*PHRASES, "expectations"]
        findings.sort(key=lambda f: (f.severity != "block", order.index(f.check), f.message))
        if today.day.weekday() >= SATURDAY and today.day - timedelta(7) not in baseline.metrics:
            findings = list(map(_on_first_weekend, findings))
        earlier = tuple(baseline.metrics)
        return Verdict(today.day, tuple(findings), values, results, override, earlier, limits)

    def _failed_checks(self, result: Json, checks: Columns) -> Iterable[Finding]:
        """Returns a finding for each row that Great Expectations lists, at its gravest limit."""
        broken = {one["expectation_config"]["meta"]["key"]: one for one in result["results"]}
        findings, action = {}, self._config.action_names[0]
        for column, (severity, _) in _LIMITS.items():
            for row in broken[column]["result"].get("unexpected_index_list", ()):
                check, subject, value = (checks[key][row] for key in ("check", "subject", "value"))
                message = PHRASES[check].format(value=value, subject=subject, action=action)
                limit = f"quality.checks.{check}.{severity}: {checks[column][row]:g}"
                findings[row] = Finding(check, severity, message, limit, subject)
        return findings.values()

    def _written_suites(
        self, today: DayMetrics, values: Values, units: ReadUnits
    ) -> Iterator[tuple[str, Columns | pa.Table, list[Json]]]:
        """Yields the name, rows and suite of each table that the config has expectations on."""
        if suite := list(self._written("metrics")):
            yield "metrics", _metrics_table(values), suite
        # Expectations on rows pass on no rows, and an empty day is stopped anyway.
        suites = {table: list(self._written(table)) for table in ("units", "items")}
        if any(suites.values()) and today.total("units"):
            sample = sampled_units(units, today.total("units"), self._config.quality.max_units)
            for table, suite in suites.items():
                if suite:
                    yield table, row_table(sample, table), suite

    def _validate(self, name: str, table: Any, suite: list[Json], list_rows: bool = False) -> Json:
        try:
            return shared_validator().validate(name, table, suite, list_rows)
        except ExpectationError as error:
            meta, cause = error.args
            raise ConfigError(
                f"{self._config.file}: {meta['key']}: {' '.join(cause.split())}"
            ) from None

    def _written(self, table: str) -> Iterator[Json]:
        for index, expectation in enumerate(self._config.quality.expectations):
            if expectation.table == table:
                yield {
                    "type": expectation.type,
                    "kwargs": expectation.kwargs,
                    "severity": _GX_SEVERITY[expectation.severity],
                    "meta": {"key": f"quality.expectations.{index}"},
                }

    def _finding(self, outcome: Json) -> Finding:
        """Returns what one of the config's expectations says when it fails."""
        key, result = outcome["expectation_config"]["meta"]["key"], outcome["result"]
        written = self._config.quality.expectations[int(key.rpartition(".")[2])]
        column = f" on {written.kwargs['column']}" if "column" in written.kwargs else ""
        message = f"{written.type}{column} fails"
        if result.keys() >= {"unexpected_count", "element_count"}:
            message += f" in {result['unexpected_count']:,} of {result['element_count']:,} rows"
        elif isinstance(result.get("observed_value"), int | float):
            message += f" with {result['observed_value']:g}"
        return Finding("expectations", written.severity, message, key)


def miscounts(metrics: DayMetrics, packed: DayCounts) -> list[str]:
    """Returns a line for each count in which a day's shards disagree with its units."""
    pairs = {
        "requests": (packed.requests, metrics.total("targets")),
        "target items": (packed.candidates, metrics.total("target_items")),
    }
    return [
        f"the shards hold {in_shards:,} {what}, but the units hold {in_units:,.0f}"
        for what, (in_shards, in_units) in pairs.items()
        if in_shards != in_units
    ]


def _on_first_weekend(finding: Finding) -> Finding:
    """Adds advice to a fall in volume, since a first quiet weekend looks like lost logs."""
    if finding.severity != "block" or finding.check not in (
        "volume",
        "suspect_volume",
        "domain_volume",
    ):
        return finding
    advice = "; no weekend is known yet, so if they are this quiet, override this one"
    return replace(finding, message=finding.message + advice)


def _joined(first: Json, second: Json) -> Json:
    """Returns the standard result that one suite with the expectations of both would have had."""
    outcomes = [*first["results"], *second["results"]]
    passed = sum(outcome["success"] for outcome in outcomes)
    statistics = {
        "evaluated_expectations": len(outcomes),
        "successful_expectations": passed,
        "unsuccessful_expectations": len(outcomes) - passed,
        "success_percent": 100 * passed / len(outcomes),
    }
    success = passed == len(outcomes)
    return first | {"results": outcomes, "statistics": statistics, "success": success}


def _checks_table(values: Values, limits: dict[str, Limits]) -> Columns:
    """Returns a row per check and subject, with its value and its limits."""
    rows = []
    for check, by_severity in limits.items():
        bounds = {
            f"{severity}_{'floor' if end == 'min' else 'ceiling'}": limit
            for severity, ends in by_severity.items()
            for end, limit in ends.items()
        }
        for subject, value in values[check].items():
            rows.append({"check": check, "subject": subject, "value": value, **bounds})
    names = ("check", "subject", "value", *_LIMITS)
    return {name: [row.get(name, nan) for row in rows] for name in names}


def _metrics_table(values: Values) -> Columns:
    """Returns a row per subject and a column per check, null where the check was not made."""
    subjects = sorted({subject for by_subject in values.values() for subject in by_subject})
    columns = {
        check: [values.get(check, {}).get(subject, nan) for subject in subjects]
        for check in (*PHRASES, *FACTS)
    }
    return {"subject": subjects, **columns}
