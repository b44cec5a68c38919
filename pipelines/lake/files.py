"""A lake's files, on a local disk or an object store. Paths are relative to the lake.

units/                  the Delta table
records/DAY.json        how the day's units in that table were built
stopped/DAY.json        a later attempt that the gate stopped
rejected/, counts/      rows set aside, and item statistics, by day
snapshots/              item and user tables as they were read
tables.json             which of those hold what each export of a table changed
inventory.json          which times each log file holds
forgotten.json          the hashes of forgotten users
forgetting.json         the days whose item statistics an unfinished `forget` must count again

Data files are immutable and uniquely named. Writing the JSON file that names them makes them count.
"""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.tables import FORMAT_VERSION

# The lake's folder may hold a user's own files too, so only names that a build gives are touched.
UNIQUE_NAME = re.compile(r"/[0-9a-f]{32}\.parquet$")
HALF_WRITTEN = re.compile(r"(^|/)\.[0-9a-f]{32}\.partial$")


class Lake:
    """It can be sent to tasks, and used by several threads."""

    def __init__(self, address: str) -> None:
        self.store = ShardStore(address)
        self.url = self.store.url
        self.is_local = fsspec.utils.get_protocol(address) in ("file", "local")
        self._filesystem, self._root = fsspec.url_to_fs(self.store.lake, use_listings_cache=False)

    def locate(self, path: str) -> tuple[Any, str]:
        """An fsspec filesystem, and the file's name there."""
        return self._filesystem, f"{self._root}/{path}"

    def read(self, path: str) -> bytes | None:
        try:
            return bytes(self._filesystem.cat_file(self.locate(path)[1]))
        except FileNotFoundError:
            return None

    def write_parquet(self, folder: str, *parts: pa.Table, **options: Any) -> tuple[str, int]:
        """The new file's path and size. A retried task writes another, which nothing names."""
        path = f"{folder}/{uuid.uuid4().hex}.parquet"
        return path, self.replace_parquet(path, *parts, **options)

    def replace_parquet(
        self, path: str, *parts: pa.Table, row_group_size: int | None = None, **options: Any
    ) -> int:
        """Each part starts a row group."""
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, parts[0].schema, compression="zstd", **options) as writer:
            for part in parts:
                writer.write_table(part, row_group_size)
        data = sink.getvalue().to_pybytes()
        self.store.write(path, data)
        return len(data)

    @contextmanager
    def open_parquet(self, path: str) -> Iterator[pq.ParquetFile]:
        filesystem, name = self.locate(path)
        try:
            with pa.OSFile(name) if self.is_local else filesystem.open(name) as stream:
                yield pq.ParquetFile(stream, pre_buffer=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise InputError(f"{self.url(path)}: cannot be read: {error}") from error

    def read_parquet(self, paths: Iterable[str], empty: pa.Schema) -> pa.Table:
        """The rows of these files, which have at least the columns of `empty`."""
        tables = [empty.empty_table()]
        for path in paths:
            with self.open_parquet(path) as parquet:
                tables.append(parquet.read(use_threads=False))
        return pa.concat_tables(tables, promote_options="permissive")

    def write_json(self, path: str, content: dict[str, Any]) -> None:
        self.store.write(path, json.dumps({"format_version": FORMAT_VERSION, **content}).encode())

    def read_json(self, path: str) -> dict[str, Any] | None:
        if (data := self.read(path)) is None:
            return None
        try:
            content: dict[str, Any] = json.loads(data)
        except ValueError as error:
            raise InputError(f"{self.url(path)}: damaged: {error}") from error
        self.require_version(path, content.pop("format_version", None))
        return content

    def require_version(self, path: str, version: object) -> None:
        if str(version) != str(FORMAT_VERSION):
            raise InputError(
                f"{self.url(path)}: format version {version}, but this release reads "
                f"version {FORMAT_VERSION}"
            )

    def find(self, folder: str = "") -> dict[str, tuple[int, datetime]]:
        """Every file below a folder, with its size and when it was written."""
        filesystem, name = self.locate(folder)
        return {
            found.removeprefix(f"{self._root}/"): (
                details["size"],
                details.get("LastModified") or datetime.fromtimestamp(details["mtime"], UTC),
            )
            for found, details in filesystem.find(name, detail=True).items()
            # s3fs gives the folder itself when its first file is written during the listing.
            if details["type"] != "directory"
        }

    def remove(self, paths: Iterable[str]) -> None:
        for filesystem, name in map(self.locate, paths):
            with suppress(FileNotFoundError):
                filesystem.rm_file(name)

    def remove_empty_folders(self) -> None:
        for folder in sorted(Path(self._root).glob("*/*/")) if self.is_local else ():
            with suppress(OSError):
                folder.rmdir()


def row_groups_within(parquet: pq.ParquetFile, column: str, bounds: tuple[int, int]) -> list[int]:
    """The row groups in which a column may have a value within these bounds."""
    place = next(place for place, leaf in enumerate(parquet.schema) if leaf.path == column)
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    ranges = (group.column(place).statistics for group in groups)
    return [
        index
        for index, held in enumerate(ranges)
        if held is None or (held.min <= bounds[1] and bounds[0] <= held.max)
    ]
