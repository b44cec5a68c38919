"""Which examples train, validate and test. Splits are by time, over mature days."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from typing import Any, Self

from torch import Tensor

from ctxunits.model.loader import ShardLoader
from ctxunits.model.networks.heads import HeadConfig
from ctxunits.model.networks.tasks import Task
from ctxunits.model.training.spans import ALWAYS, NEVER, Span, occupied, spans_from_json, without
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import InputError

DayRange = tuple[str | None, str | None]
"""The first and last day as ISO text; None leaves that end open."""

_DAYS_TO_WAIT = 3
"""A gap in a log may mask labels for good, so their day is waited for only this many days more."""


class ImmatureError(InputError):
    """An action has no mature day yet."""


class _TooFewTimesError(InputError):
    """An action's mature days cannot be cut into three parts."""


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
    gaps: dict[str, list[Span]] = field(default_factory=dict)
    """The times that are left out of a day."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        own = {name: Part.from_json(part) for name, part in stored.get("by_action", {}).items()}
        gaps = spans_from_json(stored.get("gaps", {}))
        return cls(stored["versions"], stored["start"], stored["stop"], own, gaps)

    @classmethod
    def covering(cls, by_action: dict[str, "Part"]) -> "Part":
        """The least part that holds each action's."""
        parts = [part for part in by_action.values() if part.versions]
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

    def spans(self, day: str) -> list[Span]:
        """The times at which an example of that day belongs to the part."""
        if day not in self.versions or self.start == NEVER:
            return []
        return without([(self.start or -NEVER, self.stop or NEVER)], self.gaps.get(day, []))

    def loader(self, lake: str, **options: Any) -> ShardLoader:
        options |= {"times": (self.start, self.stop), "gaps": chain(*self.gaps.values())}
        return ShardLoader(lake, days=self.days, versions=self.versions, **options)

    def masker(self, lake: str, actions: Sequence[str]) -> Callable[[Batch[Tensor]], Batch[Tensor]]:
        """A function that masks each action's labels outside its own part, in a host's batch."""
        if not self.by_action:
            return lambda batch: batch
        left_out = {
            actions.index(name): without([ALWAYS], self._spans_of(lake, part))
            for name, part in self.by_action.items()
            if name in actions
        }

        def mask(batch: Batch[Tensor]) -> Batch[Tensor]:
            labels = batch.labels
            times = batch.times.repeat_interleave(labels.offsets.diff())
            known = labels.actions_known.clone()
            for column, spans in left_out.items():
                for start, stop in spans:
                    known[:, column] &= (times < start) | (stop <= times)
            known = known.pin_memory() if labels.actions_known.is_pinned() else known
            return replace(batch, labels=replace(labels, actions_known=known))

        return mask

    def _spans_of(self, lake: str, own: "Part") -> list[Span]:
        """The times of an action's own examples, among all those of this part."""
        spans = []
        for is_own, run in groupby(self.days, lambda day: bool(own.spans(day))):
            if is_own:
                days = list(run)
                ends = (occupied(lake, d, self.versions[d], [ALWAYS]) for d in (days[0], days[-1]))
                [(start, _)], [(_, stop)] = ends
                spans.append((max(start, own.start or start), min(stop, own.stop or stop)))
        return without([(a, b) for a, b in spans if a < b], chain(*own.gaps.values()))

    def __str__(self) -> str:
        if own := [(n, p) for n, p in self.by_action.items() if any(map(p.spans, p.days))]:
            return " and ".join(f"{part} for {name}" for name, part in own)
        first, last = self.days[0], self.days[-1]
        days = first if first == last else f"{first} to {last}"
        is_whole = self.start is None and self.stop is None and not self.gaps
        return days if is_whole else f"part of {days}"


@dataclass(frozen=True)
class Split:
    train: Part
    valid: Part
    test: Part

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**{name: Part.from_json(part) for name, part in stored.items()})

    @property
    def versions(self) -> dict[str, str]:
        """The shard set of each day of any part."""
        return self.train.versions | self.valid.versions | self.test.versions

    @property
    def untrained(self) -> list[str]:
        """The actions that have too little mature data to be trained and judged."""
        return [name for name, part in self.test.by_action.items() if not part.versions]


