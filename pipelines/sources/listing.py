"""Lists what a file, folder or glob holds, on a local disk or at an fsspec URL."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec

from ctxunits.pipelines.sources.commits import uncommitted
from ctxunits.schemas.errors import InputError

_WILDCARD = re.compile(r"[*?\[]")
_NOT_LOGS = (".md", ".yaml", ".yml", ".crc", ".tmp", ".inprogress", ".part")
_COMMIT = re.compile(r"(.*)/_delta_log/(\d{20})\.json")


@dataclass(frozen=True)
class Listed:
    size: int
    version: str
    is_delta: bool = False
    last_commit: str = ""
    """The size and time of a Delta table's newest commit, which a table made anew cannot share."""


def list_files(pattern: str) -> dict[str, Listed]:
    """The files, by path. A Delta table stands as one, since its folder holds deleted rows too.

    Of the files that a Spark stream wrote, only those that it committed are given.
    """
    is_url = "://" in pattern
    try:
        filesystem, path = fsspec.url_to_fs(pattern, use_listings_cache=False)
        base, wild = _split(filesystem, path.rstrip("/"))
        is_file = not wild and filesystem.isfile(base)
        below = None
        if is_file:
            files = {base: _listed(filesystem.info(base if is_url else Path(base).resolve()))}
        elif is_url:
            # One flat listing, since an object store answers slowly for each folder.
            below = filesystem.find(base, detail=True)
            files = _remote(below, base, wild)
        else:
            files = _local(base, wild)
        files = _with_tables_whole(files)
        names = [name for name in files if not _is_hidden(name.removeprefix(base))]
        plain = [name for name in names if not files[name].is_delta]
        unfinished = uncommitted(filesystem, plain, base, below)
    except (OSError, ImportError, ValueError) as error:
        raise InputError(f"{pattern}: {error}") from error
    return {
        pattern if is_file else filesystem.unstrip_protocol(name) if is_url else name: files[name]
        for name in names
        if name not in unfinished
    }


def _with_tables_whole(files: dict[str, Listed]) -> dict[str, Listed]:
    """The files, with one entry in the place of all those of each Delta table."""
    commits = filter(None, map(_COMMIT.fullmatch, sorted(files)))
    tables = {commit[1]: int(commit[2]) for commit in commits}
    inside = tuple(f"{table}/" for table in tables)
    found = {name: listed for name, listed in files.items() if not name.startswith(inside)}
    for table, version in tables.items():
        size = sum(listed.size for name, listed in files.items() if name.startswith(f"{table}/"))
        commit = files[f"{table}/_delta_log/{version:020}.json"]
        found[table] = Listed(size, str(version), True, f"{commit.size} {commit.version}")
    return found


def _split(filesystem: Any, path: str) -> tuple[str, str]:
    """The fixed start of a path, and its glob. A folder such as `logs [old]` is no glob."""
    parts = path.split("/")
    fixed = len(parts)
    while _WILDCARD.search(base := "/".join(parts[:fixed])) and not filesystem.exists(base):
        fixed -= 1
    return base, "/".join(parts[fixed:])


def _local(base: str, wild: str) -> dict[str, Listed]:
    # Neither fsspec nor pathlib follows links to folders, which would lose their logs in silence.
    patterns = {wild, f"{wild}/**".replace("**/**", "**")} if wild else {"**"}
    names = (name for one in patterns for name in glob.iglob(one, root_dir=base, recursive=True))  # noqa: PTH207
    stats = {path: path.stat() for name in names if (path := Path(base, name)).is_file()}
    return {str(path): Listed(stat.st_size, str(stat.st_mtime)) for path, stat in stats.items()}


def _remote(below: dict[str, Any], base: str, wild: str) -> dict[str, Listed]:
    globs = (wild, f"{wild}/**") if wild else ("**",)
    matchers = [re.compile(fsspec.utils.glob_translate(one)) for one in globs]
    return {
        name: _listed(info)
        for name, info in below.items()
        if not name.endswith("/") and any(one.match(name[len(base) + 1 :]) for one in matchers)
    }


def _listed(info: dict[str, Any]) -> Listed:
    marks = (info.get(key) for key in ("ETag", "etag", "mtime", "created"))
    return Listed(info["size"], next((str(mark) for mark in marks if mark is not None), ""))


def _is_hidden(relative: str) -> bool:
    """Whether it is a writer's marker or unfinished output, or a note beside the logs."""
    marked = any(part[0] in "._" and "=" not in part for part in relative.split("/") if part)
    return marked or relative.lower().endswith(_NOT_LOGS)
