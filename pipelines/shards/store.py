"""The files of a lake's shard sets and day pointers, on a local disk or an object store.

days/DAY.json               the pointer that publishes a day
shards/SET/manifest.json    written after the set's shards
shards/SET/UNIQUE.tar
"""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ctxunits.pipelines.shards.documents import UnknownVersion, decode_document, encode_document
from ctxunits.pipelines.shards.manifest import FORMAT_VERSION, Manifest, Pointer
from ctxunits.schemas.errors import ConfigError, CtxunitsError, DamagedFile, InputError

Content = TypeVar("Content")

_POINTER = re.compile(r"(\d{4}-\d\d-\d\d)\.json")


def new_set_name() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:12]}"


class ShardStore:
    """Reads and writes a lake's shard files. Tasks, forked workers and threads may share it."""

    def __init__(
        self, lake: str | os.PathLike[str], storage_options: dict[str, Any] | None = None
    ) -> None:
        self.lake = os.fspath(lake).rstrip("/")
        # Cached listings would hide a day that another process has published since.
        self._options = {"use_listings_cache": False, **(storage_options or {})}
        try:
            files, self._root = fsspec.url_to_fs(self.lake, **self._options)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"{self.lake}: {error}") from error
        self._files_by_process = {os.getpid(): files}

    @property
    def _files(self) -> Any:
        # A connection does not survive a fork, and fsspec would open one for every thread.
        process = os.getpid()
        if process not in self._files_by_process:
            self._files_by_process[process] = fsspec.url_to_fs(self.lake, **self._options)[0]
        return self._files_by_process[process]

    def url(self, path: str) -> str:
        return f"{self.lake}/{path}"

    def read(self, path: str, start: int | None = None, stop: int | None = None) -> bytes:
        with self._reading(path):
            try:
                data: bytes = self._files.cat_file(f"{self._root}/{path}", start=start, end=stop)
            except FileNotFoundError:
                raise DamagedFile(self.lake, path, "missing") from None
        return data

    def write(self, path: str, data: bytes) -> None:
        """Writes a file so that readers see all of it or none, even after a crash."""
        try:
            if isinstance(self._files, LocalFileSystem):
                _write_local(Path(self._root, path), data)
            else:
                self._files.pipe_file(f"{self._root}/{path}", data)
        except OSError as error:
            raise CtxunitsError(f"{self.url(path)}: cannot be written: {error}") from error

    def write_manifest(self, manifest: Manifest) -> None:
        self.write_document(_manifest_path(manifest.name), manifest.to_json(), FORMAT_VERSION)

    def manifest(self, shard_set: str) -> Manifest:
        try:
            return self._read_document(_manifest_path(shard_set), Manifest.from_json)
        except DamagedFile:
            self.require_set(shard_set)
            raise

    def require_set(self, shard_set: str) -> None:
        path = _manifest_path(shard_set)
        with self._reading(path):
            try:
                self._files.info(f"{self._root}/{path}")
            except FileNotFoundError:
                raise InputError(
                    f"{self.url(path)}: this version of the data is gone, as after `forget` or "
                    "`clean`; start again from the days that are published now"
                ) from None

    def publish(self, pointer: Pointer) -> None:
        self.write_document(_pointer_path(pointer.day), asdict(pointer), FORMAT_VERSION)

    def published_days(self) -> list[str]:
        return [found[1] for name in self._list("days") if (found := _POINTER.fullmatch(name))]

    def pointer(self, day: str) -> Pointer:
        return self._read_document(_pointer_path(day), lambda content: Pointer(**content))

    def pointers(self, days: Iterable[str] | None = None) -> dict[str, Pointer]:
        """The pointers of those days that are published, or of all, in order of day."""
        wanted = None if days is None else set(days)
        return {
            day: self.pointer(day)
            for day in self.published_days()
            if wanted is None or day in wanted
        }

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        """Each file system raises its own kinds of error, once its own retries are spent."""
        try:
            yield
        except CtxunitsError:
            raise
        except Exception as error:
            raise InputError(f"{self.url(path)}: cannot be read: {error}") from error

    def _list(self, folder: str) -> list[str]:
        with self._reading(folder):
            try:
                paths = self._files.ls(f"{self._root}/{folder}", detail=False)
            except FileNotFoundError:
                return []
        names = (PurePosixPath(path).name for path in paths)
        return sorted(name for name in names if not name.startswith("."))

    def write_document(self, path: str, content: dict[str, Any], version: int) -> None:
        self.write(path, encode_document(content, version))

    def parse_document(
        self, path: str, data: bytes, newest: int, parse: Callable[[dict[str, Any]], Content]
    ) -> Content:
        """Returns a JSON file as `parse` reads it, once its version and checksum have passed."""
        try:
            return parse(decode_document(data, newest))
        except UnknownVersion as error:
            raise InputError(f"{self.url(path)}: {error}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise DamagedFile(self.lake, path, f"damaged: {str(error)[:100]}") from error

    def _read_document(self, path: str, parse: Callable[[dict[str, Any]], Content]) -> Content:
        return self.parse_document(path, self.read(path), FORMAT_VERSION, parse)


def _write_local(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _manifest_path(shard_set: str) -> str:
    return f"shards/{shard_set}/manifest.json"


def _pointer_path(day: str) -> str:
    return f"days/{day}.json"
