"""From a raw request to the packed batch that training would have made of it. It needs no torch."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from ctxunits.pipelines.features.featurizing import add_derived
from ctxunits.pipelines.online.devices import known_links
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.online.raw_rows import LogRows
from ctxunits.pipelines.online.request_reader import Candidates, RequestReader, checked
from ctxunits.pipelines.online.target import as_timeline
from ctxunits.pipelines.online.user_timeline import Timeline
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.pipelines.stages.days import day_of
from ctxunits.pipelines.stages.links import FORGOTTEN_USER, NO_LINKS, with_owners
from ctxunits.pipelines.stages.lookups import IndexedTable
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.features import FeatureSchema
from ctxunits.schemas.tables import BY_DEVICE


class Target(NamedTuple):
    """A request in canonical rows."""

    candidates: Candidates
    recent: dict[str, pl.DataFrame]
    tables: Sequence[IndexedTable]


class Encoded(NamedTuple):
    batch: Batch[NDArray[Any]]
    """The request's examples: one, or more if it has many candidates."""
    candidates: Candidates
    places: NDArray[np.int64]
    """Where each of the caller's is among the batch's. A repeated item is there once."""


class Encoder:
    def __init__(
        self, config: Config, schema: FeatureSchema, rules: ExampleRules, lake: LakeView | None
    ) -> None:
        self.config, self.lake, self._reader = config, lake, RequestReader(config)
        self._schema, self._rules = schema, rules

    def encode(self, request: Mapping[str, Any], timeline: Timeline | None = None) -> Encoded:
        """Returns the request's batch. The user's `timeline` is by default the lake's."""
        target = self.read(request)
        return self.gather(target, self.fetch([target])[0] if timeline is None else timeline)

    def read(self, request: Mapping[str, Any]) -> Target:
        request = checked(request)
        candidates = self._reader.candidates(request)
        recent = self._reader.history(request["history"])
        candidates = self._with_owner(candidates, recent, NO_LINKS)
        return Target(candidates, recent, self._tables(request["tables"], candidates.time))

    def fetch(self, targets: Sequence[Target]) -> list[Timeline | None]:
        """Returns the lake's timeline of each one's user, in one pass for each day."""
        asked = [target.candidates for target in targets]
        days = [day_of(one.time, self.config.timezone) for one in asked]
        found: dict[tuple[str | None, date], Timeline] = {}
        for day in set(days):
            alike = [one for one, own in zip(asked, days, strict=True) if own == day]
            users = (one.user_id for one in alike if one.user_id is not None)
            timelines = self.lake.timelines(users, alike[0].time) if self.lake else {}
            found |= {(user, day): timeline for user, timeline in timelines.items()}
        return [found.get((one.user_id, day)) for one, day in zip(asked, days, strict=True)]

    def gather(self, target: Target, timeline: Timeline | None) -> Encoded:
        candidates, recent, tables = target
        if timeline is not None and len(timeline.links):
            candidates = self._with_owner(candidates, recent, timeline.links)
        user_id, time = candidates.user_id, candidates.time
        if timeline is not None and timeline.user_id != user_id:
            raise InputError(
                f"request: its user is {user_id}, and the timeline's {timeline.user_id}"
            )
        if recent and user_id is not None:
            timeline = Timeline(self.config, user_id) if timeline is None else timeline
            timeline = timeline.extended(recent, tables, self.lake, time)
        timelines = as_timeline(candidates, tables, self.config)
        if timeline:
            timelines = _joined(timeline.before(time), timelines)
        counts = None if self.lake is None else self.lake.counts(time)
        gatherer = Gatherer(add_derived(timelines, self.config, counts), self._schema, self._rules)

        batch = gatherer.batch()
        scored = gatherer.items.ids[gatherer.examples.rows]
        order, asked = scored.argsort(), hash_ids(candidates.rows["item_id"].to_arrow())
        return Encoded(batch, candidates, order[scored.searchsorted(asked, sorter=order)])

    def extend(self, timeline: Timeline, history: Mapping[str, LogRows]) -> Timeline:
        """Returns the timeline with these rows, by source, as under a request's `history`."""
        rows = self._reader.history(history)
        return timeline.extended(rows, self._tables({}, None), self.lake) if rows else timeline

    def _with_owner(
        self, candidates: Candidates, recent: Mapping[str, pl.DataFrame], more: pl.DataFrame
    ) -> Candidates:
        """Gives a request that names only its device to the user last linked to it, if any is."""
        rows = candidates.rows
        if BY_DEVICE not in rows.columns or not rows[BY_DEVICE].all(ignore_nulls=False):
            return candidates
        lead = rows.head(1).select("user_id", "anonymous_id", BY_DEVICE, time=candidates.time)
        lead = lead.cast({"time": pl.Int64})
        links = pl.concat([known_links([lead, *recent.values()], self.lake), more])
        owner = with_owners(lead, links)["user_id"][0]
        return candidates._replace(user_id=None if owner == FORGOTTEN_USER else owner)

    def _tables(self, given: Mapping[str, LogRows], time: int | None) -> Sequence[IndexedTable]:
        sent = [
            IndexedTable(self.config, name, rows, self.config.sources[name].static or ())
            for name, rows in self._reader.tables(given).items()
        ]
        stored = [] if self.lake is None else self.lake.tables(time)
        names = list(self.config.sources)
        return sorted([*sent, *stored], key=lambda table: names.index(table.source))


def _joined(history: Timelines, target: Timelines) -> Timelines:
    units, items = (
        pa.concat_tables(tables, promote_options="permissive").combine_chunks()
        for tables in ((history.units, target.units), (history.items, target.items))
    )
    return Timelines(units, items)
