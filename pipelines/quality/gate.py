"""The gate: suites made from the config, validated by Great Expectations, read into a verdict."""

from calendar import SATURDAY
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import date, timedelta
from math import nan
from typing import Any

import pyarrow as pa

from ctxunits.pipelines.quality.checks import FACTS, PHRASES, readings
from ctxunits.pipelines.quality.day import DayMetrics
from ctxunits.pipelines.quality.rows import row_table, sampled_units
from ctxunits.pipelines.quality.validator import ExpectationError, Json, shared_validator
from ctxunits.pipelines.quality.verdict import Finding, Verdict
from ctxunits.pipelines.shards.manifest import DayCounts
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.quality import Floor
from ctxunits.schemas.errors import ConfigError

Values = dict[str, dict[str, float]]
ReadUnits = Callable[[int], pa.Table]
"""Reads the day's units whose `user_hash` is at most the given number."""

_GX_SEVERITY = {"block": "critical", "warn": "warning"}


class Gate:
    """It judges days one after another, and remembers the outcomes that repeat."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._validator = shared_validator()
        self._outcomes: dict[str, Json] = {}

    def judge(
        self,
        today: DayMetrics,
        earlier: Mapping[date, DayMetrics],
        override: str | None,
        units: ReadUnits,
    ) -> Verdict:
        """`earlier` holds the `baseline_days` before the day, whether they were stopped or not.

        `units` is called only if the config has expectations on rows.
        """
        values: Values = {}
        for check, subject, value in readings(today, earlier, self._config):
            values.setdefault(check, {})[subject] = value
        results = {"metrics": self._validate_metrics(values)}

        # Expectations on rows pass on no rows, and an empty day is stopped anyway.
        suites = {table: list(self._written(table)) for table in ("units", "items")}
        if any(suites.values()) and today.total("units"):
            sample = sampled_units(units, today.total("units"), self._config.quality.max_units)
            for table, suite in suites.items():
                if suite:
                    results[table] = self._validate(table, row_table(sample, table), suite)

        failed = [
            one for suite in results.values() for one in suite["results"] if not one["success"]
        ]
        order = [*PHRASES, "expectations"]
        findings = sorted(
            (finding for outcome in failed for finding in self._findings(outcome, values)),
            key=lambda f: (f.severity != "block", order.index(f.check), f.message),
        )
        if today.day.weekday() >= SATURDAY and today.day - timedelta(7) not in earlier:
            findings = list(map(_on_first_weekend, findings))
        return Verdict(today.day, tuple(findings), values, results, override)

    def _validate_metrics(self, values: Values) -> Json:
        """Half of the checks read the same from day to day, so their outcomes are used again."""
        table = _metrics_table(values)
        built_in = {repr((e, table[e["kwargs"]["column"]])): e for e in self._built_in(values)}
        new = [expectation for seen, expectation in built_in.items() if seen not in self._outcomes]
        result = self._validate("metrics", table, [*new, *self._written("metrics")])
        fresh = {one["expectation_config"]["meta"]["key"]: one for one in result["results"]}
        for seen, expectation in built_in.items():
            if seen not in self._outcomes:
                self._outcomes[seen] = fresh.pop(expectation["meta"]["key"])
        return _with_outcomes(result, [*map(self._outcomes.__getitem__, built_in), *fresh.values()])

    def _validate(self, name: str, table: Any, suite: list[Json]) -> Json:
        try:
            return self._validator.validate(name, table, suite)
        except ExpectationError as error:
            meta, cause = error.args
            raise ConfigError(
                f"{self._config.file}: {meta['key']}: {' '.join(cause.split())}"
            ) from None

    def _built_in(self, values: Values) -> Iterator[Json]:
        """One expectation bounds a check's worst subject, so cost does not grow with features."""
        for check, limits in self._config.quality.checks:
            extreme = "min" if isinstance(limits, Floor) else "max"
            for severity, limit in limits:
                if limit is not None and check in values:
                    yield {
                        "type": f"expect_column_{extreme}_to_be_between",
                        "kwargs": {"column": check, f"{extreme}_value": limit},
                        "severity": _GX_SEVERITY[severity],
                        "meta": {"key": f"quality.checks.{check}.{severity}"},
                    }

    def _written(self, table: str) -> Iterator[Json]:
        for index, expectation in enumerate(self._config.quality.expectations):
            if expectation.table == table:
                yield {
                    "type": expectation.type,
                    "kwargs": expectation.kwargs,
                    "severity": _GX_SEVERITY[expectation.severity],
                    "meta": {"key": f"quality.expectations.{index}"},
                }

    def _findings(self, outcome: Json, values: Values) -> Iterator[Finding]:
        key = outcome["expectation_config"]["meta"]["key"]
        match key.split("."):
            case [_, "checks", check, "block" | "warn" as severity]:
                limits = getattr(self._config.quality.checks, check)
                limit, sign = getattr(limits, severity), -1 if isinstance(limits, Floor) else 1
                for subject, value in values[check].items():
                    blocks = limits.block is not None and sign * value > sign * limits.block
                    if sign * value > sign * limit and blocks == (severity == "block"):
                        action = self._config.action_names[0]
                        message = PHRASES[check].format(value=value, subject=subject, action=action)
                        yield Finding(check, severity, message, f"{key}: {limit:g}")
            case [_, _, index]:
                written, result = self._config.quality.expectations[int(index)], outcome["result"]
                column = f" on {written.kwargs['column']}" if "column" in written.kwargs else ""
                message = f"{written.type}{column} fails"
                if "unexpected_count" in result:
                    message += (
                        f" in {result['unexpected_count']:,} of {result['element_count']:,} rows"
                    )
                elif isinstance(result.get("observed_value"), int | float):
                    message += f" with {result['observed_value']:g}"
                yield Finding("expectations", written.severity, message, key)


def miscounts(metrics: DayMetrics, packed: DayCounts) -> list[str]:
    """Where a day's shards disagree with its units, as faults for `Verdict.with_faults`."""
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
    """No number tells a quiet weekend from lost logs until there is another to compare it with."""
    if finding.severity != "block" or finding.check not in ("volume", "domain_volume"):
        return finding
    advice = "; no weekend is known yet, so if they are this quiet, override this one"
    return replace(finding, message=finding.message + advice)


def _with_outcomes(result: Json, outcomes: list[Json]) -> Json:
    """A suite's standard result, as if it had held the expectations of these outcomes."""
    passed = sum(outcome["success"] for outcome in outcomes)
    statistics = {
        "evaluated_expectations": len(outcomes),
        "successful_expectations": passed,
        "unsuccessful_expectations": len(outcomes) - passed,
        "success_percent": 100 * passed / len(outcomes) if outcomes else None,
    }
    success = passed == len(outcomes)
    return result | {"results": outcomes, "statistics": statistics, "success": success}


def _metrics_table(values: Values) -> dict[str, list[Any]]:
    """A row per subject and a column per check, null where the check was not made."""
    subjects = sorted({subject for by_subject in values.values() for subject in by_subject})
    columns = {
        check: [values.get(check, {}).get(subject, nan) for subject in subjects]
        for check in (*PHRASES, *FACTS)
    }
    return {"subject": subjects, **columns}
