"""Reads declared features as they were logged: typed by their kind, and not yet encoded."""

from collections.abc import Collection
from functools import partial

import polars as pl

from ctxunits.pipelines.sources import values
from ctxunits.pipelines.sources.entries import Entries
from ctxunits.schemas.features import Kind
from ctxunits.schemas.tables import FEATURE, WEIGHTS, Reason

_FLAGS = {"TRUE": "true", "True": "true", "FALSE": "false", "False": "false"}


def read_features(entries: Entries, absent: Collection[str]) -> dict[str, pl.Series]:
    """A column for each feature that the batch has. The keys in `absent` are those it lacks."""
    columns = {}
    convert = partial(_convert, entries.batch.typeless, entries.layout.source.csv.decimal)
    for name, feature in entries.layout.features.items():
        key = f"columns.{name}"
        # An expression such as COALESCE(a, b) may give a value although one field is lacking.
        if key in absent and len(entries.layout.paths_of(key)) == 1:
            continue
        column = columns[FEATURE + name] = entries.read(key, partial(convert, feature.kind))
        if feature.width is not None:
            length = column.list.len()
            detail = f"{key} does not hold {feature.width} numbers"
            entries.fields.fault(
                (length != feature.width) & (length > 0), Reason.UNREADABLE, detail
            )
            columns[FEATURE + name] = values.null_where(column, length == 0)
        if feature.weights is not None:
            weights = entries.read(f"columns.{feature.weights}", partial(convert, "vector"))
            weights = values.null_where(weights, weights.list.len() == 0)
            uneven = weights.list.len() != column.list.len().fill_null(0)
            detail = f"{key} and its weights differ in length"
            entries.fields.fault(uneven, Reason.UNREADABLE, detail)
            # Not null, or a row's own ids would be joined with the weights of a table's ids.
            columns[WEIGHTS + name] = weights.fill_null([]).zip_with(column.is_not_null(), weights)
    return columns


def _convert(typeless: bool, decimal: str | None, kind: Kind, raw: pl.Series) -> pl.Series:
    if kind == "numeric":
        return values.to_number(raw, decimal).cast(pl.Float64).fill_nan(None)
    if kind == "vector":
        return _to_floats(values.to_list(raw), decimal)
    if kind == "ids":
        return values.each_entry(values.to_list(raw), partial(values.to_text, typeless=typeless))
    if kind == "text":
        if values.is_list(raw):
            raw = values.each_entry(values.to_list(raw), values.to_text).list.join(" ")
        return values.to_text(raw)
    text = values.to_text(raw, typeless)
    # Each program spells a flag in its own case when it writes CSV.
    return text.replace(_FLAGS) if typeless and text.is_in(list(_FLAGS)).any() else text


def _to_floats(lists: pl.Series, decimal: str | None) -> pl.Series:
    """Lists of float32. One with an entry that is no number is null."""
    assert isinstance(lists.dtype, pl.List)
    if lists.dtype.inner.is_numeric():
        return lists.cast(pl.List(pl.Float32))

    def to_floats(entries: pl.Series) -> pl.Series:
        numbers = values.to_number(entries, decimal).cast(pl.Float32)
        return numbers.set(values.is_blank(entries), float("nan"))

    floats = values.each_entry(lists, to_floats)
    return values.null_where(floats, floats.list.drop_nulls().list.len() < floats.list.len())
