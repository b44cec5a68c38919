"""Applies a user's options to a network's config, with no pydantic, which a GPU host may lack."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ctxunits.schemas.errors import ConfigError


def with_options(config: Any, options: Mapping[str, Any], path: str = "") -> Any:
    """The dataclass with these fields replaced. Nested ones take a mapping of their own."""
    hints, changes = get_type_hints(type(config)), {}
    for name, value in options.items():
        if name not in hints:
            raise ConfigError(f"{path}{name}: unknown option; choose from {', '.join(hints)}")
        if is_dataclass(getattr(config, name)) and isinstance(value, Mapping):
            changes[name] = with_options(getattr(config, name), value, f"{path}{name}.")
            continue
        changes[name] = _as_meant(value)
        if not _fits(changes[name], hints[name]):
            expected = (
                getattr(hints[name], "__name__", "")
                if isinstance(hints[name], type)
                else hints[name]
            )
            raise ConfigError(f"{path}{name}: expected {expected}, got {value!r}")
    try:
        return replace(config, **changes)
    except (ValueError, ZeroDivisionError) as error:
        raise ConfigError(f"{path}{error}") from None


def _as_meant(value: Any) -> Any:
    """YAML and JSON have no tuples, and YAML reads `1e-3` as text."""
    if isinstance(value, list):
        return tuple(map(_as_meant, value))
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in parts
    if origin in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is tuple:
        return isinstance(value, tuple) and all(_fits(member, parts[0]) for member in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(member, parts[1]) for member in value.values())
    if hint in (int, float):
        return type(value) in (int, hint) and value >= 0
    return isinstance(value, hint)
