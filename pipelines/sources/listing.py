"""Finds the files that a source's paths, folders or globs name, on a disk or at an fsspec URL."""

import fnmatch
import glob
import os
import re
import uuid
from collections.abc import Collection
from datetime import date
from pathlib import Path

import fsspec

from ctxunits.pipelines.shards.filesystem import Entry, Filesystem
from ctxunits.pipelines.sources.commits import uncommitted
from ctxunits.pipelines.sources.files import Listed, SourceFile, day_of, suffix_of
from ctxunits.pipelines.sources.formats import READERS, format_of
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.day_paths import as_written, is_daily, with_any_day, with_day
from ctxunits.schemas.errors import AccessDenied, ConfigError, CtxunitsError, InputError

_WILDCARD = re.compile(r"[*?\[]")
_NO_SUFFIX = "has no known suffix, so set this key"
_NOT_LOGS = (".md", ".yaml", ".yml", ".crc", ".tmp", ".inprogress", ".part", "._copying_")
_FOLDER_MARKER = "_$folder$"


def find_files(config: Config, name: str, days: Collection[date] | None = None) -> list[SourceFile]:
    """Returns a source's files, sorted. Under a path with `{day}`, only those of `days`.

    A table's earlier versions stay in force, so its files of earlier days are given too. A path
    may match nothing if it has `{day}` or is waited for, or if its source does not run today.
    """
    source = config.sources[name]
    found: set[SourceFile] = set()
    for pattern in dict.fromkeys(source.path):
        files = match_files(config, name, pattern)
        if not (files or is_daily(pattern) or source.may_be_absent):
            raise ConfigError(f"{config.file}: sources.{name}.path: no file matches {pattern}")
        found.update(files)
    if days is None:
        return sorted(found)
    if source.is_table:
        return sorted(f for f in found if f.day is None or f.day <= max(days, default=date.min))
    return sorted(file for file in found if file.day is None or file.day in days)


def find_exposures(config: Config) -> list[SourceFile]:
    """Returns the files of all the sources of exposures. It is an error if there is none."""
    sources = config.sources_of("exposures")
    if files := [file for name in sources for file in find_files(config, name)]:
        return files
    name, source = next(iter(sources.items()))
    raise InputError(f"{config.file}: sources.{name}.path: no file matches {source.path[0]}")


def match_files(
    config: Config, name: str, pattern: str, only: date | None = None
) -> list[SourceFile]:
    """Returns the files under one of a source's paths: of `only` this day, or of all its days."""
    source = config.sources[name]
    if source.format and source.is_in_catalog:
        # Only reading such a table shows whether it has changed, so its version is always new.
        return [SourceFile(pattern, source.format, version=uuid.uuid4().hex)]
    files, found = [], list_days(pattern, only)
    for path, listed in _without_markers(found, source.marker).items():
        day, identity = day_of(source, path), listed.identity or str(listed.size)
        if not source.runs_on(day) if day else is_daily(pattern):
            continue
        kind = listed.format or source.format or format_of(path)
        if kind is None or (READERS[kind].log_folder and not listed.format):
            problem = f"is not a {READERS[kind].title} table" if kind else _NO_SUFFIX
            raise ConfigError(f"{config.file}: sources.{name}.format: {path} {problem}")
        files.append(SourceFile(path, kind, listed.size, listed.version, day, identity))
        if doubt := READERS[kind].doubt(files[-1], source):
            raise ConfigError(f"{config.file}: sources.{name}.format: {path} {doubt}")
    return files


def _without_markers(files: dict[str, Listed], marker: str | None) -> dict[str, Listed]:
    """A marker is no log, unless it has a log's suffix, as when it is the file of the last hour."""
    if not marker:
        return files
    markers = set(fnmatch.filter(files, f"*/{with_any_day(marker).rpartition('/')[2]}"))
    suffixes = {suffix_of(path) for path in files.keys() - markers} - {""}
    return {p: one for p, one in files.items() if p not in markers or suffix_of(p) in suffixes}


def list_days(pattern: str, only: date | None, *, as_stored: bool = False) -> dict[str, Listed]:
    """Returns what `list_files` finds under a path with `{day}`, on `only` this day or on any."""
    try:
        return list_files(
            with_day(pattern, only) if only else with_any_day(pattern), as_stored=as_stored
        )
    except CtxunitsError as error:
        error.args = (as_written(str(error), pattern),)
        raise


