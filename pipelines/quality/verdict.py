"""What the gate decided about a day, and why."""

from dataclasses import asdict, dataclass, field, replace
from datetime import date
from typing import Any, Literal, Self

from ctxunits.schemas.config.quality import Severity

EMPTY = "requests"
"""The check that a day with no requests fails."""
SHARDS = "shards"

Outcome = Literal["passed", "warned", "overridden", "empty", "stopped"]


@dataclass(frozen=True)
class Finding:
    """A check that failed."""

    check: str
    severity: Severity
    message: str
    limit: str = ""
    """The config key that decides it, with its value."""


@dataclass(frozen=True)
class Verdict:
    day: date
    findings: tuple[Finding, ...]
    """Those that block come first."""
    readings: dict[str, dict[str, float]] = field(default_factory=dict)
    """The values that were judged, by check and subject."""
    results: dict[str, Any] = field(default_factory=dict)
    """Great Expectations' own result of each suite, by the table that it read."""
    override: str | None = None
    """Why someone chose to publish the day despite its findings."""

    def _is_final(self, finding: Finding) -> bool:
        """No override gives an empty day something to publish, or makes a damaged shard sound."""
        return finding.check == SHARDS or (finding.check == EMPTY and not self.readings[EMPTY][""])

    @property
    def _obstacles(self) -> list[Finding]:
        blocking = [finding for finding in self.findings if finding.severity == "block"]
        return [finding for finding in blocking if not self.override or self._is_final(finding)]

    @property
    def stopped(self) -> bool:
        return bool(self._obstacles)

    @property
    def feeds_history(self) -> bool:
        """A day of events alone has no examples, but nothing is wrong with its units."""
        return all(map(self._is_final, self._obstacles))

    @property
    def outcome(self) -> Outcome:
        if self.stopped:
            is_empty = self.feeds_history and not self.readings[EMPTY][""]
            return "empty" if is_empty else "stopped"
        if any(finding.severity == "block" for finding in self.findings):
            return "overridden"
        return "warned" if self.findings else "passed"

    @property
    def cause(self) -> str:
        """One line on what stops the day or, failing that, on its gravest finding."""
        findings = self._obstacles or self.findings
        if not findings:
            return ""
        first, more = findings[0], len(findings) - 1
        limit = f" ({first.limit})" if first.limit else ""
        return first.message + limit + (f", and {more} more" if more else "")

    def with_faults(self, faults: list[str]) -> Self:
        """The verdict after the day's shards were checked. It replaces any earlier such check."""
        kept = [finding for finding in self.findings if finding.check != SHARDS]
        return replace(self, findings=(*(Finding(SHARDS, "block", f) for f in faults), *kept))

    def to_json(self) -> dict[str, Any]:
        findings = [asdict(finding) for finding in self.findings]
        return vars(self) | {"day": self.day.isoformat(), "findings": findings}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        findings = tuple(Finding(**finding) for finding in stored["findings"])
        day = date.fromisoformat(stored["day"])
        return cls(day, findings, stored["readings"], stored["results"], stored["override"])
