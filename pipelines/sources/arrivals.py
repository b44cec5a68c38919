"""Says whether a day's logs have come, and whether their writer has finished them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from difflib import SequenceMatcher

from ctxunits.pipelines.shards.filesystem import Filesystem
from ctxunits.pipelines.sources.files import SourceFile
from ctxunits.pipelines.sources.formats import READERS, format_of
from ctxunits.pipelines.sources.listing import find_files, list_days, match_files
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.day_paths import day_folder, day_in, is_daily, with_day
from ctxunits.schemas.errors import ConfigError, StoreError

_WHOLE_PATH = re.compile(r"/|.*://")
_NAMES_SHOWN = 3


def missing_sources(config: Config, day: date) -> list[str]:
    """Returns what must still come of a day's logs: paths, markers or numbers of files."""
    missing = []
    for name, source in config.sources.items():
        if not source.runs_on(day):
            continue
        if source.marker or source.min_files:
            missing += Arrivals(config, name, day).awaited(day)
            continue
        only = None if source.is_table else day
        absent = (path for path in source.path if not match_files(config, name, path, only))
        missing += [with_day(path, only) if only else path for path in absent]
    return missing


class Arrivals:
    """A source's files, and which of its days are complete by its `marker` and `min_files`."""

    def __init__(self, config: Config, name: str, only: date | None = None) -> None:
        """With `only`, no other day is listed."""
        source = config.sources[name]
        self._name, self._source = name, source
        # An archive beside the daily paths has no days to mark.
        patterns = [path for path in source.path if is_daily(path) == source.is_daily]

        def listed() -> list[SourceFile]:
            if not only:
                return find_files(config, name)
            return [file for path in patterns for file in match_files(config, name, path, only)]

        files, marked = listed(), patterns if source.marker else ()
        tables = (file for file in files if READERS[file.format].log_folder)
        if (source.min_files or 0) > 1 and (table := next(tables, None)):
            raise ConfigError(
                f"{config.file}: sources.{name}.min_files: {table.path} is a "
                f"{READERS[table.format].title} table and counts as one file; name a marker instead"
            )
        self._markers = [_Marker(config, name, path, files, only) for path in marked]
        if self._markers:  # A marker vouches only for what is listed after it was seen.
            files = listed()
        self._by_day: dict[date | None, set[SourceFile]] = defaultdict(set)
        for file in files:
            self._by_day[file.day].add(file)

        held = {day for day in self._by_day if any(self._lacking(day))}
        self.files = [file for file in files if file.day not in held]
        """Those that may be read."""
        self.unfinished = [file for file in files if file.day in held]
        """Those whose writer may still be at work."""

    def awaited(self, day: date) -> list[str]:
        """Returns what the day still waits for."""
        return list(dict.fromkeys(self._lacking(day))) if self._source.runs_on(day) else []

    def why_never_complete(self) -> str:
        """Says what is awaited and what is there, if there are files and none may be read."""
        if self.files or not self.unfinished:
            return ""
        # The newest day may still be under way, so the one before shows what its writer leaves.
        day = min(sorted(filter(None, self._by_day))[-2:], default=None)
        files = self._by_day.get(day, set())
        found = filter(None, (marker.found_instead(day, files) for marker in self._markers))
        awaited = ", ".join(dict.fromkeys(self._lacking(day)))
        keys = " and ".join(key for key in ("marker", "min_files") if getattr(self._source, key))
        return (
            f"no day of {self._name} is complete: {'; '.join([f'waiting for {awaited}', *found])}. "
            f"If its writer has finished, compare its {keys} with what that leaves."
        )

    @property
    def first_day(self) -> date | None:
        """The first day that has a file or a marker. Earlier ones may have expired."""
        marked = (day for marker in self._markers for day in marker.days)
        return min(filter(None, (*self._by_day, *marked)), default=None)

    def _lacking(self, day: date | None) -> Iterator[str]:
        """With no day, or one before `wait_from`, it yields only what every day waits for."""
        source = self._source
        if day and source.wait_from and day < source.wait_from:
            day = None
        if day is None and source.is_daily:
            return
        files = self._by_day.get(day if source.is_daily else None, set())
        for marker in self._markers:
            yield from marker.lacking(day, files)
        if source.min_files and len(files) < source.min_files:
            paths = " and ".join(with_day(path, day) if day else path for path in source.path)
            yield f"{source.min_files - len(files)} more of the {source.min_files} files of {paths}"


