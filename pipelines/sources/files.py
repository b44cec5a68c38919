"""Opens a source's files, and says what their paths tell: day, partitions and suffix."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from polars.exceptions import PanicException, PolarsError

from ctxunits.pipelines.shards.filesystem import Filesystem
from ctxunits.pipelines.sources.remote_files import Range, RemoteFile
from ctxunits.schemas.config import Source
from ctxunits.schemas.config.day_paths import day_in
from ctxunits.schemas.config.sources import Format
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.urls import without_secrets

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_NEXT_CAUSE = re.compile(r"\s*\n\s*\S*↳\S* ")
"""delta-rs gives each deeper cause a line of its own, after a coloured arrow."""


@dataclass(frozen=True, order=True)
class SourceFile:
    """A file of a source, a whole table, or a part of one."""

    path: str
    """Absolute, or a URL. That of a part is its table's, with a label after a `#`."""
    format: Format
    size: int = 0
    version: str = ""
    """Changes when the contents do: a modification time, an ETag or a Delta version."""
    day: date | None = None
    """What stands for `{day}` in the path."""
    identity: str = ""
    """What tells it from another of the same version: its size, or its table's newest commit."""
    rows: Any = field(default=None, compare=False, repr=False)
    """Of a part: which rows of its table it has, in the terms of its reader."""


@dataclass(frozen=True)
class Listed:
    """What a store says of a file, or of all the files of a table whose `format` is then known."""

    size: int
    version: str
    format: Format | None = None
    identity: str = ""


def suffix_of(path: str) -> str:
    """Returns the suffix in lower case, past that of any compression."""
    name = PurePosixPath(path.lower())
    return (name.with_suffix("") if name.suffix in _CODECS else name).suffix


def day_of(source: Source, path: str) -> date | None:
    """Returns the day that `{day}` stands for in a file's path."""
    try:
        return day_in(source.path, path)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def partitions_of(path: str) -> dict[str, str | None]:
    """Returns the columns that Hive-style folders, such as `surface=feed/`, give a file's rows."""
    folders = (part.split("=", 1) for part in path.split("/")[:-1] if "=" in part)
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in folders
    }


def modified_time(path: str) -> int:
    """Returns when a file was last written, or the present if its store does not say."""
    filesystem = Filesystem(path)
    return int(filesystem.entry(filesystem.root).written.timestamp() * 1000)


def cannot_read(path: str, error: BaseException) -> InputError:
    cause = without_secrets(_NEXT_CAUSE.sub(": ", str(error))).strip().partition("\n")[0]
    return InputError(f"{path}: cannot be read: {cause or type(error).__name__}")


@contextmanager
def open_file(path: str) -> Iterator[pa.NativeFile]:
    """Opens a file, decompressed. A failure while it is open is an error that names it."""
    with open_in_parts(path, in_order=True) as (stream, _):
        yield stream


@contextmanager
def open_in_parts(
    path: str, *, in_order: bool = False
) -> Iterator[tuple[pa.NativeFile, Callable[[list[Range]], None] | None]]:
    """As `open_file`. For a remote file it also gives a way to fetch ranges that will be read."""
    codec, filesystem = _CODECS.get(PurePosixPath(path.lower()).suffix), Filesystem(path)
    name, remote = filesystem.root, None
    try:
        if filesystem.is_local:
            stream = pa.OSFile(name)
        elif filesystem.scheme in ("http", "https"):  # A web server need not know of ranges.
            stream = pa.PythonFile(filesystem.client.open(name), "r")
        else:
            remote = RemoteFile(filesystem, name, in_order=in_order or bool(codec))
            stream = pa.PythonFile(remote, "r")
        with stream:
            if codec:
                yield pa.CompressedInputStream(stream, codec), None
            else:
                yield stream, remote.fetch if remote else None
        if remote:
            remote.require_unchanged()
    except (OSError, pa.ArrowException, PolarsError, PanicException) as error:
        raise cannot_read(path, error) from None
