"""One user's timeline, ready for requests, and how newer rows join it."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.pipelines.features.featurizing import encode_timelines
from ctxunits.pipelines.online.stored_units import open_lists, repeated_events, resume
from ctxunits.pipelines.online.target import ANY_DAY
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.pipelines.stages.context_units import assemble_units
from ctxunits.pipelines.stages.interleaving import make_timelines
from ctxunits.pipelines.stages.lookups import IndexedTable, join_table
from ctxunits.pipelines.stages.nesting import conform, nest, table_schema
from ctxunits.pipelines.stages.rows import Rows, stack, with_user_hash
from ctxunits.pipelines.stages.users import resolve_users
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.sources import DEFAULT_DOMAIN
from ctxunits.schemas.errors import InputError

KEPT_ROWS = 2_000
"""How many of each source's newest rows stay beside the units, since later ones may need them."""


class Timeline:
    """One user's units, as rows of the units table. Threads may share it: it never changes."""

    def __init__(self, config: Config, user_id: str | int, units: pa.Table | None = None) -> None:
        self.user_id, self._config, schema = str(user_id), config, table_schema(config)
        units = schema.empty_table() if units is None else units
        self._units = self._stored = _as_history(conform(units, schema), schema)
        if others := set(self._units["user_id"].unique().to_pylist()) - {self.user_id}:
            raise InputError(f"timeline: a unit is of the user {others.pop()}, not {user_id}")
        notes = units.schema.metadata or {}
        keys = (name for name in config.sources if self._key(name) in notes)
        self._recent = {name: pl.read_ipc(b64decode(notes[self._key(name)])) for name in keys}
        """Canonical rows by source. With `_stored` they give `_units`."""

    @cached_property
    def units(self) -> pa.Table:
        """The units. Their metadata holds the newest rows, such as a click that awaits its list."""
        packed = {
            name: rows.write_ipc(None, compression="zstd") for name, rows in self._recent.items()
        }
        notes = {self._key(name): b64encode(rows.getvalue()) for name, rows in packed.items()}
        return self._units.replace_schema_metadata(notes or None)

    def _key(self, source: str) -> bytes:
        return f"recent/{source}/{self.user_id}".encode()

    def __len__(self) -> int:
        return len(self._units)

    def before(self, time: int) -> Timelines:
        """Returns the units known strictly before a time, with their features encoded."""
        units, items = self._encoded.units, self._encoded.items
        count = np.searchsorted(units["known"].to_numpy(), time)
        return Timelines(units[:count], items[: units["rows"].to_numpy()[:count].sum()])

    @cached_property
    def _encoded(self) -> Timelines:
        logged = make_timelines(self._units, [ANY_DAY], self._config)
        history = Timelines(logged.units.drop_columns("day"), logged.items)
        return encode_timelines(history, self._config)

    def extended(self, new: Mapping[str, pl.DataFrame], tables: Sequence[IndexedTable]) -> Self:
        """Returns the timeline with these canonical rows too, by source.

        All its recent rows go through the stages again together, so their order of arrival changes
        nothing, and one that comes twice counts once.
        """
        config, recent = self._config, dict(self._recent)
        _require_own(new, self.user_id, self._units, config)
        for name, frame in new.items():
            recent[name] = stack([recent[name], frame]) if name in recent else frame
        stored, rows = self._stored, _as_rows(recent, self.user_id, config)
        is_open = open_lists(stored, rows, config)
        continued = partial(resume, stored.filter(is_open), config=config)
        units = assemble_units(rows, config, resume=continued).units
        renewed = nest(reduce(join_table, tables, units), config)
        unchanged = stored.filter(~is_open & ~repeated_events(stored, rows, config))
        later = type(self)(config, self.user_id, pa.concat_tables([unchanged, renewed]))
        later._recent = {name: frame.tail(KEPT_ROWS) for name, frame in recent.items()}
        if all(len(frame) <= KEPT_ROWS for frame in recent.values()):
            later._stored = stored
        return later


def _as_history(units: pa.Table, schema: pa.Schema) -> pa.Table:
    """Drops the candidates and makes all targets of one day, so `make_timelines` keeps them."""
    starts, kind = np.zeros(len(units) + 1, np.int32), schema.field("candidates").type
    blanks = {
        "day": pa.repeat(ANY_DAY, len(units)),
        "target": pa.repeat(True, len(units)),
        "candidates": pa.ListArray.from_arrays(starts, pa.nulls(0, kind.value_type), kind),
    }
    columns = [blanks.get(name, units[name]) for name in units.column_names]
    return pa.table(columns, schema=schema).combine_chunks()


def _require_own(
    recent: Mapping[str, pl.DataFrame], user_id: str, units: pa.Table, config: Config
) -> None:
    """Refuses another user's row, but for an action on this one's request, as after a login."""
    shown = (rows for name, rows in recent.items() if name in config.sources_of("exposures"))
    named = (rows["request_id"] for rows in shown if "request_id" in rows.columns)
    requests = pl.concat([pl.Series("request_id", units["request_id"]), *named])
    for name, frame in recent.items():
        if config.sources[name].role == "actions" and "request_id" in frame.columns:
            frame = frame.filter(~pl.col("request_id").is_in(requests.implode()).fill_null(False))
        if "user_id" in frame.columns and (others := frame["user_id"] != user_id).any():
            other = frame["user_id"].filter(others)[0]
            raise InputError(f"request.history.{name}: a row is of the user {other}, not {user_id}")


def _as_rows(recent: Mapping[str, pl.DataFrame], user_id: str, config: Config) -> Rows:
    """Returns the rows, all keyed by this user. One that names nobody is taken for theirs."""
    none = pl.DataFrame(Rows().rejected.clear())
    rows = Rows.concat(
        Rows.of_source(config, name, 0, frame, none) for name, frame in recent.items()
    )
    if len(rows.requests):
        rows = resolve_users(rows, config)
    listed, actions, events = rows.listed, rows.actions, rows.events
    domain = pl.col("domain").fill_null(DEFAULT_DOMAIN)
    if any(listed[key].has_nulls() for key in ("user_id", "domain", "time")):
        listed = listed.drop_nulls("time").with_columns(domain, user_id=pl.lit(user_id))
        listed = with_user_hash(listed)
    if actions["user_id"].ne_missing(user_id).any():
        key = with_user_hash(pl.DataFrame({"user_id": [user_id]}))["user_hash"][0]
        actions = actions.with_columns(
            user_hash=pl.lit(key, pl.Int64), other_user=pl.col("user_id") != user_id
        )
    if events["domain"].has_nulls():
        events = events.with_columns(domain)
    return Rows(listed=listed, actions=actions, events=events)
