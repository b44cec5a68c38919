"""Reads declared features as they were logged: typed by their kind, and not yet encoded."""

import math
from collections.abc import Collection
from functools import partial

import polars as pl

from ctxunits.pipelines.sources import numerals, values
from ctxunits.pipelines.sources.entries import Entries
from ctxunits.schemas.features import Kind
from ctxunits.schemas.tables import FEATURE, WEIGHTS, Reason

_FLAGS = {"TRUE": "true", "True": "true", "FALSE": "false", "False": "false"}


def read_features(entries: Entries, absent: Collection[str]) -> dict[str, pl.Series]:
    """Returns a column for each feature that the batch has. It lacks the keys in `absent`."""
    columns = {}
    convert = partial(_convert, entries)
    for name, feature in entries.layout.features.items():
        key = f"columns.{name}"
        # An expression such as COALESCE(a, b) may give a value although one field is lacking.
        if key in absent and len(entries.layout.paths_of(key)) == 1:
            continue
        listed = feature.kind in ("ids", "vector")
        column = entries.read(key, partial(convert, feature.kind), listed=listed)
        columns[FEATURE + name] = column
        if feature.width is not None:
            length = column.list.len()
            detail = f"{key} does not hold {feature.width} numbers"
            entries.fields.fault(
                (length != feature.width) & (length > 0), Reason.UNREADABLE, detail
            )
            columns[FEATURE + name] = values.null_where(column, length == 0)
        if feature.weights is not None:
            weights = entries.read(
                f"columns.{feature.weights}", partial(convert, "vector"), listed=True
            )
            weights = values.null_where(weights, weights.list.len() == 0)
            uneven = weights.list.len() != column.list.len().fill_null(0)
            detail = f"{key} and its weights differ in length"
            entries.fields.fault(uneven, Reason.UNREADABLE, detail)
            # Not null, or a row's own ids would be joined with the weights of a table's ids.
            columns[WEIGHTS + name] = weights.fill_null([]).zip_with(column.is_not_null(), weights)
    return columns


def _convert(entries: Entries, kind: Kind, raw: pl.Series) -> pl.Series:
    if kind == "numeric":
        numbers = entries.to_number(raw).cast(pl.Float64)
        return numbers.fill_nan(None) if math.isnan(numbers.sum()) else numbers
    if kind == "vector":
        # A program that prints a list in brackets writes dots, whatever the file's own mark.
        printed = partial(numerals.to_number, decimal=".")
        return _to_floats(raw, entries.to_number if entries.layout.delimiters else printed)
    if kind == "ids":
        return _to_ids(raw, entries.to_id)
    if kind == "text":
        if values.is_list(raw):
            raw = values.each_entry(values.to_list(raw), values.to_text).list.join(" ")
        # Prose in another encoding is an error, where an id would be given in hexadecimal.
        return values.to_text(raw.cast(pl.String) if raw.dtype == pl.Binary else raw)
    text = entries.to_id(raw)
    # Each program spells a flag in its own case when it writes CSV.
    has_flags = entries.batch.typeless and text.is_in(list(_FLAGS)).any()
    return text.replace(_FLAGS) if has_flags else text


def _to_ids(lists: pl.Series, to_id: values.Convert) -> pl.Series:
    """Returns lists of text. One with an entry that has lost digits is null."""
    ids = values.each_entry(lists, to_id)
    if not values.entries_of(ids).has_nulls():
        return ids
    lost = values.each_entry(lists, lambda each: to_id(each).is_null() & ~values.is_blank(each))
    return values.null_where(ids, lost.list.any())


def _to_floats(lists: pl.Series, to_number: values.Convert) -> pl.Series:
    """Returns lists of float32. One with an entry that is no number is null."""
    assert isinstance(lists.dtype, pl.List)
    if lists.dtype.inner.is_numeric():
        return lists.cast(pl.List(pl.Float32))

    def to_floats(entries: pl.Series) -> pl.Series:
        numbers = to_number(entries).cast(pl.Float32)
        return numbers.set(values.is_blank(entries), float("nan"))

    floats = values.each_entry(lists, to_floats)
    return values.null_where(floats, floats.list.drop_nulls().list.len() < floats.list.len())
