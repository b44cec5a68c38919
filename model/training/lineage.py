"""What a run has learned from, together with the runs that it continues.

That has holes, which a later run comes back for: a day may be published after those that follow
it, and a slow action's held-out days lie among those that train a quick one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from typing import Any, Self

from ctxunits.model.training.spans import ALWAYS, NEVER, Span, occupied, spans_from_json, without
from ctxunits.model.training.splits import Part, Split, training_part


@dataclass(frozen=True)
class Learned:
    """The examples that count as trained on for an action: a range of days, less the skipped."""

    last_day: str = ""
    skipped: dict[str, list[Span]] = field(default_factory=dict)
    first_day: str = ""
    since: str = ""
    """The days before this one were left out on purpose, so no later run returns to them."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), skipped=spans_from_json(stored["skipped"]))

    @classmethod
    def up_to(cls, part: Part) -> Self:
        """Everything up to the end of a training part."""
        rest = {} if part.stop is None else {day: [(part.stop, NEVER)] for day in part.days}
        return cls(part.days[-1], rest)

    def unseen(self, day: str) -> list[Span]:
        is_passed = day < self.since or self.first_day <= day <= self.last_day
        return self.skipped.get(day, [] if is_passed else [ALWAYS])

    def adding(self, part: Part, first: str, since: str | None) -> "Learned":
        """This and a training part. What that leaves of the days up to its last is skipped."""
        last = max([self.last_day, *part.days])
        since = max(self.since, str(date.fromisoformat(since)) if since else "")
        # Days that are not yet published may lie between the earlier runs' and `first`.
        start = min(first, max(self.last_day, since)) if self.last_day else first
        days = _days_between(start, last) if last else []
        left = self.skipped | {day: without(self.unseen(day), part.spans(day)) for day in days}
        return Learned(
            last,
            {day: spans for day, spans in left.items() if spans},
            min(self.first_day, first) if self.last_day else first,
            since,
        )


Lineage = dict[str, Learned]
"""By the names that `lineage_names` gives."""


def lineage_names(actions: Sequence[str]) -> list[str]:
    """The actions of a model that has several. The only one of any other goes by no name."""
    return list(actions) if len(actions) > 1 else [""]


def extended(
    lineage: Lineage, actions: Sequence[str], train: Part, first: str, since: str | None = None
) -> Lineage:
    """The lineage once a run has trained on a part of the mature days, which begin with `first`."""
    return {
        name: lineage.get(name, Learned()).adding(train.of(name), first, since)
        for name in lineage_names(actions)
    }


def continued(lake: str, split: Split, lineage: Lineage) -> Split | None:
    """The split with only what is new to train on, given an earlier run's lineage.

    It is None if nothing is new, or if no action could be judged on examples that are.
    """
    new = {
        name: {
            day: without(split.train.of(name).spans(day), without([ALWAYS], learned.unseen(day)))
            for day in split.train.days
        }
        for name, learned in lineage.items()
    }
    part = training_part(lake, split.train.versions, new)
    can_judge = any(
        not any(overlaps(lake, held.of(name), lineage) for held in (split.valid, split.test))
        for name in lineage
        if name not in split.untrained
    )
    return replace(split, train=part) if part.versions and can_judge else None


def overlaps(lake: str, part: Part, lineage: Lineage) -> bool:
    """Whether an example of the part has been trained on, for whichever action."""
    return any(
        occupied(lake, day, version, without(part.spans(day), learned.unseen(day)))
        for day, version in part.versions.items()
        for learned in lineage.values()
    )


def _days_between(first: str, last: str) -> list[str]:
    start, end = date.fromisoformat(first), date.fromisoformat(last)
    return [str(start + timedelta(step)) for step in range((end - start).days + 1)]
