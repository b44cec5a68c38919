"""Applies and checks a network's options, with no pydantic, which a GPU host may lack."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field, fields, is_dataclass, replace
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ctxunits.model.kernels.attention import MAX_HEAD_SIZE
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
        changes[name] = _coerce(value, hints[name])
        if not _fits(changes[name], hints[name]):
            expected = (
                getattr(hints[name], "__name__", "")
                if isinstance(hints[name], type)
                else hints[name]
            )
            raise ConfigError(f"{path}{name}: expected {expected}, got {value!r}")
    try:
        return replace(config, **changes)
    except ValueError as error:
        raise ConfigError(f"{path}{error}") from None


def added_option(default: Any, formerly: Any) -> Any:
    """An option that older checkpoints lack. They take `formerly`, and so score as they did."""
    return field(default=default, metadata={"formerly": formerly})


def as_trained(config: Any, stored: Mapping[str, Any]) -> Any:
    """The config with each added option that a checkpoint did not store at its former value."""
    changes = {}
    for option in fields(config):
        if is_dataclass(part := getattr(config, option.name)):
            changes[option.name] = as_trained(part, stored.get(option.name, {}))
        elif option.name not in stored and "formerly" in option.metadata:
            changes[option.name] = option.metadata["formerly"]
    return replace(config, **changes)


def require_positive(config: object, *names: str) -> None:
    for name in names:
        if getattr(config, name) <= 0:
            raise ValueError(f"{name} must be above 0")


def require_heads(width: int, heads: int) -> None:
    if width % heads or width > MAX_HEAD_SIZE * heads:
        raise ValueError(
            f"attention_heads must cut width into equal parts of up to {MAX_HEAD_SIZE}, "
            f"but they are {heads} and {width}"
        )


def require_head_size(option: str, size: int) -> None:
    """Refuses an option whose attention heads, as wide as an embedding, would be too wide."""
    if size > MAX_HEAD_SIZE:
        raise ConfigError(f"{option}: embeddings.size must be at most {MAX_HEAD_SIZE}")


def _coerce(value: Any, hint: Any) -> Any:
    """Turns lists into tuples, and text such as YAML's `1e-3` into a number unless text is due."""
    if isinstance(value, list):
        return tuple(_coerce(member, hint) for member in value)
    if isinstance(value, dict) and get_origin(hint) is dict and get_args(hint)[1] is float:
        return {key: _coerce(member, float) for key, member in value.items()}
    if isinstance(value, str) and str not in (hint, *get_args(hint)):
        with suppress(ValueError):
            return float(value)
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
        return type(value) in (int, hint) and 0 <= value < math.inf
    return isinstance(value, hint)
