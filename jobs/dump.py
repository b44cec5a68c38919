"""`dump`: published examples with the log's own ids, as JSON lines or as a flat table."""

import json
import os
from collections.abc import Iterator
from datetime import date
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.jobs.outputs import output_file, write_tables
from ctxunits.pipelines.shards.chains import Block
from ctxunits.pipelines.shards.flat import IDS, batches_with_ids, feature_columns, label_columns
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.reader import may_hold_request
from ctxunits.pipelines.shards.runs import Array, offsets_of
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.schemas.batch import UNKNOWN_POSITION
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.features import DOMAIN, ITEM_ID, FeatureSchema

_EXAMPLES_AT_ONCE = 256
_TOKENS_AT_ONCE = 2**20


def dump(
    config: Config, day: date | str | None = None, request: str | None = None
) -> Iterator[dict[str, Any]]:
    """The published examples, or only those of a day or a request."""
    for lines in dump_lines(config.output, day, request):
        yield from map(json.loads, lines.rstrip("\n").split("\n"))


def dump_lines(
    lake: str, day: date | str | None = None, request: str | None = None
) -> Iterator[str]:
    """The same as JSON Lines text, many lines at a time."""
    snapshot = Snapshot.open(lake, day)
    request = request and request.strip()
    ids_only = FeatureSchema((ITEM_ID, DOMAIN), snapshot.schema.actions)
    found = False
    for block in snapshot.blocks() if request is None else _blocks_near(snapshot, request):
        timelines = snapshot.timelines(block)
        describer = _Describer(timelines, Gatherer(timelines, ids_only, snapshot.rules))
        examples = describer.examples(request)
        found |= len(examples) > 0
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            yield describer.describe(examples[start : start + _EXAMPLES_AT_ONCE]).write_ndjson()
    if request is not None and not found:
        raise _no_example(lake, day, request)


def dump_table(
    config: Config,
    out: str | os.PathLike[str],
    day: date | str | None = None,
    request: str | None = None,
) -> int:
    """Writes Parquet with each candidate's ids, labels and features. Returns the rows written."""
    return write_tables(_flat_tables(config, day, request and request.strip()), output_file(out))


def _flat_tables(config: Config, day: date | str | None, request: str | None) -> Iterator[pa.Table]:
    snapshot = Snapshot.open(config.output, day)
    schema, found = snapshot.schema, False
    names = config.features.column_names(schema.actions)
    for block in snapshot.blocks() if request is None else _blocks_near(snapshot, request):
        for batch, ids in batches_with_ids(snapshot, block, snapshot.rules, _TOKENS_AT_ONCE):
            columns = {name: ids[name] for name in IDS.names}
            columns |= label_columns(batch.labels, schema.actions)
            for feature, name, column in feature_columns(batch, schema, names):
                if feature in (ITEM_ID, DOMAIN):  # These are there already, as text.
                    continue
                if name in columns:
                    raise ConfigError(
                        f"{config.file}: features: the table has another column named {name}; "
                        f"rename {feature.name}"
                    )
                columns[name] = column
            table = pa.table(columns)
            table = table if request is None else table.filter(pc.field("request_id") == request)
            found |= len(table) > 0
            yield table
    if request is not None and not found:
        raise _no_example(config.output, day, request)


def _no_example(lake: str, day: date | str | None, request: str) -> InputError:
    return InputError(f"{lake}: request {request} has no example on {day or 'a published day'}")


def _blocks_near(snapshot: Snapshot, request: str) -> Iterator[Block]:
    """The blocks that may hold the request, with only the days on which they may."""
    for block in snapshot.blocks():
        days = [
            day
            for part in block.parts
            if part.days and may_hold_request(snapshot.store, part.shard, part.entry, request)
            for day in part.days
        ]
        if days:
            yield block.of_days(days)


class _Describer:
    """Puts the log's ids on what the gather makes, so that `dump` shows what a model is given."""

    def __init__(self, timelines: Timelines, gatherer: Gatherer) -> None:
        self._gatherer = gatherer
        self._units = pl.DataFrame(
            {name: _text(timelines.units[name]) for name in ("request_id", "user_id", "domain")}
        )
        self._item_ids = _text(timelines.items["item_id"])

    def examples(self, request: str | None) -> Array:
        if request is None:
            return np.arange(len(self._gatherer))
        matches = self._units["request_id"].eq_missing(request).to_numpy()
        return np.flatnonzero(matches[self._gatherer.examples.units])

    def describe(self, examples: Array) -> pl.DataFrame:
        gatherer = self._gatherer
        batch, selection = gatherer.batch(examples), gatherer.select(examples)
        labels = batch.labels
        unit_rows = selection.units.row_numbers()
        item_rows = gatherer.table_rows(selection.items.row_numbers())
        item_ids = self._item_ids.gather(item_rows)

        bits = np.arange(len(gatherer.schema.actions))
        items = {
            "item_id": item_ids,
            "position": _positions(batch.items.positions),
            "feedback": self._actions(batch.items.feedback[:, None] >> bits & 1),
        }
        units = self._units[unit_rows].select(
            "request_id",
            "domain",
            time=gatherer.items.stamps[unit_rows],
            items=_lists(_records(items), batch.units.item_offsets),
        )
        in_history = np.ones(len(units), bool)
        in_history[batch.example_offsets[1:] - 1] = False
        history_offsets = batch.example_offsets - np.arange(len(batch) + 1)

        candidates = {
            "item_id": item_ids.gather(selection.candidates),
            "exposed": labels.exposed,
            "position": _positions(labels.positions),
            "labels": self._actions(labels.actions),
            "masked": self._actions(labels.exposed[:, None] & ~labels.actions_known),
        }
        return self._units[unit_rows[~in_history]].with_columns(
            time=batch.times,
            example_id=batch.example_ids,
            target=_lists(_records(candidates), labels.offsets),
            history=_lists(units.filter(in_history).to_struct(), history_offsets),
        )

    def _actions(self, flags: Array) -> pl.Series:
        """The names of the actions that each row flags."""
        names = pl.Series(self._gatherer.schema.actions, dtype=pl.String)
        return _lists(names.gather(np.nonzero(flags)[1]), offsets_of(flags.sum(axis=1)))


def _text(column: pa.ChunkedArray) -> pl.Series:
    return pl.Series(column.cast(pa.large_string()))


def _positions(positions: Array) -> pl.Series:
    return pl.Series(pa.array(positions, mask=positions == UNKNOWN_POSITION))


def _records(columns: dict[str, Any]) -> pl.Series:
    return pl.DataFrame(columns).to_struct()


def _lists(values: pl.Series, offsets: Array) -> pl.Series:
    return pl.Series(pa.LargeListArray.from_arrays(offsets.astype(np.int64), values.to_arrow()))
