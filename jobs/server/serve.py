"""A server's life: it takes its port, warms its workers, opens the port, and ends in order."""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import uvicorn

from ctxunits.jobs.server.app import Endpoints
from ctxunits.jobs.server.metrics import Metrics
from ctxunits.jobs.server.pool import FailedError, Pool
from ctxunits.jobs.server.scratch import scratch_folder
from ctxunits.jobs.server.settings import Settings
from ctxunits.jobs.server.watching import Watcher
from ctxunits.jobs.server.worker import LOG_FORMAT
from ctxunits.schemas.errors import ConfigError, CtxunitsError

MOST_CONNECTIONS = 1_000
_GRACE_SECONDS = 20
_KEEP_ALIVE_SECONDS = 75
"""Longer than a load balancer's usual minute, so that it is the one to close a connection."""


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves the signals to `_run`. Uvicorn would raise them again before the workers end."""
        yield


def serve(settings: Settings) -> None:
    """Serves until SIGINT or SIGTERM. Requests in progress then finish."""
    logging.basicConfig(format=LOG_FORMAT)
    logging.getLogger("ctxunits").setLevel(logging.INFO)
    with _bound(settings) as port, scratch_folder() as scratch:
        try:
            with suppress(asyncio.CancelledError):
                asyncio.run(_run(settings, port, scratch))
        except FailedError as error:
            failed = CtxunitsError(error.failure.message)
            failed.exit_code = error.failure.exit_code
            raise failed from None


def _bound(settings: Settings) -> socket.socket:
    """Returns a socket that has the address, and refuses connections until it listens."""
    try:
        found = socket.getaddrinfo(
            settings.host or None, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--host: {settings.host}: {error}") from None
    family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    if not settings.token and not ipaddress.ip_address(address[0]).is_loopback:
        raise ConfigError(
            f"--host: {settings.host} is not loopback, so it needs a token; set CTXUNITS_TOKEN"
        )
    port = socket.socket(family, kind, protocol)
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        port.bind(address)
    except OSError as error:
        port.close()
        raise ConfigError(f"--port: {settings.port} on {settings.host}: {error.strerror}") from None
    return port


async def _run(settings: Settings, port: socket.socket, scratch: Path) -> None:
    metrics = Metrics()
    pool = Pool(settings, metrics, scratch)
    watcher = Watcher(settings, pool, metrics, scratch)
    # h11, unlike httptools, bounds the size of a request's headers. A path may be a caller's text.
    options = uvicorn.Config(
        Endpoints(pool, metrics, settings.token).app(),
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        limit_concurrency=MOST_CONNECTIONS,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server, task = _Server(options), asyncio.create_task(watcher.start())

    def stop() -> None:
        server.should_exit = True
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    try:
        await task
        host, number = port.getsockname()[:2]
        try:
            port.listen(options.backlog)
        except OSError as error:  # Another server took it meanwhile.
            raise ConfigError(f"--port: {number} on {host}: {error.strerror}") from None
        url = f"http://{f'[{host}]' if ':' in host else host}:{number}"
        print(f"Serving the model {pool.ready.version} on {url}", flush=True)
        task = asyncio.create_task(watcher.watch())
        # A server that has stopped watching would miss `forget`, so it ends, and says why.
        task.add_done_callback(lambda _: stop())
        await server.serve([port])
        await task
    finally:
        await pool.close()
