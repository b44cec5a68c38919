"""A batch's fields by path: through structs, JSON text, named values and exploded lists."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from ctxunits.pipelines.sources import values
from ctxunits.pipelines.sources.expressions import Path
from ctxunits.pipelines.sources.json_lines import decode_text
from ctxunits.pipelines.sources.layout import Layout, find_name
from ctxunits.schemas.config.sources import Pairs
from ctxunits.schemas.tables import Reason


@dataclass(frozen=True)
class Fault:
    """Why some rows of a batch must be set aside."""

    rows: pl.Series
    reason: Reason
    detail: str
    shown: pl.Series | None = None
    """The values at fault, to follow the detail."""


class Fields:
    """Holds only the fields that the layout reads, so that exploding copies no more than those."""

    def __init__(self, frame: pl.DataFrame, layout: Layout) -> None:
        self.height = frame.height
        self.names = frame.columns
        self.faults: list[Fault] = []
        self._layout = layout
        self._columns: dict[Path, pl.Series | None] = {}
        self._origins: dict[Path, np.ndarray] = (
            {(): np.arange(frame.height)} if layout.exploded else {}
        )
        """For each row: the raw row, and the entry of each exploded list, that it came from."""
        self._frame = frame
        self._open(())

    def get(self, path: Path) -> pl.Series | None:
        """A value for each row, or None if the batch has no such field."""
        return self._columns.get(path)

    def keep(self, rows: pl.Series) -> None:
        self._take(rows.arg_true().to_numpy())

    def fault(
        self, rows: pl.Series, reason: Reason, detail: str, shown: pl.Series | None = None
    ) -> None:
        if rows.any():
            self.faults.append(Fault(rows.fill_null(False), reason, detail, shown))

    def list_of(self, path: Path) -> Path:
        """The innermost exploded list that holds this field, or () if none does."""
        holders = (other for other in self._layout.exploded if path[: len(other)] == other)
        return max(holders, key=len, default=())

    def order_within(self, holder: Path) -> pl.Series:
        """Each row's place, from 1, among those from the same entry of a list, or raw row."""
        origin = self._origins.get(holder, self._origins[()])
        # The row that stands for an empty list takes no place.
        empty = [f.rows.to_numpy() for f in self.faults if f.reason == Reason.NOTHING_SHOWN]
        counts = ~np.any([np.zeros(self.height, bool), *empty], axis=0)
        seen = np.cumsum(counts)
        before = np.where(np.diff(origin, prepend=-1) != 0, seen - counts, 0)
        return pl.Series(seen - np.maximum.accumulate(before))

    def _open(self, *holders: Path) -> None:
        """Resolves the fields directly in these lists' entries, then explodes the lists in them."""
        inner = [
            path
            for path in self._layout.exploded
            if path not in holders and self.list_of(path[:-1]) in holders
        ]
        resolved = {holder: self._columns[holder] for holder in holders if holder}
        for path in sorted(self._layout.paths):
            if path in inner or self.list_of(path) in holders:
                self._columns[path] = self._resolve(path, resolved)
        for holder in holders:
            entries = self._columns.get(holder)
            if entries is not None and isinstance(entries.dtype, pl.Struct):
                # Its members are held one by one by now, so a stand-in is all that needs copying.
                self._columns[holder] = entries.is_not_null().to_frame("entry").to_struct()
        if inner:
            self._explode(inner)
            self._open(*inner)

    def _resolve(self, path: Path, resolved: dict[Path, pl.Series | None]) -> pl.Series | None:
        if path not in resolved:
            name = None if self.list_of(path[:-1]) else find_name(".".join(path), self.names)
            column: pl.Series | None = None
            if name is not None:
                column = self._frame[name]
            elif len(path) > 1 and (parent := self._resolve(path[:-1], resolved)) is not None:
                if values.is_text(parent) and path[:-1] not in self._layout.exploded:
                    parent = resolved[path[:-1]] = self._decode(parent, path[:-1])
                column = _member(parent, path[-1], self._layout.pairs.get(path[:-1]))
            if column is not None:
                column = column.alias("")  # Polars takes a name such as `*` for a pattern.
            delimiter = self._layout.delimiters.get(path)
            if column is not None and delimiter and not values.is_list(column):
                pieces = values.to_text(column).str.split(delimiter)
                column = pieces.list.filter(pl.element() != "") if delimiter == " " else pieces
            resolved[path] = column
        return resolved[path]

    def _decode(self, text: pl.Series, path: Path) -> pl.Series:
        type_of = partial(self._layout.json_type, path, decoding=True)
        text = text.cast(pl.String)
        decoded, garbled = decode_text(text, type_of, self._layout.limits.nesting)
        self.fault(garbled, Reason.UNREADABLE, f"{'.'.join(path)} is not JSON")
        return decoded

    def _as_list(self, path: Path) -> pl.Series | None:
        column = self._columns[path]
        if column is None:
            return None
        has_members = any(other[:-1][: len(path)] == path for other in self._layout.paths)
        if has_members and values.is_text(column):
            return self._decode(column, path)
        lists = values.to_list(column)
        if lists.null_count() > column.null_count():
            cut = lists.is_null() & ~values.is_blank(column)
            self.fault(cut, Reason.UNREADABLE, f"{'.'.join(path)} is not a whole list")
        return lists

    def _explode(self, paths: list[Path]) -> None:
        lists = {path: found for path in paths if (found := self._as_list(path)) is not None}
        names = " and ".join(".".join(path) for path in paths)
        lengths = {path: found.list.len().fill_null(0).to_numpy() for path, found in lists.items()}
        longest = np.max([np.zeros(self.height, np.int64), *lengths.values()], axis=0)
        uneven = np.zeros(self.height, bool)
        for length in lengths.values():
            uneven |= (length != longest) & (length > 0)
        raw = self._origins[()]
        too_long = np.bincount(raw, longest)[raw] > self._layout.limits.list_length
        self.fault(pl.Series(too_long), Reason.OVER_LIMIT, f"limits.list_length: {names}")
        self.fault(pl.Series(uneven), Reason.UNREADABLE, f"{names} differ in length")
        empty = Reason.NOTHING_SHOWN if self._layout.source.role == "exposures" else Reason.NO_ITEM
        items = self._layout.paths_of("columns.item_id")
        if any(item[: len(path)] == path for path in paths for item in items):
            self.fault(pl.Series(longest == 0), empty, f"{names} is empty")

        # A row with no entries stays as one row of nulls, so that it is still counted.
        counts = np.where(too_long | uneven, 0, longest)
        repeats = np.maximum(counts, 1)
        parents = np.repeat(np.arange(self.height), repeats)
        place = np.arange(len(parents)) - (np.cumsum(repeats) - repeats)[parents]
        self._columns.update(dict.fromkeys(paths))
        self._take(parents)
        for path, found in lists.items():
            entries = found.explode(empty_as_null=False, keep_nulls=False)
            length = lengths[path].astype(np.int64)
            if not np.array_equal(length, repeats) or not counts.all():
                index = pl.Series((np.cumsum(length) - length)[parents] + place)
                absent = pl.Series(((counts == 0) | (length == 0))[parents])
                entries = entries.gather(values.null_where(index, absent))
            self._columns[path] = entries
            self._origins[path] = np.arange(self.height)

    def _take(self, rows: np.ndarray) -> None:
        index = pl.Series(rows).cast(pl.get_index_type())
        self.height = len(rows)
        self._columns = {
            path: None if column is None else column.gather(index)
            for path, column in self._columns.items()
        }
        self._origins = {path: origin[rows] for path, origin in self._origins.items()}
        self.faults = [Fault(f.rows.gather(index), f.reason, f.detail) for f in self.faults]


