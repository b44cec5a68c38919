"""The state of a day, as plain values. Every command plans from these, and from nothing else.

A reason is a few words for the user, and is empty where there is none.
"""

from dataclasses import dataclass
from datetime import date


@dataclass(frozen=True)
class DayState:
    day: date

    # What the lake holds of it.
    is_built: bool = False
    """Whether it has been before the gate."""
    is_committed: bool = False
    """Whether its units are in the table."""
    has_units: bool = False
    targets: int = 0
    """The requests among those units that become examples."""
    open_labels: int = 0
    """Their masked labels that later logs can unmask."""
    why_empty: str = ""
    """What the gate says of it, if it has no target."""
    stopped: str = ""
    """Why its latest build was stopped."""
    is_published: bool = False
    published_as_of: int = 0
    published_requests: int = 0
    """Those in its shards, if it has lost its record."""
    sets: tuple[str, ...] = ()
    """The shard sets that its pointer needs, its own first."""

    # How the logs and the config have moved on.
    is_old: bool = False
    """Whether it is more than `lake.freeze_after` older than the logs' newest day."""
    changed: str = ""
    """How what it would be built from differs from what its latest build had."""
    expired: str = ""
    """Which of its own logs are gone."""
    unreadable: str = ""
    """The error of a log file near it."""
    waiting: str = ""
    """Which marker or files must come before its logs count as complete."""
    old_meaning: tuple[str, ...] = ()
    """The config keys that had another value when its units were built."""
    was_tried_as_configured: bool = False
    """Whether its latest build had the config's present meaning."""
    has_new_baseline: bool = False
    """Whether the days that the gate compares it with have changed."""
    outdated: str = ""
    """Why its examples no longer follow from the units in the table."""
    awaits_erasure: bool = False
    """Whether its units may still hold users who have been forgotten."""
    has_new_features: bool = False
    """Whether the config's features have changed since it was packed."""

    # What is lost or damaged, each as a line that names the file.
    damaged_units: str = ""
    damaged_record: str = ""
    """Its record or its item counts, which can be made again from its units."""
    damaged_extras: str = ""
    """Its rejected rows, links or copies of tables, which only the logs can give again."""
    damaged_links: str = ""
    """Its links, without which no later day can be built."""
    lost_copy: str = ""
    """A copy of a table that nothing can give again. Its units have the only values left."""

    @property
    def is_frozen(self) -> bool:
        """Whether changes to its logs are ignored.

        That is so once it is old and its labels have closed, once its logs have begun to expire,
        and once the config has taken on another meaning.
        """
        has_settled = self.is_old and not self.open_labels
        return self.is_committed and (has_settled or not self.can_be_built_again)

    @property
    def needs_logs(self) -> bool:
        """Whether its logs are worth reading. Those that seem gone may only have been moved."""
        is_damaged = bool(self.damaged_units or self.damaged_extras)
        return is_damaged or not self.is_frozen or not (self.is_old or self.old_meaning)

    @property
    def is_kept(self) -> bool:
        """Whether it stays as it is published, so that a stopped attempt no longer counts."""
        awaits_new_meaning = bool(self.old_meaning) and self.was_tried_as_configured
        return self.is_published and self.is_frozen and not awaits_new_meaning

    @property
    def can_be_built_again(self) -> bool:
        """Whether its logs are still there, and the config still means what it did."""
        return not (self.expired or self.old_meaning)


States = dict[date, DayState]
"""In order of day."""
