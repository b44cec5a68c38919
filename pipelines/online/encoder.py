"""From a raw request to the packed batch that training would have made of it. It needs no torch."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ctxunits.pipelines.online.devices import known_links
from ctxunits.pipelines.online.history_arrays import HistoryArrays
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.online.raw_rows import LogRows
from ctxunits.pipelines.online.remarks import LONGEST_NAME, Remarks
from ctxunits.pipelines.online.request_reader import Candidates, RequestReader, checked
from ctxunits.pipelines.online.target import as_timeline
from ctxunits.pipelines.online.user_timeline import Timeline
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.pipelines.stages.days import day_of
from ctxunits.pipelines.stages.links import FORGOTTEN_USER, NO_LINKS, with_owners
from ctxunits.pipelines.stages.lookups import IndexedTable, in_order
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
    """Those that came with it. They win over the stored ones."""
    unknown_keys: list[str]


class Encoded(NamedTuple):
    batch: Batch[NDArray[Any]]
    """The request's examples: one, or more if it has many candidates."""
    candidates: Candidates
    places: NDArray[np.int64]
    """Where each of the caller's is among the batch's. A repeated item is there once."""
    remarks: Remarks


class Encoder:
    def __init__(
        self, config: Config, schema: FeatureSchema, rules: ExampleRules, lake: LakeView | None
    ) -> None:
        self.config, self.lake, self.reader = config, lake, RequestReader(config)
        self._schema, self._rules = schema, rules
        self._features = {feature.name for feature in schema.features}

    def encode(self, request: Mapping[str, Any], timeline: Timeline | None = None) -> Encoded:
        """Returns the request's batch. The user's `timeline` is by default the lake's."""
        target = self.read(request)
        return self.gather(target, self.fetch([target])[0] if timeline is None else timeline)

    def read(self, request: Mapping[str, Any]) -> Target:
        request = checked(request)
        candidates = self.reader.candidates(request)
        recent = self.reader.history(request["history"])
        sent = [
            IndexedTable(self.config, name, rows, self.config.sources[name].static or ())
            for name, rows in self.reader.tables(request["tables"]).items()
        ]
        target = Target(candidates, recent, sent, self.reader.unknown_keys(request))
        return self.with_owner(target, NO_LINKS)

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
        if timeline is not None and len(timeline.links):
            target = self.with_owner(target, timeline.links)
        user_id, time = target.candidates.user_id, target.candidates.time
        if timeline is not None and timeline.user_id != user_id:
            raise InputError(
                f"request: its user is {user_id}, and the timeline's {timeline.user_id}"
            )
        tables = in_order([*target.tables, *self._tables(time)], self.config)
        if target.recent and user_id is not None:
            timeline = Timeline(self.config, user_id) if timeline is None else timeline
            timeline = timeline.extended(target.recent, tables, self.lake, time)
        return self.pack(target, tables, timeline.arrays if timeline else HistoryArrays())

    def pack(
        self, target: Target, tables: Sequence[IndexedTable], history: HistoryArrays
    ) -> Encoded:
        """Returns the batch of a request whose history is at hand, given all tables `in_order`."""
        candidates, config, schema = target.candidates, self.config, self._schema
        unit, missing = as_timeline(candidates, tables, config)
        counts = None if self.lake is None else self.lake.counts(candidates.time)
        joined = history.before(candidates.time).followed_by(unit, config, counts)
        gatherer = Gatherer(joined, schema, self._rules)

        batch = gatherer.batch()
        scored = gatherer.items.ids[gatherer.examples.rows]
        order, asked = scored.argsort(), hash_ids(candidates.rows["item_id"].to_arrow())
        is_unknown = schema.domains and candidates.domain not in schema.domains
        remarks = Remarks(
            target.unknown_keys,
            candidates.domain[:LONGEST_NAME] if is_unknown else None,
            [name for name in missing if name in self._features],
        )
        return Encoded(batch, candidates, order[scored.searchsorted(asked, sorter=order)], remarks)

    def extend(self, timeline: Timeline, history: Mapping[str, LogRows]) -> Timeline:
        """Returns the timeline with these rows, by source, as under a request's `history`."""
        rows, tables = self.reader.history(history), in_order(self._tables(None), self.config)
        return timeline.extended(rows, tables, self.lake) if rows else timeline

    def with_owner(self, target: Target, more: pl.DataFrame) -> Target:
        """Gives a request that names only its device to the user last linked to it, if any is."""
        if target.candidates.device is None:
            return target
        candidates = target.candidates
        lead = candidates.rows.head(1).select("user_id", "anonymous_id", BY_DEVICE)
        lead = lead.with_columns(time=pl.lit(candidates.time, pl.Int64))
        links = pl.concat([known_links([lead, *target.recent.values()], self.lake), more])
        owner = with_owners(lead, links)["user_id"][0] if len(links) else candidates.device
        user_id = None if owner == FORGOTTEN_USER else owner
        return target._replace(candidates=candidates._replace(user_id=user_id))

    def _tables(self, time: int | None) -> list[IndexedTable]:
        return [] if self.lake is None else self.lake.tables(time)
