"""Spells out streams and their roles as the sources, actions and features of a config."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ctxunits.jobs.init import hints
from ctxunits.jobs.init.features import (
    DraftFeature,
    features_in,
    withhold_outcomes,
    withhold_tallies,
)
from ctxunits.jobs.init.keys import NAMED, Keys
from ctxunits.jobs.init.links import WINDOWS
from ctxunits.jobs.init.outcomes import Label, actions_told_by, find_labels, label_told_by
from ctxunits.jobs.init.roles import Part, rows_of
from ctxunits.jobs.init.sampling import Log
from ctxunits.jobs.init.views import Column, Mask
from ctxunits.pipelines.sources.files import partitions_of
from ctxunits.schemas.config.base import DAY, format_duration
from ctxunits.schemas.config.root import MAX_ACTIONS
from ctxunits.schemas.config.sources import ROLE_COLUMNS, ROLE_SCOPES, Role

UNKNOWN = "FILL_IN"
_USUAL_WINDOWS = {"cart": WINDOWS[1], "order": WINDOWS[2]}
_SCOPES = {"items": "item", "users": "user", "requests": "context"}


class Choice(NamedTuple):
    value: Any
    evidence: str = ""


@dataclass
class DraftSource:
    name: str
    role: Role
    part: Part
    keys: dict[str, Choice] = field(default_factory=dict)
    columns: dict[str, Choice] = field(default_factory=dict)
    labels: dict[str, Choice] = field(default_factory=dict)
    features: list[DraftFeature] = field(default_factory=list)
    open_keys: dict[str, Choice] = field(default_factory=dict)
    """Keys that the user must fill in, though a config loads without them."""
    told_label: str | None = None
    """For a table, the label that goes with which ids it has."""

    @property
    def log(self) -> Log:
        return self.part.stream.log


class Draft:
    """A whole config as it was inferred, with the evidence for each choice."""

    def __init__(self, parts: list[Part], logs: list[Log]) -> None:
        self.sources: list[DraftSource] = []
        self.windows: dict[str, Choice] = {}
        self.main = "click"
        """The action that comes first, if there is one of this name."""
        self.missing: list[str] = []
        """What the user must supply before the config is sound."""
        self.remarks: list[str] = []
        """What its trial showed."""
        self.left_out = [(log, "", log.error or "it has no rows") for log in logs if not log.fields]
        order = [*ROLE_COLUMNS, None]
        for part in sorted(parts, key=lambda part: (order.index(part.role), -part.stream.size)):
            self._add(part)
        labelled = [
            (source.part.keys, self._add_labels(source))
            for source in self.sources
            if source.role == "exposures"
        ]
        for source in self.sources:
            if source.role in (*_SCOPES, "candidates"):
                self._add_features(source, [], {})
            if source.role == "requests":
                withhold_outcomes(source.features, source.part.keys, *labelled[0])
            if source.role in ("items", "users"):
                told = (label_told_by(source.part.keys, *one) for one in labelled)
                source.told_label = next(filter(None, told), None)
                for shown, labels in labelled:
                    results = labels | self._outcomes_in(shown)
                    withhold_tallies(source.features, source.part.keys, shown, results)
        self._require_a_label()
        self._suggest_after(*labelled[0])

    @property
    def actions(self) -> dict[str, Choice]:
        """The window of each action, the main one first."""
        return dict(sorted(self.windows.items(), key=lambda one: one[0] != self.main))

    @property
    def zoneless(self) -> list[str]:
        """The logs whose times name no zone."""
        logs = (one for one in self.sources if one.role not in ("items", "users"))
        timed = ((one.name, one.part.keys.time) for one in logs if "time" in one.columns)
        return [name for name, time in timed if time and time.names_no_zone]

    @property
    def features(self) -> dict[str, DraftFeature]:
        """Each feature once. A doubt in one source counts for all, and a table knows its scope."""
        declared: dict[str, DraftFeature] = {}
        for feature in (feature for source in self.sources for feature in source.features):
            known = declared.get(feature.name)
            if known is None or not (known.is_outcome or known.is_left_out):
                declared[feature.name] = feature
        return declared

    def inputs_of(self, source: DraftSource) -> list[DraftFeature]:
        """Returns those of the source's features that are declared as it has them."""
        declared = self.features
        return [
            own
            for own in source.features
            if not (one := declared[own.name]).is_left_out and one.scope in ROLE_SCOPES[source.role]
            if not one.is_outcome or source.role == "exposures"
        ]

    def static_in(self, source: DraftSource) -> Choice:
        if source.told_label:
            return Choice([], f"add none: which ids it has gives away {source.told_label}")
        names = [one.name for one in self.inputs_of(source) if hints.is_static(one.name)]
        return Choice(names, "by their names; add the others that qualify")

    def _outcomes_in(self, shown: Keys) -> dict[str, Mask]:
        """Returns the rows in which each outcome of these exposures is set."""
        features = next(one.features for one in self.sources if one.part.keys is shown)
        return {one.name: one.column.is_set for one in features if one.is_outcome}

    def _add(self, part: Part) -> None:
        stream, keys = part.stream, part.keys
        where = " AND ".join(stream.where)
        action = hints.action_named(stream.name) or stream.name
        is_full = action not in self.windows and len(self.windows) >= MAX_ACTIONS - 3
        if part.role is None or (part.role == "actions" and is_full):
            self.left_out.append(
                (stream.log, where, "too many actions" if part.role else part.evidence)
            )
            return
        name = stream.name
        while any(name == source.name for source in self.sources):
            name += "_"
        self.sources.append(source := DraftSource(name, part.role, part))
        source.keys |= {key: Choice(value) for key, value in stream.log.reading.items()}
        source.keys |= {"where": Choice(where, "one kind of event in these files")} if where else {}
        source.keys |= {"explode": Choice(keys.view.explode)} if keys.view.explode else {}
        for key in ROLE_COLUMNS[part.role]:
            if (column := keys.columns.get(key)) and not column.is_borrowed:
                self._map(source, key, column, keys.evidence[key])
            elif key == "time":
                self._add_time(source)
        if position := keys.columns.get("position") if part.role == "exposures" else None:
            first = int(position.numbers is None or not (position.numbers == 0).any())
            source.keys["first_position"] = Choice(first)
        if part.role == "exposures" and "item_id" not in keys.columns:
            self._leave_open(source, "item_id", "no column stands out as the item that was shown")
        if part.role == "actions":
            self._add_action(source, action)

    def _map(self, source: DraftSource, key: str, column: Column, evidence: str) -> None:
        source.columns[key] = Choice(column.field.spelt, evidence)
        self._reach(source, column)

    def _reach(self, source: DraftSource, column: Column) -> None:
        """Adds the keys by which the source gets at this column."""
        one, keys = column.field, source.keys
        if one.json_text and one.json_text not in (
            known := keys.get("json_text", Choice([])).value
        ):
            keys["json_text"] = Choice([*known, one.json_text])
        for key, entry in (
            ("pairs", one.pairs and {one.pairs: {"name": one.named_by, "value": "value"}}),
            ("split", one.delimiter and {one.name: one.delimiter}),
        ):
            if entry:
                keys[key] = Choice(keys.get(key, Choice({})).value | entry)

    def _leave_open(self, source: DraftSource, key: str, cause: str) -> None:
        source.columns[key] = Choice(UNKNOWN, cause)
        self.missing.append(f"sources.{source.name}.columns.{key}: {cause}")

    def _add_time(self, source: DraftSource) -> None:
        time = source.part.keys.time
        if time is None:
            if source.role == "exposures":
                self._leave_open(source, "time", "no column parses as a time")
            return
        if time.columns[0].is_borrowed:
            return
        evidence = "the finest column that parses as a time"
        self._map(source, "time", time.columns[0], evidence)
        if time.columns[1:]:
            joined = ", ' ', ".join(column.field.sql for column in time.columns)
            source.columns["time"] = Choice(f"CONCAT({joined})", "a date and a time of day")
        if len(time.forms) == 1:
            source.keys["time_format"] = Choice(time.forms[0], "the one form that fits every row")
        elif time.forms:
            example = time.columns[0].values.drop_nulls()[0]
            cause = f"a time such as {example} may be {' or '.join(time.forms)}"
            source.open_keys["time_format"] = Choice(UNKNOWN, cause)
            self.missing.append(f"sources.{source.name}.time_format: {cause}")

    def _add_action(self, source: DraftSource, action: str) -> None:
        link, window = source.part.link, self._window_of(source, action)
        source.keys["action"] = Choice(action)
        is_loose = action == "order" or bool(self.windows and link and link.share < 0.5)
        if is_loose and source.columns.keys() & {"user_id", "anonymous_id"}:
            source.keys["unmatched_domain"] = Choice(source.name, "those that follow no exposure")
        if action not in self.windows or self.windows[action].value < window.value:
            self.windows[action] = window

    def _window_of(self, source: DraftSource, action: str) -> Choice:
        """Returns a window that fits the delays. The name counts only if they show too little."""
        link, usual = source.part.link, _USUAL_WINDOWS.get(action, WINDOWS[0])
        if link is None:
            return Choice(usual, "a usual one")
        late = max(float(np.quantile(link.delays.to_numpy(), 0.9)), 0)
        fitting = next((one for one in WINDOWS if one >= 2 * late), WINDOWS[-1])
        is_partial = source.log.cut_short or self.sources[0].log.cut_short
        if usual > fitting and (is_partial or len(link.delays) < hints.FEW):
            return Choice(usual, "a usual one, since the sample is too small to show late ones")
        return Choice(fitting, f"nine in ten come within {late / 1000:,.0f} s")

    def _suggest_after(self, shown: Keys, labels: dict[str, Mask]) -> None:
        """Notes beside each logged action whether it nearly always follows the main one's log."""
        logs = {one.keys["action"].value: one for one in self.sources if one.role == "actions"}
        main, lists = next(iter(self.actions)), self._with_logins(shown.rows)
        for action, source in logs.items() if main in logs.keys() & labels.keys() else ():
            window, link = self.windows[action], source.part.link
            if action == main or link is None:
                continue
            joined, following = (
                len(link.answered(rows, window.value))
                for rows in (lists, lists.filter(labels[main]))
            )
            if following >= max(0.95 * joined, 10):
                advice = f"nearly all follow a {main}, so consider `after: {main}`"
                self.windows[action] = Choice(window.value, f"{window.evidence}; {advice}")

    def _with_logins(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Gives each row that has no user the first one that any log names with its device."""
        named = rows_of([source.part for source in self.sources]).sort("time")
        links = named.drop_nulls(["user_id", "anonymous_id"]).unique("anonymous_id", keep="first")
        owners = rows.join(links, on="anonymous_id", how="left", maintain_order="left")
        return rows.with_columns(owners["user_id"].fill_null(owners["user_id_right"]))

    def _add_labels(self, source: DraftSource) -> dict[str, Mask]:
        """Adds the exposures' labels and features, and returns the rows that got each action."""
        keys = source.part.keys
        logged: dict[str, Mask] = {}
        if "item_id" not in keys.columns:
            return logged
        for other in (other for other in self.sources if other.role == "actions"):
            action = other.keys["action"].value
            rows = logged.setdefault(action, np.zeros(len(keys.view), bool))
            if other.part.link:
                rows[other.part.link.answered(keys.rows, self.windows[action].value)] = True
        has_clicks = any(one.part.link and one.part.link.is_prompt for one in self.sources)
        labels, undecided = find_labels(keys, logged, has_clicks)
        for label in labels:
            self._add_label(source, label)
        if undecided:
            names = " or ".join(label.expression for label in undecided[:5])
            source.open_keys["labels"] = Choice({"click": UNKNOWN}, f"it may be {names}")
        # The user may choose any undecided label, so no input may give one away.
        known = logged | {label.action: label.rows for label in (*labels, *undecided)}
        self._add_features(source, [label.column for label in (*labels, *undecided)], known)
        self._delay_outcomes(source, known)
        surfaces = (one for one in source.features if one.column.suggests("domain"))
        if surface := next((one for one in surfaces if one.column.distinct <= 30), None):
            source.features.remove(surface)
            self._map(source, "domain", surface.column, NAMED)
        elif not hints.names_showing(source.name) or source.name != self.sources[0].name:
            source.keys["domain"] = Choice(source.name)
        return known

    def _delay_outcomes(self, source: DraftSource, acted: dict[str, Mask]) -> None:
        """Keeps an outcome of a late action, such as the sum paid, from being known before it."""
        told = actions_told_by(self._outcomes_in(source.part.keys), acted)
        windows = {action: window.value for action, window in self.actions.items()}
        latest = max((one for one in told if one in windows), key=windows.__getitem__, default=None)
        # With no `label_delay`, an outcome is known once the main action's window has closed.
        if latest and windows[latest] > next(iter(windows.values())):
            delay = format_duration(max(windows[action] for action in (latest, *source.labels)))
            evidence = f"{told[latest]} tells of {latest}, which may come this late"
            source.keys["label_delay"] = Choice(delay, evidence)

    def _add_label(self, source: DraftSource, label: Label) -> None:
        action = label.column.field.plain_name if label.action in source.labels else label.action
        if action in source.labels or len({*self.windows, action}) > MAX_ACTIONS:
            return
        source.labels[action] = Choice(label.expression, label.evidence)
        if label.leads and self.main not in self.windows:
            self.main = action
        self._reach(source, label.column)
        window = Choice(_USUAL_WINDOWS.get(action, WINDOWS[0]), "taken as when the label is known")
        if label.delay > self.windows.setdefault(action, window).value:
            # History shows a label once its window has closed, so none may come later than that.
            longest = next(
                one for one in (*WINDOWS, label.delay // DAY * DAY + DAY) if one >= label.delay
            )
            self.windows[action] = Choice(
                longest, f"the latest came after {label.delay / 1000:,.0f} s"
            )

    def _add_features(
        self, source: DraftSource, taken: list[Column], labels: dict[str, Mask]
    ) -> None:
        keys, folders = source.part.keys, partitions_of(source.log.files[0].path)
        # A folder such as hr=07 only repeats the time.
        taken += [one for one in keys.view.columns if one.name in folders and one.is_whole]
        lender = next((s for s in self.sources if s.role == "requests"), source)
        for feature in features_in(keys, taken, labels, _SCOPES.get(source.role)):
            owner = lender if feature.column.is_borrowed else source
            if all(feature.name != other.name for other in owner.features):
                owner.features.append(feature)
                if not feature.is_left_out:
                    self._reach(owner, feature.column)

    def _require_a_label(self) -> None:
        if self.windows:
            return
        self.windows["click"] = Choice(WINDOWS[0], "a usual one")
        first = self.sources[0]
        cause = "no column is a label, and no other log follows these rows"
        choice = first.open_keys.setdefault("labels", Choice({"click": UNKNOWN}, cause))
        self.missing.append(f"sources.{first.name}.labels: {choice.evidence}")
