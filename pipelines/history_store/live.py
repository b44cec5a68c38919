"""The two calls that a server makes: add events, and encode a request with its user's history."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from ctxunits.pipelines.history_store.entries import HEAD, ITEMS, STATE, Entries, Entry, user_key
from ctxunits.pipelines.history_store.folding import Folder
from ctxunits.pipelines.history_store.key_values import KeyValues
from ctxunits.pipelines.history_store.routing import Router
from ctxunits.pipelines.history_store.state import State
from ctxunits.pipelines.history_store.table_rows import ItemRows
from ctxunits.pipelines.online.encoder import Encoded, Encoder, Target
from ctxunits.pipelines.online.history_arrays import HistoryArrays
from ctxunits.pipelines.online.raw_rows import LogRows
from ctxunits.pipelines.stages.lookups import in_order
from ctxunits.schemas.config.base import DAY
from ctxunits.schemas.errors import InputError, StoreError

_YEAR = 365 * DAY


class Receipt(NamedTuple):
    accepted: int
    """How many rows were stored, repeats among them."""
    set_aside: Counter[str]
    """How many others there were, by reason."""
    unknown_keys: list[str]
    unfolded: list[str]
    """The keys of the users whose next request will fold these rows, unless `fold` does first."""


class LiveHistory:
    """An encoder whose histories come from a store. It is for one thread."""

    def __init__(self, encoder: Encoder, store: KeyValues) -> None:
        assert encoder.lake is not None
        self.encoder, self.lake, self._entries = encoder, encoder.lake, Entries(store)
        self._router = Router(self._entries, encoder.config)
        self._folder = Folder(self._entries, encoder.config, self.lake)
        self._head, self._since = b"", 0
        self._items = ItemRows(Entry(), encoder.config)

    def add(self, events: Mapping[str, LogRows]) -> Receipt:
        """Stores rows of any sources. Once it returns, they count for every reader of the store."""
        rows, set_aside, unknown_keys = self.encoder.reader.events(events)
        for name in rows.keys() - self.encoder.config.sources_of("items", "users").keys():
            if "time" in rows[name].columns:
                self._refuse_too_coarse(
                    cast(int | None, rows[name]["time"].min()), f"events.{name}"
                )
        self._read(None)
        users, more = self._router.add(rows, self.lake.until)
        accepted = sum(map(len, rows.values())) - more.total()
        return Receipt(accepted, set_aside + more, unknown_keys, users)

    def fold(self, key: str) -> None:
        """Encodes a user's history now, so that their next request does not have to."""
        entry = self._read(key)
        if entry.user_id is not None and not self._folder.is_current(entry, self._items):
            self._folder.fold(entry.user_id, entry, self._items)

    def encode(self, request: Mapping[str, Any]) -> Encoded:
        encoder = self.encoder
        target, entry = self._with_entry(encoder.read(request))
        user_id, time = target.candidates.user_id, target.candidates.time
        self._refuse_too_coarse(time, "request")
        stored = self._folder.tables(entry, self._items, time)
        tables = in_order([*target.tables, *stored], encoder.config)
        if user_id is None or entry.is_forgotten:
            return encoder.pack(target, tables, HistoryArrays())
        if time >= self._since and not (target.recent or (target.tables and entry.is_waiting)):
            return encoder.pack(target, tables, self._history(user_id, entry))

        # The store holds only what a recent request can need. An earlier one reads the lake.
        earlier = self.lake.timeline(user_id, time) if time < self._since else None
        timeline, _ = self._folder.timeline(user_id, entry, tables, earlier)
        if target.recent:
            timeline = timeline.extended(target.recent, tables, self.lake, time)
        return encoder.pack(target, tables, timeline.arrays)

    def _refuse_too_coarse(self, time: int | None, where: str) -> None:
        """Refuses a time in 1970 beside a lake of this century, as seconds read as milliseconds."""
        if time is not None and time < _YEAR < 30 * _YEAR < self.lake.until:
            raise InputError(
                f"{where}: its time is in 1970 or before; send it in the logs' own time_unit"
            )

    def _with_entry(self, target: Target) -> tuple[Target, Entry]:
        """Returns the request as its user's, by the links of its device, and that user's entry."""
        named = target.candidates.device or target.candidates.user_id
        entry = self._read(None if named is None else user_key(named))
        if entry.has_links:
            target = self.encoder.with_owner(target, entry.links)
        if (user_id := target.candidates.user_id) != named:
            entry = self._read(None if user_id is None else user_key(user_id))
        return target, entry

    def _history(self, user_id: str, entry: Entry) -> HistoryArrays:
        if not entry.stamp:
            return HistoryArrays()
        if self._folder.is_current(entry, self._items):
            return entry.history()
        return self._folder.fold(user_id, entry, self._items)

    def _read(self, key: str | None) -> Entry:
        """Returns a key's entry. The same trip tells if what all users share has changed."""
        head, *found = self._entries.read([HEAD] if key is None else [HEAD, key])
        if not head.stamp or head.stamp != self._head:
            stored, items = self._entries.read([STATE, ITEMS])
            if not (state := State.of(stored)).is_usable:
                raise StoreError(f"{self._entries.store.name}: the history store is not loaded")
            if items.stamp != self._items.stamp:
                self._items = ItemRows(items, self.encoder.config)
            self._head, self._since = head.stamp, state.since
        return found[0] if found else Entry()
