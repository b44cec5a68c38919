"""Which examples train, validate and test. Splits are by time, over mature days."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ctxunits.model.loader import ShardLoader
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import InputError

DayRange = tuple[str | None, str | None]
"""The first and last day as ISO text; None leaves that end open."""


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

    @property
    def days(self) -> list[str]:
        return sorted(self.versions)

    def loader(self, lake: str, **options: Any) -> ShardLoader:
        times = self.start, self.stop
        return ShardLoader(lake, days=self.days, times=times, versions=self.versions, **options)

    def follows(self, other: "Part") -> bool:
        if self.start is not None and other.stop is not None:
            return self.start >= other.stop
        return self.days[0] > other.days[-1]

    def __str__(self) -> str:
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
        return cls(**{name: Part(**part) for name, part in stored.items()})


def split_lake(
    lake: str,
    rule: SplitRule,
    days: DayRange = (None, None),
    actions: Sequence[str | None] = (None,),
) -> Split:
    """Splits the days that are mature for the actions to be trained. None is the first action."""
    versions = _mature_versions(lake, days, actions)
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


def _mature_versions(lake: str, days: DayRange, actions: Sequence[str | None]) -> dict[str, str]:
    """The shard set of each day in the range on which those labels are mostly unmasked."""
    snapshot = Snapshot.open(lake, days)
    known = snapshot.schema.actions
    # A name that is no action's is the network's to refuse.
    named = [action or known[0] for action in actions if action in (None, *known)]
    mature = {day: snapshot.versions[day] for day in snapshot.mature_days(named)}
    if not mature:
        raise InputError(
            f"{lake}: most {' or '.join(named)} labels are still masked on every day. "
            "Build again once their windows have closed, or mark a finished source `complete`"
        )
    return mature


def after(lake: str, part: Part, earlier: Part) -> Part | None:
    """What follows an earlier run's training part in this one, if anything does."""
    if earlier.stop is None:
        versions = {day: name for day, name in part.versions.items() if day > earlier.days[-1]}
        return Part(versions, part.start, part.stop) if versions else None
    times = Snapshot.open(lake, part.days).request_times()
    is_new = (times >= earlier.stop) & (part.stop is None or times < part.stop)
    return Part(part.versions, earlier.stop, part.stop) if is_new.any() else None
