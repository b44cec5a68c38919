"""What a source reads from its files: the field behind each key, and the shape around it."""

import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import polars as pl

from ctxunits.pipelines.sources.expressions import Expression, Path, Use
from ctxunits.schemas.config import Config, Source
from ctxunits.schemas.config.features import Declared
from ctxunits.schemas.config.rules import Limits
from ctxunits.schemas.config.sources import Pairs

_PLAIN_PATH = re.compile(r"(?!(?i:true|false|null)$)[^\W\d]\w*(\.[^\W\d]\w*)*")
_USES: dict[str, Use] = {
    **dict.fromkeys(("request_id", "user_id", "item_id", "domain", "action"), "text"),
    **dict.fromkeys(("anonymous_id", "categorical", "text"), "text"),
    **dict.fromkeys(("position", "position_offset", "numeric"), "number"),
}


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Strips what people vary in a header from a name: `User ID ` and `user_id` fold alike."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def find_name(name: str, available: Iterable[str]) -> str | None:
    """Returns the available name that is this one, or else the only one that folds like it."""
    available = list(available)
    if name in available:
        return name
    folded = fold(name)
    alike = [other for other in available if fold(other) == folded]
    if len(alike) > 1:
        raise ValueError(f"{name} could be the column {' or '.join(map(repr, alike))}")
    return alike[0] if alike else None


@cache
def parse(text: str, use: Use = "any") -> Expression:
    """Parses a field or row-wise SQL whose result has this `use`, or raises ValueError."""
    if _PLAIN_PATH.fullmatch(text):
        return Expression.of_field(tuple(text.split(".")))
    # Imported here since it takes longer than reading a small log, and most mappings are names.
    from ctxunits.pipelines.sources.sql import analyse

    return analyse(text, use)


def path_of(name: str) -> Path:
    return tuple(name.split("."))


@dataclass(frozen=True)
class Entry:
    """One thing that a source reads."""

    key: str
    """Its place in the source's config, such as `columns.item_id`."""
    text: str
    """A column name or an expression."""
    use: Use = "any"
    feature: bool = False
    """Whether a file may lack it, as those from before a feature was logged do."""
    implied: bool = False
    """Whether it is a feature that is not mapped, and so is read from the column of its name."""


@dataclass(frozen=True)
class Layout:
    place: str
    """The config file and the source's key in it, for messages."""
    source: Source
    limits: Limits
    features: dict[str, Declared]
    entries: dict[str, Entry]

    @classmethod
    def of(cls, config: Config, name: str) -> "Layout":
        source = config.sources[name]
        entries = [Entry(f"columns.{k}", v, _USES.get(k, "any")) for k, v in source.columns.items()]
        entries += [Entry(f"labels.{k}", v, "flag") for k, v in source.labels.items()]
        if source.where:
            entries.append(Entry("where", source.where, "flag"))
        features = config.features_of(source.role)
        if source.role == "actions" and not source.unmatched_domain:
            features = {}
        uses = {key: _USES.get(feature.kind, "any") for key, feature in features.items()}
        for key in (*features, *(f.weights for f in features.values() if f.weights)):
            text, implied = source.columns.get(key, key), key not in source.columns
            entries.append(Entry(f"columns.{key}", text, uses.get(key, "any"), True, implied))
        keyed = {entry.key: entry for entry in entries}
        return cls(f"{config.file}: sources.{name}", source, config.limits, features, keyed)

    @cached_property
    def exploded(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(map(path_of, self.source.explode)))

    @cached_property
    def pairs(self) -> dict[Path, Pairs]:
        return {path_of(name): pairs for name, pairs in self.source.pairs.items()}

    @cached_property
    def delimiters(self) -> dict[Path, str]:
        return {path_of(name): delimiter for name, delimiter in self.source.split.items()}

    @cached_property
    def paths(self) -> frozenset[Path]:
        """Every field that may be read. An entry's text may also be a column's whole name."""
        return frozenset(self.exploded).union(*map(self.paths_of, self.entries))

    def paths_of(self, key: str) -> set[Path]:
        if (entry := self.entries.get(key)) is None:
            return set()
        if entry.implied:
            return {(entry.text,)}
        try:
            expression = parse(entry.text, entry.use)
        except ValueError:
            return {(entry.text,)}
        paths = {path for path, _ in expression.fields}
        return paths | {(entry.text,)} if expression.sql else paths

    @cached_property
    def _names(self) -> dict[str, Path]:
        """Top-level columns that may be read. A flattened file has `a.b` as one name."""
        prefixes = {path[:depth] for path in self.paths for depth in range(1, len(path) + 1)}
        return {".".join(prefix): prefix for prefix in sorted(prefixes, key=lambda p: (len(p), p))}

    def columns_among(self, available: Iterable[str]) -> list[str]:
        """Returns those of a file's top-level columns that the source reads."""
        wanted = {fold(name) for name in self._names}
        return [name for name in available if fold(name) in wanted]

    def columns_of(self, key: str, available: Iterable[str]) -> list[str]:
        """Returns those of a file's top-level columns that one key reads as they are."""
        wanted = {fold(".".join(path)) for path in self.paths_of(key)}
        return [name for name in available if fold(name) in wanted]

    def json_schema(self, block: bytes) -> dict[str, pl.DataType]:
        """Returns the fields to take from a block of JSON Lines, with every leaf as text.

        Inferring types would fail on fields of mixed type, and lose those that first appear late.
        """
        return {
            name: self.json_type(path, block)
            for name, path in self._names.items()
            if has_key(block, name)
        }

    def json_type(self, path: Path, block: bytes, decoding: bool = False) -> pl.DataType:
        """Returns a field's type. Text that holds JSON is read as text, then again `decoding`."""
        if path in self.delimiters or (".".join(path) in self.source.json_text and not decoding):
            return pl.String()
        if pairs := self.pairs.get(path):
            return pl.List(pl.Struct({pairs.name: pl.String, pairs.value: pl.String}))
        below = {other[len(path)] for other in self.paths if other[:-1][: len(path)] == path}
        members = {
            name: self.json_type((*path, name), block)
            for name in sorted(below)
            if has_key(block, name)
        }
        if (
            path in self.exploded
            and not members
            and not decoding
            and has_key(block, path[-1], rb'\s*["\d]')
        ):
            return pl.String()  # Even if it is to be exploded: one value then counts as a list.
        inner = pl.Struct(members) if members else pl.String()
        if decoding:
            listed = bool(members and re.search(rb'(?m)^\{"":\s*\[', block))
        else:
            listed = bool(members) and has_key(block, path[-1], rb"\s*\[")
            if listed and path not in self.exploded and has_key(block, path[-1], rb"\s*\{"):
                return pl.String()  # The name recurs with another shape, so it is decoded apart.
        return pl.List(inner) if listed or path in self.exploded else inner


def has_key(block: bytes, name: str, value: bytes = b"") -> bool:
    return any(spelling.search(block) for spelling in _spellings(name, value))


@lru_cache(maxsize=4096)
def _spellings(name: str, value: bytes) -> list[re.Pattern[bytes]]:
    keys = {json.dumps(name, ensure_ascii=escaped).encode() for escaped in (False, True)}
    return [re.compile(re.escape(key) + rb"\s*:" + value) for key in keys]
