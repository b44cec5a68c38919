"""One user's timeline, ready for requests, and how newer rows join it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.jobs.serving.tables import Table, join_units
from ctxunits.jobs.serving.target import ANY_DAY
from ctxunits.pipelines.features.timelines import encode_timelines
from ctxunits.pipelines.shards.hashing import hash_ids
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.pipelines.stages.days import total_window
from ctxunits.pipelines.stages.events import event_units, keep_unmatched
from ctxunits.pipelines.stages.grouping import Mask
from ctxunits.pipelines.stages.labels import time_outcomes
from ctxunits.pipelines.stages.matching import match_actions
from ctxunits.pipelines.stages.nesting import conform, nest, table_schema, whole
from ctxunits.pipelines.stages.rows import Rows, stack, with_user_hash
from ctxunits.pipelines.stages.timelines import make_timelines
from ctxunits.pipelines.stages.units import Units, form_units
from ctxunits.pipelines.stages.users import resolve_users
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.sources import DEFAULT_DOMAIN
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import ACTION, AGAIN, KNOWN, MADE, MASKED


class Timeline:
    """It never changes, so threads may share it. `units` are one user's rows of the units table."""

    def __init__(self, config: Config, user_id: str | int, units: pa.Table | None = None) -> None:
        schema = table_schema(config)
        self.user_id = str(user_id)
        self.units = _as_history(schema.empty_table() if units is None else conform(units, schema))
        self._config = config
        if others := set(self.units["user_id"].unique().to_pylist()) - {self.user_id}:
            raise InputError(f"timeline: a unit is of the user {others.pop()}, not {user_id}")

    def __len__(self) -> int:
        return len(self.units)

    def before(self, time: int) -> Timelines:
        """The units known strictly before a time, with their features encoded."""
        units, items = self._encoded.units, self._encoded.items
        count = np.searchsorted(units["known"].to_numpy(), time)
        return Timelines(units[:count], items[: units["rows"].to_numpy()[:count].sum()])

    @cached_property
    def _encoded(self) -> Timelines:
        logged = make_timelines(self.units, [ANY_DAY], self._config)
        history = Timelines(logged.units.drop_columns("day"), logged.items)
        return encode_timelines(history, self._config)

    def extended(self, recent: Mapping[str, pl.DataFrame], tables: Sequence[Table]) -> Self:
        """With these canonical rows, by source. A row that it holds already counts once.

        A new row may continue a unit or answer one of its items, so the units that the rows
        touch go through the pipeline's stages again with them.
        """
        config = self._config
        rows = _own_rows(recent, self.user_id, self.units, config)
        if not len(rows.listed) + len(rows.actions) + len(rows.events):
            return self
        is_open = _touched(self.units, rows, config)
        held = _reopen(self.units.filter(is_open), config) if is_open.any() else Rows()
        if len(held.listed) and len(rows.listed):
            # A row that is sent again must not displace the held one, which has the actions.
            same = ["request_id", "domain", "item_id", "time", "candidate"]
            unseen = rows.listed.join(held.listed, on=same, how="anti", nulls_equal=True)
            rows = replace(rows, listed=unseen)
        renewed = nest(join_units(_make_units(Rows.concat([rows, held]), config), tables), config)
        merged = pa.concat_tables([self.units.filter(~is_open), renewed])
        return type(self)(config, self.user_id, merged)


def _as_history(units: pa.Table) -> pa.Table:
    """With no candidates, and all as targets of one day, so that `make_timelines` keeps them."""
    starts, kind = np.zeros(len(units) + 1, np.int32), units.schema.field("candidates").type
    blanks = {
        "day": pa.repeat(ANY_DAY, len(units)),
        "target": pa.repeat(True, len(units)),
        "candidates": pa.ListArray.from_arrays(starts, pa.nulls(0, kind.value_type), kind),
    }
    columns = [blanks.get(name, units[name]) for name in units.column_names]
    return pa.table(columns, schema=units.schema).combine_chunks()


