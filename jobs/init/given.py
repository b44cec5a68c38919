"""The files that `init` was given, and what a template may ask about them."""

import os
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ctxunits.jobs.environment import literal
from ctxunits.jobs.init.profiling import Field, fields_of
from ctxunits.jobs.init.recognition import belongs_to
from ctxunits.jobs.init.sampling import Log, sample_logs
from ctxunits.pipelines.sources import READERS, SourceFile
from ctxunits.pipelines.sources.files import suffix_of
from ctxunits.pipelines.sources.formats import format_of
from ctxunits.pipelines.sources.listing import list_files
from ctxunits.schemas.errors import InputError


class GivenLogs:
    """Files, folders and globs. A `name` is a glob for the files in a given folder."""

    def __init__(self, given: list[str], out: Path) -> None:
        self._folder = out.absolute().parent
        self._given = [p if "://" in p else os.path.normpath(Path(p).absolute()) for p in given]
        self._keep_absolute = all(Path(path).is_absolute() for path in given)
        self._own = (
            str(self._folder / "lake") + "/",
            str(out.absolute().with_suffix(".schema.json")),
        )
        self.files, self.fields = cache(self._files), cache(self._fields)
        if not self.files():
            *kinds, last = (reader.title for reader in READERS.values() if reader.suffixes)
            raise InputError(f"{', '.join(given)}: no {', '.join(kinds)} or {last} file is there")

    @cached_property
    def sampled(self) -> list[Log]:
        """The logs that the files make up, each with a sample of its records."""
        logs = sample_logs(self.files())
        has_rows = any(log.fields for log in logs)
        for log in logs:
            # A .txt file that cannot be read as a table is most likely a note.
            if log.error and not log.records and not (has_rows and suffix_of(log.path) == ".txt"):
                raise log.error
        if not has_rows:
            raise InputError(f"{', '.join(self._given)}: no file there has a row")
        return logs

    def path(self, name: str | None = None) -> str | list[str]:
        """Returns the value for a source's `path`."""
        paths = [self.relative(pattern) for pattern in self._patterns(name) if list_files(pattern)]
        if not paths:
            raise InputError(f"{', '.join(self._given)}: this preset needs a file {name} there")
        return paths[0] if len(paths) == 1 else paths

    def tracked(self, preset: str) -> dict[str, Any]:
        """Returns the `path` of the logs of a tracker, their `dialect`, and the `others`."""
        logs = [log for log in self.sampled if belongs_to(preset, log)]
        if not logs:
            raise InputError(f"{', '.join(self._given)}: no file there has the fields of {preset}")
        paths = [self.relative(log.path) for log in logs]
        return {
            "path": paths[0] if len(paths) == 1 else paths,
            "dialect": logs[0].reading.get("csv"),
            "others": [self.relative(log.path) for log in self.sampled if log not in logs],
        }

    def json_text(self) -> list[str]:
        """Returns the fields of JSON Lines files whose text is itself JSON."""
        logs = (log for log in self.sampled if log.files[0].format == "jsonl")
        return sorted(
            {one.json_text for log in logs for one in log.fields.values() if one.json_text}
        )

    def relative(self, path: str) -> str:
        is_kept = self._keep_absolute or "://" in path
        return literal(path if is_kept else os.path.relpath(path, self._folder))

    def _files(self, name: str | None = None) -> list[SourceFile]:
        listed = {k: v for path in self._patterns(name) for k, v in list_files(path).items()}
        return [
            SourceFile(path, kind, details.size, details.version)
            for path, details in sorted(listed.items())
            if (kind := details.format or format_of(path)) and not path.startswith(self._own)
        ]

    def _patterns(self, name: str | None) -> list[str]:
        if name is None:
            return self._given
        return [
            path if format_of(path) else f"{path}/**/{name}"
            for path in self._given
            if not format_of(path) or Path(path).match(name)
        ]

    def _fields(self, **equal: str | None) -> dict[str, Field]:
        """Returns the fields of the sampled records that have these values."""
        if not equal and len(self.sampled) == 1:
            return self.sampled[0].fields
        records = (record for log in self.sampled for record in log.records)
        return fields_of([r for r in records if all(r.get(k) == v for k, v in equal.items())])
