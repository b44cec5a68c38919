"""The `features` section: those read from the logs, and those derived from the units."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ctxunits.schemas.config.base import (
    DAY,
    HOUR,
    SECOND,
    Duration,
    Section,
    blank_is_empty,
    format_duration,
)
from ctxunits.schemas.config.sources import Names
from ctxunits.schemas.derived import (
    ACTIVITY,
    HISTORY_COUNTS_PREFIX,
    HOUR_OF_DAY,
    ITEM_STATISTICS,
    WEEKDAY,
)
from ctxunits.schemas.features import (
    DOMAIN,
    ITEM_ID,
    REQUEST_TOKEN,
    Feature,
    FeatureSchema,
    Kind,
    Scope,
)

_SCOPES: tuple[Scope, ...] = ("item", "context", "user")
_USUAL_COUNTS = (ITEM_ID.name, "category")
_RESERVED = {
    *("request_id", "user_id", "anonymous_id", "time", "position", "action", "label_time"),
    *(ITEM_ID.name, DOMAIN.name, HOUR_OF_DAY.name, WEEKDAY.name, ACTIVITY, ITEM_STATISTICS),
}


class Declared(Section):
    """A feature read from the column of its name, or from its entry under a source's columns."""

    kind: Kind
    """How its values are encoded."""
    token: str | None = None
    """For a context feature: the token that it joins. By default, the one with the domain."""
    width: int | None = Field(default=None, ge=1, le=8192)
    """For a vector: its length."""
    weights: str | None = None
    """For an id list: the column, or entry under a source's columns, with a weight for each id."""
    max_length: int = Field(default=64, ge=1, le=10_000)
    """Of an id list or a text, the first this many ids or tokens are kept."""
    outcome: bool = False
    """For an item feature: whether it results from showing the item, as watch time does. It
    becomes known with the labels in its row."""

    @model_validator(mode="after")
    def _fits_kind(self) -> Self:
        if self.kind == "vector" and self.width is None:
            raise ValueError("width: a vector needs its length, as in {kind: vector, width: 64}")
        if self.kind != "vector" and self.width is not None:
            raise ValueError("width: only a vector has it")
        if self.kind != "ids" and self.weights is not None:
            raise ValueError("weights: only an id list has them")
        return self


def _long_form(written: Any) -> Any:
    return {"kind": written} if isinstance(written, str) else written


_ByName = dict[
    str, Annotated[Declared, BeforeValidator(_long_form, json_schema_input_type=Declared | Kind)]
]
Group = Annotated[_ByName, BeforeValidator(blank_is_empty, json_schema_input_type=_ByName | None)]


class Activity(Section):
    """The dynamic part of the user token: what the user saw and did before each unit."""

    windows: tuple[Duration, ...] = Field(default=(HOUR, DAY, 28 * DAY), min_length=1, max_length=8)
    """Counts and rates are taken over each of these spans."""
    domains: Names = ()
    """Domains counted by name, besides all domains together and the unit's own."""


class ItemStatistics(Section):
    """How often all users saw and acted on a candidate, in the periods before its request."""

    period: Duration = DAY
    """The step in which the statistics advance. Periods start afresh at each midnight."""
    window: Duration = 28 * DAY
    """Periods that started longer than this before the request's period are left out."""

    @model_validator(mode="after")
    def _periods_fit(self) -> Self:
        if not SECOND <= self.period <= DAY:
            raise ValueError("period: it must be from 1s to 1d")
        if self.window < self.period:
            raise ValueError("window: it must hold at least one period")
        return self


def _switch(setting: Any) -> BeforeValidator:
    """Lets `false` stand for null. A plain union would report a mistake once for each member."""
    return BeforeValidator(
        lambda written: None if written is False else written,
        json_schema_input_type=setting | Literal[False] | None,
    )


class Derived(Section):
    """Features computed from the units. `false` turns one off."""

    clock: bool = True
    """The hour and weekday of each unit, in the pipeline's time zone."""
    activity: Annotated[Activity | None, _switch(Activity)] = Activity()
    item_statistics: Annotated[ItemStatistics | None, _switch(ItemStatistics)] = ItemStatistics()
    history_counts: Annotated[tuple[str, ...] | None, _switch(tuple[str, ...])] = _USUAL_COUNTS
    """Item features by which a candidate is counted in the example's own history."""
    delay_horizon: Annotated[Duration | None, _switch(Duration)] = HOUR
    """The delay to the user's next action is a label, if that action comes within this span."""


def _all_off(written: Any) -> Any:
    return dict.fromkeys(Derived.model_fields, False) if written is False else written


