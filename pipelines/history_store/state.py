"""How far a store is loaded, and what the next load must therefore read."""

from datetime import date
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from ctxunits.pipelines.history_store.entries import Entry
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.planning.fingerprints import fingerprint
from ctxunits.pipelines.stages.days import day_start, label_reach, timeline_reach
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import DAY
from ctxunits.schemas.config.features import Activity
from ctxunits.schemas.errors import ConfigError

_LATE = 2 * DAY
"""A day whose labels closed up to this long ago may still change without a whole new load."""


class Reach(NamedTuple):
    """How much of each user's past a store keeps. It only grows, so that older models go on."""

    max_units: int = 0
    lookback: int = 0
    has_caps: bool = False
    window: int = 1
    """The longest over which activity is counted."""

    def covering(self, config: Config) -> "Reach":
        history, activity = config.history, config.features.derived.activity
        return Reach(
            max(self.max_units, history.max_units),
            max(self.lookback, history.lookback),
            self.has_caps or bool(history.domain_caps),
            max((self.window, *(activity.windows if activity else ()))),
        )

    def applied(self, config: Config) -> Config:
        """Returns the config with histories that need just this much."""
        caps = {"any": 1} if self.has_caps else {}
        sizes = {"max_units": self.max_units, "lookback": self.lookback, "domain_caps": caps}
        history = config.history.model_copy(update=sizes)
        activity = Activity().model_copy(update={"windows": (self.window,)})
        derived = config.features.derived.model_copy(update={"activity": activity})
        features = config.features.model_copy(update={"derived": derived})
        return config.model_copy(update={"history": history, "features": features})


class State(BaseModel):
    model_config = ConfigDict(frozen=True)

    lake: str = ""
    """A fingerprint of the lake's address."""
    version: str = ""
    """The lake's, once a load has finished."""
    days: dict[date, str] = {}
    """The version of each day that is loaded. It is empty while the day is being loaded."""
    since: int = 0
    """The entries hold all that a request from this time on needs."""
    reach: Reach = Reach()
    forgotten: str = ""
    """A fingerprint of the users who have been erased."""
    tables_until: dict[str, int] = {}
    """For each table, the time before which the lake has all its rows."""
    is_usable: bool = False
    """Whether some load has finished."""

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls.model_validate(entry.notes)


class Plan(NamedTuple):
    first: date | None
    """The units from this day on are replaced. If it is `date.min`, all are."""
    during: State
    after: State


def plan_load(
    state: State, lake: LakeView, forgotten: frozenset[int], config: Config, store: str
) -> Plan | None:
    """Returns what a load must do, or None if the store has all that this lake does."""
    address, last = lake.files.store.lake, max(lake.records)
    days = {day: _version(lake, day) for day in lake.records}
    place = place_of(address)
    if state.lake not in ("", place) and any(state.days.values()):
        if not days.items() & state.days.items():
            raise ConfigError(
                f"{store}: it holds another lake than {address}; give each lake a store of its "
                "own, or empty this one"
            )
        if last < max(state.days):  # A copy of the lake that lags.
            return None

    since = day_start(last, config.timezone) - _LATE - -(-label_reach(config) // DAY) * DAY
    after = State(
        lake=place,
        version=lake.version,
        days=days,
        since=since,
        reach=state.reach.covering(config),
        forgotten=fingerprint(sorted(forgotten)),
        tables_until={name: lake.until_of(name) for name in config.sources_of("items", "users")},
        is_usable=True,
    )
    changed = [day for day in {*days, *state.days} if days.get(day) != state.days.get(day)]
    first = min(changed, default=None)
    is_far_back = first is not None and day_start(first, config.timezone) < state.since
    if is_far_back or (after.reach, after.forgotten) != (state.reach, state.forgotten):
        during = {"since": max(since, state.since), "forgotten": "", "version": ""}
        return Plan(date.min, state.model_copy(update=during), after)
    if first is None and after.version == state.version:
        return None
    after = after.model_copy(update={"since": max(since, state.since)})
    unsure = {day: "" for day in {*days, *state.days} if first is not None and day >= first}
    during = {"since": after.since, "days": state.days | unsure, "version": ""}
    return Plan(first, state.model_copy(update=during), after)


def place_of(address: str) -> str:
    """Returns what a store remembers of a lake's address."""
    return fingerprint(address.rstrip("/") if "://" in address else Path(address).resolve())


def oldest_needed(state: State, config: Config) -> int:
    """Returns the time before which no unit can matter to a request."""
    return state.since - timeline_reach(state.reach.applied(config)) - config.units.max_span


def _version(lake: LakeView, day: date) -> str:
    record = lake.records[day]
    return fingerprint(record.version, [file.stamp for file in record.link_files])
