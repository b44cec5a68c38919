"""One user's timeline, ready for requests, and how newer rows join it."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctxunits.pipelines.features.featurizing import encode_timelines
from ctxunits.pipelines.online.devices import (
    DeviceStore,
    devices_in,
    key_actions,
    known_links,
    loans_to,
    split_copies,
)
from ctxunits.pipelines.online.history_arrays import HistoryArrays
from ctxunits.pipelines.online.stored_units import open_lists, repeated_events, resume
from ctxunits.pipelines.online.target import ANY_DAY
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.pipelines.stages.adoption import adopt
from ctxunits.pipelines.stages.context_units import assemble_units
from ctxunits.pipelines.stages.interleaving import make_timelines
from ctxunits.pipelines.stages.links import NO_LINKS, keyed_by_owners, runs_of
from ctxunits.pipelines.stages.lookups import IndexedTable, join_table
from ctxunits.pipelines.stages.nesting import conform, nest, table_schema
from ctxunits.pipelines.stages.rows import Rows, stack, with_user_hash
from ctxunits.pipelines.stages.units import Units
from ctxunits.pipelines.stages.users import resolve_users
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.sources import DEFAULT_DOMAIN
from ctxunits.schemas.errors import InputError

_LINKS, _REPLACED = "", " replaced"
"""Stand for a timeline's links and replaced units among its rows by source, which have names."""
KEPT_ROWS = 2_000
"""How many of each source's newest rows stay beside the units, since later ones may need them."""


class _Undo(NamedTuple):
    """Leads back to the stored units, since a late list may take a click from an earlier one."""

    is_stored: NDArray[np.bool_]
    """Marks the units that the recent rows left alone."""
    replaced: pa.Table


