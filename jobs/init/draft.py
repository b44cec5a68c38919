"""Drafts the sources and features of a config from files that no preset describes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from ctxunits.jobs.init import guesses
from ctxunits.jobs.init.profiling import Field, decimal_of, fields_of, sample_records
from ctxunits.pipelines.sources import READERS, SourceFile
from ctxunits.pipelines.sources.formats.base import Record
from ctxunits.pipelines.sources.layout import fold
from ctxunits.schemas.config.features import Features
from ctxunits.schemas.config.sources import NEEDED_COLUMNS, ROLE_COLUMNS, Role

UNKNOWN = "FILL_IN"

_KIND_COLUMNS = ("event", "eventtype", "eventname", "type", "action", "actionname", "kind")
_SHOWN = re.compile(r"impress|shown?$|expos|^view|display|ranking|served")
_VERSIONED = re.compile(r"updated|snapshot|valid|^(timestamp|ts|dt)$")
_SCORED = re.compile(r"candidate|scored|retriev|pool")


@dataclass
class DraftFeature:
    name: str
    scope: str
    kind: str
    doubt: str | None


@dataclass
class DraftSource:
    """A source as it was guessed. `keys` and `columns` hold what is to be written."""

    name: str
    role: Role
    path: str
    keys: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    features: list[DraftFeature] = field(default_factory=list)
    unsure_time: str | None = None
    """A time whose format the user must state."""

    @property
    def actions(self) -> list[str]:
        declared = [self.keys["action"]] if self.role == "actions" else []
        return [*declared, *self.keys.get("labels", ())]

    def static(self, declared: list[DraftFeature]) -> list[str]:
        """Returns those of the source's declared features whose names say they never change."""
        usable = {(feature.name, feature.scope) for feature in declared if not feature.doubt}
        own = (feature.name for feature in self.features if (feature.name, feature.scope) in usable)
        return list(filter(guesses.is_static, own))

    @property
    def shows_lists(self) -> bool:
        marks = {"request_id", "position", "explode", "labels"} & {*self.columns, *self.keys}
        return bool(marks or _SHOWN.search(fold(self.name)))


def draft_sources(files: list[SourceFile]) -> list[DraftSource]:
    groups: dict[str, list[SourceFile]] = defaultdict(list)
    for file in files:
        groups[_pattern_of(file.path)].append(file)
    sources: dict[str, DraftSource] = {}
    for pattern, group in groups.items():
        records = next(filter(None, map(sample_records, reversed(group))), [])
        path = group[0].path if len(group) == 1 and "{day}" not in pattern else pattern
        for name, where, rows in _kinds_of(_name_of(pattern), records):
            while name in sources:
                name += "_"
            sources[name] = _draft(name, path, where, fields := fields_of(rows))
            decimal = decimal_of(fields.values())
            sources[name].keys |= READERS[group[-1].format].guess_keys(group, decimal)
    shown = [source for source in sources.values() if source.role == "exposures"]
    if any(source.shows_lists for source in shown):
        # Beside a log of lists, one such as reviews would only add targets that nobody clicks.
        for source in shown:
            source.role = "exposures" if source.shows_lists else "events"
    return sorted(sources.values(), key=lambda source: list(ROLE_COLUMNS).index(source.role))


def draft_features(sources: list[DraftSource]) -> list[DraftFeature]:
    """Returns each feature once. A table knows its scope for certain, so it has the first say."""
    features: dict[str, DraftFeature] = {}
    for source in reversed(sources):
        for feature in source.features:
            known = features.setdefault(feature.name, feature)
            known.doubt = known.doubt or feature.doubt
    for source in sources:
        for feature in source.features:
            if features[feature.name].doubt or features[feature.name].scope != feature.scope:
                source.columns.pop(feature.name, None)
    return list(features.values())


def _pattern_of(path: str) -> str:
    """Returns a path with what varies among the files of one log left open."""
    folder, _, name = re.sub(r"\d{4}-\d\d-\d\d", "{day}", path).rpartition("/")
    stem, dot, suffixes = name.partition(".")
    stem = "*" if re.match(r"part[-_]|[\da-f_-]+$", stem) else re.sub(r"\d+", "*", stem)
    return re.sub(r"=(?!\{day\})[^/]*", "=*", folder) + f"/{stem}{dot}{suffixes}"


def _name_of(pattern: str) -> str:
    parts = (part for part in reversed(PurePosixPath(pattern).parts) if "=" not in part)
    words = (re.findall(r"[^\W\d_]+", part.split(".")[0].replace("{day}", "")) for part in parts)
    return "_".join(next(filter(None, words), ["log"])).lower()


def _kinds_of(name: str, records: list[Record]) -> Iterator[tuple[str, str | None, list[Record]]]:
    """Yields a name, a `where` and the rows for each kind of event in a file, or for all of it."""
    for column in dict.fromkeys(key for record in records for key in record):
        kinds = defaultdict(list)
        for record in records if fold(column) in _KIND_COLUMNS else ():
            if isinstance(kind := record.get(column), str):
                kinds[kind].append({key: record[key] for key in record if key != column})
        known = [k for k in kinds if _SHOWN.search(fold(k)) or guesses.guess_action(k)]
        fewest = 2 if fold(column) in ("type", "kind") else 1  # These may describe an item.
        if known and fewest <= len(kinds) <= 30:
            quoted = column if column.isidentifier() else '"{}"'.format(column.replace('"', '""'))
            for kind in (*known, *(k for k in kinds if fold(k) in ("item", "user"))):
                yield kind, "{} = '{}'".format(quoted, kind.replace("'", "''")), kinds[kind]
            return
    yield name, None, records


