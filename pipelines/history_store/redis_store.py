"""A store on Redis or Valkey, which several hosts share."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from ctxunits.pipelines.history_store.key_values import STAMP_BYTES, Change
from ctxunits.schemas.errors import ConfigError, StoreError

PASSWORD_VARIABLE = "CTXUNITS_STORE_PASSWORD"

_PREFIX = "ctxunits:"
_RANKS, _LOCK = f"{_PREFIX}ranks", f"{_PREFIX}loading"
_TIMEOUT_SECONDS = 5
_LEASE_SECONDS = 30
"""How long the others wait for a loader that has died."""
_ANY = b"*"

# KEYS are the ranks, and then each change's key. ARGV holds each one's stamp, value and rank.
_SWAP = f"""
local done = {{}}
for n = 2, #KEYS do
  local key, stamp, value, rank = KEYS[n], ARGV[3 * n - 5], ARGV[3 * n - 4], ARGV[3 * n - 3]
  local holds = stamp == '*' or stamp == redis.call('GETRANGE', key, 0, {STAMP_BYTES - 1})
  if holds then
    if value == '' then redis.call('DEL', key) else redis.call('SET', key, value) end
    if rank == '' then redis.call('ZREM', KEYS[1], key)
    else redis.call('ZADD', KEYS[1], rank, key) end
  end
  done[n - 1] = holds and 1 or 0
end
return done
"""


class RedisStore:
    """`KeyValues` under the prefix `ctxunits:` of one database."""

    def __init__(self, url: str) -> None:
        try:
            self._redis: Any = redis.Redis.from_url(
                url,
                password=os.environ.get(PASSWORD_VARIABLE) or None,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                # Once, for a connection that was closed while idle. A swap may be sent twice.
                retry=Retry(ConstantBackoff(0.05), 1),
            )
            self._redis.connection_pool.make_connection()
        except (ValueError, TypeError, redis.RedisError):
            self._refuse_url()
        # A password's own / or ? would make a part of it the host, which messages name.
        if "@" in url.partition("://")[2].translate(str.maketrans("?#", "//")).partition("/")[2]:
            self._refuse_url()
        # The client would take database 0 for one that is no number.
        if not re.fullmatch(r"/?\d*/?", urlsplit(url).path):
            self._refuse_url()
        given = self._redis.connection_pool.connection_kwargs
        self._secret = given.get("password")
        self.name = f"redis://{given.get('host')}:{given.get('port', 6379)}/{given.get('db', 0)}"
        self._swap = self._redis.register_script(_SWAP)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._asking():
            return list(self._redis.mget([_PREFIX + key for key in keys])) if keys else []

    def swap(self, changes: Sequence[Change]) -> list[bool]:
        arguments: list[bytes | int] = []
        for _, stamp, value, rank in changes:
            ranked = b"" if rank is None or value is None else rank
            arguments += _ANY if stamp is None else stamp, value or b"", ranked
        with self._asking():
            done = self._swap([_RANKS, *(_PREFIX + change.key for change in changes)], arguments)
        return list(map(bool, done))

    def keys(self, least: int, most: int) -> list[str]:
        # A scan in steps, since one long reply would hold up every request.
        with self._asking():
            ranked = self._redis.zscan_iter(_RANKS, count=2_000)
            found = {key for key, rank in ranked if least <= rank <= most}
        return [key.decode().removeprefix(_PREFIX) for key in found]

    @contextmanager
    def loading(self) -> Iterator[Callable[[], None]]:
        lock = self._redis.lock(_LOCK, _LEASE_SECONDS, thread_local=False)
        is_done = threading.Event()

        def check() -> None:
            with self._asking():
                lock.reacquire()

        def renew() -> None:
            while not is_done.wait(_LEASE_SECONDS / 5):
                with suppress(StoreError):
                    check()

        with self._asking():
            lock.acquire()
        (renewing := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield check
        finally:
            is_done.set()
            renewing.join()
            with suppress(redis.RedisError):
                lock.release()

    def purge(self) -> None:
        """Does nothing: Redis rewrites its own files, on the schedule that it is given."""

    def close(self) -> None:
        self._redis.close()

    @staticmethod
    def _refuse_url() -> None:
        raise ConfigError(
            "store: write it as redis://HOST:PORT/DATABASE. Put a password in "
            f"{PASSWORD_VARIABLE}, or else percent-encode it"
        ) from None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except redis.AuthenticationError:
            advice = f"put the right one in {PASSWORD_VARIABLE}"
            raise StoreError(f"{self.name}: the password is missing or wrong; {advice}") from None
        except redis.RedisError as error:
            cause = str(error).replace(self._secret, "***") if self._secret else str(error)
            raise StoreError(f"{self.name}: the history store failed: {cause:.200}") from None
