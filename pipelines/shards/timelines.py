"""Users' timelines as two flat Arrow tables: what the writer takes and the reader gives back.

Times are int64 milliseconds in UTC. Text may be of any Arrow string type, or a dictionary of one.
A column marked `?` may be left out, and then counts as null or false throughout.

`units` has a row per unit. A user's units are adjacent and in history order: by `known`, then by
domain, request id and item id. A unit with no user id has no history.

    user_id, request_id   text, nullable
    domain                text
    time                  of its earliest row
    known                 when it may enter a history
    day                   date32: the day that it is a target of; null if it is history only
    event?                bool: behaviour with no list around it
    rows                  integer: how many rows of `items` are its own
    feature.NAME?         a context or user feature

`items` has a row per shown item and per candidate, grouped by unit in the order of `units`. A
unit's shown rows stand by position (unknown last), time and id. Its candidate rows stand anywhere.

    item_id               text
    time                  the row's stamp
    position?             integer from 1, nullable; any past `LAST_POSITION` counts as that
    candidate?            bool: a candidate row. An item may have one of each kind of row
    action.NAME?          when the action became known; null if it was not taken
    closed?               int16: bit a is set if the window of action a has closed
    delay?                float32 seconds to the user's next action, nullable
    feature.NAME?         an item feature
    known.NAME?           when an outcome feature became known; null if it is not known yet

Features are encoded already: int64 hashes (categorical), float32 (numeric), fixed-size lists of
float32 (vectors and families of numbers) or lists of int64 hashes (ids and text, with any weights
as lists of float32 in `weights.NAME`). `item_id` and `domain` are hashed from their text.
"""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

LAST_POSITION = 32_767


@dataclass(frozen=True)
class Timelines:
    units: pa.Table
    items: pa.Table

    def __post_init__(self) -> None:
        place = self.items.schema.get_field_index("position")
        if place >= 0 and self.items[place].type != pa.int16():
            logged = self.items[place].cast(pa.int64())
            positions = pc.min_element_wise(logged, LAST_POSITION, skip_nulls=False).cast(
                pa.int16()
            )
            object.__setattr__(self, "items", self.items.set_column(place, "position", positions))


@dataclass(frozen=True)
class ExampleRules:
    """How timelines become examples. A shard set stores the rules that it was written under."""

    max_units: int = 256
    lookback_ms: int = 365 * 86_400_000
    domain_caps: dict[str, int] = field(default_factory=dict)
    """The most units of a domain in a history. Units past a cap leave room for other domains."""
    page_pause_ms: int = 1_000
    max_candidates: int = 300