def _role_of(name: str, columns: dict[str, Field]) -> Role:
    has = columns.keys()
    if not has & {"request_id", "user_id"}:
        is_log = has >= {"item_id", "time"} and _SHOWN.search(fold(name))
        return "exposures" if is_log else "items"
    if "item_id" not in has and not _SHOWN.search(fold(name)):
        return "requests" if "request_id" in has else "users"
    if _SCORED.search(fold(name)):
        return "candidates"
    return (
        "actions" if guesses.guess_action(name) and not _SHOWN.search(fold(name)) else "exposures"
    )


def _draft(name: str, path: str, where: str | None, fields: dict[str, Field]) -> DraftSource:
    found = guesses.guess_columns(fields)
    if "id" in fields:
        table_key = "user_id" if re.search("user|customer|member", name) else "item_id"
        is_list = "item_id" in found and (found["item_id"].holder or found["item_id"].is_list)
        if is_list or not found.keys() & {"request_id", "user_id", "item_id"}:
            found.setdefault("request_id" if is_list else table_key, fields["id"])
    source = DraftSource(name, _role_of(name, found), path)
    stamp = guesses.last_name(found["time"]) if "time" in found else ""
    if source.role in ("items", "users") and not _VERSIONED.search(stamp):
        found.pop("time", None)  # A table's other times, such as a birthday, do not date the row.
    mapped = {key: found[key] for key in ROLE_COLUMNS[source.role] if key in found}
    needed = (*NEEDED_COLUMNS[source.role], *(("time",) if source.role == "exposures" else ()))
    source.columns = {key: found.name for key, found in mapped.items()}
    source.columns |= {key: UNKNOWN for key in needed if key not in mapped}
    lists = _lists_beside(mapped.get("item_id"), fields)
    rest = [other for other in fields.values() if other not in found.values()]
    if source.role == "exposures":
        labels = {action: one for one in reversed(rest) if (action := guesses.guess_label(one))}
        rest = [other for other in rest if other not in labels.values()]
        source.keys["labels"] = {action: label.name for action, label in reversed(labels.items())}
    if source.role != "actions":
        _add_features(source, rest, found.get("request_id"), lists)
    _add_keys(source, where, mapped, fields, lists)
    return source


def _lists_beside(item: Field | None, fields: dict[str, Field]) -> list[str]:
    """Returns what to explode for a row per item: the item's list, and any of like lengths."""
    if item is None or item.holder or not item.is_list:
        return [item.holder] if item and item.holder else []
    lengths = {row: len(entries) for row, entries in item.by_row.items()}
    return [
        other.name
        for other in fields.values()
        if other.is_list and lengths == {row: len(e) for row, e in other.by_row.items()}
    ]


def _add_keys(
    source: DraftSource,
    where: str | None,
    mapped: dict[str, Field],
    fields: dict[str, Field],
    lists: list[str],
) -> None:
    keys = source.keys
    keys["where"], keys["explode"] = where, lists
    keys["pairs"] = {other.pairs: {} for other in fields.values() if other.pairs}
    keys["json_text"] = sorted({other.json_text for other in fields.values() if other.json_text})
    if source.role == "actions":
        keys["action"] = guesses.guess_action(source.name)
        if keys["action"] == "order" and "user_id" in mapped:
            keys["unmatched_domain"] = source.name
    elif source.role == "exposures" and "domain" not in mapped and not _SHOWN.search(source.name):
        keys["domain"] = source.name
    if "time" in mapped:
        keys["time_format"] = guesses.guess_time_format(mapped["time"])
        source.unsure_time = mapped["time"].text[0] if keys["time_format"] == "" else None
    source.keys = {key: value for key, value in keys.items() if value}
    if "position" in mapped and (positions := mapped["position"].numbers) is not None:
        source.keys["first_position"] = 0 if positions.min() == 0 else 1


def _add_features(
    source: DraftSource, rest: list[Field], request: Field | None, lists: list[str]
) -> None:
    for other in rest:
        if other.text.is_empty() or (other.holder and other.holder not in lists):
            continue
        name = re.sub(r"\W+", "_", other.name.rsplit(".", 1)[-1]).strip("_").lower() or "feature"
        while name in source.columns or not _is_free(name):
            name = f"logged_{name}"
        exploded = other.name in lists
        if source.role in ("items", "users"):
            scope = source.role.removesuffix("s")
        elif lists:
            scope = "item" if exploded or other.holder else "context"
        else:
            scope = "context" if source.role == "requests" or _is_shared(other, request) else "item"
        kind = guesses.guess_kind(other, exploded)
        source.features.append(DraftFeature(name, scope, kind, guesses.doubt_about(other)))
        if name != other.name:
            source.columns[name] = other.name


def _is_free(name: str) -> bool:
    try:
        Features.model_validate({"item": {name: "numeric"}})
    except ValueError:
        return False
    return not any(name in columns for columns in ROLE_COLUMNS.values())


def _is_shared(other: Field, request: Field | None) -> bool:
    """Whether the rows of each request all have the same value."""
    if request is None or request.text.is_unique().all():
        return False
    pairs = {(str(ids), str(other.by_row.get(row))) for row, ids in request.by_row.items()}
    return len(pairs) == len({ids for ids, _ in pairs})
