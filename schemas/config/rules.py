"""The numbers that decide how rows become units, history and targets."""

from pydantic import Field, PositiveInt

from ctxunits.schemas.config.base import DAY, HOUR, MINUTE, SECOND, Duration, Section
from ctxunits.schemas.config.sources import Name, Names


class Action(Section):
    """Something that a user does to an item, and that a model may predict."""

    window: Duration = 30 * MINUTE
    """How long after the item is shown the action still counts."""
    after: str | None = None
    """An action declared above this one, from which the window runs instead."""


class Units(Section):
    """How exposure and candidate rows are grouped."""

    max_pause: Duration = HOUR
    """A longer pause between a request's rows starts a new unit, since request ids get reused."""
    max_span: Duration = 6 * HOUR
    """Rows later than this after a unit's start are set aside."""


class Matching(Section):
    """How far the clocks of different logs may disagree."""

    early_action: Duration = MINUTE
    """An action with a request id may be stamped this long before its exposure."""
    known_delay: Duration = MINUTE
    """An event, or an action not matched by request id, is known this long after its time."""


class History(Section):
    """How much of a user's timeline an example sees."""

    max_units: int = Field(default=256, ge=0, le=32_767)
    """The newest this many units are kept."""
    lookback: Duration = 365 * DAY
    """Units known longer than this before the target are left out."""
    domain_caps: dict[Name, PositiveInt] = Field(default={})
    """At most this many units of a named domain."""


class Targets(Section):
    """Which units become examples, and how they are cut."""

    page_pause: Duration = SECOND
    """A longer pause between a target's rows starts a page, which is its own example."""
    max_items: PositiveInt = 300
    """A page with more items is dealt into several examples."""
    history_only: Names = ()
    """Domains whose units enter history and are never targets."""


class Splits(Section):
    """Which examples validate and test."""

    test_days: PositiveInt = 1
    """The last this many days are the test part."""
    valid_days: PositiveInt = 1
    """This many days before them are the validation part."""
    fraction: float = Field(default=0.1, gt=0, lt=0.5)
    """With too few days for that, each of the two parts takes this share of the requests."""


class Limits(Section):
    """Bounds on input. A row past one is set aside by name; a source past one is refused."""

    list_length: PositiveInt = 10_000
    """Entries in one list of a row, and rows made from one row by `explode`."""
    text_length: PositiveInt = 65_536
    """Bytes in one mapped text value."""
    line_length: int = Field(default=8 * 2**20, gt=0, le=2**30)
    """Bytes in one line of a CSV or JSON Lines file."""
    nesting: int = Field(default=64, gt=1, le=256)
    """Levels of lists and objects in one JSON value."""
    rows_per_user_day: PositiveInt = 1_000_000
    """Rows of one user on one day."""
