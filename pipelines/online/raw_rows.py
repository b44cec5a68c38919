"""A request's rows as raw columns: dicts are read as the lines of a JSON log would be."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import polars as pl
from pydantic_core import PydanticSerializationError, to_json

from ctxunits.pipelines.sources import values
from ctxunits.pipelines.sources.json_lines import parse_block
from ctxunits.pipelines.sources.layout import Layout
from ctxunits.schemas.errors import InputError

LogRows = Sequence[Mapping[str, Any]] | pl.DataFrame
"""Rows in a log's own fields."""

_SHAPE = bytes.maketrans(b"123456789[}", b"000000000{,")
_DOT = re.compile(rb"\.\d{3}(?<!:\d\d\.\d{3})")  # A time's milliseconds are in no doubt.
_GROUP_OF_THREE = re.compile(_DOT.pattern + rb"(?!\d)")
_LARGE_FLOATS = (b"0e00,", b"0e000,", 16 * b"0" + b".")


class RawRows(NamedTuple):
    frame: pl.DataFrame
    needs_mark: bool
    """Whether the source states no decimal mark, and some text is like 2.500, which may be 2500."""


def parse_rows(rows: LogRows, layout: Layout, where: str, most: int) -> RawRows:
    """Returns the columns that the layout reads. A value's type may vary from row to row."""
    if not isinstance(rows, pl.DataFrame | list | tuple):
        raise InputError(f"{where}: it must be a list of rows")
    if len(rows) > most:
        raise InputError(f"{where}: {len(rows):,} rows are over the limit of {most:,}")
    is_unmarked = layout.source.csv.decimal is None
    if isinstance(rows, pl.DataFrame):
        return RawRows(rows, is_unmarked and any(map(_may_group, rows)))
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        raise InputError(f"{where}: each row must be an object of the log's fields")
    array = _to_json(rows, where)
    if len(array) > layout.limits.line_length:
        raise InputError(f"{where}: its {len(array):,} bytes are over limits.line_length")
    needs_mark = is_unmarked and _has_group_in_text(array)
    if layout.source.csv.decimal != "," and _is_simple(array, len(rows)):
        # The reader of JSON arrays stays on this thread. That of lines waits for several others.
        schema = layout.json_schema(array)
        if schema and not any(kind.is_nested() for kind in schema.values()):
            with suppress(pl.exceptions.PolarsError):
                return RawRows(pl.read_json(array, schema=schema), needs_mark)
    lines = b"\n".join([_to_json(row, where) for row in rows])
    frame, bad = parse_block(lines, layout)
    if bad:
        raise InputError(f"{where}: {bad[0][0]}: {bad[0][1]}")
    return RawRows(frame, needs_mark)


def _has_group_in_text(array: bytes) -> bool:
    """Whether a string in this JSON is like 2.500. A number's mark is always a dot."""
    if not _GROUP_OF_THREE.search(array):
        return False
    text = b" ".join(array.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[1::2])
    return bool(_GROUP_OF_THREE.search(text))


def _may_group(column: pl.Series) -> bool:
    if isinstance(column.dtype, pl.Struct):
        return any(map(_may_group, column.struct.unnest()))
    if column.dtype.is_nested():
        return _may_group(column.explode())
    # The values' bytes run together, so the digits of the next may follow.
    return values.is_text(column) and bool(_DOT.search(values.letters_of(column.cast(pl.String))))


def with_shared(rows: pl.DataFrame, shared: pl.DataFrame, where: str) -> pl.DataFrame:
    """Returns each row, with the values of the one `shared` row where it has none of its own."""
    columns = rows.to_dict()
    for column in shared:
        own, common = columns.get(column.name), column.new_from_index(0, len(rows))
        if own is None or own.null_count() == len(own):
            columns[column.name] = common
        elif own.has_nulls():
            try:
                own = own if own.dtype == common.dtype else values.to_text(own)
                columns[column.name] = own.zip_with(own.is_not_null(), common)
            except (TypeError, pl.exceptions.PolarsError):
                cause = f"{column.name} is of another type here than under fields"
                raise InputError(f"{where}: {cause}") from None
    return pl.DataFrame(list(columns.values()))


def _is_simple(array: bytes, rows: int) -> bool:
    """Whether both readers give the same: nothing is nested, and no float may have lost digits."""
    shape = array.translate(_SHAPE, b"+")
    is_flat = shape.count(b"{") == 1 + rows
    return is_flat and not any(large in shape for large in _LARGE_FLOATS)


def _to_json(value: object, where: str) -> bytes:
    try:
        text = b"\\"
        with suppress(PydanticSerializationError):
            text = to_json(value, fallback=_plain)
        if b"\\" in text:  # Bytes that are no text either fail or are written with escapes.
            text = to_json(value := _without_bytes(value), fallback=_plain)
        # A log's NaN is null too, but only after the slow reading of lines that are not JSON.
        if b"NaN" in text and b"Infinity" not in text:
            return to_json(value, fallback=_plain, inf_nan_mode="null")
        return text
    except (PydanticSerializationError, ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from None


def _without_bytes(value: Any) -> Any:
    """Returns the value, with each binary id in it as the text that a build gives that id."""
    if isinstance(value, bytes | bytearray):
        return values.to_text(pl.Series([bytes(value)])).item()
    if isinstance(value, Mapping):
        return {key: _without_bytes(member) for key, member in value.items()}
    return list(map(_without_bytes, value)) if isinstance(value, list | tuple) else value


def _plain(value: Any) -> Any:
    """Turns NumPy's numbers and arrays, and mappings that are no dicts, into Python's own."""
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):
        raise ValueError(f"a {type(value).__name__} is no value that a log could hold")
    return value.tolist()
