"""A user's encoded units as plain arrays, which the gather reads with no conversion.

Arrow takes some microseconds for each call on a column, and a request makes hundreds. These arrays
are cut, joined to a target and opened from a store's bytes with next to none.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from ctxunits.pipelines.features.featurizing import derived_of_units
from ctxunits.pipelines.features.item_statistics import Tallies
from ctxunits.pipelines.shards.columns import NEVER, Coded, Stack, Values, decode
from ctxunits.pipelines.shards.join import Joined
from ctxunits.pipelines.shards.runs import Array, offsets_of
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.pipelines.stages.nesting import logged_features
from ctxunits.schemas.batch import UNKNOWN_POSITION, Lists
from ctxunits.schemas.config import Config
from ctxunits.schemas.derived import ITEM_STATISTICS
from ctxunits.schemas.features import MISSING_ID, Feature

Columns = Mapping[str, Values]

_ONE_TIMELINE = np.zeros(1, np.int64)


@dataclass(frozen=True)
class HistoryArrays:
    """The columns of `Timelines` that a history needs, by the same names, with the ids hashed."""

    units: Columns = field(default_factory=lambda: dict.fromkeys(("known", "rows"), _no_rows()))
    items: Columns = field(default_factory=dict)

    @classmethod
    def of(cls, encoded: Timelines, config: Config) -> Self:
        """Converts timelines that have no candidates, and whose features are encoded."""
        of_units, of_items = Stack([encoded.units]), Stack([encoded.items])
        units: dict[str, Values] = {
            **{name: of_units.numbers(name, np.int64) for name in ("time", "known", "rows")},
            "event": of_units.numbers("event", np.bool_),
            "domain": of_units.hashes("domain"),
        }
        items: dict[str, Values] = {
            "item_id": of_items.hashes("item_id"),
            "time": of_items.numbers("time", np.int64),
            "position": of_items.numbers("position", np.int16, UNKNOWN_POSITION),
        }
        for name in encoded.items.column_names:
            if name.startswith(("action.", "known.")):
                items[name] = of_items.numbers(name, np.int64, NEVER)
        for feature in logged_features(config):
            stack, columns = (of_items, items) if feature.scope == "item" else (of_units, units)
            column = stack.feature(feature)
            values = decode(column.table, column.codes) if isinstance(column, Coded) else column
            columns[f"feature.{feature.name}"] = values
        return cls(units, items)

    def __len__(self) -> int:
        return len(self._numbers("rows"))

    def before(self, time: int) -> Self:
        """Returns one user's units that were known strictly before a time."""
        count = int(self._numbers("known").searchsorted(time))
        if count == len(self):
            return self
        rows = int(self._numbers("rows")[:count].sum())
        return type(self)(_cut(self.units, 0, count), _cut(self.items, 0, rows))

    def split(self, bounds: Array) -> list[Self]:
        """Returns the units from each of these places up to the next."""
        units, rows = bounds.tolist(), offsets_of(self._numbers("rows"))[bounds].tolist()
        return [
            type(self)(_cut(self.units, *units[at : at + 2]), _cut(self.items, *rows[at : at + 2]))
            for at in range(len(units) - 1)
        ]

    def arrays(self) -> dict[str, Array]:
        """Returns every array under a name of its own, for `from_arrays`."""
        named: dict[str, Array] = {}
        for table, columns in (("units", self.units), ("items", self.items)):
            for name, column in columns.items():
                parts = vars(column) if isinstance(column, Lists) else {"": column}
                named |= {f"{table}/{p}/{name}": a for p, a in parts.items() if a is not None}
        return named

    @classmethod
    def from_arrays(cls, named: Mapping[str, Array]) -> Self:
        tables: dict[str, dict[str, Values]] = {"units": {}, "items": {}}
        for key, array in named.items():
            table, part, name = key.split("/", 2)
            if not part:
                tables[table][name] = array
            elif part == "values":
                offsets, weights = (f"{table}/{other}/{name}" for other in ("offsets", "weights"))
                tables[table][name] = Lists(array, named[offsets], named.get(weights))
        return cls(**tables)

    def followed_by(self, target: Timelines, config: Config, counts: Tallies | None) -> Joined:
        """Returns these units and then an encoded target, with the derived features of both."""
        rows = int(self._numbers("rows").sum())
        units = _Chain(self.units, len(self), Stack([target.units]), len(target.units))
        items = _Chain(self.items, rows, Stack([target.items]), len(target.items))
        units.last["user_id"] = units.target.hashes("user_id").repeat(len(self) + 1)
        joined = _Chained([], None, _ONE_TIMELINE, stacks=(units, items))
        units.last |= derived_of_units(joined, config)
        if config.features.derived.item_statistics:
            tallies = np.zeros((len(target.items), 1 + len(config.action_names)), np.float32)
            if counts is not None:
                times, lengths = (units.numbers(name, np.int64)[-1:] for name in ("time", "rows"))
                tallies = counts.look_up(items.hashes("item_id")[rows:], times, lengths)
            items.last[f"feature.{ITEM_STATISTICS}"] = tallies
        return joined

    def _numbers(self, name: str) -> Array:
        return np.asarray(self.units[name])


