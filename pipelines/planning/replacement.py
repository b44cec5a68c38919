"""Decides whether a day that has been judged takes the place of the version in the lake."""

from dataclasses import replace
from typing import Literal, NamedTuple

from ctxunits.pipelines.lake.records import DayRecord
from ctxunits.pipelines.planning.fingerprints import needs_every_day
from ctxunits.pipelines.planning.losses import describe_loss
from ctxunits.pipelines.planning.planner import BuildRequest
from ctxunits.pipelines.planning.states import DayState
from ctxunits.pipelines.quality.verdict import LOSS, Finding
from ctxunits.schemas.config.quality import Severity


class Decision(NamedTuple):
    fate: Literal["commit", "stop", "withdraw", "refuse"]
    """`stop` leaves the old version, `withdraw` takes it away, and `refuse` ends the build."""
    record: DayRecord
    """With a finding on what it loses, if it loses much."""
    may_lose: bool = False


def decide(
    old: DayRecord | None, new: DayRecord, state: DayState, request: BuildRequest, *, is_asked: bool
) -> Decision:
    """Returns what becomes of a day's new version. It never loses much unasked."""
    verdict = new.verdict
    is_allowed = is_asked and request.allow_loss
    if old is None:
        # A published day may have lost its record. Its shards still say how large it was.
        if new.targets < state.published_requests:
            loss = f"{new.targets:,} of its {state.published_requests:,} requests"
            new = _with_loss(new, loss, "warn" if is_allowed else "block")
        return Decision("commit" if new.verdict.feeds_history else "stop", new, is_allowed)
    # Whoever overrides a stopped day by name has been told by the gate how small it is.
    is_overridden = (
        is_asked
        and bool(request.days and request.override and state.stopped and verdict.has_blocks)
        and bool(new.targets)
        and old.inputs.files.keys() <= new.inputs.files.keys()
    )
    has_moved = "timezone" in state.old_meaning  # Its rows now belong to other days.
    loss = "" if has_moved else describe_loss(old, new, logs_only=state.awaits_erasure)
    if old.targets and not new.targets and not has_moved:
        loss = loss or "no example"
    if loss:
        new = _with_loss(new, loss, "warn" if is_allowed or is_overridden else "block")
    elif not has_moved and (loss := describe_loss(old, new, however_small=True)):
        new = _with_loss(new, loss, "warn")

    if new.verdict.feeds_history:
        return Decision("commit", new, may_lose=is_allowed or has_moved)
    if any(map(needs_every_day, state.old_meaning)):
        may_go = is_allowed or not state.is_published
        return Decision("withdraw" if may_go else "refuse", new, may_go)
    # Units that the gate now stops cannot stay as history, unless they are published.
    is_discredited = new.version == old.version and not state.is_published
    if is_discredited or (is_allowed and state.damaged_units):
        return Decision("withdraw", new, may_lose=True)
    return Decision("stop", new)


def _with_loss(record: DayRecord, loss: str, severity: Severity) -> DayRecord:
    verdict = record.verdict
    advice = f"--day {record.day} --allow-loss accepts that" if severity == "block" else ""
    keeps = "it would keep" if severity == "block" else "it was built again, and keeps"
    finding = Finding(LOSS, severity, f"{keeps} {loss}", advice)
    findings = sorted([*verdict.findings, finding], key=lambda one: one.severity != "block")
    return record.model_copy(
        update={"judged": replace(verdict, findings=tuple(findings)).to_json()}
    )
