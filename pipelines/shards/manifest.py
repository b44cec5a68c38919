"""What describes stored shards: a shard set's manifest, and the pointer that publishes a day.

Days are ISO text, and paths are relative to the lake.
"""

from dataclasses import asdict, dataclass, field
from operator import add
from typing import Any, Self

from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.schemas.features import FeatureSchema

FORMAT_VERSION = 1


@dataclass(frozen=True)
class DayCounts:
    requests: int = 0
    examples: int = 0
    candidates: int = 0
    shown: int = 0
    """The candidates that were shown."""
    unmasked: int = 0
    """The shown candidates whose main label is known."""
    others: dict[str, int] = field(default_factory=dict)
    """The same for each further action. Release 0.1.0 did not count those."""

    def __add__(self, other: "DayCounts") -> "DayCounts":
        *mine, _ = vars(self).values()
        *theirs, _ = vars(other).values()
        names = {**self.others, **other.others}
        others = {name: self.others.get(name, 0) + other.others.get(name, 0) for name in names}
        return DayCounts(*map(add, mine, theirs), others=others)  # type: ignore[misc]


@dataclass(frozen=True)
class Span:
    """A range of a shard's bytes, and their XXH3 checksum."""

    offset: int
    size: int
    checksum: str


@dataclass(frozen=True)
class BlockEntry:
    """Where one sample of a shard lies. Its three spans are read apart, and cover all its bytes."""

    index: Span
    requests: Span
    data: Span
    days: tuple[str, ...]


@dataclass(frozen=True)
class ShardEntry:
    path: str
    size: int
    blocks: tuple[BlockEntry, ...]
    days: dict[str, DayCounts]
    domains: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        blocks = tuple(
            BlockEntry(
                Span(**block["index"]),
                Span(**block["requests"]),
                Span(**block["data"]),
                tuple(block["days"]),
            )
            for block in stored["blocks"]
        )
        days = {day: DayCounts(**counts) for day, counts in stored["days"].items()}
        return cls(stored["path"], stored["size"], blocks, days, tuple(stored["domains"]))


@dataclass(frozen=True)
class Manifest:
    name: str
    schema: FeatureSchema
    rules: ExampleRules
    fingerprint: str
    shards: tuple[ShardEntry, ...]

    def counts(self, day: str) -> DayCounts:
        return sum((shard.days.get(day, DayCounts()) for shard in self.shards), DayCounts())

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(
            stored["name"],
            FeatureSchema.from_json(stored["schema"]),
            ExampleRules(**stored["rules"]),
            stored["fingerprint"],
            tuple(map(ShardEntry.from_json, stored["shards"])),
        )


@dataclass(frozen=True)
class Pointer:
    day: str
    shard_set: str
    delta_version: int = -1
    build: dict[str, Any] = field(default_factory=dict)
    """What the build records of the day, such as its as-of time. Readers of shards ignore it."""

    @property
    def sets(self) -> tuple[str, ...]:
        """The names of all the shard sets that the day needs."""
        return (self.shard_set,)
