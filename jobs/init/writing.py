"""Fills in a template from `presets/`. What comes out is an ordinary config."""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
import yaml

from ctxunits.jobs.config import parse_config
from ctxunits.jobs.init.features import kind_of
from ctxunits.jobs.init.given import GivenLogs
from ctxunits.jobs.init.profiling import Field
from ctxunits.jobs.init.recognition import PRESETS, preset_of_fields, preset_of_files
from ctxunits.jobs.init.trial import best_draft, has_labels, try_config
from ctxunits.pipelines.sources import READERS, SourceFile, SourceReader, find_files
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY, format_duration
from ctxunits.schemas.errors import ConfigError, CtxunitsError

NO_PRESET = "none"
_FINISHED_AFTER = 7 * DAY
_LARGEST_READ = 2**26
"""Bytes. The newest action in a larger file is taken to be as new as the file."""

Render = Callable[..., str]


@dataclass(frozen=True)
class Written:
    path: Path
    preset: str | None
    """The preset that was named or recognised."""
    remarks: Sequence[str] = ()
    """What a draft's trial on a sample showed, and what the draft had to assume."""
    missing: Sequence[str] = ()
    """What must be filled in before the config is sound."""


def init(
    logs: Sequence[str | os.PathLike[str]],
    preset: str | None = None,
    out: str | os.PathLike[str] = "pipeline.yaml",
    force: bool = False,
) -> Path:
    """Does as `write_config`, and returns only the config's path."""
    return write_config(logs, preset, Path(out), force).path


def write_config(
    logs: Sequence[str | os.PathLike[str]], preset: str | None, out: Path, force: bool
) -> Written:
    """Writes a config for these files, folders or globs, with its JSON Schema beside it.

    With no preset named, it takes one whose layout the logs have, and else drafts from the rows.
    """
    if preset not in (None, NO_PRESET, *PRESETS):
        raise ConfigError(f"--preset: {preset} is not one of {', '.join(PRESETS)} or {NO_PRESET}")
    if out.exists() and not force:
        raise ConfigError(f"{out}: it exists already; --force overwrites it")
    given = GivenLogs([os.fspath(path) for path in logs], out)
    schema = out.with_suffix(".schema.json")
    render = partial(_render, logs=given, schema=schema.name, finished=False)
    preset = preset or _recognise(given, render, out)
    if preset == NO_PRESET:
        draft = best_draft(given.sampled, lambda one: _load(render("draft", draft=one), out))
        render = partial(render, "draft", draft=draft)
        remarks = list(draft.remarks)
        if zoneless := ", ".join(draft.zoneless):
            remarks.append(
                f"The times of {zoneless} name no zone, and are read as UTC. If they are local, "
                "set timezone."
            )
        written = Written(out, None, [*map(_one_line, remarks)], [*map(_one_line, draft.missing)])
    else:
        render, written = partial(render, preset), Written(out, preset)
    text = render()
    if _is_finished(text, out):
        text = render(finished=True)
    try:
        out.write_text(text, encoding="utf-8")
        schema.write_text(json.dumps(Config.model_json_schema(), indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
    return written


def _recognise(given: GivenLogs, render: Render, out: Path) -> str:
    """Returns the preset that the logs look like, if it also finds labels in a sample of them."""
    if preset := preset_of_files(given.files()) or preset_of_fields(given.sampled):
        with suppress(CtxunitsError):
            if has_labels(try_config(_load(render(preset), out))):
                return preset
    return NO_PRESET


def _load(text: str, out: Path) -> Config:
    return parse_config(yaml.safe_load(text), out)


def _is_finished(text: str, out: Path) -> bool:
    """Whether the newest action is so old that no more are to be expected."""
    try:
        config = _load(text, out)
        newest = [
            _newest_in(SourceReader(config, name), file)
            for name in config.sources_of("actions")
            for file in _likely_newest(find_files(config, name))
        ]
    except CtxunitsError:
        return False  # The draft needs a hand first, and `check` will say where.
    return 0 < max(newest, default=0) < time.time() * 1000 - _FINISHED_AFTER


def _likely_newest(files: list[SourceFile]) -> set[SourceFile]:
    return {*files[-2:], *sorted(files, key=lambda file: file.version)[-2:]}


def _newest_in(reader: SourceReader, file: SourceFile) -> int:
    if file.size > _LARGEST_READ:
        return READERS[file.format].written_at(file)
    times = (mapped.rows["time"].to_numpy() for mapped in reader.read(file))
    return max((int(some.max(initial=0)) for some in times), default=0)


def _as_yaml(value: Any) -> str:
    """Spells a value on one line of YAML, quoted so that a name from a log stays a name."""
    if isinstance(value, str) and re.search(r"[^\S ]|[\x00-\x1f\x7f-\x9f]", value):
        return json.dumps(value)
    flow = yaml.safe_dump(
        [value], default_flow_style=True, width=2**20, allow_unicode=True, sort_keys=False
    )
    if isinstance(value, str) and "'" in value:
        return json.dumps(value, ensure_ascii=False)
    return json.dumps(value) if "\n" in flow.strip() else flow.strip()[1:-1]


def _one_line(text: object) -> str:
    """Returns text from a log as it is safe in a comment and on a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))


def _declaration(field: Field) -> str:
    kind = kind_of(field, field.is_list)
    return f"{{kind: vector, width: {field.width}}}" if kind == "vector" else kind


def _render(name: str, **context: Any) -> str:
    return _templates().get_template(f"{name}.yaml.j2").render(context, kind=_declaration)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "presets"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "yaml": _as_yaml,
        "one_line": _one_line,
        "comment": lambda text: f"  # {_one_line(text)}" if text else "",
        "duration": format_duration,
    }
    templates.tests["starts_with"] = str.startswith
    return templates
