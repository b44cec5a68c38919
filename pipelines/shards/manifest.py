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

    @property
    def mature(self) -> bool:
        """Whether the main label is mostly unmasked, so that the day can be trained on."""
        return 2 * self.unmasked > self.shown

    def __add__(self, other: "DayCounts") -> "DayCounts":
        return DayCounts(*map(add, vars(self).values(), vars(other).values()))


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
    delta_version: int
    build: dict[str, Any] = field(default_factory=dict)
    """What the build records of the day, such as its as-of time. Readers of shards ignore it."""
