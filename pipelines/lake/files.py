"""A lake's files, on a local disk or an object store. Paths are relative to the lake.

Data files are immutable and uniquely named. Writing the JSON file that names them makes them count.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from ctxunits.pipelines.lake.checksums import BadChecksum, CheckedFile, with_checksums
from ctxunits.pipelines.lake.names import WITH_CHECKSUMS, is_own
from ctxunits.pipelines.shards.filesystem import Entry
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.sources.remote_files import RemoteFile
from ctxunits.schemas.errors import DamagedFile, InputError
from ctxunits.schemas.tables import FORMAT_VERSION

Content = TypeVar("Content")

Listing = dict[str, Entry]


class Lake:
    """Reads and writes a lake's files. It can be sent to tasks, and used by several threads."""

    def __init__(self, address: str) -> None:
        self.store = ShardStore(address)
        self.url = self.store.url
        self._filesystem = self.store.filesystem
        self.is_local = self._filesystem.is_local

    def read(self, path: str) -> bytes | None:
        try:
            return self._filesystem.read(self.store.name_of(path))
        except FileNotFoundError:
            return None

    def create(self, path: str, data: bytes) -> bool:
        """Writes a file unless it exists, and returns whether it did. The data must be unique."""
        return self._filesystem.create(self.store.name_of(path), data)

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
        with self._noting_damage(path), self._open(path, cached=not self.is_local) as stream:
            # Arrow's own search for the footer would fetch the last chunk of data too.
            is_checked = isinstance(stream, CheckedFile)
            footer = pq.read_metadata(pa.BufferReader(stream.footer)) if is_checked else None
            # With `pre_buffer`, neighbouring columns come in one request.
            yield pq.ParquetFile(stream, metadata=footer, pre_buffer=not self.is_local)

    @contextmanager
    def _noting_damage(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise DamagedFile(self.store.lake, path, "missing") from None
        except (OSError, pa.ArrowException, BadChecksum) as error:
            # Arrow's own `OSError` has no number, and is about the bytes.
            if getattr(error, "errno", None):
                raise InputError(f"{self.url(path)}: cannot be read: {error}") from error
            raise DamagedFile(self.store.lake, path, f"damaged: {error}") from error

    def check_parquet(self, path: str) -> None:
        """Reads all of a data file, and raises `DamagedFile` unless it is as it was written."""
        with self._noting_damage(path):
            if path.endswith(WITH_CHECKSUMS):
                pq.ParquetFile(pa.BufferReader(self._open(path, cached=False).read()))
            else:
                pq.ParquetFile(pa.BufferReader(self.store.read(path))).scan_contents()

    def _open(self, path: str, *, cached: bool) -> Any:
        name = self.store.name_of(path)
        if not path.endswith(WITH_CHECKSUMS):
            return RemoteFile(self._filesystem, name) if cached else pa.OSFile(name)
        if cached:
            remote = RemoteFile(self._filesystem, name)
            return CheckedFile(remote.size, remote.read_range)
        return CheckedFile(self._filesystem.entry(name).size, partial(self.store.read, path))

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

    def find(self, folder: str, *, deep: bool = True) -> Listing:
        """Lists the files below a folder, or only those directly in it."""
        list_files = self._filesystem.find if deep else self._filesystem.files_in
        found = list_files(self.store.name_of(folder)).items()
        return {name.removeprefix(f"{self._filesystem.root}/"): entry for name, entry in found}

    def remove(self, paths: Iterable[str]) -> None:
        """Removes those of these files that the lake itself wrote."""
        for path in filter(is_own, paths):
            self._filesystem.remove(self.store.name_of(path))

    def remove_empty_folders(self, paths: Iterable[str]) -> None:
        """Removes the folders that these files, which are gone, have left empty."""
        folders = {Path(self.store.name_of(path)).parent for path in paths}
        for folder in folders if self.is_local else ():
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