def list_files(pattern: str, *, as_stored: bool = False) -> dict[str, Listed]:
    """Returns the files by path. A table stands as one, since its folder holds deleted rows too.

    Of the files that a Spark stream wrote, only those that it committed are given. `as_stored`
    gives every file instead, markers included.
    """
    for reader in READERS.values():
        if reader.scheme and pattern.startswith(reader.scheme):
            return {pattern: reader.look_up(pattern)}
    filesystem = Filesystem(pattern)
    try:
        base, wild = _split(filesystem, filesystem.root)
        entry = None if wild else filesystem.look_for(base)
        is_file, below = entry is not None and not entry.is_folder, None
        if entry is not None and is_file:
            entry = filesystem.entry(str(Path(base).resolve())) if filesystem.is_local else entry
            files = {base: Listed(entry.size, entry.version)}
        elif filesystem.is_local:
            files = _local(base, wild)
        else:
            below = filesystem.find(base)
            files = _remote(below, base, wild)
            if not below:
                filesystem.require_bucket()
        if as_stored:
            return {filesystem.url_of(name): listed for name, listed in files.items()}
        tables = {k: v for one in READERS.values() for k, v in one.tables_among(files).items()}
        inside = tuple(f"{table}/" for table in tables)
        files = {name: one for name, one in files.items() if not name.startswith(inside)} | tables
        names = [name for name in files if not _is_hidden(name.removeprefix(base))]
        plain = [name for name in names if name not in tables]
        unfinished = uncommitted(filesystem, plain, base, below)
    except (OSError, ValueError) as error:
        raise InputError(f"{pattern}: {error}") from error
    return {
        pattern if is_file else filesystem.url_of(name): files[name]
        for name in names
        if name not in unfinished
    }


def _split(filesystem: Filesystem, path: str) -> tuple[str, str]:
    """Splits a path into its fixed start and its glob. A folder such as `logs [old]` is no glob."""
    parts = path.split("/")
    fixed = len(parts)
    while _WILDCARD.search(base := "/".join(parts[:fixed])) and not filesystem.look_for(base):
        fixed -= 1
    return base, "/".join(parts[fixed:])


def _local(base: str, wild: str) -> dict[str, Listed]:
    # Neither fsspec nor pathlib follows links to folders, which would lose their logs in silence.
    deep = f"{wild}/**".replace("**/**", "**") if wild else "**"
    _require_rights(base, deep)
    patterns = {wild or deep, deep}
    names = (name for one in patterns for name in glob.iglob(one, root_dir=base, recursive=True))  # noqa: PTH207
    stats = {path: path.stat() for name in names if (path := Path(base, name)).is_file()}
    return {str(path): Listed(stat.st_size, str(stat.st_mtime)) for path, stat in stats.items()}


def _require_rights(base: str, wild: str) -> None:
    """Raises for a folder that a glob must search and may not, which it would take for empty."""
    parts = wild.split("/")
    for depth, part in enumerate(parts):
        rights = os.X_OK | (os.R_OK if _WILDCARD.search(part) else 0)
        above = "/".join([*parts[: depth + (part == "**")], ""])
        names = glob.glob(above, root_dir=base, recursive=True) + [""] * (depth == 0)  # noqa: PTH207
        for name in names:
            folder = Path(base, name)
            is_searched = not _is_hidden(name) and folder.name != "lost+found" and folder.is_dir()
            if is_searched and not os.access(folder, rights, effective_ids=True):
                raise AccessDenied(f"{folder}: cannot be listed: permission denied")


def _remote(below: dict[str, Entry], base: str, wild: str) -> dict[str, Listed]:
    globs = (wild, f"{wild}/**") if wild else ("**",)
    matchers = [re.compile(fsspec.utils.glob_translate(one)) for one in globs]
    return {
        name: Listed(entry.size, entry.version)
        for name, entry in below.items()
        if any(one.match(name[len(base) + 1 :]) for one in matchers)
    }


def _is_hidden(relative: str) -> bool:
    """Whether it is a writer's marker or unfinished output, or a note beside the logs."""
    marked = any(part[0] in "._" and "=" not in part for part in relative.split("/") if part)
    return marked or relative.lower().endswith((*_NOT_LOGS, _FOLDER_MARKER))
