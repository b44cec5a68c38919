"""Takes a raw request through the sources' own mapping to canonical rows."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import polars as pl

from ctxunits.pipelines.online.raw_rows import LogRows, RawRows, parse_rows, with_shared
from ctxunits.pipelines.online.remarks import LONGEST_NAME, MOST_NAMED, KnownKeys
from ctxunits.pipelines.sources import SourceReader
from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.layout import Layout, fold
from ctxunits.pipelines.stages.rows import STILL_LINKS, stack
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.sources import DEFAULT_DOMAIN, ROLE_COLUMNS, Role
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import BY_DEVICE, FEATURE, Reason

MAX_ROWS = 100_000
"""The most rows of one source under a request's `history` or `tables`."""

_PLACE = "request"
_LISTS: tuple[Role, ...] = ("candidates", "exposures")
_BEHAVIOUR: tuple[Role, ...] = (*_LISTS, "requests", "actions", "events", "links")
_TABLES: tuple[Role, ...] = ("items", "users")
_OF_NO_USE = (Reason.NO_USER, Reason.UNKNOWN_ACTION, Reason.NOTHING_SHOWN)
_KEYS = ("fields", "candidates", "source", "history", "tables")


def checked(request: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the request with defaults for the keys that it lacks. Refuses any other shape."""
    if not isinstance(request, Mapping):
        raise InputError(f"{_PLACE}: it must be an object with the keys {', '.join(_KEYS)}")
    if unknown := [key for key in request if key not in _KEYS]:
        raise InputError(f"{_PLACE}.{unknown[0]}: unknown key; the keys are {', '.join(_KEYS)}")
    given = {key: value for key, value in request.items() if value is not None}
    if not isinstance(given.get("fields", {}), Mapping):
        raise InputError(f"{_PLACE}.fields: it must be an object of names and values")
    if not isinstance(given.get("source", ""), str):
        raise InputError(f"{_PLACE}.source: it must be the name of a source")
    return {"fields": {}, "history": {}, "tables": {}} | given


class Candidates(NamedTuple):
    """What a request's candidates have in common, and a canonical row for each, in its order."""

    request_id: str | None
    user_id: str | None
    domain: str
    time: int
    rows: pl.DataFrame

    @property
    def device(self) -> str | None:
        """The id that the device's own units stand under, if the request names no user."""
        if BY_DEVICE in self.rows.columns and self.rows[BY_DEVICE].all(ignore_nulls=False):
            return cast(str, self.rows["anonymous_id"][0])
        return None


class Events(NamedTuple):
    rows: dict[str, pl.DataFrame]
    """The canonical rows, by source."""
    set_aside: Counter[str]
    """How many others there were, by reason."""
    unknown_keys: list[str]


class RequestReader:
    """Reads a request's rows, and refuses one that a build would set aside: none would see it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._logged = {name: SourceReader(config, name) for name in config.sources}
        self._asked = {
            name: SourceReader(_before_showing(config, name), name)
            for name in config.sources_of(*_LISTS, "requests")
        }
        layouts = {name: reader.layout for name, reader in self._logged.items()}
        of_requests = [layouts[name] for name in config.sources_of("requests")]
        self._keys = {name: KnownKeys([layout]) for name, layout in layouts.items()}
        self._asked_keys = {name: KnownKeys([layouts[name], *of_requests]) for name in self._asked}

    def candidates(self, request: Mapping[str, Any]) -> Candidates:
        fields, most = request["fields"], self._config.limits.list_length
        reader = self._asked[self._source_of(request.get("source"))]
        parse = partial(_parse_candidates, fields, request.get("candidates"))
        rows = self._complete(_read(reader, parse, _PLACE), fields)
        if len(rows) > most:
            raise InputError(f"{_PLACE}: its {len(rows):,} candidates are over limits.list_length")
        if "time" not in rows.columns or rows["time"].has_nulls():
            raise InputError(f"{_PLACE}.fields: it has no time")
        request_id, user_id, domain = (_one(rows, k) for k in ("request_id", "user_id", "domain"))
        time = cast(int, rows["time"].min())
        return Candidates(request_id, user_id, domain or DEFAULT_DOMAIN, time, rows)

    def history(self, rows: Mapping[str, LogRows]) -> dict[str, pl.DataFrame]:
        return self._by_source(rows, "history", _BEHAVIOUR)

    def tables(self, rows: Mapping[str, LogRows]) -> dict[str, pl.DataFrame]:
        return self._by_source(rows, "tables", _TABLES)

    def unknown_keys(self, request: Mapping[str, Any]) -> list[str]:
        """Returns the keys that no mapping reads, in a request that has been read without error."""
        known = self._asked_keys[self._source_of(request.get("source"))]
        found = known.unknown_in([request["fields"]], "fields")
        found += known.unknown_in(request.get("candidates", ()), "candidates")
        for key in ("history", "tables"):
            for name, rows in request[key].items():
                found += self._keys[name].unknown_in(rows, f"{key}.{name}")
        return found[:MOST_NAMED]

    def events(self, events: Mapping[str, LogRows]) -> Events:
        """Reads rows of any sources. Those that are sound but of no use are only counted."""
        if not isinstance(events, Mapping):
            raise InputError("events: it must be an object of sources and their rows")
        read = Events({}, Counter(), [])
        for name, rows in events.items():
            where = f"events.{name:.{LONGEST_NAME}}"
            if name not in self._logged:
                raise InputError(f"{where}: no such source; choose from {', '.join(self._logged)}")
            parse = partial(parse_rows, rows, where=where, most=MAX_ROWS)
            if len(canonical := _read(self._logged[name], parse, where, read.set_aside)):
                read.rows[name] = canonical
            if len(canonical) > MAX_ROWS:
                cause = f"its lists hold {len(canonical):,} rows"
                raise InputError(f"{where}: {cause}, which is over the limit of {MAX_ROWS:,}")
            read.unknown_keys.extend(self._keys[name].unknown_in(rows, name))
        del read.unknown_keys[MOST_NAMED:]
        return read

    def _by_source(
        self, rows: Mapping[str, LogRows], key: str, roles: tuple[Role, ...]
    ) -> dict[str, pl.DataFrame]:
        if not isinstance(rows, Mapping):
            raise InputError(f"{_PLACE}.{key}: it must be an object of sources and their rows")
        mapped = {}
        for name, of_source in rows.items():
            self._require_source(name, f"{key}.{name}", roles)
            reader, where = self._logged[name], f"{_PLACE}.{key}.{name}"
            parse = partial(parse_rows, of_source, where=where, most=MAX_ROWS)
            mapped[name] = _read(reader, parse, where)
        return {name: canonical for name, canonical in mapped.items() if len(canonical)}

    def _source_of(self, name: str | None) -> str:
        if name is not None:
            self._require_source(name, "source", _LISTS)
            return name
        names = [*(self._config.sources_of("candidates") or self._config.sources_of("exposures"))]
        if len(names) > 1:
            raise InputError(f"{_PLACE}.source: name one of {', '.join(names)}")
        return names[0]

    def _require_source(self, name: str, key: str, roles: tuple[Role, ...]) -> None:
        if name not in (fitting := self._config.sources_of(*roles)):
            choice = f"choose from {', '.join(fitting)}" if fitting else "the config has none"
            raise InputError(
                f"{_PLACE}.{key}: {name} is no source of {' or '.join(roles)}; {choice}"
            )

    def _complete(self, rows: pl.DataFrame, fields: Mapping[str, Any]) -> pl.DataFrame:
        """Fills in what the sources of requests would: the user, time, domain and context."""
        domain = rows["domain"][0] if "domain" in rows.columns else None
        for name, source in self._config.sources_of("requests").items():
            if None in (domain, source.domain) or domain == source.domain:
                row = _read(self._asked[name], partial(_parse_candidates, fields, None), _PLACE)
                given = (column.new_from_index(0, len(rows)) for column in row)
                rows = rows.with_columns(
                    pl.coalesce(column.name, column) if column.name in rows.columns else column
                    for column in given
                )
        return rows


def _parse_candidates(fields: Mapping[str, Any], rows: LogRows | None, layout: Layout) -> RawRows:
    shared, where = parse_rows([fields], layout, f"{_PLACE}.fields", 1), f"{_PLACE}.candidates"
    if rows is None:
        return shared
    own = parse_rows(rows, layout, where, layout.limits.list_length)
    if own.frame.is_empty():
        raise InputError(f"{where}: there are none")
    if layout.exploded and not _names_items(own.frame, layout):
        raise InputError(
            f"{where}: this source holds a list in each row; leave this key out, and send the "
            f"list as fields.{layout.source.explode[0]}"
        )
    return RawRows(with_shared(own.frame, shared.frame, where), own.needs_mark or shared.needs_mark)


def _names_items(rows: pl.DataFrame, layout: Layout) -> bool:
    """Whether these raw rows have one of the source's lists, or a field of its item ids."""
    wanted = {fold(path[0]) for path in (*layout.exploded, *layout.paths_of("columns.item_id"))}
    return any(fold(name.partition(".")[0]) in wanted for name in rows.columns)


def is_constant(column: pl.Series) -> bool:
    """Whether all rows hold one value. Counting the distinct ones would wait for other threads."""
    return column.equals(column.new_from_index(0, len(column)))


def _one(rows: pl.DataFrame, key: str) -> str | None:
    """Returns the id that all the rows have."""
    if key not in rows.columns:
        return None
    if not is_constant(rows[key]):
        raise InputError(f"{_PLACE}.candidates: they differ in {key}; send them apart")
    return cast(str | None, rows[key][0])


def _read(
    reader: SourceReader,
    parse: Callable[[Layout], RawRows],
    where: str,
    set_aside: Counter[str] | None = None,
) -> pl.DataFrame:
    """Returns the canonical rows, and refuses those that depend on an unstated decimal mark.

    A build takes the logs' `19,99` as it comes, so their `2.500` could well mean 2500.
    """
    raw, name = parse(reader.layout), reader.name
    if where != _PLACE and raw.frame.is_empty():
        return raw.frame
    rows = other = _map(reader, raw.frame, where, set_aside)
    if raw.needs_mark:
        csv = reader.config.sources[name].csv.model_copy(update={"decimal": ","})
        by_comma = SourceReader(_with_source(reader.config, name, csv=csv), name)
        with suppress(InputError):
            uncounted = None if set_aside is None else Counter[str]()
            other = _map(by_comma, parse(by_comma.layout).frame, where, uncounted)
        for column in (c for c in rows if not c.equals(other.get_column(c.name, default=c))):
            raise InputError(
                f"{where}: {column.name.removeprefix(FEATURE)}: text such as 2.500 may hold "
                f"decimals or thousands; send a number, or set sources.{name}.csv.decimal"
            )
    return rows


def _map(
    reader: SourceReader, raw: pl.DataFrame, where: str, set_aside: Counter[str] | None
) -> pl.DataFrame:
    """Maps the rows. With `set_aside`, those that are only of no use are counted there."""
    mapped = reader.map(RawBatch(raw, sparse=True), where)
    rows, rejected = mapped.rows, mapped.rejected
    if where != _PLACE and BY_DEVICE in rejected.columns:
        # A login among other events keeps its `reason`, and counts only as a link.
        is_link = pl.col("reason").is_in(STILL_LINKS) & pl.col("anonymous_id").is_not_null()
        ids = rejected.filter(is_link).select(
            "user_id", "anonymous_id", BY_DEVICE, "time", "reason"
        )
        rows, rejected = stack([rows, ids]), rejected.filter(~is_link)
    if set_aside is not None:
        set_aside += Counter({Reason.FILTERED.value: len(mapped.filtered)})
        if len(rejected):
            is_useless = rejected["reason"].is_in(_OF_NO_USE)
            set_aside.update(rejected["reason"].filter(is_useless))
            rejected = rejected.filter(~is_useless)
    if len(rejected):
        first = rejected.row(0, named=True)
        cause = ": ".join(filter(None, (first["reason"], first["detail"])))
        count = f"{len(rejected)} of {mapped.read} rows"
        raise InputError(f"{where}: {count} cannot be read as {reader.name}; the first: {cause}")
    return rows


def _before_showing(config: Config, name: str) -> Config:
    """Returns the config with this source reading only what is known before a list is ranked.

    `where` goes too: it may test an outcome, and the caller needs every candidate's score.
    """
    source = config.sources[name]
    role: Role = "requests" if source.role == "requests" else "candidates"
    later = set(ROLE_COLUMNS["exposures"]) - set(ROLE_COLUMNS["candidates"])
    columns = {key: text for key, text in source.columns.items() if key not in later}
    changes = {"role": role, "columns": columns, "where": None, "labels": {}, "label_delay": None}
    return _with_source(config, name, **changes)


def _with_source(config: Config, name: str, **changes: Any) -> Config:
    sources = {**config.sources, name: config.sources[name].model_copy(update=changes)}
    return config.model_copy(update={"sources": sources})