def split_lake(
    lake: str, rule: SplitRule, days: DayRange = (None, None), heads: HeadConfig | None = None
) -> Split:
    """Splits the days that are mature, for each trained action by itself.

    So a fresh day trains a quick action while a slow one's labels are still open. An example that
    is held out for one action trains none, since one label tells much of another. Only the first
    action must have a mature day.
    """
    heads, snapshot = heads or HeadConfig(), Snapshot.open(lake, days)
    first, *further = heads.tasks(snapshot.schema.actions)
    splits = {first.name: _split_days(lake, rule, _mature_versions(lake, snapshot, first))}
    if not further:
        return splits[first.name]
    for task in further:
        try:
            splits[task.name] = _split_days(lake, rule, _mature_versions(lake, snapshot, task))
        except (ImmatureError, _TooFewTimesError):
            splits[task.name] = Split(Part({}), Part({}), Part({}))

    held_out = [part for split in splits.values() for part in (split.valid, split.test)]
    kept = {
        name: {
            day: without(split.train.spans(day), chain(*(part.spans(day) for part in held_out)))
            for day in split.train.days
        }
        for name, split in splits.items()
    }
    return Split(
        training_part(lake, snapshot.versions, kept),
        Part.covering({name: split.valid for name, split in splits.items()}),
        Part.covering({name: split.test for name, split in splits.items()}),
    )


def last_closed_day(lake: str, heads: HeadConfig) -> str:
    """The newest day on which a trained action has no label that is still masked."""
    snapshot, closed = Snapshot.open(lake), list[str]()
    for task in heads.tasks(snapshot.schema.actions):
        needed = _needed_actions(snapshot, task)
        mature = snapshot.mature_days(needed)
        closed += mature[:-_DAYS_TO_WAIT]
        closed += [d for d in mature[-_DAYS_TO_WAIT:] if not snapshot.has_masked_labels(d, needed)]
    if not closed:
        raise ImmatureError(f"{lake}: every day still has masked labels")
    return max(closed)


def training_part(
    lake: str, versions: dict[str, str], by_action: dict[str, dict[str, list[Span]]]
) -> Part:
    """The part that holds each action's spans of each day, and no other example."""

    def holding(*wanted: dict[str, list[Span]]) -> Part:
        days, gaps = {}, {}
        for day, version in versions.items():
            spans = [span for of_action in wanted for span in of_action.get(day, [])]
            if ALWAYS in spans or occupied(lake, day, version, spans):
                days[day] = version
                if left_out := occupied(lake, day, version, without([ALWAYS], spans)):
                    gaps[day] = left_out
        return Part(days, gaps=gaps)

    whole = holding(*by_action.values())
    own = {name: holding(spans) for name, spans in by_action.items()}
    return whole if all(part == whole for part in own.values()) else replace(whole, by_action=own)


def _split_days(lake: str, rule: SplitRule, versions: dict[str, str]) -> Split:
    mature = list(versions)
    held_out = rule.valid_days + rule.test_days
    if len(mature) > held_out:
        parts = mature[:-held_out], mature[-held_out : -rule.test_days], mature[-rule.test_days :]
        return Split(*(Part({day: versions[day] for day in part}) for part in parts))

    times = Snapshot.open(lake, mature).request_times()
    share = max(round(rule.fraction * len(times)), 1)
    if 2 * share >= len(times) or not times[0] < times[-2 * share] < times[-share]:
        raise _TooFewTimesError(
            f"{lake}: its {len(times)} requests have too few distinct times to be split into "
            "training, validation and test parts; build more days"
        )
    valid, test = int(times[-2 * share]), int(times[-share])
    return Split(Part(versions, None, valid), Part(versions, valid, test), Part(versions, test))


def _needed_actions(snapshot: Snapshot, task: Task) -> list[str]:
    return [task.name] if task.given is None else [task.name, snapshot.schema.actions[task.given]]


def _mature_versions(lake: str, snapshot: Snapshot, task: Task) -> dict[str, str]:
    """The shard set of each day on which the labels that a task needs are mostly unmasked."""
    named = _needed_actions(snapshot, task)
    mature = {day: snapshot.versions[day] for day in snapshot.mature_days(named)}
    if not mature:
        raise ImmatureError(
            f"{lake}: most {' or '.join(named)} labels are still masked on every day. "
            "Build again once their windows have closed, or mark a finished source `complete`"
        )
    return mature
