"""The files of a lake's shard sets and day pointers, on a local disk or an object store.

days/DAY.json               the pointer that publishes a day
shards/SET/manifest.json    written after the set's shards
shards/SET/UNIQUE.tar
"""

import os
import re
import uuid
from collections.abc import Callable, Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any, TypeVar

from ctxunits.pipelines.shards.documents import UnknownVersion, decode_document, encode_document
from ctxunits.pipelines.shards.filesystem import Filesystem
from ctxunits.pipelines.shards.manifest import FORMAT_VERSION, Manifest, Pointer
from ctxunits.schemas.errors import DamagedFile, InputError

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
        self.filesystem = Filesystem(self.lake, storage_options)

    def url(self, path: str) -> str:
        return f"{self.lake}/{path}"

    def name_of(self, path: str) -> str:
        """Returns what the filesystem calls one of the lake's files or folders."""
        return f"{self.filesystem.root}/{path}".rstrip("/")

    def read(self, path: str, start: int | None = None, stop: int | None = None) -> bytes:
        try:
            return self.filesystem.read(self.name_of(path), start, stop)
        except FileNotFoundError:
            raise DamagedFile(self.lake, path, "missing") from None

    def write(self, path: str, data: bytes) -> None:
        """Writes a file so that readers see all of it or none, even after a crash."""
        self.filesystem.write(self.name_of(path), data)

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
        try:
            self.filesystem.entry(self.name_of(path))
        except FileNotFoundError:
            raise InputError(
                f"{self.url(path)}: this version of the data is gone, as after `forget` or "
                "`clean`; start again from the days that are published now"
            ) from None

    def publish(self, pointer: Pointer) -> None:
        self.write_document(_pointer_path(pointer.day), asdict(pointer), FORMAT_VERSION)

    def published_days(self) -> list[str]:
        files = map(PurePosixPath, self.filesystem.files_in(self.name_of("days")))
        return sorted(found[1] for file in files if (found := _POINTER.fullmatch(file.name)))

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


def _manifest_path(shard_set: str) -> str:
    return f"shards/{shard_set}/manifest.json"


def _pointer_path(day: str) -> str:
    return f"days/{day}.json"
