"""From a raw request to the packed batch that training would have made of it. It needs no torch."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from ctxunits.jobs.serving.lake import LakeView
from ctxunits.jobs.serving.requests import LogRows, Request, RequestReader
from ctxunits.jobs.serving.tables import Table, join_units
from ctxunits.jobs.serving.timeline import Timeline
from ctxunits.pipelines.features.timelines import add_derived, encode_timelines
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.pipelines.stages.days import day_of
from ctxunits.pipelines.stages.rows import Rows
from ctxunits.pipelines.stages.timelines import dotted
from ctxunits.pipelines.stages.units import Units, feature_columns, form_units
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.features import FeatureSchema

_ANY_DAY = date(1970, 1, 1)  # A unit with a day is a target.


class Target(NamedTuple):
    """A request in canonical rows."""

    user_id: str | None
    time: int
    candidates: pl.DataFrame
    recent: dict[str, pl.DataFrame]
    tables: Sequence[Table]


class Encoded(NamedTuple):
    batch: Batch[NDArray[Any]]
    """The request's examples: one, or more if it has many candidates."""
    candidates: pl.DataFrame
    """The canonical row of each candidate, in the caller's order."""
    places: NDArray[np.int64]
    """Where each of those is among the batch's candidates. A repeated item is there once."""


class Encoder:
    def __init__(
        self, config: Config, schema: FeatureSchema, rules: ExampleRules, lake: LakeView | None
    ) -> None:
        self.config, self.lake, self._reader = config, lake, RequestReader(config)
        self._schema, self._rules = schema, rules

    def encode(
        self, request: Request | Mapping[str, Any], timeline: Timeline | None = None
    ) -> Encoded:
        """The user's `timeline` is by default the lake's."""
        target = self.read(request)
        return self.gather(target, self.fetch([target])[0] if timeline is None else timeline)

    def read(self, request: Request | Mapping[str, Any]) -> Target:
        request = Request.of(request)
        candidates = self._reader.candidates(request)
        time = int(candidates["time"].to_numpy().min())
        recent, tables = self._reader.history(request.history), self._tables(request.tables, time)
        return Target(candidates["user_id"][0], time, candidates, recent, tables)

    def fetch(self, targets: Sequence[Target]) -> list[Timeline | None]:
        """Each one's timeline in the lake."""
        found: dict[tuple[str | None, date], Timeline] = {}
        days = [day_of(target.time, self.config.timezone) for target in targets]
        for day in set(days):
            alike = [target for target, own in zip(targets, days, strict=True) if own == day]
            users = (target.user_id for target in alike if target.user_id is not None)
            timelines = self.lake.timelines(users, alike[0].time) if self.lake else {}
            found |= {(user, day): timeline for user, timeline in timelines.items()}
        return [found.get((t.user_id, day)) for t, day in zip(targets, days, strict=True)]

    def gather(self, target: Target, timeline: Timeline | None) -> Encoded:
        user_id, time, candidates, recent, tables = target
        if timeline is not None and timeline.user_id != user_id:
            raise InputError(
                f"request: its user is {user_id}, and the timeline's {timeline.user_id}"
            )
        if recent and user_id is not None:
            timeline = (timeline or Timeline(self.config, user_id)).extended(recent, tables)
        timelines = self._as_timeline(join_units(self._unit(candidates), tables))
        if timeline:
            timelines = _joined(timeline.before(time), timelines)
        counts = None if self.lake is None else self.lake.counts(time)
        gatherer = Gatherer(add_derived(timelines, self.config, counts), self._schema, self._rules)

        scored = gatherer.items.ids[gatherer.examples.rows]
        order = np.argsort(scored)
        asked = hash_ids(candidates["item_id"].to_arrow())
        return Encoded(gatherer.batch(), candidates, order[np.searchsorted(scored[order], asked)])

    def extend(self, timeline: Timeline, history: Mapping[str, LogRows]) -> Timeline:
        """The timeline with these rows, by source, as under a request's `history`."""
        return timeline.extended(self._reader.history(history), self._tables({}, None))

    def _tables(self, given: Mapping[str, LogRows], time: int | None) -> Sequence[Table]:
        sent = [Table(self.config, name, rows) for name, rows in self._reader.tables(given).items()]
        stored = [] if self.lake is None else self.lake.tables(time)
        names = list(self.config.sources)
        return sorted([*sent, *stored], key=lambda table: names.index(table.source))

    def _unit(self, candidates: pl.DataFrame) -> Units:
        """The target. It is formed as if its candidates were shown, which the gather hides."""
        context = ["time", *feature_columns(self.config, candidates, "context", "user")]
        repeats = candidates["item_id"].n_unique() < len(candidates)
        if not repeats and all(_is_constant(candidates[name]) for name in context):
            unit = candidates[:1][["user_id", "request_id", "domain", *context]]
            items = candidates[
                ["item_id", "time", *feature_columns(self.config, candidates, "item")]
            ]
            return Units(unit.hstack([pl.Series("items", [len(items)])]), items, items.clear())
        source = next(iter(self.config.sources_of("exposures")))
        rows = Rows.of_source(self.config, source, 0, candidates, Rows().rejected)
        units, _ = form_units(rows.listed, self.config)
        if len(units.units) > 1 or len(units.items) < candidates["item_id"].n_unique():
            raise InputError("request.candidates: their times are too far apart for one request")
        return units

    def _as_timeline(self, target: Units) -> Timelines:
        context = feature_columns(self.config, target.units, "context", "user")
        unit = target.units[["user_id", "request_id", "domain", "time", *context]].to_arrow()
        unit = (
            unit.append_column("known", unit["time"])
            .append_column("day", pa.array([_ANY_DAY]))
            .append_column("rows", pa.array([len(target.items)]))
        )
        of_items = feature_columns(self.config, target.items, "item")
        items = target.items[["item_id", "time", *of_items]].to_arrow()
        return encode_timelines(Timelines(dotted(unit), dotted(items)), self.config)


def _is_constant(column: pl.Series) -> bool:
    return column.n_unique() == 1


def _joined(history: Timelines, target: Timelines) -> Timelines:
    units, items = (
        pa.concat_tables(tables, promote_options="permissive").combine_chunks()
        for tables in ((history.units, target.units), (history.items, target.items))
    )
    return Timelines(units, items)