def _own_rows(
    recent: Mapping[str, pl.DataFrame], user_id: str, held: pa.Table, config: Config
) -> Rows:
    """The rows, all keyed by this user. One that names nobody is taken for theirs.

    So is an action on one of their requests, whoever they have logged in as since.
    """
    shown = (rows for name, rows in recent.items() if name in config.sources_of("exposures"))
    named = (rows["request_id"] for rows in shown if "request_id" in rows.columns)
    requests = pl.concat([pl.Series("request_id", held["request_id"]), *named])
    for name, frame in recent.items():
        if config.sources[name].role == "actions" and "request_id" in frame.columns:
            frame = frame.filter(~pl.col("request_id").is_in(requests.implode()).fill_null(False))
        if "user_id" in frame.columns and (others := frame["user_id"] != user_id).any():
            other = frame["user_id"].filter(others)[0]
            raise InputError(f"request.history.{name}: a row is of the user {other}, not {user_id}")
    none = pl.DataFrame(Rows().rejected.clear())
    rows = Rows.concat(
        Rows.of_source(config, name, 0, frame, none) for name, frame in recent.items()
    )
    if len(rows.requests):
        rows = resolve_users(rows, config)
    listed, actions, events = rows.listed, rows.actions, rows.events
    if any(listed[key].has_nulls() for key in ("user_id", "domain", "time")):
        domain = pl.col("domain").fill_null(DEFAULT_DOMAIN)
        listed = listed.drop_nulls("time").with_columns(domain, user_id=pl.lit(user_id))
        listed = with_user_hash(listed)
    if actions["user_id"].ne_missing(user_id).any():
        key = with_user_hash(pl.DataFrame({"user_id": [user_id]}))["user_hash"][0]
        actions = actions.with_columns(
            user_hash=pl.lit(key, pl.Int64), other_user=pl.col("user_id") != user_id
        )
    if len(events):
        # The units table keeps no name of an action that is not in the config.
        is_named = pl.col("action").is_in(config.action_names)
        events = events.with_columns(pl.when(is_named).then("action"))
    return Rows(listed=listed, actions=actions, events=events)


def _touched(units: pa.Table, rows: Rows, config: Config) -> Mask:
    """The units within reach of these rows that have one's request id, or an item acted on."""
    windows = max(total_window(config, action) for action in config.actions)
    reach = config.units.max_span + max(windows, config.units.max_pause)
    times = pl.concat([part["time"] for part in (rows.listed, rows.actions, rows.events)])
    is_near: Mask = units["time"].to_numpy() >= times.to_numpy().min() - reach
    touched = np.isin(hash_ids(units["request_id"]), hash_ids(rows.listed["request_id"].to_arrow()))
    acted = pl.concat([rows.actions["item_id"], rows.events["item_id"]]).to_arrow()
    lists = whole(units["items"])
    is_acted = np.isin(hash_ids(lists.flatten().field("item_id")), hash_ids(acted))
    touched[lists.value_parent_indices().to_numpy()[is_acted]] = True
    return is_near & touched


def _reopen(units: pa.Table, config: Config) -> Rows:
    """Rows that give these units again, with the times of their actions and outcomes."""
    source = list(config.sources).index(next(iter(config.sources_of("exposures"))))
    outcomes = pl.selectors.starts_with(KNOWN)
    items = (
        pl.DataFrame(units.drop_columns(["day", "known", "target", "candidates"]))
        .rename({"time": "start"})
        .explode("items")
        .unnest("items")
        .with_columns(
            source=pl.lit(source, pl.Int16),
            file=pl.lit(0, pl.Int32),
            outcome_time=pl.coalesce(outcomes, pl.lit(None, pl.Int64)),
        )
        .drop("delay", outcomes, pl.selectors.starts_with(MASKED))
    )
    made = (pl.coalesce(MADE + name, _made(name, config)) for name in config.followed_actions)
    shown = items.filter(~pl.col("event")).with_columns(made, candidate=False)
    again = shown.drop_nulls(AGAIN).with_columns(time=AGAIN).explode("time")
    shown = stack([shown, again]).drop(AGAIN)
    # Candidates and repeats gave the unit its time and bridged its pauses. These stand in for them.
    steps = pl.int_ranges("start", "time", max(config.units.max_pause, 1))
    starts = shown.with_columns(time=steps, candidate=True).explode("time").drop_nulls("time")
    taken = (
        pl.when(pl.col(ACTION + name).is_not_null()).then(pl.lit(name))
        for name in config.action_names
    )
    events = items.filter("event").with_columns(action=pl.coalesce(taken))
    return Rows(listed=stack([shown, starts]), events=events)


def _made(action: str, config: Config) -> pl.Expr:
    """When an action was made, for a unit that was stored with only when it became known."""
    known = time = pl.col(ACTION + action)
    if sources := [s for s in config.sources_of("actions").values() if s.action in (action, None)]:
        names_request = any("request_id" in source.columns for source in sources)
        by_request = pl.col("request_id").is_not_null() & names_request
        time = pl.when(by_request).then(known).otherwise(known - config.matching.known_delay)
    return pl.when(known.is_not_null()).then(pl.concat_list(time if sources else "time"))


def _make_units(rows: Rows, config: Config) -> Units:
    """The stages that a history needs: those of a build, without its labels and its ledger."""
    matched = match_actions(form_units(rows.listed, config)[0], rows.actions, config)
    units, events = matched.units, rows.events
    if len(matched.unmatched):
        events = stack([events, keep_unmatched(matched.unmatched, config)[0]])
    if len(events):
        units = Units.concat([units, event_units(events, config)[0]])
    return time_outcomes(units, config)
