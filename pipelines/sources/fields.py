"""A batch's fields by path: through structs, JSON text, named values and exploded lists."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from ctxunits.pipelines.sources import values
from ctxunits.pipelines.sources.batches import ROW_NUMBER
from ctxunits.pipelines.sources.expressions import Path
from ctxunits.pipelines.sources.json_lines import decode_text
from ctxunits.pipelines.sources.layout import Layout, find_name
from ctxunits.schemas.config.sources import Pairs
from ctxunits.schemas.tables import Reason

DETAIL_LENGTH = 200


@dataclass(frozen=True)
class Fault:
    """Why some rows of a batch must be set aside."""

    rows: pl.Series
    reason: Reason
    detail: str
    shown: pl.Series | None = None
    """The values at fault, to follow the detail."""

    def at(self, rows: pl.Series) -> "Fault":
        shown = None if self.shown is None else self.shown.gather(rows)
        return Fault(self.rows.gather(rows), self.reason, self.detail, shown)


class Fields:
    """The values of each field. Exploding and filtering only note where a row's values are."""

    def __init__(self, frame: pl.DataFrame, layout: Layout) -> None:
        self.height = frame.height
        self.names = frame.columns
        self.faults: list[Fault] = []
        self._layout = layout
        self._columns: dict[Path, pl.Series | None] = {}
        """Each field, with a value for each raw row, or for each entry of its list."""
        self._origins: dict[Path, np.ndarray] = {(): np.arange(frame.height, dtype=np.uint32)}
        """For each row: the raw row, and the entry of each exploded list, that it came from."""
        self._is_raw = True
        self._frame = frame
        self._open(())

    def has(self, path: Path) -> bool:
        return self._columns.get(path) is not None

    def has_values(self, path: Path) -> bool:
        return (column := self._columns.get(path)) is not None and column.count() > 0

    def get(self, path: Path) -> pl.Series | None:
        """Returns a value for each row, or None if the batch has no such field."""
        column = self._columns.get(path)
        if column is None or self._is_raw:
            return column
        return column.rechunk().gather(pl.Series(self._origins[self.list_of(path)]))

    def row_numbers(self) -> pl.Series | None:
        """Returns the number of the raw row that each row came from, if the batch is numbered."""
        return self._frame[ROW_NUMBER][self._origins[()]] if ROW_NUMBER in self.names else None

    def once_per_entry(self, paths: Iterable[Path], read: Callable[[], pl.Series]) -> pl.Series:
        """Returns what `read` gives from these fields, reading rows that share values as one.

        Else a list of 500 items would have its query trimmed, and copied, 500 times.
        """
        if not self._layout.exploded or not self.height:
            return read()
        holders = {(), *(self.list_of(path) for path in paths if self.has(path))}
        starts = np.any([np.diff(self._origins[one], prepend=-1) != 0 for one in holders], axis=0)
        if starts.all():
            return read()
        of_all_rows, self.faults = (self.height, self._origins, self.faults), []
        self._take(np.flatnonzero(starts))
        column, found = read(), self.faults
        self.height, self._origins, self.faults = of_all_rows
        runs = pl.Series(np.cumsum(starts, dtype=np.uint32) - 1)
        self.faults += [fault.at(runs) for fault in found]
        return column.rechunk().gather(runs)

    def keep(self, rows: pl.Series) -> None:
        self._take(rows.arg_true().to_numpy())

    def fault(
        self, rows: pl.Series, reason: Reason, detail: str, shown: pl.Series | None = None
    ) -> None:
        if not rows.any():
            return
        if shown is None or shown.dtype.is_nested():
            start = None
        else:
            text = values.to_text(shown) if shown.dtype == pl.Binary else shown.cast(pl.String)
            start = text.str.head(DETAIL_LENGTH).str.strip_chars_end()
        self.faults.append(Fault(rows.fill_null(False), reason, detail, start))

    def list_of(self, path: Path) -> Path:
        """Returns the innermost exploded list that holds this field, or () if none does."""
        holders = (other for other in self._layout.exploded if path[: len(other)] == other)
        return max(holders, key=len, default=())

    def order_within(self, holder: Path) -> pl.Series:
        """Returns each row's place, from 1, among those of the same list entry or raw row."""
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
        decoded, garbled = decode_text(text, type_of, self._layout)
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
        self._take(parents)
        for path, found in lists.items():
            entries = values.entries_of(found)
            length = lengths[path].astype(np.int64)
            if not np.array_equal(length, repeats) or not counts.all():
                index = pl.Series((np.cumsum(length) - length)[parents] + place)
                absent = pl.Series(((counts == 0) | (length == 0))[parents])
                entries = entries.gather(values.null_where(index, absent))
            self._columns[path] = entries
            self._origins[path] = np.arange(self.height, dtype=np.uint32)

    def _take(self, rows: np.ndarray) -> None:
        self.height, self._is_raw = len(rows), False
        self._origins = {path: origin[rows] for path, origin in self._origins.items()}
        self.faults = [fault.at(pl.Series(rows)) for fault in self.faults]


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
