"""The feature schema: what shards store and what a model may read."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

Scope = Literal["item", "context", "user"]
Kind = Literal["categorical", "numeric", "ids", "text", "vector"]
ID_KINDS = ("categorical", "ids", "text")

MISSING_ID = 0
"""Stands for a missing categorical value. A missing number is NaN, and a missing list is empty."""

REQUEST_TOKEN = "request"
"""The context token that holds the domain, and any context feature that names no other."""


@dataclass(frozen=True)
class Feature:
    """One model input, read from the logs or derived from them.

    | kind        | in a batch, for N rows                                  |
    | ----------- | ------------------------------------------------------- |
    | categorical | int64 [N], the hash of the value's text                 |
    | numeric     | float32 [N], or [N, width] for a family of statistics   |
    | ids, text   | `Lists` of int64 hashes: of each id, or of each token   |
    | vector      | float32 [N, width]                                      |
    """

    name: str
    scope: Scope
    kind: Kind
    token: str = REQUEST_TOKEN
    """The context token that a context feature joins."""
    width: int = 1
    weighted: bool = False
    """Whether an id list has aligned weights."""
    outcome: bool = False
    """Whether it is a result of showing the item: seen in history once known, never in a target."""
    candidates_only: bool = False
    """Whether an item feature has a row per candidate, where the others have one per item."""


ITEM_ID = Feature("item_id", "item", "categorical")
DOMAIN = Feature("domain", "context", "categorical")


@dataclass(frozen=True)
class FeatureSchema:
    """Every feature of a batch, `ITEM_ID` and `DOMAIN` included. Names are unique across scopes."""

    features: tuple[Feature, ...]
    actions: tuple[str, ...]
    """Action i is bit i of an item's feedback and column i of its labels. The first is the main."""
    domains: tuple[str, ...] = ()
    """The domains seen, sorted. A batch holds their hashes."""

    def of(self, scope: Scope) -> tuple[Feature, ...]:
        return tuple(feature for feature in self.features if feature.scope == scope)

    @property
    def numeric_outcomes(self) -> tuple[Feature, ...]:
        """The outcomes that a batch also holds as labels of its candidates."""
        return tuple(f for f in self.features if f.outcome and f.kind == "numeric")

    @property
    def context_tokens(self) -> tuple[str, ...]:
        return tuple(sorted({feature.token for feature in self.of("context")}))

    @property
    def extra_tokens(self) -> int:
        """The tokens that follow a unit's items: its context tokens, then its user token."""
        return len(self.context_tokens) + 1

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        features = tuple(Feature(**feature) for feature in stored["features"])
        return cls(features, tuple(stored["actions"]), tuple(stored["domains"]))