class Timeline:
    """One user's units, as rows of the units table. Threads may share it: it never changes.

    With `links`, it may also hold the units of a device on which the user was the first to log in.
    """

    def __init__(
        self,
        config: Config,
        user_id: str | int,
        units: pa.Table | None = None,
        links: pl.DataFrame | None = None,
    ) -> None:
        self.user_id, self._config, schema = str(user_id), config, table_schema(config)
        units = schema.empty_table() if units is None else units
        self._units = self._stored = _as_history(units, schema)
        notes = units.schema.metadata or {}
        if links is None and (noted := notes.get(self._key(_LINKS))):
            links = pl.read_ipc(b64decode(noted))
        self.links = NO_LINKS if links is None else links
        """All that is known of the devices that the user has been linked to."""
        owners = set(self._units["user_id"].unique().to_pylist())
        for other in owners - {self.user_id}:
            if other is None or hash_id(other) not in self.links["device"]:
                raise InputError(f"timeline: a unit is of the user {other}, not {user_id}")
        self._own = self._units
        if owners - {self.user_id}:
            self._own = self._units.filter(pc.field("user_id") == self.user_id)
        keys = (name for name in config.sources if self._key(name) in notes)
        self._recent = {name: pl.read_ipc(b64decode(notes[self._key(name)])) for name in keys}
        """Canonical rows by source. With `_stored` they give `_units`."""
        self._undo: _Undo | None = None
        if noted := notes.get(self._key(_REPLACED)):
            replaced = _as_history(pl.read_ipc(b64decode(noted)).to_arrow(), schema)
            self._undo = _Undo(units["target"].to_numpy(), replaced)
            self._stored = pa.concat_tables([self._units.filter(self._undo.is_stored), replaced])

    @cached_property
    def units(self) -> pa.Table:
        """The units. Their metadata holds the newest rows, such as a click that awaits its list."""
        units, frames = (
            self._units,
            self._recent | ({_LINKS: self.links} if len(self.links) else {}),
        )
        if self._undo:
            frames[_REPLACED] = pl.DataFrame(self._undo.replaced)
            place = units.schema.get_field_index("target")
            units = units.set_column(place, "target", pa.array(self._undo.is_stored))
        packed = {name: rows.write_ipc(None, compression="zstd") for name, rows in frames.items()}
        notes = {self._key(name): b64encode(rows.getvalue()) for name, rows in packed.items()}
        return units.replace_schema_metadata(notes or None)

    def _key(self, source: str) -> bytes:
        return f"recent/{source}/{self.user_id}".encode()

    def __len__(self) -> int:
        return len(self._own)

    def before(self, time: int) -> Timelines:
        """Returns the units known strictly before a time, with their features encoded."""
        encoded = encode_histories(self._own, self._config)
        count = np.searchsorted(encoded.units["known"].to_numpy(), time)
        rows = encoded.units["rows"].to_numpy()[:count].sum()
        return Timelines(encoded.units[:count], encoded.items[:rows])

    @cached_property
    def arrays(self) -> HistoryArrays:
        """The user's units, encoded and in order, as a request reads them."""
        return HistoryArrays.of(encode_histories(self._own, self._config), self._config)

    def extended(
        self,
        new: Mapping[str, pl.DataFrame],
        tables: Sequence[IndexedTable],
        store: DeviceStore | None = None,
        time: int | None = None,
        *,
        is_mixed: bool = False,
    ) -> Self:
        """Returns the timeline with these canonical rows too, by source.

        All its recent rows go through the stages again together, so their order of arrival changes
        nothing, and one that comes twice counts once. The `store` tells of the devices that they
        name, for a request at that `time`. With `is_mixed`, rows of other users and of nobody are
        left out, where otherwise the first are refused and the others taken for this user's.
        """
        config, recent, user_id = self._config, dict(self._recent), self.user_id
        if not is_mixed:
            _require_own(new, user_id, self._units, config)
        for name, frame in new.items():
            recent[name] = stack([recent[name], frame]) if name in recent else frame
        stored, links = self._stored, self.links
        if config.has_links:
            links = pl.concat([links, known_links([*recent.values()], store)]).unique()
            loans = loans_to(user_id, links)
            stored = self._with_devices(recent, loans, store, time)
            own, final, loans = split_copies(stored, user_id, loans)
            rows = _as_rows(recent, user_id, is_mixed, config, links, loans["device"])
            keyed = partial(key_actions, user_id=user_id, stored=own, loans=loans, config=config)
            kept, replaced, made = _continued(own, rows, tables, config, keyed)
            made = pa.concat_tables([made, adopt(pa.concat_tables([kept, made]), loans)])
            kept = pa.concat_tables([final, kept])
            links = runs_of(links) if len(links) > KEPT_ROWS else links
        else:
            rows = _as_rows(recent, user_id, is_mixed, config)
            keyed = partial(_as_own_actions, user_id=user_id)
            kept, replaced, made = _continued(stored, rows, tables, config, keyed)
        later = type(self)(config, user_id, pa.concat_tables([kept, made]), links)
        later._recent = {name: frame.tail(KEPT_ROWS) for name, frame in recent.items()}
        if all(len(frame) <= KEPT_ROWS for frame in recent.values()):
            later._stored, later._undo = (
                stored,
                _Undo(np.arange(len(kept) + len(made)) < len(kept), replaced),
            )
        return later

    def _with_devices(
        self,
        recent: Mapping[str, pl.DataFrame],
        loans: pl.DataFrame,
        store: DeviceStore | None,
        time: int | None,
    ) -> pa.Table:
        """Returns the stored units, with those of the devices whose login is new to them."""
        stored = self._stored
        named = devices_in(recent.values()).join(loans, "device")
        new = named.filter(~pl.col("device").is_in(pl.Series(stored["user_hash"]).implode()))
        logins = dict(new.select("anonymous_id", "login").rows())
        return pa.concat_tables([stored, *(store.device_units(logins, time) if store else ())])


