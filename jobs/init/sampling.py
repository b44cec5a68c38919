"""Groups files into logs, and reads a part of each that is likely to join the others'."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from os.path import commonprefix
from pathlib import PurePosixPath
from typing import Any

from ctxunits.jobs.init import hints
from ctxunits.jobs.init.profiling import Field, decimal_of, fields_of
from ctxunits.pipelines.sources import READERS, SourceFile
from ctxunits.pipelines.sources.files import partitions_of
from ctxunits.pipelines.sources.formats.base import Record
from ctxunits.schemas.config.day_paths import day_in, is_daily
from ctxunits.schemas.errors import InputError

_MOST_RECORDS = 50_000
_MOST_LETTERS = 12_000_000
_MOST_FILES = 200
_MOST_SERIES = 12
_MOST_SKIPPED = 500_000
_DAY = r"(?<!\d)20\d\d(%s)(?:0[1-9]|1[0-2])(%s)(?:0[1-9]|[12]\d|3[01])(?!\d)" % (
    (r"[-_/]?|/\w+=",) * 2
)
_HEX = r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?=[a-f]*\d)[\da-f]{8,}"
_SERIAL = rf"(?<![^\W_])(?:{_HEX})(?![^\W_])|\d+(?<!\.bz2)(?<!\.lz4)"
"""A number, a hash or a UUID, by which a writer tells its files apart."""


@dataclass(eq=False)
class Log:
    """The files that one path names, and the records that were read of them."""

    name: str
    path: str
    files: list[SourceFile]
    records: list[Record] = field(default_factory=list)
    origins: list[SourceFile] = field(default_factory=list)
    """The file of each record."""
    cut_short: bool = False
    letters: int = 0
    """About how much text the records make."""
    error: InputError | None = None

    @cached_property
    def fields(self) -> dict[str, Field]:
        return fields_of(self.records)

    @cached_property
    def reading(self) -> dict[str, Any]:
        """The keys that a source needs to read these files."""
        reader = READERS[self.files[-1].format]
        return reader.guess_keys(self.files, decimal_of(self.fields.values()))

    def day_of(self, file: SourceFile) -> date:
        with suppress(ValueError):
            return day_in([self.path], file.path) or date.min
        return date.min

    @property
    def scale(self) -> float:
        """Roughly how many records it has for each one that was read."""
        return 1 + self.cut_short * sum(file.size for file in self.files) / max(self.letters, 1)


def sample_logs(files: list[SourceFile]) -> list[Log]:
    """Reads the same days of every log with daily files, and the start of the others."""
    groups: dict[str, list[SourceFile]] = defaultdict(list)
    shared = commonprefix([re.sub(_DAY, "\0", file.path) for file in files])  # noqa: RUF071
    for file in files:
        groups[_pattern_of(file.path, shared.count("/"))].append(file)
    # A lone file such as export_20260301.csv may hold many days.
    logs = [
        Log(_name_of(path), path if group[1:] or "{day}" in path else group[0].path, group)
        for path, group in groups.items()
    ]
    dated = [log for log in logs if is_daily(log.path)]
    for log in logs:
        if log not in dated:
            _read(log, log.files)
    days = [{log.day_of(file) for file in log.files} for log in dated]
    common = set.intersection(*[some for some in days if len(some) > 1] or [set()])
    # The start of a long file holds its oldest rows, so only the oldest days can join it.
    newest_first = not any(log.cut_short for log in logs)
    for log in dated:
        by_day = sorted(log.files, key=log.day_of, reverse=newest_first)
        _read(log, sorted(by_day, key=lambda file: log.day_of(file) not in common))
    return logs


def _read(log: Log, files: list[SourceFile]) -> None:
    """Takes records in turn from each series of folders, such as `event=click/`."""
    series: dict[str, list[SourceFile]] = defaultdict(list)
    for file in files:
        series[re.sub(r"\d", "", str(partitions_of(file.path)))].append(file)
    log.cut_short = len(series) > _MOST_SERIES
    for some in list(series.values())[:_MOST_SERIES]:
        log.cut_short |= len(some) > _MOST_FILES
        rows = _records_of(log, some[:_MOST_FILES])
        share = 1 / min(len(series), _MOST_SERIES)
        while _take(log, rows, share):
            log.cut_short = True
            rows, share = _past_this_kind(log, rows), share / 2


def _records_of(log: Log, files: list[SourceFile]) -> Iterator[tuple[SourceFile, Record]]:
    for file in files:
        folders = partitions_of(file.path)
        try:
            yield from ((file, folders | record) for record in READERS[file.format].sample(file))
        except InputError as error:
            log.error = log.error or error


def _take(log: Log, rows: Iterator[tuple[SourceFile, Record]], share: float) -> bool:
    """Adds rows up to this share of the limits, and returns whether it stopped at one."""
    last_letter = log.letters + share * _MOST_LETTERS
    for count, (file, record) in enumerate(rows):
        log.records.append(record)
        log.origins.append(file)
        if count % 50 == 0:
            log.letters += 50 * len(str(record))
        if count >= share * _MOST_RECORDS or log.letters > last_letter:
            return True
    return False


def _past_this_kind(
    log: Log, rows: Iterator[tuple[SourceFile, Record]]
) -> Iterator[tuple[SourceFile, Record]]:
    """Skips to the next kind of event, in a file that holds all of one kind before the next."""
    last, folders = log.records[-1], partitions_of(log.origins[-1].path)
    for key, kind in last.items():
        is_kind = key not in folders and hints.suggests(key, "kind")
        if is_kind and all(record.get(key) == kind for record in log.records[-1000:]):
            for row in itertools.islice(rows, _MOST_SKIPPED):
                if row[1].get(key) != kind:
                    return itertools.chain([row], rows)
            break
    return iter(())


def _pattern_of(path: str, shared: int) -> str:
    """Returns a path with what varies among the files of one log left open.

    Its first `shared` folders are those of every file, so a number there is no serial.
    """
    forms = (f"{{day:%Y{month}%m{day}%d}}" for month, day in re.findall(_DAY, path))
    *folders, name = re.sub(_DAY, "\0", path).split("/")
    folders[shared:] = (re.sub(f"^(?:{_SERIAL})$", "*", one) for one in folders[shared:])
    folder = "/".join(folders)
    stem, dot, suffixes = name.partition(".")
    is_part = re.match(r"part[-_]|(?=.*\d)[\da-f_-]+$", stem)
    name = re.sub(_SERIAL, "*", f"{'*' if is_part else stem}{dot}{suffixes}")
    folder = re.sub(r"(?<=\0/)\d\d?(?![^/])", "*", re.sub(r"=(?!\0)[^/]*", "=*", folder))
    pattern = re.sub("\0", lambda _: next(forms, "*"), f"{folder}/{name}")
    return pattern.replace("{day:%Y-%m-%d}", "{day}")


def _name_of(pattern: str) -> str:
    undated = PurePosixPath(re.sub(r"\{day[^}]*\}", "", pattern))
    parts = (part for part in reversed(undated.parts) if "=" not in part)
    words = (re.findall(r"[^\W\d_]+", part.split(".")[0]) for part in parts)
    return "_".join(next(filter(None, words), ["log"])).lower()
