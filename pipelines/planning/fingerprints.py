"""Fingerprints of the parts of a config, by what a change to each would make stale."""

import json
from typing import Any

import xxhash
from pydantic import BaseModel

from ctxunits.pipelines.lake.records import DayRecord
from ctxunits.schemas.config import Config, Source

_PARSING = {"path", "format", "csv", "json_text", "split", "pairs"}
_ARRIVAL = {"marker", "min_files", "wait_from", "first_day", "last_day"}
_NOT_MEANING = _PARSING | _ARRIVAL | {"complete", "static", "columns", "labels"}


def fingerprint(*values: Any) -> str:
    def plain(value: Any) -> Any:
        # Defaults are left out, so that a release that adds a key makes nothing stale.
        is_section = isinstance(value, BaseModel)
        return value.model_dump(mode="json", exclude_defaults=True) if is_section else str(value)

    return xxhash.xxh3_64_hexdigest(json.dumps(values, default=plain, sort_keys=True).encode())


def meaning(config: Config) -> dict[str, str]:
    """Returns a fingerprint of each part of the config that decides what the units say, by key.

    A key may come or go: a day that was built without a feature or a source only lacks it.
    """
    parts: dict[str, Any] = {
        "timezone": config.timezone,
        "null_ids": sorted(config.null_ids),
        "units": config.units,
        "matching": config.matching,
        **{f"actions.{name}": action for name, action in config.actions.items()},
    }
    derived = config.features.derived
    if derived.item_statistics:
        # Counts of longer periods, taken for shorter ones, would hold the future.
        parts["features.derived.item_statistics.period"] = derived.item_statistics.period
    if derived.delay_horizon:
        parts["features.derived.delay_horizon"] = derived.delay_horizon
    for scope in ("item", "context", "user"):
        parts |= {f"features.{name}": (scope, f) for name, f in config.features.of(scope).items()}
    for name, source in config.sources.items():
        parts[f"sources.{name}"] = _without(source, _NOT_MEANING)
        for key in ("columns", "labels"):
            parts |= {f"sources.{name}.{key}.{k}": v for k, v in getattr(source, key).items()}
    return {key: fingerprint(part) for key, part in parts.items()}


def is_of_source(key: str) -> bool:
    return key.startswith("sources.")


def needs_every_day(key: str) -> bool:
    """Whether days that differ in this key cannot share a table, or their shards an epoch."""
    return key == "timezone" or (key.startswith("features.") and not key.endswith(".delay_horizon"))


def under_new_mapping(present: dict[str, str], record: DayRecord) -> DayRecord:
    """Returns the record as if its day had been built under the present mapping of each source."""
    keys = list(filter(is_of_source, record.inputs.conflicts(present)))
    vouched = record.inputs.meaning | {key: present[key] for key in keys}
    inputs = record.inputs.model_copy(update={"meaning": vouched})
    return record.model_copy(update={"inputs": inputs}) if keys else record


def settings(config: Config) -> str:
    """Returns a fingerprint of what else decides a day's units, their counts or their verdict."""
    spans = ((name, source.first_day, source.last_day) for name, source in config.sources.items())
    return fingerprint(
        [mapping(config, name) for name in config.sources],
        config.targets.history_only,
        config.quality,
        *(span for span in spans if any(span[1:])),
    )


def mapping(config: Config, name: str) -> str:
    """Returns a fingerprint of what decides the canonical rows of one of a source's files."""
    source = config.sources[name]
    features = config.features_of(source.role)
    reads = (config.timezone, config.null_ids, config.limits, config.action_names)
    keys = _without(source, _ARRIVAL | {"path", "static", "complete"})
    return fingerprint(name, keys, features, reads)


def shape(config: Config) -> str:
    """Returns a fingerprint of what decides the examples that are made from given units."""
    return fingerprint(config.history, config.targets, config.features.derived, config.action_names)


def _without(source: Source, keys: set[str]) -> dict[str, Any]:
    return source.model_dump(mode="json", exclude=keys, exclude_defaults=True)
