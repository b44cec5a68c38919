"""What the gate asks of a day: the limits of the built-in checks, and a user's expectations."""

from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator

from ctxunits.schemas.config.base import Section

Severity = Literal["block", "warn"]


class Floor(Section):
    """A value below `warn` is reported, and one below `block` stops the day. Null is no limit."""

    warn: float | None = None
    block: float | None = None


class Ceiling(Section):
    """A value above `warn` is reported, and one above `block` stops the day. Null is no limit."""

    warn: float | None = None
    block: float | None = None


class Checks(Section):
    """The built-in checks. A limit that is not written keeps its default."""

    year: Floor = Floor(block=1980)
    """The day's year. Epoch times read in too fine a unit land in 1970."""
    requests: Floor = Floor(block=1)
    """Requests in which something was shown."""
    ledger_imbalance: Ceiling = Ceiling(block=0)
    """Rows of a source that were read, yet neither kept nor set aside."""
    volume: Floor = Floor(warn=0.7, block=0.25)
    """Requests, as a share of the usual number."""
    suspect_volume: Floor = Floor(block=0.6)
    """Requests as a share of the usual number, if the hours, rates or orphans are not as usual."""
    volume_surge: Ceiling = Ceiling(warn=2)
    """Requests, as a multiple of the usual number."""
    domain_volume: Floor = Floor(warn=0.5, block=0.2)
    """A domain's requests, as a share of its usual number."""
    list_length: Floor = Floor(warn=0.8, block=0.6)
    """Shown items per request in a domain, as a share of the usual number."""
    actions: Floor = Floor(block=1)
    """Shown items that got the main action."""
    action_rate: Floor = Floor(warn=0.75, block=0.5)
    """The main action's rate in a domain, as a share of its usual rate."""
    action_surge: Ceiling = Ceiling(warn=1.5)
    """The main action's rate in a domain, as a multiple of its usual rate."""
    overall_rate: Floor = Floor(warn=0.75, block=0.5)
    """An action's rate over all labels that are not masked, as a share of its usual rate."""
    overall_surge: Ceiling = Ceiling(warn=1.5)
    """An action's rate over all labels that are not masked, as a multiple of its usual rate."""
    source_volume: Floor = Floor(warn=0.6, block=0.25)
    """A source's rows, as a share of the number that is usual for the day's requests."""
    lost_hours: Ceiling = Ceiling(warn=0, block=1)
    """The hours in which a source has less than a quarter of the rows that it should have."""
    unseen_action: Ceiling = Ceiling(warn=0)
    """The unmasked labels of a further action that no recent day has had."""
    uncovered: Ceiling = Ceiling(warn=0)
    """The hours that an action's logs do not cover, whose labels are masked."""
    silent_hours: Ceiling = Ceiling(warn=0, block=0.25)
    """The share of shown items in busy hours that got no main action at all."""
    quiet_hours: Ceiling = Ceiling(warn=6)
    """Whole hours from the newest request to the end of the day."""
    rejected: Ceiling = Ceiling(warn=0.01, block=0.2)
    """The share of a source's rows that could not be used."""
    duplicates: Ceiling = Ceiling(warn=0.1)
    """The share of a source's rows that repeat another."""
    orphans: Ceiling = Ceiling(warn=0.2, block=0.8)
    """The share of the rows in a log of the main action that found no exposure in time."""
    anonymous: Ceiling = Ceiling(warn=0.1, block=0.5)
    """The rise in the share of requests with no user."""
    heaviest_user: Ceiling = Ceiling(warn=0.05)
    """The share of all units that belong to one user."""
    lowest_position: Floor = Floor(warn=1)
    """The lowest position. Below 1, the source probably needs `first_position: 0`."""
    position_gaps: Ceiling = Ceiling(warn=0.2)
    """The share of a domain's requests whose positions skip or repeat a number."""
    missing: Ceiling = Ceiling(warn=0.99)
    """The share of a feature's values that are missing."""
    missing_rise: Ceiling = Ceiling(warn=0.1, block=0.5)
    """The rise in the share of a feature's values that are missing."""
    drift: Ceiling = Ceiling(warn=0.25)
    """The population stability index of a feature, against the days before."""
    table_delay: Ceiling = Ceiling(warn=2, block=7)
    """The days by which a table is older than it was when it was last renewed."""
    table_age: Ceiling = Ceiling(warn=7)
    """The age in days of a table that has not been seen to be renewed."""

    @field_validator("*")
    @classmethod
    def _keep_unwritten(cls, limits: Floor | Ceiling, field: Any) -> Floor | Ceiling:
        default: Floor | Ceiling = cls.model_fields[field.field_name].default
        return default.model_copy(update=limits.model_dump(exclude_unset=True))


class Expectation(Section):
    """One of Great Expectations' own expectations."""

    type: str
    """Its name, such as expect_column_values_to_be_between."""
    kwargs: dict[str, Any] = Field(default={})
    """Its arguments."""
    table: Literal["units", "items", "metrics"] = "items"
    """What it reads: a row per unit, a row per item of a unit, or the day's metrics."""
    severity: Severity = "block"


class Quality(Section):
    """What the gate asks of a day before it is published."""

    min_requests: PositiveInt = 1000
    """Rates and drift are judged only from this many requests on."""
    baseline_days: int = Field(default=7, ge=0, le=56)
    """What is usual is taken from this many accepted days before the day."""
    checks: Checks = Checks()
    expectations: tuple[Expectation, ...] = ()
    """Further expectations, which are validated with the built-in ones."""
    max_units: PositiveInt = 200_000
    """Expectations on units and items read at most this many units of a day, chosen by hash."""
