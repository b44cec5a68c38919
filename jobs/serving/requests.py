"""A raw request, and its way through the pipeline's own mapping to canonical rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self, cast

import polars as pl

from ctxunits.jobs.serving.parsing import LogRows, parse_rows, with_shared
from ctxunits.pipelines.sources import SourceReader
from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.sources import DEFAULT_DOMAIN, ROLE_COLUMNS, Role
from ctxunits.schemas.errors import InputError

MAX_ROWS = 100_000
"""The most rows of one source under a request's `history` or `tables`."""

_PLACE = "request"
_LISTS: tuple[Role, ...] = ("candidates", "exposures")
_BEHAVIOUR: tuple[Role, ...] = (*_LISTS, "requests", "actions", "events")
_TABLES: tuple[Role, ...] = ("items", "users")


@dataclass(frozen=True)
class Request:
    """What to score, in the fields of the logs. `fields` with one candidate makes one log row."""

    fields: Mapping[str, Any]
    """The user, time and context. If the log holds a list in each row, the list too."""
    candidates: LogRows | None = None
    source: str | None = None
    """The source of candidates or exposures whose mapping applies, if the config has several."""
    history: Mapping[str, LogRows] = field(default_factory=dict)
    """The user's rows that are newer than the lake, by source."""
    tables: Mapping[str, LogRows] = field(default_factory=dict)
    """Rows of item and user tables, by source. They win over the lake's."""

    def __post_init__(self) -> None:
        if not isinstance(self.fields, Mapping):
            raise InputError(f"{_PLACE}.fields: it must be an object of names and values")
        if not isinstance(self.source, str | None):
            raise InputError(f"{_PLACE}.source: it must be the name of a source")

    @classmethod
    def of(cls, written: "Self | Mapping[str, Any]") -> Self:
        """From a request, or from a dict with its keys."""
        if isinstance(written, cls):
            return written
        keys = [key.name for key in fields(cls)]
        if not isinstance(written, Mapping):
            raise InputError(f"{_PLACE}: it must be an object with the keys {', '.join(keys)}")
        if unknown := [key for key in written if key not in keys]:
            raise InputError(f"{_PLACE}.{unknown[0]}: unknown key; the keys are {', '.join(keys)}")
        given = {key: value for key, value in written.items() if value is not None}
        return cls(**{"fields": {}, **given})


class Candidates(NamedTuple):
    """What a request's candidates have in common, and a canonical row for each, in its order."""

    request_id: str | None
    user_id: str | None
    domain: str
    time: int
    rows: pl.DataFrame


class RequestReader:
    """Where a build would set a row aside, this refuses the request: nobody would see the count."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._logged = {name: SourceReader(config, name) for name in config.sources}
        self._asked = {
            name: SourceReader(_before_showing(config, name), name)
            for name in config.sources_of(*_LISTS, "requests")
        }

    def candidates(self, request: Request) -> Candidates:
        reader, most = self._asked[self._source_of(request)], self._config.limits.list_length
        raw = _parse_fields(reader, request)
        if request.candidates is not None:
            where = f"{_PLACE}.candidates"
            own = parse_rows(request.candidates, reader.layout, where, most)
            if own.is_empty():
                raise InputError(f"{where}: there are none")
            raw = with_shared(own, raw, where)
        rows = self._complete(_map(reader, raw, _PLACE), request)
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

    def _by_source(
        self, rows: Mapping[str, LogRows], key: str, roles: tuple[Role, ...]
    ) -> dict[str, pl.DataFrame]:
        if not isinstance(rows, Mapping):
            raise InputError(f"{_PLACE}.{key}: it must be an object of sources and their rows")
        mapped = {}
        for name, of_source in rows.items():
            self._require_source(name, f"{key}.{name}", roles)
            reader, where = self._logged[name], f"{_PLACE}.{key}.{name}"
            if len(raw := parse_rows(of_source, reader.layout, where, MAX_ROWS)):
                mapped[name] = _map(reader, raw, where)
        return {name: canonical for name, canonical in mapped.items() if len(canonical)}

    def _source_of(self, request: Request) -> str:
        if request.source is not None:
            self._require_source(request.source, "source", _LISTS)
            return request.source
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

    def _complete(self, rows: pl.DataFrame, request: Request) -> pl.DataFrame:
        """Fills in what the sources of requests would: the user, time, domain and context."""
        domain = rows["domain"][0] if "domain" in rows.columns else None
        for name, source in self._config.sources_of("requests").items():
            if None in (domain, source.domain) or domain == source.domain:
                reader = self._asked[name]
                row = _map(reader, _parse_fields(reader, request), _PLACE)
                given = (column.new_from_index(0, len(rows)) for column in row)
                rows = rows.with_columns(
                    pl.coalesce(column.name, column) if column.name in rows.columns else column
                    for column in given
                )
        return rows


def _parse_fields(reader: SourceReader, request: Request) -> pl.DataFrame:
    return parse_rows([request.fields], reader.layout, f"{_PLACE}.fields", 1)


def _one(rows: pl.DataFrame, key: str) -> str | None:
    """The id that all the rows have."""
    if key not in rows.columns:
        return None
    if rows[key].n_unique() > 1:
        raise InputError(f"{_PLACE}.candidates: they differ in {key}; send them apart")
    return cast(str | None, rows[key][0])


def _map(reader: SourceReader, raw: pl.DataFrame, where: str) -> pl.DataFrame:
    mapped = reader.map(RawBatch(raw, sparse=True), where)
    if len(mapped.rejected):
        first = mapped.rejected.row(0, named=True)
        cause = ": ".join(filter(None, (first["reason"], first["detail"])))
        count = f"{len(mapped.rejected)} of {mapped.read} rows"
        raise InputError(f"{where}: {count} cannot be read as {reader.name}; the first: {cause}")
    return mapped.rows


def _before_showing(config: Config, name: str) -> Config:
    """The config, with this source reading only what is known when a list is to be ranked.

    `where` goes too: it may test an outcome, and the caller needs every candidate's score.
    """
    source = config.sources[name]
    role: Role = "requests" if source.role == "requests" else "candidates"
    later = set(ROLE_COLUMNS["exposures"]) - set(ROLE_COLUMNS["candidates"])
    columns = {key: text for key, text in source.columns.items() if key not in later}
    changes = {"role": role, "columns": columns, "where": None, "labels": {}, "label_delay": None}
    sources = {**config.sources, name: source.model_copy(update=changes)}
    return config.model_copy(update={"sources": sources})