class _Chain(Stack):
    """The rows of a history's units or items, and then those of its target."""

    def __init__(self, history: Columns, rows: int, target: Stack, target_rows: int) -> None:
        self._history: Mapping[str, Any] = history
        self._rows, self._total, self.target = rows, rows + target_rows, target
        self.last: dict[str, Array] = {}
        """Columns that are at hand. A matrix may be shorter, and is then of the last rows."""

    def __contains__(self, name: str) -> bool:
        return name in self.last or name in self._history or name in self.target

    def numbers(
        self, name: str, dtype: DTypeLike, missing: float = 0, out: Array | None = None
    ) -> Array:
        if out is None and name in self.last:
            return self.last[name]
        out = np.empty(self._total, dtype) if out is None else out
        out[: self._rows] = self._history.get(name, missing)
        if name in self.target:
            self.target.numbers(name, dtype, missing, out[self._rows :])
        else:
            out[self._rows :] = missing
        return out

    def hashes(self, name: str) -> Array:
        if name not in self.last:
            hashes = self.last[name] = np.empty(self._total, np.int64)
            hashes[: self._rows] = self._history.get(name, MISSING_ID)
            hashes[self._rows :] = self.target.hashes(name)
        return self.last[name]

    def coded(self, feature: Feature) -> Coded:
        name = f"feature.{feature.name}"
        if name in self.last:
            table = np.concatenate([self.last[name], np.full((1, feature.width), np.nan, "f4")])
            codes = np.arange(len(table) - 1 - self._total, len(table) - 1, dtype=np.int32)
            return Coded(np.maximum(codes, -1), table)
        own, codes = self.target.coded(feature), np.full(self._total, -1, np.int32)
        if name not in self._history:
            codes[self._rows :] = own.codes
            return Coded(codes, own.table)
        codes[: self._rows] = np.arange(self._rows)
        np.add(own.codes, self._rows, out=codes[self._rows :], where=own.codes >= 0)
        return Coded(codes, _concatenate(self._history[name], own.table))


@dataclass(frozen=True, kw_only=True)
class _Chained(Joined):
    stacks: tuple[_Chain, _Chain]

    def __len__(self) -> int:
        return len(self.units.hashes("user_id"))

    @property
    def units(self) -> Stack:
        return self.stacks[0]

    @property
    def items(self) -> Stack:
        return self.stacks[1]


def _no_rows() -> Array:
    return np.empty(0, np.int64)


def _cut(columns: Columns, start: int, stop: int) -> Columns:
    def cut(column: Values) -> Values:
        if not isinstance(column, Lists):
            return column[start:stop]
        offsets = column.offsets[start : stop + 1]
        own = slice(offsets[0], offsets[-1])
        weights = None if column.weights is None else column.weights[own]
        return Lists(column.values[own], offsets - offsets[0], weights)

    return {name: cut(column) for name, column in columns.items()}


def _concatenate(first: Any, second: Any) -> Values:
    if not isinstance(first, Lists):
        return np.concatenate([first, second])
    offsets = np.concatenate([first.offsets[:-1], second.offsets + first.offsets[-1]])
    weights = None if first.weights is None else np.concatenate([first.weights, second.weights])
    return Lists(np.concatenate([first.values, second.values]), offsets, weights)
