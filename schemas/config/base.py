"""What every section of a config shares: strict keys, and durations."""

import re
from typing import Annotated

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    WithJsonSchema,
    model_validator,
)

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1}
_PART = r"(\d+) ?(ms|s|m|h|d|w) ?"
_LONGEST = 36_500 * DAY


def blank_is_empty(written: object) -> object:
    """Turns null into an empty block, since YAML gives null for one with no keys."""
    return {} if written is None else written


class Section(BaseModel):
    """A block of a config. It cannot change, and an unknown key in it is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )

    _blank = model_validator(mode="before")(blank_is_empty)


def parse_duration(written: object) -> int:
    """Returns the milliseconds in text such as `30m` or `1d12h`. Only 0 may go without a unit."""
    text = str(written).strip()
    if text == "0":
        return 0
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError(f"{text!r} is not a duration; write one such as 500ms, 60s, 30m, 6h or 7d")
    length = sum(int(count) * _UNITS[unit] for count, unit in re.findall(_PART, text))
    if length > _LONGEST:
        raise ValueError(f"{text} is longer than 100 years")
    return length


def format_duration(length: int) -> str:
    """Spells milliseconds as a whole number of the largest unit that fits, up to days."""
    unit = next(unit for unit in ("d", "h", "m", "s", "ms") if length % _UNITS[unit] == 0)
    return f"{length // _UNITS[unit]}{unit}"


Duration = Annotated[
    int,
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration),
    WithJsonSchema({"anyOf": [{"type": "string", "pattern": f"^(?:{_PART})+$"}, {"const": 0}]}),
]
"""Written with a unit, and held as integer milliseconds."""
