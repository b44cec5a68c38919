"""Fills in a template from `presets/`. What comes out is an ordinary config."""

import json
import os
import re
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import yaml

from ctxunits.jobs.config import parse_config
from ctxunits.jobs.environment import literal
from ctxunits.jobs.init import guesses
from ctxunits.jobs.init.draft import draft_features, draft_sources
from ctxunits.jobs.init.profiling import Field, fields_of, sample_records
from ctxunits.pipelines.sources import READERS, SourceFile, SourceReader, find_files
from ctxunits.pipelines.sources.formats import format_of
from ctxunits.pipelines.sources.listing import list_files
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY
from ctxunits.schemas.errors import ConfigError, CtxunitsError, InputError

PRESETS = ("ebnerd", "kuairand", "metarank", "mind", "taac", "ubi")

_FINISHED_AFTER = 7 * DAY


def init(
    logs: Sequence[str | os.PathLike[str]],
    preset: str | None = None,
    out: str | os.PathLike[str] = "pipeline.yaml",
    force: bool = False,
) -> Path:
    """Writes a config for these files, folders or globs, with its JSON Schema beside it."""
    out = Path(out)
    if preset is not None and preset not in PRESETS:
        raise ConfigError(f"--preset: {preset} is not one of {', '.join(PRESETS)}")
    if out.exists() and not force:
        raise ConfigError(f"{out}: it exists already; --force overwrites it")
    found = _Logs([os.fspath(path) for path in logs], out)
    schema = out.with_suffix(".schema.json")
    context: dict[str, Any] = {"logs": found, "schema": schema.name, "kind": guesses.guess_kind}
    if preset is None:
        sources = draft_sources(found.files())
        context |= {"sources": sources, "features": draft_features(sources)}
    template = _templates().get_template(f"{preset or 'draft'}.yaml.j2")
    text = template.render(context, finished=False)
    if _is_finished(text, out):
        text = template.render(context, finished=True)
    try:
        out.write_text(text, encoding="utf-8")
        schema.write_text(json.dumps(Config.model_json_schema(), indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
    return out


class _Logs:
    """Answers what a template asks of the logs. `name` is a glob for files in a given folder."""

    def __init__(self, given: list[str], out: Path) -> None:
        self._folder = out.absolute().parent
        self._given = [p if "://" in p else os.path.normpath(Path(p).absolute()) for p in given]
        self._keep_absolute = all(Path(path).is_absolute() for path in given)
        self._own = (
            str(self._folder / "lake") + "/",
            str(out.absolute().with_suffix(".schema.json")),
        )
        self._sample = cache(sample_records)
        self.fields = cache(self._fields)
        if not self.files():
            *kinds, last = (reader.title for reader in READERS.values() if reader.suffixes)
            raise InputError(f"{', '.join(given)}: no {', '.join(kinds)} or {last} file is there")

    def files(self, name: str | None = None) -> list[SourceFile]:
        listed = {k: v for path in self._patterns(name) for k, v in list_files(path).items()}
        return [
            SourceFile(path, kind, details.size, details.version)
            for path, details in sorted(listed.items())
            if (kind := details.format or format_of(path)) and not path.startswith(self._own)
        ]

    def path(self, name: str | None = None) -> str | list[str]:
        """Returns the value for a source's `path`."""
        paths = [self.relative(pattern) for pattern in self._patterns(name) if list_files(pattern)]
        if not paths:
            raise InputError(f"{', '.join(self._given)}: this preset needs a file {name} there")
        return paths[0] if len(paths) == 1 else paths

    def relative(self, path: str) -> str:
        is_kept = self._keep_absolute or "://" in path
        return literal(path if is_kept else os.path.relpath(path, self._folder))

    def _patterns(self, name: str | None) -> list[str]:
        if name is None:
            return self._given
        return [
            path if format_of(path) else f"{path}/**/{name}"
            for path in self._given
            if not format_of(path) or Path(path).match(name)
        ]

    def _fields(self, name: str | None = None, **equal: str) -> dict[str, Field]:
        """Returns the fields in the first rows of a few files, among rows with these values."""
        files = self.files(name)
        records = (r for file in sorted({*files[:3], *files[-3:]}) for r in self._sample(file))
        return fields_of([r for r in records if all(r.get(k) == v for k, v in equal.items())])


def _is_finished(text: str, out: Path) -> bool:
    """Whether the newest action is so old that no more are to be expected."""
    try:
        config = parse_config(yaml.safe_load(text), out)
        newest = [
            int(mapped.rows["time"].to_numpy().max())
            for name in config.sources_of("actions")
            for file in _likely_newest(find_files(config, name))
            for mapped in SourceReader(config, name).read(file)
            if mapped.rows.height
        ]
    except CtxunitsError:
        return False  # The draft needs a hand first, and `check` will say where.
    return bool(newest) and max(newest) < time.time() * 1000 - _FINISHED_AFTER


def _likely_newest(files: list[SourceFile]) -> set[SourceFile]:
    return {*files[-2:], *sorted(files, key=lambda file: file.version)[-2:]}


def _as_yaml(value: Any) -> str:
    """Spells a value on one line of YAML, quoted so that a name from a log stays a name."""
    if isinstance(value, str) and re.search(r"[^\S ]|[\x00-\x1f\x7f-\x9f]", value):
        return json.dumps(value)
    flow = yaml.safe_dump(
        [value], default_flow_style=True, width=2**20, allow_unicode=True, sort_keys=False
    )
    if isinstance(value, str) and "'" in value:
        return json.dumps(value, ensure_ascii=False)
    return flow.strip()[1:-1]


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "presets"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["yaml"] = _as_yaml
    return templates