def _continued(
    stored: pa.Table,
    rows: Rows,
    tables: Sequence[IndexedTable],
    config: Config,
    keyed: Callable[[Units, pl.DataFrame], pl.DataFrame],
) -> tuple[pa.Table, pa.Table, pa.Table]:
    """Returns the stored units that these rows leave alone, the others, and what the rows make."""
    is_open = open_lists(stored, rows, config)
    continued = partial(resume, stored.filter(is_open), config=config)
    units = assemble_units(rows, config, resume=continued, rekey=keyed).units
    is_replaced = is_open | repeated_events(stored, rows, config)
    kept = stored.filter(~is_replaced) if is_replaced.any() else stored
    return kept, stored.filter(is_replaced), nest(reduce(join_table, tables, units), config)


def encode_histories(units: pa.Table, config: Config) -> Timelines:
    """Returns the timelines that rows of the units table make, encoded and with no targets."""
    history = _as_history(units, table_schema(config))
    logged = make_timelines(history, [ANY_DAY], config)
    return encode_timelines(Timelines(logged.units.drop_columns("day"), logged.items), config)


def _as_history(units: pa.Table, schema: pa.Schema) -> pa.Table:
    """Drops the candidates and makes all targets of one day, so `make_timelines` keeps them."""
    units = conform(units, schema)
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
    """Refuses another user's row, but for an action on this one's request, as after a login.

    Any row that names a device may come, since only the links tell whose it is.
    """
    shown = (rows for name, rows in recent.items() if name in config.sources_of("exposures"))
    named = (rows["request_id"] for rows in shown if "request_id" in rows.columns)
    requests = pl.concat([pl.Series("request_id", units["request_id"]), *named])
    for name, frame in recent.items():
        if "anonymous_id" in frame.columns:
            frame = frame.filter(pl.col("anonymous_id").is_null())
        if config.sources[name].role == "actions" and "request_id" in frame.columns:
            frame = frame.filter(~pl.col("request_id").is_in(requests.implode()).fill_null(False))
        if "user_id" in frame.columns and (others := frame["user_id"] != user_id).any():
            other = frame["user_id"].filter(others)[0]
            raise InputError(f"request.history.{name}: a row is of the user {other}, not {user_id}")


def _as_rows(
    recent: Mapping[str, pl.DataFrame],
    user_id: str,
    is_mixed: bool,
    config: Config,
    links: pl.DataFrame = NO_LINKS,
    devices: Iterable[int] = (),
) -> Rows:
    """Returns all the actions, and the other rows of this user and these devices.

    One that names nobody is taken for the user's, unless the rows are mixed.
    """
    none = pl.DataFrame(Rows().rejected.clear())
    rows = Rows.concat(
        Rows.of_source(config, name, 0, _without_logins(frame), none)
        for name, frame in recent.items()
    )
    rows = keyed_by_owners(rows, links) if config.has_links else rows
    if len(rows.requests) and config.sources_of("requests"):
        rows = resolve_users(rows, config)
    listed, actions, events = rows.listed, rows.actions, rows.events
    domain = pl.col("domain").fill_null(DEFAULT_DOMAIN)
    if any(listed[key].has_nulls() for key in ("user_id", "domain", "time")):
        listed = listed.drop_nulls(["time", "user_id"] if is_mixed else "time")
        listed = with_user_hash(listed.with_columns(domain, pl.col("user_id").fill_null(user_id)))
    if events["domain"].has_nulls():
        events = events.with_columns(domain)
    if config.has_links or (is_mixed and config.sources_of("requests")):
        is_held = pl.col("user_hash").is_in([hash_id(user_id), *devices])
        listed, events = listed.filter(is_held), events.filter(is_held)
    return Rows(listed=listed, actions=actions, events=events)


def _without_logins(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the rows but for those that were let in only for their link."""
    if "reason" not in rows.columns:
        return rows
    return rows.filter(pl.col("reason").is_null()).drop("reason")


def _as_own_actions(_: Units, actions: pl.DataFrame, user_id: str) -> pl.DataFrame:
    if not actions["user_id"].ne_missing(user_id).any():
        return actions
    key = pl.lit(hash_id(user_id), pl.Int64)
    return actions.with_columns(user_hash=key, other_user=pl.col("user_id") != user_id)
