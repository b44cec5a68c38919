"""Which examples train, validate and test. Splits are by time, over mature days."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ctxunits.model.loader import ShardLoader
from ctxunits.model.networks.heads import HeadConfig
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import InputError

DayRange = tuple[str | None, str | None]
"""The first and last day as ISO text; None leaves that end open."""
NEVER = 2**62
"""The start of a part that holds nothing, and is kept only to say where an earlier one ended."""


@dataclass(frozen=True)
class SplitRule:
    test_days: int = 1
    valid_days: int = 1
    fraction: float = 0.1
    """With too few days for the above, each of the two parts takes this share of the requests."""


@dataclass(frozen=True)
class Part:
    """The examples of some days, each read from a fixed shard set, within a range of time."""

    versions: dict[str, str]
    start: int | None = None
    stop: int | None = None
    by_action: dict[str, "Part"] = field(default_factory=dict)
    """Each action's own part, where they differ. This part then covers them all."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        own = {name: Part.from_json(part) for name, part in stored.get("by_action", {}).items()}
        return cls(stored["versions"], stored["start"], stored["stop"], own)

    @classmethod
    def covering(cls, by_action: dict[str, "Part"]) -> "Part":
        """The least part that holds each action's."""
        parts = [part for part in by_action.values() if part.start != NEVER]
        if all(part == parts[0] for part in by_action.values()):
            return parts[0]
        starts, stops = [part.start for part in parts], [part.stop for part in parts]
        return cls(
            dict(sorted(item for part in parts for item in part.versions.items())),
            None if None in starts else min(filter(None, starts)),
            None if None in stops else max(filter(None, stops)),
            by_action,
        )

    def of(self, action: str) -> "Part":
        return self.by_action.get(action, self)

    @property
    def days(self) -> list[str]:
        return sorted(self.versions)

    def loader(self, lake: str, **options: Any) -> ShardLoader:
        times = self.start, self.stop
        return ShardLoader(lake, days=self.days, times=times, versions=self.versions, **options)

    def masker(self, lake: str, actions: Sequence[str]) -> Callable[[Batch[Tensor]], Batch[Tensor]]:
        """A function that masks each action's labels outside its own part, in a host's batch."""
        if not self.by_action:
            return lambda batch: batch
        own = {name: part._span(lake) for name, part in self.by_action.items()}
        starts, stops = torch.tensor([own.get(name, (-NEVER, NEVER)) for name in actions]).T

        def mask(batch: Batch[Tensor]) -> Batch[Tensor]:
            labels = batch.labels
            times = batch.times.repeat_interleave(labels.offsets.diff())[:, None]
            known = labels.actions_known & (starts <= times) & (times < stops)
            known = known.pin_memory() if labels.actions_known.is_pinned() else known
            return replace(batch, labels=replace(labels, actions_known=known))

        return mask

    def _span(self, lake: str) -> tuple[int, int]:
        """The time of the first example, and one just after the last."""
        if self.start == NEVER:
            return NEVER, NEVER
        ends = [self.days[0], self.days[-1]]
        times = Snapshot.open(lake, ends, versions=self.versions).request_times()
        return self.start or int(times[0]), self.stop or int(times[-1]) + 1

    def follows(self, other: "Part") -> bool:
        """Whether each action's examples here are all later than its examples there."""
        if actions := self.by_action | other.by_action:
            return all(self.of(action).follows(other.of(action)) for action in actions)
        if self.start is not None and other.stop is not None:
            return self.start >= other.stop
        return self.days[0] > other.days[-1]

    def __str__(self) -> str:
        if own := [(name, part) for name, part in self.by_action.items() if part.start != NEVER]:
            return " and ".join(f"{part} for {name}" for name, part in own)
        first, last = self.days[0], self.days[-1]
        days = first if first == last else f"{first} to {last}"
        return days if self.start is None and self.stop is None else f"part of {days}"


@dataclass(frozen=True)
class Split:
    train: Part
    valid: Part
    test: Part

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**{name: Part.from_json(part) for name, part in stored.items()})


def split_lake(
    lake: str, rule: SplitRule, days: DayRange = (None, None), heads: HeadConfig | None = None
) -> Split:
    """Splits the days that are mature, for each trained action by itself.

    So a fresh day trains a quick action while a slow one's labels are still open, and each action
    is judged on days that follow those from which it was learned.
    """
    heads, snapshot = heads or HeadConfig(), Snapshot.open(lake, days)
    logged = snapshot.schema.actions
    splits = {}
    for task in heads.tasks(logged):
        needed = [task.name] if task.given is None else [task.name, logged[task.given]]
        splits[task.name] = _split_days(lake, rule, _mature_versions(lake, snapshot, needed))
    parts = (
        Part.covering({action: getattr(split, name) for action, split in splits.items()})
        for name in ("train", "valid", "test")
    )
    return Split(*parts)


def _split_days(lake: str, rule: SplitRule, versions: dict[str, str]) -> Split:
    mature = list(versions)
    held_out = rule.valid_days + rule.test_days
    if len(mature) > held_out:
        parts = mature[:-held_out], mature[-held_out : -rule.test_days], mature[-rule.test_days :]
        return Split(*(Part({day: versions[day] for day in part}) for part in parts))

    times = Snapshot.open(lake, mature).request_times()
    share = max(round(rule.fraction * len(times)), 1)
    if 2 * share >= len(times) or not times[0] < times[-2 * share] < times[-share]:
        raise InputError(
            f"{lake}: its {len(times)} requests have too few distinct times to be split into "
            "training, validation and test parts; build more days"
        )
    valid, test = int(times[-2 * share]), int(times[-share])
    return Split(Part(versions, None, valid), Part(versions, valid, test), Part(versions, test))


def _mature_versions(lake: str, snapshot: Snapshot, named: Sequence[str]) -> dict[str, str]:
    """The shard set of each day on which those actions' labels are mostly unmasked."""
    mature = {day: snapshot.versions[day] for day in snapshot.mature_days(named)}
    if not mature:
        raise InputError(
            f"{lake}: most {' or '.join(named)} labels are still masked on every day. "
            "Build again once their windows have closed, or mark a finished source `complete`"
        )
    return mature


def after(lake: str, part: Part, earlier: Part) -> Part | None:
    """What follows an earlier run's training part in this one, if anything does.

    A day from which only a quick action was learned comes again once a slow one has matured on it.
    """
    if actions := part.by_action | earlier.by_action:
        new = {action: after(lake, part.of(action), earlier.of(action)) for action in actions}
        own = {name: new[name] or replace(earlier.of(name), start=NEVER) for name in actions}
        return Part.covering(own) if any(new.values()) else None
    if earlier.stop is None:
        versions = {day: name for day, name in part.versions.items() if day > earlier.days[-1]}
        return Part(versions, part.start, part.stop) if versions else None
    times = Snapshot.open(lake, part.days).request_times()
    is_new = (times >= earlier.stop) & (part.stop is None or times < part.stop)
    return Part(part.versions, earlier.stop, part.stop) if is_new.any() else None
