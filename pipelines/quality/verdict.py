"""What the gate decided about a day, and why."""

from dataclasses import asdict, dataclass, field
from datetime import date
from typing import Any, Literal, Self

from ctxunits.schemas.config.quality import Severity

EMPTY = "requests"
"""The check that a day with no requests fails."""
LOSS = "loss"
"""What a day fails that would keep far less than the version that the lake holds."""

Outcome = Literal["passed", "warned", "overridden", "empty", "stopped"]
Limits = dict[str, dict[str, float]]
"""For `warn` and for `block`, the `min` or `max` that a check's value may have."""


@dataclass(frozen=True)
class Finding:
    """A check that failed."""

    check: str
    severity: Severity
    message: str
    limit: str = ""
    """The config key that decides it, with its value."""
    subject: str = ""
    """The domain, source, action or feature, if a built-in check is of one."""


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
    compared_with: tuple[date, ...] | None = None
    """The days of its baseline. Release 0.1.0 did not list them."""
    limits: dict[str, Limits] = field(default_factory=dict)
    """Those of the built-in checks that were made, since the config may change later."""

    def _is_empty(self, finding: Finding) -> bool:
        return finding.check == EMPTY and not self.readings[EMPTY][""]

    def _is_final(self, finding: Finding) -> bool:
        """Whether no override lifts the finding: the day is empty, or would lose its rows."""
        return finding.check == LOSS or self._is_empty(finding)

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
        return all(map(self._is_empty, self._obstacles))

    @property
    def is_accepted(self) -> bool:
        """Whether the day has requests that passed or were overridden, and so counts as usual."""
        return self.feeds_history and bool(self.readings[EMPTY][""])

    @property
    def has_blocks(self) -> bool:
        """Whether a check of its units blocks the day, or would without an override."""
        return any(f.severity == "block" and not self._is_final(f) for f in self.findings)

    @property
    def outcome(self) -> Outcome:
        if self.stopped:
            is_empty = self.feeds_history and not self.readings[EMPTY][""]
            return "empty" if is_empty else "stopped"
        if self.has_blocks:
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

    def findings_since(self, earlier: Self | None) -> list[Finding]:
        """Returns the findings that an earlier verdict on the day lacked, whatever their values."""
        known = {(f.check, f.subject, f.limit) for f in earlier.findings} if earlier else set()
        return [f for f in self.findings if (f.check, f.subject, f.limit) not in known]

    def to_json(self) -> dict[str, Any]:
        findings = [asdict(finding) for finding in self.findings]
        days = None if self.compared_with is None else list(map(str, self.compared_with))
        return vars(self) | {"day": str(self.day), "findings": findings, "compared_with": days}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        findings = tuple(Finding(**finding) for finding in stored["findings"])
        day, days = date.fromisoformat(stored["day"]), stored.get("compared_with")
        days = None if days is None else tuple(map(date.fromisoformat, days))
        readings, results, override = (stored[key] for key in ("readings", "results", "override"))
        return cls(day, findings, readings, results, override, days, stored.get("limits", {}))
