"""The endpoints, and what is refused before a worker sees it."""

import asyncio
import hmac
import time
from typing import Literal

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ctxunits.jobs.server.messages import Answer, Call, refusal
from ctxunits.jobs.server.metrics import Metrics
from ctxunits.jobs.server.openapi import openapi
from ctxunits.jobs.server.pool import Pool

BUFFERED_BODIES = 8
"""All bodies in the front's memory together may take as much as this many of the largest."""
BODY_SECONDS = 30
"""How long a caller may take to send a body."""

_OVERLOADED = refusal(503, "overloaded; try again")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class Endpoints:
    def __init__(self, pool: Pool, metrics: Metrics, token: str | None) -> None:
        self._pool, self._metrics, self._token = pool, metrics, token
        self._buffered = 0

    def app(self) -> Starlette:
        routes = [
            Route("/score", self._score, methods=["POST"]),
            Route("/events", self._events, methods=["POST"]),
            Route("/health", self._health),
            Route("/ready", self._ready),
            Route("/metrics", self._figures),
            Route("/openapi.json", self._openapi),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_endpoint})

    async def _score(self, request: Request) -> Response:
        return await self._post("score", request)

    async def _events(self, request: Request) -> Response:
        return await self._post("events", request)

    async def _health(self, _: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def _ready(self, _: Request) -> Response:
        if self._pool.is_ready:
            return JSONResponse({"status": "ready", "model_version": self._pool.ready.version})
        cause = "the history store failed" if self._pool.store_failed else "no worker is running"
        return _response(refusal(503, cause))

    async def _figures(self, request: Request) -> Response:
        if refused := self._stranger(request):
            return _response(refused)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _openapi(self, request: Request) -> Response:
        if refused := self._stranger(request):
            return _response(refused)
        return JSONResponse(openapi(self._pool.ready.config, has_token=bool(self._token)))

    async def _post(self, kind: Literal["score", "events"], request: Request) -> Response:
        start = time.perf_counter()
        answer = self._stranger(request) or await self._answer(kind, request)
        self._metrics.count(kind, answer, time.perf_counter() - start)
        return _response(answer)

    def _stranger(self, request: Request) -> Answer | None:
        if not self._token:
            # Any page that is open in a browser on this host could post to loopback.
            is_page = "origin" in request.headers
            return refusal(403, "Origin: a web page needs a token") if is_page else None
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._token.encode())
        if is_right and scheme.lower() == "bearer":
            return None
        return refusal(401, "Authorization: send `Bearer` and the server's token")

    async def _answer(self, kind: Literal["score", "events"], request: Request) -> Answer:
        limit, body = self._pool.ready.config.limits.line_length, bytearray()
        too_large = f"body: it is over limits.line_length, which is {limit:,} bytes"
        if int(request.headers.get("content-length", 0)) > limit:
            return refusal(413, too_large)
        if request.headers.get("content-encoding", "identity") != "identity":
            return refusal(415, "Content-Encoding: send the body as plain JSON")
        if self._pool.is_overloaded:
            return _OVERLOADED
        try:
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    async for chunk in request.stream():
                        body += chunk
                        self._buffered += len(chunk)
                        if len(body) > limit:
                            return refusal(413, too_large)
                        if self._buffered > BUFFERED_BODIES * limit:
                            return _OVERLOADED
            except (TimeoutError, ClientDisconnect):
                return refusal(408, f"body: it did not all come within {BODY_SECONDS} s")
            if self._pool.is_overloaded:
                return _OVERLOADED
            return await self._pool.answer(Call(kind, body))
        finally:
            self._buffered -= len(body)


def _response(answer: Answer) -> Response:
    return Response(answer.body, answer.status, _HEADERS.get(answer.status), "application/json")


async def _no_such_endpoint(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    hint = "POST to /score or /events, or GET /health, /ready, /metrics or /openapi.json"
    return JSONResponse({"error": f"{error.detail}; {hint}"}, error.status_code, error.headers)