def _field(structs: pl.Series, name: str) -> pl.Series:
    numbered = structs.struct.rename_fields([str(at) for at in range(len(structs.struct.fields))])
    return numbered.struct.field(str(structs.struct.fields.index(name)))


def _member(parent: pl.Series, name: str, pairs: Pairs | None) -> pl.Series | None:
    if isinstance(parent.dtype, pl.Map):
        parent, pairs = parent.map.entries(), Pairs(name="key")
    if isinstance(parent.dtype, pl.Struct):
        found = find_name(name, parent.struct.fields)
        return None if found is None else _field(parent, found)
    if not isinstance(parent.dtype, pl.List) or not isinstance(parent.dtype.inner, pl.Struct):
        return None
    members, entry = [field.name for field in parent.dtype.inner.fields], pl.element().struct
    if members == ["key", "value"] and name not in members:
        pairs = Pairs(name="key")  # A map, as Spark hands it over.
    if pairs is None:
        found = find_name(name, members)
        return None if found is None else values.each_entry(parent, lambda e: _field(e, found))
    if not {pairs.name, pairs.value} <= set(members):
        return None
    named = parent.list.filter(entry.field(pairs.name).cast(pl.String) == name)
    return named.list.first().struct.field(pairs.value) if named.list.len().sum() else None
