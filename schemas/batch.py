"""The packed batch: what the gather makes and every model reads. It has no padding.

An example is its history units, oldest first, and then its target unit. A unit's tokens are its
items, its context tokens and its user token. Arrays are NumPy's in the gather and torch's after
the loader.

Shapes: E examples, U units, I items of all units, C candidates (the items of target units),
A actions, O numeric outcomes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

Array = TypeVar("Array")
Other = TypeVar("Other")

UNKNOWN_POSITION = 0
"""Positions count from 1."""


@dataclass(frozen=True)
class Lists(Generic[Array]):
    """A list of hashes for each of N rows."""

    values: Array  # int64 [V]
    offsets: Array  # int32 [N + 1]
    weights: Array | None = None  # float32 [V]


@dataclass(frozen=True)
class Units(Generic[Array]):
    item_offsets: Array  # int32 [U + 1]
    ages: Array  # float32 [U]: seconds before the example's time; 0 for a target
    features: dict[str, Array | Lists[Array]]  # context and user features, a row per unit
    originals: Array | None = None
    """int32 [U]: an earlier unit that equals this one in all but its age, or else its own number.
    An original is its own. Set this to None if you change a batch's units or items."""


@dataclass(frozen=True)
class Items(Generic[Array]):
    """The units' items. A candidate has no position, feedback or outcome feature here."""

    positions: Array  # int16 [I]
    feedback: Array  # int16 [I]: bit a is set if action a was known at the example's time
    features: dict[str, Array | Lists[Array]]  # a row per item


@dataclass(frozen=True)
class Labels(Generic[Array]):
    """What happened to the candidates. Losses and metrics read these; a network never does."""

    offsets: Array  # int32 [E + 1]: each example's candidates
    exposed: Array  # bool [C]
    exposure_known: Array  # bool [C]: false where the request logged no candidates
    positions: Array  # int16 [C]
    actions: Array  # bool [C, A]
    actions_known: Array  # bool [C, A]: true if shown and the action's window has closed
    delays: Array  # float32 [C]: seconds to the user's next action; NaN if none or not yet known
    outcomes: Array | None = None  # float32 [C, O]: the schema's `numeric_outcomes`, if it has any


@dataclass(frozen=True)
class Batch(Generic[Array]):
    example_ids: Array  # int64 [E]: the same in every build
    request_keys: Array  # int64 [E]: shared by the examples of a split target, as their history is
    times: Array  # int64 [E]: milliseconds in UTC
    example_offsets: Array  # int32 [E + 1]: each example's units
    unit_offsets: Array  # int32 [U + 1]: each unit's tokens, for intra-context attention
    instance_offsets: Array  # int32 [E + 1]: each example's tokens, for inter-context attention
    units: Units[Array]
    items: Items[Array]
    labels: Labels[Array]

    def __len__(self) -> int:
        return len(cast(Any, self.example_ids))

    def map(self, convert: Callable[[Array], Other]) -> "Batch[Other]":
        """Returns the batch with every array converted: `batch.map(lambda array: array.cuda())`."""
        return cast("Batch[Other]", _map_arrays(self, convert))


def _map_arrays(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _map_arrays(part, convert) for name, part in value.items()}
    if isinstance(value, (Batch, Units, Items, Labels, Lists)):
        return type(value)(**_map_arrays(vars(value), convert))
    return None if value is None else convert(value)
