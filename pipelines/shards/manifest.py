"""What describes stored shards: a shard set's manifest, and the pointer that publishes a day.

Days are ISO text, and paths are relative to the lake.
"""

from dataclasses import asdict, dataclass, field
from operator import add
from typing import Any, Literal, Self

from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.schemas.features import FeatureSchema

FORMAT_VERSION = 2
"""Version 1 had only sets that stand alone, and none of the fields that have a default here."""

Hashes = tuple[int, int]
"""The least and the greatest of a range of users' hashes."""
ALL_HASHES = (-(2**63), 2**63 - 1)


def share_of(hashes: Hashes) -> float:
    """The share of all hashes that a range has."""
    return (hashes[1] - hashes[0] + 1) / 2**64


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
    """Where one sample of a shard lies. Its spans can be read apart."""

    index: Span
    requests: Span
    data: Span
    days: tuple[str, ...]
    hashes: Hashes = ALL_HASHES
    repeated: int = 0
    """How many of a base's first units here are copies, from the blocks before."""
    history: Span | None = None
    """A lighter copy of a layer's block for later days, with no candidates."""


@dataclass(frozen=True)
class ShardEntry:
    path: str
    size: int
    blocks: tuple[BlockEntry, ...]
    days: dict[str, DayCounts]
    domains: tuple[str, ...]
    outline: Span | None = None
    newest: int = 2**63 - 1
    """When the last of its units became known."""
    memory: int = 0
    """The bytes of its blocks' tables in memory."""

    @property
    def spans(self) -> list[Span]:
        """All its spans in order. Together they cover every byte."""
        of_blocks = (s for b in self.blocks for s in (b.index, b.requests, b.data, b.history))
        return [span for span in (*of_blocks, self.outline) if span]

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
                tuple(block.get("hashes", ALL_HASHES)),
                block.get("repeated", 0),
                block.get("history") and Span(**block["history"]),
            )
            for block in stored["blocks"]
        )
        days = {day: DayCounts(**counts) for day, counts in stored["days"].items()}
        parsed: dict[str, Any] = {
            "blocks": blocks,
            "days": days,
            "domains": tuple(stored["domains"]),
        }
        parsed["outline"] = stored.get("outline") and Span(**stored["outline"])
        return cls(**stored | parsed)


@dataclass(frozen=True)
class Link:
    """A set from which a layer takes history."""

    shard_set: str
    day: str
    """The last day whose units it gives. A base may hold later ones, which have since changed."""
    until: int
    """The end of that day."""


@dataclass(frozen=True)
class Manifest:
    """What a shard set holds.

    | `kind`     | Holds                                                                   |
    | ---------- | ----------------------------------------------------------------------- |
    | standalone | Targets, and the histories that they need                               |
    | base       | The same, and also all that the targets of any later day can need       |
    | layer      | The units of one day. Its targets' histories go on in the `history` sets |
    """

    name: str
    schema: FeatureSchema
    rules: ExampleRules
    fingerprint: str
    shards: tuple[ShardEntry, ...]
    kind: Literal["standalone", "base", "layer"] = "standalone"
    history: tuple[Link, ...] = ()
    """A layer's base, and then the layers before it."""
    start: int = 0
    """The time from which a base or a layer holds every unit."""
    ranges: int = 1
    """Into how many equal ranges of the user's hash a layer is cut."""
    stamps: dict[str, str] = field(default_factory=dict)
    """For each day up to which later days may use it, a fingerprint of what it was made from."""

    @property
    def memory(self) -> int:
        return sum(shard.memory for shard in self.shards)

    def counts(self, day: str) -> DayCounts:
        return sum((shard.days.get(day, DayCounts()) for shard in self.shards), DayCounts())

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        parsed: dict[str, Any] = {
            "schema": FeatureSchema.from_json(stored["schema"]),
            "rules": ExampleRules(**stored["rules"]),
            "shards": tuple(map(ShardEntry.from_json, stored["shards"])),
            "history": tuple(Link(**link) for link in stored.get("history", ())),
        }
        return cls(**stored | parsed)


@dataclass(frozen=True)
class Pointer:
    day: str
    shard_set: str
    delta_version: int = -1
    build: dict[str, Any] = field(default_factory=dict)
    """What the build records of the day, such as its as-of time. Readers of shards ignore it."""
    history: list[str] = field(default_factory=list)
    """The names in the set's own `history`, so that upkeep needs no manifest to find them."""

    @property
    def sets(self) -> tuple[str, ...]:
        """The names of all the shard sets that the day needs."""
        return (*self.history, self.shard_set)