class _Marker:
    """The marker files of one of a source's paths."""

    def __init__(
        self, config: Config, name: str, path: str, files: list[SourceFile], only: date | None
    ) -> None:
        self._name, self._path = config.sources[name].marker or "", path
        self._pattern = self._name
        self._has_many_folders = False
        if not _WHOLE_PATH.match(self._name):
            folder = _folder_of(path, files)
            self._pattern = _joined(folder, self._name)
            self._has_many_folders = is_daily(folder) and bool(re.search(r"[*?\[]", folder))
        if is_daily(path) and not is_daily(self._pattern):
            raise ConfigError(
                f"{config.file}: sources.{name}.marker: every day would share {self._pattern}; "
                "put the day in its name, as in _SUCCESS_{day}"
            )
        self._found = set(list_days(self._pattern, only, as_stored=True))
        self.days = {day_in([self._pattern], found) for found in self._found}
        """The days that are marked, or None for a marker of the whole path."""

    def lacking(self, day: date | None, files: set[SourceFile]) -> list[str]:
        """Returns the markers that these files of a day lack."""
        if not is_daily(self._pattern):
            return [] if self._found else [self._pattern]
        if day is None:
            return []
        if day not in self.days:
            return [with_day(self._pattern, day)]
        return self._lacking_in_folders(day, files)

    def found_instead(self, day: date | None, files: set[SourceFile]) -> str:
        """Says what lies where a marker is lacking, with the likeliest markers first."""
        if not (lacking := self._lacking_in_folders(day, files) or self.lacking(day, files)):
            return ""
        folder, _, wanted = lacking[0].rpartition("/")

        def likeness(name: str) -> float:
            return SequenceMatcher(None, name, wanted).ratio() + (format_of(name) is None)

        with suppress(StoreError):  # One may have the right to read a marker, and not to list.
            filesystem = Filesystem(f"{folder}/")
            names = sorted(map(posixpath.basename, filesystem.files_in(filesystem.root)))
            shown = ", ".join(sorted(names, key=likeness, reverse=True)[:_NAMES_SHOWN])
            more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
            return f"{folder} holds {shown or 'no file'}{more}"
        return ""

    def _lacking_in_folders(self, day: date | None, files: set[SourceFile]) -> list[str]:
        """Returns those of a path like `region=*/{day}`, where each writer marks its own folder."""
        if not (day and self._has_many_folders):
            return []
        folders = filter(None, (_day_part(self._path, file.path) for file in files))
        return sorted({_joined(f, with_day(self._name, day)) for f in folders} - self._found)


def _folder_of(path: str, files: list[SourceFile]) -> str:
    """Returns the folder from which a path's marker is named: its day's, or else its own."""
    plain = {file.path for file in files if not READERS[file.format].log_folder}
    if is_daily(path):
        start = day_folder(path)
        is_file = any(_day_part(path, file) == file for file in plain)
    else:
        start = re.split(r"/[^/]*[*?]", path)[0].rstrip("/")
        is_file = start in plain
    is_file |= not files and start == path and format_of(path) is not None
    return start.rpartition("/")[0] if is_file else start


def _day_part(pattern: str, path: str) -> str | None:
    """Returns the shortest start of a file's path that tells its day."""
    parts = path.split("/")
    starts = ("/".join(parts[:length]) for length in range(1, len(parts) + 1))
    return next((start for start in starts if day_in([pattern], start)), None)


def _joined(folder: str, name: str) -> str:
    scheme, mark, rest = folder.rpartition("://")
    return scheme + mark + posixpath.normpath(f"{rest}/{name}")
