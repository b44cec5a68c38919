"""Finds the files of a source, and says what their paths tell: day, partitions and format."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import PurePosixPath
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from polars.exceptions import PanicException, PolarsError

from ctxunits.pipelines.sources.listing import list_files
from ctxunits.schemas.config import Config, Source
from ctxunits.schemas.config.sources import Format
from ctxunits.schemas.errors import ConfigError, InputError

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_ANY_DAY = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]"


@dataclass(frozen=True, order=True)
class SourceFile:
    """A file of a source, or a whole Delta table."""

    path: str
    """Absolute, or a URL."""
    format: Format
    size: int = 0
    version: str = ""
    """Changes when the contents do: a modification time, an ETag or a Delta version."""
    day: date | None = None
    """What stands for `{day}` in the path."""
    identity: str = ""
    """What tells it from another of the same version: its size, or its table's newest commit."""


def find_files(config: Config, name: str, days: Collection[date] | None = None) -> list[SourceFile]:
    """A source's files, sorted. Under a path with `{day}`, only those of `days` are given.

    A table's earlier versions stay in force, so its files of earlier days are given too. A path
    with `{day}` may match nothing; any other that does is an error.
    """
    source = config.sources[name]
    found: set[SourceFile] = set()
    for pattern in source.path:
        files = _match(config, name, pattern)
        if not files and "{day}" not in pattern:
            raise ConfigError(f"{config.file}: sources.{name}.path: no file matches {pattern}")
        found.update(files)
    if days is None:
        return sorted(found)
    if source.is_table:
        return sorted(f for f in found if f.day is None or f.day <= max(days, default=date.min))
    return sorted(file for file in found if file.day is None or file.day in days)


def missing_sources(config: Config, day: date) -> list[str]:
    """The paths, with the day filled in, under which a day's logs have not yet arrived."""
    patterns = (
        (name, pattern if source.is_table else pattern.replace("{day}", day.isoformat()))
        for name, source in config.sources.items()
        for pattern in source.path
    )
    return [pattern for name, pattern in patterns if not _match(config, name, pattern)]


def _match(config: Config, name: str, pattern: str) -> list[SourceFile]:
    source = config.sources[name]
    if source.format == "catalog":
        return [SourceFile(pattern, "catalog")]
    files = []
    for path, listed in list_files(pattern.replace("{day}", _ANY_DAY)).items():
        kind = "delta" if listed.is_delta else source.format or format_of(path)
        if kind is None or (kind == "delta" and not listed.is_delta):
            problem = "is not a Delta table" if kind else "has no known suffix, so set this key"
            raise ConfigError(f"{config.file}: sources.{name}.format: {path} {problem}")
        day, identity = day_of(source, path), listed.last_commit or str(listed.size)
        files.append(SourceFile(path, kind, listed.size, listed.version, day, identity))
    return files


def format_of(path: str) -> Format | None:
    name = PurePosixPath(path.lower())
    return _FORMATS.get((name.with_suffix("") if name.suffix in _CODECS else name).suffix)


def day_of(source: Source, path: str) -> date | None:
    """The day that `{day}` stands for in a file's path."""
    for pattern in source.path:
        parts, found = (text.split("://")[-1].strip("/").split("/") for text in (pattern, path))
        for index, part in enumerate(parts):
            if "{day}" not in part:
                continue
            before = re.escape(part.split("{day}")[0]).replace(r"\*", ".*?").replace(r"\?", ".")
            # After `**`, the part may stand at any depth.
            for written in (
                found[index - 1 :] if "**" in parts[:index] else found[index : index + 1]
            ):
                if match := re.match(rf"{before}({_ANY_DAY})", written):
                    try:
                        return date.fromisoformat(match[1])
                    except ValueError:
                        raise InputError(f"{path}: {match[1]} is not a date") from None
    return None


def partitions_of(path: str) -> dict[str, str | None]:
    """The columns that Hive-style folders, such as `surface=feed/`, give a file's rows."""
    folders = (part.split("=", 1) for part in path.split("/")[:-1] if "=" in part)
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in folders
    }


@contextmanager
def open_file(path: str) -> Iterator[pa.NativeFile]:
    """A file's bytes, decompressed. A failure while it is open is an error that names it."""
    codec = _CODECS.get(PurePosixPath(path.lower()).suffix)
    try:
        filesystem, name = fsspec.url_to_fs(path, use_listings_cache=False)
        stream = pa.PythonFile(filesystem.open(name), "r") if "://" in path else pa.OSFile(name)
        with stream:
            yield pa.CompressedInputStream(stream, codec) if codec else stream
    except (OSError, pa.ArrowException, PolarsError, PanicException) as error:
        raise InputError(f"{path}: cannot be read: {str(error).splitlines()[0]}") from error
