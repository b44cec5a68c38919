"""The tables between the logs and the shards: canonical rows, units, rejected rows, the ledger.

Times are int64 milliseconds in UTC. A feature's values are stored as logged, not yet hashed.
"""

from collections.abc import Iterable, Sequence
from enum import StrEnum

import pyarrow as pa

from ctxunits.schemas.features import Feature

FORMAT_VERSION = 2
"""Of the units table and of the records that describe its days. Version 1 has no checksums."""

# Prefixes of the columns that the config names.
FEATURE = "feature_"
WEIGHTS = "weights_"
LABEL = "label_"
ACTION = "action_"
MASKED = "masked_"
KNOWN = "known_"
MADE = "made_"

AGAIN = "shown_again"
ADOPTED = "adopted_from"
BY_DEVICE = "by_device"


class Reason(StrEnum):
    """Why a row was set aside."""

    FILTERED = "filtered"
    UNREADABLE = "unreadable"
    OVER_LIMIT = "over limit"
    NO_TIME = "no time"
    STRAY_TIME = "stray time"
    NO_ITEM = "no item"
    NO_USER = "no user"
    NO_REQUEST = "no request"
    UNKNOWN_ACTION = "unknown action"
    DUPLICATE = "duplicate"
    PAST_SPAN = "past span"
    NOTHING_SHOWN = "nothing shown"
    ORPHAN = "orphan action"
    OUTSIDE_WINDOW = "outside window"
    AMBIGUOUS = "ambiguous"
    HEAVY_USER = "heavy user"
    FORGOTTEN = "forgotten"


ROWS = pa.schema(
    [
        ("request_id", pa.string()),
        ("user_id", pa.string()),
        ("item_id", pa.string()),
        ("domain", pa.string()),
        ("time", pa.int64()),
        ("position", pa.int32()),
        ("action", pa.string()),
        ("outcome_time", pa.int64()),
        ("available_time", pa.int64()),
    ]
)
"""Canonical rows of any role. A source gives the columns that it maps, and the others are null.

`position` counts from 1. `outcome_time` is when the labels and outcome features of an exposure
row became known, if the source states it. A version of an item or user has its stamp in `time`, and
in `available_time` when it could first be used, if that is later. Beside these stand a bool
`label_ACTION` for each label in an exposure row, and the `feature_fields` of each mapped feature.

A source that maps `anonymous_id` gives that too, and `by_device`: whether the row named no user, so
that the device's id stands in `user_id` until the links are known.
"""

LINKS = pa.schema([("device", pa.int64()), ("time", pa.int64()), ("user_id", pa.string())])
"""From `time` on, a device is that user's. `device` is the `user_hash` of its own units."""

REJECTED = pa.schema(
    [
        ("source", pa.string()),
        ("file", pa.string()),
        ("reason", pa.string()),
        ("time", pa.int64()),
        ("request_id", pa.string()),
        ("user_id", pa.string()),
        ("item_id", pa.string()),
        ("detail", pa.string()),
    ]
)

READ = "read"
KEPT = "kept"
MISPLACED = "position differs"
OTHER_USER = "user differs"
LEDGER = pa.schema(
    [("day", pa.date32()), ("source", pa.string()), ("entry", pa.string()), ("rows", pa.int64())]
)
"""`entry` is `READ`, `KEPT` or a `Reason`, and read = kept + the reasons. Each is counted apart.

`MISPLACED` and `OTHER_USER` stand outside that sum. They are the kept actions whose position, or
user, is not their exposure's. A row belongs to the day of its own time; `day` is null for a row
with none in a file with none.
"""

_LOGGED_TYPES = {
    "categorical": pa.string(),
    "text": pa.string(),
    "numeric": pa.float64(),
    "ids": pa.list_(pa.string()),
    "vector": pa.list_(pa.float32()),
}


def feature_fields(features: Iterable[Feature]) -> list[pa.Field]:
    """Returns the columns that hold these features as logged."""
    fields = []
    for feature in features:
        fields.append(pa.field(FEATURE + feature.name, _LOGGED_TYPES[feature.kind]))
        if feature.weighted:
            fields.append(pa.field(WEIGHTS + feature.name, pa.list_(pa.float32())))
    return fields


def units_schema(
    features: Sequence[Feature],
    actions: Sequence[str],
    followed: Sequence[str] = (),
    has_links: bool = False,
) -> pa.Schema:
    """Returns the Delta table, a row per unit, for these logged features and actions.

    `user_hash` orders its files; for a unit with no user it is the hash of the request id. `known`
    is when the unit may enter a history. `target` is false for an event and for a unit of a domain
    that is history only. `candidates` is empty if the request logged none.

    `items` are the shown items, by position (unknown last), time and id. `action_NAME` is when
    that action became known, or null. `masked_NAME` is true while its window is open. `known_NAME`
    is when an outcome feature became known. `delay` is the seconds to the user's next action.
    A later action's window may also run from the times in `shown_again`, and from those in
    `made_NAME`, which each of the `followed` actions has. Both are null where they would be empty.

    With links, `adopted_from` names the device of which a unit is the user's copy, or is null.
    """
    of_items = [feature for feature in features if feature.scope == "item"]
    identity = [pa.field("item_id", pa.string()), pa.field("time", pa.int64())]
    item = [
        *identity,
        pa.field("position", pa.int32()),
        pa.field("delay", pa.float32()),
        *(pa.field(ACTION + action, pa.int64()) for action in actions),
        *(pa.field(MASKED + action, pa.bool_()) for action in actions),
        *(pa.field(KNOWN + feature.name, pa.int64()) for feature in of_items if feature.outcome),
        pa.field(AGAIN, pa.list_(pa.int64())),
        *(pa.field(MADE + action, pa.list_(pa.int64())) for action in followed),
        *feature_fields(of_items),
    ]
    candidate = [*identity, *feature_fields(f for f in of_items if not f.outcome)]
    return pa.schema(
        [
            ("day", pa.date32()),
            ("user_hash", pa.int64()),
            ("user_id", pa.string()),
            ("request_id", pa.string()),
            ("domain", pa.string()),
            ("time", pa.int64()),
            ("known", pa.int64()),
            ("event", pa.bool_()),
            ("target", pa.bool_()),
            *[(ADOPTED, pa.string())] * has_links,
            *feature_fields(feature for feature in features if feature.scope != "item"),
            ("items", pa.list_(pa.struct(item))),
            ("candidates", pa.list_(pa.struct(candidate))),
        ]
    )
