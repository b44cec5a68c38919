"""The whole of `pipeline.yaml`."""

from typing import Annotated, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from ctxunits.schemas.config.airflow import Airflow
from ctxunits.schemas.config.base import Section
from ctxunits.schemas.config.features import Declared, Features
from ctxunits.schemas.config.lake import Upkeep
from ctxunits.schemas.config.quality import Quality
from ctxunits.schemas.config.rules import (
    Action,
    History,
    Limits,
    Matching,
    Splits,
    Targets,
    Units,
)
from ctxunits.schemas.config.serving import Serving
from ctxunits.schemas.config.sources import ROLE_COLUMNS, ROLE_SCOPES, Name, Role, Source, Text
from ctxunits.schemas.training import Training

MAX_ACTIONS = 15
"""Shards keep an item's feedback as the bits of an int16."""


class Config(Section):
    """How logs become examples, and how models train on them."""

    output: Name = "lake"
    """The lake's folder or URL. Like every path, it is relative to the config file."""
    timezone: str = "UTC"
    """Where a day starts, and the zone of times that name none."""
    null_ids: tuple[Text, ...] = ()
    """Values that stand for a missing id, besides a blank."""
    sources: Annotated[dict[Name, Source], Field(min_length=1)]
    """The logs and tables, by name."""
    actions: Annotated[dict[Name, Action], Field(min_length=1)] = Field({"click": Action()})
    """The actions that become labels. The first is the main one."""
    features: Features = Features()
    units: Units = Units()
    matching: Matching = Matching()
    history: History = History()
    targets: Targets = Targets()
    splits: Splits = Splits()
    limits: Limits = Limits()
    lake: Upkeep = Upkeep()
    quality: Quality = Quality()
    training: Training = Field(default_factory=Training)
    airflow: Airflow = Airflow()
    serving: Serving = Field(default=Serving(), exclude=True)
    file: SkipJsonSchema[str] = Field(default="pipeline.yaml", exclude=True)
    """Where the config was loaded from, for messages."""

    def sources_of(self, *roles: Role) -> dict[str, Source]:
        return {name: source for name, source in self.sources.items() if source.role in roles}

    @property
    def has_links(self) -> bool:
        """Whether some source maps `anonymous_id`."""
        return any("anonymous_id" in source.columns for source in self.sources.values())

    @property
    def action_names(self) -> tuple[str, ...]:
        """The actions that become labels, then those that only a source of events names."""
        of_events = {source.action for source in self.sources_of("events").values()}
        return (*self.actions, *sorted(a for a in of_events if a and a not in self.actions))

    @property
    def followed_actions(self) -> tuple[str, ...]:
        """The actions from which the window of another runs."""
        followed = {action.after for action in self.actions.values()}
        return tuple(name for name in self.actions if name in followed)

    def features_of(self, role: Role) -> dict[str, Declared]:
        """Returns the declared features that a source of this role may carry."""
        return {
            name: feature
            for scope in ROLE_SCOPES[role]
            for name, feature in self.features.of(scope).items()
            if not feature.outcome or role in ("exposures", "events")
        }

    @model_validator(mode="after")
    def _columns_are_known(self) -> Self:
        for name, source in self.sources.items():
            features = self.features_of(source.role)
            weights = [feature.weights for feature in features.values() if feature.weights]
            known = (*ROLE_COLUMNS[source.role], *features, *weights)
            for key in source.columns:
                if key not in known:
                    raise ValueError(
                        f"sources.{name}.columns.{key}: unknown key; a source of {source.role} "
                        f"maps {', '.join(known)}"
                    )
            for key in source.static or ():
                if key not in features:
                    raise ValueError(
                        f"sources.{name}.static: {key} is no feature that a source of "
                        f"{source.role} may carry; those are {', '.join(features) or 'none'}"
                    )
        return self

    @model_validator(mode="after")
    def _zones_exist(self) -> Self:
        zones = {f"sources.{name}.timezone": s.timezone for name, s in self.sources.items()}
        for key, zone in {"timezone": self.timezone, **zones}.items():
            try:
                ZoneInfo("UTC" if zone is None else zone)
            except (ZoneInfoNotFoundError, ValueError, OSError):
                raise ValueError(f"{key}: {zone!r} is no time zone, such as Asia/Tokyo") from None
        return self

    @model_validator(mode="after")
    def _actions_are_declared(self) -> Self:
        if len(self.action_names) > MAX_ACTIONS:
            raise ValueError(f"actions: at most {MAX_ACTIONS} are allowed, with those of events")
        for index, (name, action) in enumerate(self.actions.items()):
            if action.after is not None and action.after not in list(self.actions)[:index]:
                raise ValueError(f"actions.{name}.after: {action.after} is not declared above it")
        for name, source in self.sources_of("exposures", "actions").items():
            used = {f"labels.{label}": label for label in source.labels}
            for key, label in {**used, "action": source.action}.items():
                if label is not None and label not in self.actions:
                    raise ValueError(f"sources.{name}.{key}: declare {label} under actions")
        return self

    @model_validator(mode="after")
    def _names_differ_in_more_than_case(self) -> Self:
        """Each group's names stand side by side in the units table."""
        of = self.features.of
        groups = (
            {name: f"features.{scope}" for scope in ("context", "user") for name in of(scope)},
            dict.fromkeys(of("item"), "features.item"),
            dict.fromkeys(self.action_names, "actions"),
        )
        for group in groups:
            spellings: dict[str, str] = {}
            for name, section in group.items():
                if (first := spellings.setdefault(name.lower(), name)) != name:
                    raise ValueError(
                        f"{section}.{name}: it differs from {first} only in case, which a Delta "
                        "table's columns ignore; rename one, and map it under its source"
                    )
        return self

    @model_validator(mode="after")
    def _rows_have_times(self) -> Self:
        if not self.sources_of("exposures"):
            raise ValueError("sources: at least one needs the role exposures")
        if not any("time" in source.columns for source in self.sources_of("requests").values()):
            for name, source in self.sources_of("exposures", "candidates").items():
                if "time" not in source.columns:
                    raise ValueError(
                        f"sources.{name}.columns.time: map it here or in a source of requests"
                    )
        return self
