"""Recognises the layouts that have a preset, by their files or their fields."""

from pathlib import PurePosixPath

from ctxunits.jobs.init.sampling import Log
from ctxunits.pipelines.sources import SourceFile

_BY_FILE = {
    "ebnerd": "behaviors.parquet",
    "kuairand": "log_standard_*.csv*",
    "mind": "behaviors.tsv*",
}
_BY_FIELDS: dict[str, list[tuple[str, ...]]] = {
    # For each, the fields that one of its logs has. A field stands for all that start like it.
    "algolia": [("eventType", "userToken", "objectIDs")],
    "ga4": [("event_name", "event_timestamp", "user_pseudo_id", "items.item_id")],
    "metarank": [("event", "ranking", "items.id", "timestamp")],
    "segment": [("type", "event", "properties.products.")],
    "snowplow": [
        ("collector_tstamp", "contexts_com_snowplowanalytics_snowplow_ecommerce_product_1"),
        ("collector_tstamp", "contexts.data.schema", "unstruct_event.data.data.type"),
        ("column_4", "column_53.data.schema", "column_59.data.data.type"),
    ],
    "taac": [("label_type", "user_int_feats_", "item_int_feats_")],
    "ubi": [("action_name", "query_id", "event_attributes.object.object_id")],
}
_MARKS = {
    # Any one of these shows that a log belongs with those, though it lacks some of their fields.
    "algolia": {"userToken"},
    "ga4": {"user_pseudo_id"},
    "segment": {"anonymousId", "userId", "messageId"},
    "snowplow": {"collector_tstamp", "column_53.data.schema"},
}
PRESETS = tuple(sorted({*_BY_FILE, *_BY_FIELDS}))


def preset_of_files(files: list[SourceFile]) -> str | None:
    paths = [PurePosixPath(file.path) for file in files]
    return next(
        (name for name, glob in _BY_FILE.items() if any(p.match(glob) for p in paths)), None
    )


def preset_of_fields(logs: list[Log]) -> str | None:
    names = {name for log in logs for name in log.fields}
    for preset, layouts in _BY_FIELDS.items():
        if any(all(any(n.startswith(one) for n in names) for one in fields) for fields in layouts):
            return preset
    return None


def belongs_to(preset: str, log: Log) -> bool:
    """Whether a tracker's preset reads this log."""
    return bool(_MARKS[preset] & log.fields.keys())
