"""Loads `pipeline.yaml`. It needs no data engine, so it also runs on a bare training host."""

import difflib
import os
from collections.abc import Hashable
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ctxunits.jobs.environment import resolve
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.urls import with_lower_scheme, without_secrets

MAX_BYTES = 2**20
MAX_VALUES = 50_000
MAX_DEPTH = 64
"""The limits of a YAML file. They hold with its aliases expanded, as whatever reads it sees it."""

_PATH_KEYS = {
    "output": None,
    "sources": {"*": {"path": None, "marker": None}},
    "airflow": {"runs": None, "report_url": None},
    "serving": {"store": None},
}
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which would hide the first, and keeps `007` and `no` as text."""

    _composed = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._composed += 1
        _check_size(values=self._composed)  # Parsing a long file to its end would take seconds.
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        """Walks the document as if its aliases were written out, but no further than the limits."""
        pending, values, size = [(node, 0)], 1, 0
        while pending:
            part, depth = pending.pop()
            if isinstance(part, yaml.ScalarNode):
                size += len(part.value)
            else:
                is_mapping = isinstance(part, yaml.MappingNode)
                children = list(chain.from_iterable(part.value)) if is_mapping else part.value
                pending += [(child, depth + 1) for child in children]
                values += len(children)
            _check_size(size=size, values=values, depth=depth)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def plain(self, node: yaml.ScalarNode) -> object:
        """The value if it reads back as written, else the text, which a typed key still parses."""
        if ":" in node.value:  # YAML would work `12:30` out in base 60, slowly if it is long.
            return node.value
        try:
            value = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
            return value if str(value).lower() == node.value.lower() else node.value
        except (ValueError, LookupError):  # Such as `!!int x` or `0x_`.
            return node.value


for _tag in ("int", "bool"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.plain)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _check_size(*, size: int = 0, values: int = 0, depth: int = 0) -> None:
    if size > MAX_BYTES or values > MAX_VALUES:
        raise ConfigError(
            f"too large; with its aliases expanded, it may hold {MAX_BYTES >> 20} MiB of text "
            f"and {MAX_VALUES:,} keys and values"
        )
    if depth > MAX_DEPTH:
        raise RecursionError  # As the parser does, further down.


def load_config(path: str | os.PathLike[str]) -> Config:
    """The config in a YAML file, with its relative paths made absolute."""
    return parse_config(read_yaml(Path(path)), Path(path))


def read_yaml(file: Path) -> object:
    """The plain dicts and lists in a YAML file. Any fault is one line that names the file."""
    try:
        with file.open("rb") as stream:
            text = stream.read(MAX_BYTES + 1)
        _check_size(size=len(text))
        return yaml.load(text, _Loader)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{file}: line {line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{file}: {str(error).splitlines()[0]}; save it as UTF-8") from None
    except RecursionError:
        problem = f"nested too deeply: over {MAX_DEPTH} levels, or an alias inside its own anchor"
        raise ConfigError(f"{file}: {problem}") from None


def parse_config(written: object, file: str | os.PathLike[str] = "pipeline.yaml") -> Config:
    """The config that `file` would give if it held `written`, which is plain dicts and lists."""
    if isinstance(written, dict):
        try:
            written = _with_variables(written, _PATH_KEYS)
        except ValueError as error:
            raise ConfigError(f"{file}: {error}") from None
    return stored_config(written, file)


def stored_config(written: object, file: str | os.PathLike[str]) -> Config:
    """The config that a run or a bundle holds. Its paths are final, so no variable is looked up."""
    if not isinstance(written, dict):
        raise ConfigError(f"{file}: a config is a mapping, with keys such as output and sources")
    if "file" in written:
        raise ConfigError(f"{file}: file: unknown key")
    try:
        config = Config.model_validate(written)
    except ValidationError as error:
        raise ConfigError(f"{file}: {first_problem(error)}") from None
    folder = Path(file).absolute().parent
    sources = {
        name: source.model_copy(update={"path": tuple(_locate(p, folder) for p in source.path)})
        for name, source in config.sources.items()
        if not source.is_in_catalog
    }
    located: dict[str, Any] = {
        "output": _locate(config.output, folder),
        "sources": config.sources | sources,
    }
    if store := config.serving.store:
        serving = config.serving.model_copy(update={"store": _locate(store, folder)})
        located["serving"] = serving
    return config.model_copy(update={**located, "file": str(file)})


def _with_variables(written: Any, paths: dict[str, Any] | None, key: str = "") -> Any:
    """Returns a copy with its paths resolved. `paths` is the part of `_PATH_KEYS` under `key`."""
    if paths is not None and isinstance(written, dict):
        return {
            name: _with_variables(value, paths.get(name, paths.get("*")), f"{key}.{name}")
            if name in paths or "*" in paths
            else value
            for name, value in written.items()
        }
    if paths is None and isinstance(written, list | tuple):
        return [_with_variables(value, None, key) for value in written]
    try:
        return resolve(written) if paths is None and isinstance(written, str) else written
    except ValueError as error:
        raise ValueError(f"{key[1:]}: {error}") from None


def _locate(path: str, folder: Path) -> str:
    if "://" in path:
        return with_lower_scheme(path)
    # `Path.expanduser` raises on a name such as `~old`, which a shell leaves as it is.
    return os.path.normpath(folder / os.path.expanduser(path))  # noqa: PTH111


def first_problem(error: ValidationError) -> str:
    # A misspelt key also shows as a missing one, and the misspelling is the more useful report.
    problem = min(error.errors(), key=lambda found: found["type"] not in _UNKNOWN_KEY)
    key = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] in _UNKNOWN_KEY:
        close = difflib.get_close_matches(str(problem["loc"][-1]), _all_keys(), n=1)
        unknown = [name for name in close if name != problem["loc"][-1]]
        message = f"unknown key; did you mean {unknown[0]}?" if unknown else "unknown key"
    elif problem["type"] == "missing":
        message = "this key is required"
    elif problem["type"] != "value_error":
        given = without_secrets(repr(problem["input"]))
        message = f"{message[0].lower()}{message[1:]}, not {given:.60}"
        if problem["type"] == "string_type" and isinstance(problem["input"], bool | None):
            message += "; write a word such as null or true in quotes"
    elif not key or message.split(" ")[0].endswith(":"):
        # A section's own check starts its message with the key inside the section.
        return f"{key}.{message}".removeprefix(".")
    return f"{key}: {message}"


def _all_keys() -> set[str]:
    schema = Config.model_json_schema()
    return {
        key for part in (schema, *schema["$defs"].values()) for key in part.get("properties", ())
    }
