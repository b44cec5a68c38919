"""What a run has learned from, together with the runs that it continues.

With one action, that is all up to the end of its training part. With several, it has holes: a slow
action's held-out days lie among those that train a quick one, and a later run comes back for them.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from ctxunits.model.training.spans import ALWAYS, NEVER, Span, occupied, spans_from_json, without
from ctxunits.model.training.splits import Part, Split, after, training_part


@dataclass(frozen=True)
class Learned:
    """The examples that count as trained on for an action: all up to a day, less the skipped."""

    last_day: str = ""
    skipped: dict[str, list[Span]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["last_day"], spans_from_json(stored["skipped"]))

    @classmethod
    def up_to(cls, part: Part) -> Self:
        """Everything up to the end of a training part."""
        rest = {} if part.stop is None else {day: [(part.stop, NEVER)] for day in part.days}
        return cls(part.days[-1], rest)

    def unseen(self, day: str) -> list[Span]:
        return self.skipped.get(day, []) if day <= self.last_day else [ALWAYS]

    def adding(self, part: Part, days: list[str]) -> "Learned":
        """This and a training part. What that leaves of the given days is noted as skipped."""
        last = max([self.last_day, *part.days])
        left = {day: without(self.unseen(day), part.spans(day)) for day in days if day <= last}
        return Learned(last, {day: spans for day, spans in (self.skipped | left).items() if spans})


Lineage = dict[str, Learned]
"""By action. It is empty for a model of one action, whose training part says it all."""


def extended(lineage: Lineage, actions: list[str], train: Part, days: list[str]) -> Lineage:
    """The lineage once a run has trained on a part of those days."""
    return {name: lineage.get(name, Learned()).adding(train.of(name), days) for name in actions}


def continued(lake: str, split: Split, trained: Part, lineage: Lineage) -> Split | None:
    """The split with only what is new to train on, given an earlier run's part and lineage.

    It is None if nothing is new, or if no action could be judged on examples that are.
    """
    if not lineage:
        part = after(lake, split.train, trained)
        return replace(split, train=part) if part else None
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
