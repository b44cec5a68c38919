"""The server's OpenAPI document, with the sources of the model that it serves."""

from importlib.metadata import version
from typing import Any

from ctxunits.pipelines.sources.layout import Layout
from ctxunits.schemas.config import Config

Schema = dict[str, Any]

_TEXT, _NUMBER, _COUNT = {"type": "string"}, {"type": "number"}, {"type": "integer"}
_REFUSALS = {
    "400": "The body is not JSON.",
    "401": "The token is missing or wrong.",
    "403": "A web page called a server that has no token.",
    "408": "The body took too long to come.",
    "413": "The body is over limits.line_length.",
    "415": "The body is compressed.",
    "422": "A key or a value cannot be read. The error names it.",
    "503": "The server is overloaded, or its store failed. Try again.",
}


def openapi(config: Config, *, has_token: bool) -> Schema:
    rows = {name: _row(Layout.of(config, name)) for name in config.sources}
    tables = config.sources_of("items", "users")
    shown = {"anyOf": [rows[name] for name in config.sources_of("candidates", "exposures")]}
    request = _object(
        fields=shown | {"description": "The user, time and context, and any list of the row."},
        candidates=_list(shown) | {"description": "Left out if the log holds a list in each row."},
        source={"enum": [*config.sources_of("candidates", "exposures")]},
        history=_by_source({name: row for name, row in rows.items() if name not in tables}),
        tables=_by_source({name: rows[name] for name in tables}),
    )
    by_position = _list(_list(_NUMBER)) | {
        "description": "For each candidate: at an unknown position, then at each one from 1."
    }
    scores = _object(
        item_ids=_list(_TEXT),
        click=by_position,
        exposure=_list(_NUMBER),
        actions={"type": "object", "additionalProperties": by_position},
        model_version=_TEXT,
        untrained_actions=_list(_TEXT),
        unknown_keys=_list(_TEXT),
        unknown_domain={"type": ["string", "null"]},
        missing_features=_list(_TEXT),
        lake_distance_seconds=_NUMBER,
    )
    receipt = _object(
        accepted=_COUNT,
        set_aside={"type": "object", "additionalProperties": _COUNT},
        unknown_keys=_list(_TEXT),
    )
    events = _by_source(rows)
    ready = _get("Whether requests can be answered.", {"503": {"description": "They cannot."}})
    return {
        "openapi": "3.1.0",
        "info": {"title": "ctxunits", "version": version("ctxunits")},
        "paths": {
            "/score": {"post": _post("score", "Scores a request's candidates.", request, scores)},
            "/events": {"post": _post("events", "Adds rows to the histories.", events, receipt)},
            "/health": {"get": _get("Whether the server is alive.") | {"security": []}},
            "/ready": {"get": ready | {"security": []}},
            "/metrics": {"get": _get("The metrics, in Prometheus's text format.")},
            "/openapi.json": {"get": _get("This document.")},
        },
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if has_token else [],
    }


def _post(name: str, summary: str, body: Schema, reply: Schema) -> Schema:
    error = _json(_object(error=_TEXT))
    refusals = {status: {"description": text} | error for status, text in _REFUSALS.items()}
    whole = reply | {"required": [*reply["properties"]]}
    return {
        "operationId": name,
        "summary": summary,
        "requestBody": {"required": True} | _json(body),
        "responses": {"200": {"description": "Done."} | _json(whole)} | refusals,
    }


def _get(summary: str, others: Schema | None = None) -> Schema:
    return {"summary": summary, "responses": {"200": {"description": "Done."}} | (others or {})}


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _by_source(rows: dict[str, Schema]) -> Schema:
    return _object(**{name: _list(row) for name, row in rows.items()})


def _row(layout: Layout) -> Schema:
    """Describes each field that a source reads. None has a type, since several are taken."""
    uses: dict[str, list[str]] = {}
    for key, entry in layout.entries.items():
        for field in sorted({path[0] for path in layout.paths_of(key)}):
            uses.setdefault(field, []).append(f"{key}: {entry.text}")
    fields = {field: {"description": "; ".join(own)} for field, own in uses.items()}
    return {"type": "object", "description": "A row in the log's own fields.", "properties": fields}