class Features(Section):
    """The model's inputs. Each is written as `name: kind`, or as `name: {kind: ..., ...}`."""

    item: Group = Field(default={})
    context: Group = Field(default={})
    user: Group = Field(default={})
    derived: Annotated[
        Derived, BeforeValidator(_all_off, json_schema_input_type=Derived | Literal[False])
    ] = Derived()

    def of(self, scope: Scope) -> dict[str, Declared]:
        return {"item": self.item, "context": self.context, "user": self.user}[scope]

    @property
    def declared(self) -> dict[str, Declared]:
        """The features read from the logs, of every scope."""
        return {**self.item, **self.context, **self.user}

    @property
    def counted(self) -> tuple[str, ...]:
        """The item features by which a candidate is counted in the example's own history."""
        if self.derived.history_counts == _USUAL_COUNTS:  # there may be no category
            return tuple(filter(self._countable, _USUAL_COUNTS))
        return self.derived.history_counts or ()

    def to_schema(self, actions: Iterable[str], domains: Iterable[str] = ()) -> FeatureSchema:
        """Every feature of a batch: the built-in ones, the declared ones, then the derived."""
        actions = tuple(actions)
        declared = (
            Feature(
                name,
                scope,
                feature.kind,
                token=feature.token or REQUEST_TOKEN,
                width=feature.width or 1,
                weighted=feature.weights is not None,
                outcome=feature.outcome,
            )
            for scope in _SCOPES
            for name, feature in self.of(scope).items()
        )
        features = (ITEM_ID, DOMAIN, *declared, *self._derived_features(len(actions)))
        return FeatureSchema(features, actions, tuple(sorted(domains)))

    def column_names(self, actions: Sequence[str]) -> dict[str, list[str]]:
        """For each derived feature of several numbers, what each of them counts."""
        tally = ["shown", *(f"{action}_{kind}" for kind in ("count", "rate") for action in actions)]
        names = {ITEM_STATISTICS: tally} | {HISTORY_COUNTS_PREFIX + n: tally for n in self.counted}
        if activity := self.derived.activity:
            groups = ("all", "own_domain", *(f"in_{domain}" for domain in activity.domains))
            parts = product(groups, map(format_duration, activity.windows), tally)
            names[ACTIVITY] = [*map(".".join, parts), "seconds_since_last"]
        return names

    def _derived_features(self, actions: int) -> Iterable[Feature]:
        tally = 1 + 2 * actions  # the items seen, then each action's count, then each one's rate
        if self.derived.clock:
            yield from (HOUR_OF_DAY, WEEKDAY)
        if activity := self.derived.activity:
            tallies = (2 + len(activity.domains)) * len(activity.windows)
            yield Feature(ACTIVITY, "user", "numeric", width=tallies * tally + 1)
        if self.derived.item_statistics:
            yield Feature(ITEM_STATISTICS, "item", "numeric", width=tally, candidates_only=True)
        for name in self.counted:
            yield Feature(
                HISTORY_COUNTS_PREFIX + name, "item", "numeric", width=tally, candidates_only=True
            )

    def _countable(self, name: str) -> bool:
        feature = self.item.get(name)
        if feature is None:
            return name == ITEM_ID.name
        return feature.kind in ("categorical", "ids", "text") and not feature.outcome

    @model_validator(mode="after")
    def _names_are_free(self) -> Self:
        scopes: dict[str, str] = {}
        for scope in _SCOPES:
            for name in self.of(scope):
                if name in _RESERVED or name.startswith((HISTORY_COUNTS_PREFIX, "_")) or not name:
                    raise ValueError(
                        f"{scope}.{name}: this name is taken; choose another, and map it to the "
                        "column under the source's columns"
                    )
                if scopes.setdefault(name, scope) != scope:
                    raise ValueError(f"{scope}.{name}: it is also a feature of {scopes[name]}")
        return self

    @model_validator(mode="after")
    def _fit_scopes(self) -> Self:
        for scope in _SCOPES:
            for name, feature in self.of(scope).items():
                if feature.token is not None and scope != "context":
                    raise ValueError(f"{scope}.{name}.token: only a context feature has it")
                if feature.outcome and scope != "item":
                    raise ValueError(f"{scope}.{name}.outcome: only an item feature can be one")
        for index, name in enumerate(self.counted):
            if not self._countable(name) or name in self.counted[:index]:
                raise ValueError(
                    f"derived.history_counts: {name} must stand once, and be item_id or an item "
                    "feature of ids, text or categories that is no outcome"
                )
        return self
