"""A lake's files, on a local disk or an object store. Paths are relative to the lake.

Data files are immutable and uniquely named. Writing the JSON file that names them makes them count.
"""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from ctxunits.pipelines.lake.checksums import BadChecksum, CheckedFile, with_checksums
from ctxunits.pipelines.lake.names import WITH_CHECKSUMS, is_own
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.schemas.errors import DamagedFile, InputError
from ctxunits.schemas.tables import FORMAT_VERSION

Content = TypeVar("Content")

_REMOTE_READ = 2**21
"""An object store answers this many bytes about as soon as a few."""


class Listed(NamedTuple):
    size: int
    written: datetime


Listing = dict[str, Listed]


class Lake:
    """Reads and writes a lake's files. It can be sent to tasks, and used by several threads."""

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
        """Returns the new file's path and size. A retried task writes another."""
        path = f"{folder}/{uuid.uuid4().hex}{WITH_CHECKSUMS}"
        return path, self.replace_parquet(path, *parts, **options)

    def replace_parquet(
        self, path: str, *parts: pa.Table, row_group_size: int | None = None, **options: Any
    ) -> int:
        """Writes a file under this name, and returns its size. Each part starts a row group."""
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, parts[0].schema, compression="zstd", **options) as writer:
            for part in parts:
                writer.write_table(part, row_group_size)
        data = sink.getvalue().to_pybytes()
        data = with_checksums(data) if path.endswith(WITH_CHECKSUMS) else data
        self.store.write(path, data)
        return len(data)

    @contextmanager
    def open_parquet(self, path: str) -> Iterator[pq.ParquetFile]:
        """Opens a data file, which gives no byte before its checksum has passed."""
        try:
            with self._open(path) as stream:
                yield pq.ParquetFile(stream, pre_buffer=False)
        except FileNotFoundError:
            raise DamagedFile(self.store.lake, path, "missing") from None
        except (OSError, pa.ArrowException, BadChecksum) as error:
            # Arrow's own `OSError` has no number, and is about the bytes.
            if getattr(error, "errno", None):
                raise InputError(f"{self.url(path)}: cannot be read: {error}") from error
            raise DamagedFile(self.store.lake, path, f"damaged: {error}") from error

    def check_parquet(self, path: str) -> None:
        """Reads all of a data file, and raises `DamagedFile` unless it is as it was written."""
        with self.open_parquet(path) as parquet:
            if not path.endswith(WITH_CHECKSUMS):
                parquet.scan_contents()
                return
            with self._open(path) as stream:
                stream.read()

    def _open(self, path: str) -> Any:
        filesystem, name = self.locate(path)
        if not path.endswith(WITH_CHECKSUMS):
            return pa.OSFile(name) if self.is_local else filesystem.open(name)
        size = os.stat(name).st_size if self.is_local else filesystem.size(name)  # noqa: PTH116
        return CheckedFile(
            size, partial(self.store.read, path), 0 if self.is_local else _REMOTE_READ
        )

    def read_parquet(self, paths: Iterable[str], empty: pa.Schema) -> pa.Table:
        """The rows of these files, which have at least the columns of `empty`."""
        tables = [empty.empty_table()]
        for path in paths:
            with self.open_parquet(path) as parquet:
                tables.append(parquet.read(use_threads=False))
        return pa.concat_tables(tables, promote_options="permissive")

    def write_json(self, path: str, content: dict[str, Any]) -> None:
        self.store.write_document(path, content, FORMAT_VERSION)

    def read_json(self, path: str, parse: Callable[[dict[str, Any]], Content]) -> Content | None:
        """Returns the file as `parse` reads it, or None if there is no such file."""
        data = self.read(path)
        return (
            None if data is None else self.store.parse_document(path, data, FORMAT_VERSION, parse)
        )

    def read_each(self, paths: Iterable[str], read: Callable[[str], Content]) -> dict[str, Content]:
        """Reads many small files: several at once from an object store, which is mostly waiting."""
        paths = list(paths)
        with ThreadPoolExecutor(16) as pool:
            return dict(zip(paths, (map if self.is_local else pool.map)(read, paths), strict=True))

    def find(self, folder: str, depth: int | None = None) -> Listing:
        """Lists the files below a folder."""
        filesystem, name = self.locate(folder)
        return {
            found.removeprefix(f"{self._root}/"): Listed(details["size"], _written(details))
            for found, details in filesystem.find(name, depth, detail=True).items()
            # s3fs gives the folder itself when its first file is written during the listing.
            if details["type"] != "directory"
        }

    def remove(self, paths: Iterable[str]) -> None:
        """Removes those of these files that the lake itself wrote."""
        for filesystem, name in map(self.locate, filter(is_own, paths)):
            with suppress(FileNotFoundError):
                filesystem.rm_file(name)

    def remove_empty_folders(self, paths: Iterable[str]) -> None:
        """Removes the folders that these files, which are gone, have left empty."""
        for folder in {Path(self._root, path).parent for path in paths} if self.is_local else ():
            with suppress(OSError):
                folder.rmdir()


def _written(details: dict[str, Any]) -> datetime:
    stated = details.get("LastModified") or details.get("mtime") or details["created"]
    return stated if isinstance(stated, datetime) else datetime.fromtimestamp(stated, UTC)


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
