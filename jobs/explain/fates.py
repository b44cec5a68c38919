"""Runs the stages on the rows around a request, and says what became of each row, and why."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from ctxunits.pipelines.stages.adoption import loans_in, returned
from ctxunits.pipelines.stages.context_units import assemble_units
from ctxunits.pipelines.stages.coverage import Coverage
from ctxunits.pipelines.stages.days import NEAR_MISS, longest_window
from ctxunits.pipelines.stages.ledger import Origins
from ctxunits.pipelines.stages.matching import VIA
from ctxunits.pipelines.stages.nesting import nest
from ctxunits.pipelines.stages.rows import OF_USERS, PARTS, Rows, stack
from ctxunits.pipelines.stages.screening import (
    drop_forgotten,
    drop_strays,
    drop_timeless,
    limit_users,
)
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import HOUR, MINUTE, SECOND, format_duration
from ctxunits.schemas.config.sources import DEFAULT_DOMAIN
from ctxunits.schemas.tables import AGAIN, MADE, Reason

Record = dict[str, Any]

MATCHED, ELSEWHERE, EVENT = "matched", "matched elsewhere", "kept as an event"

_CAUSES = {
    Reason.PAST_SPAN: "it comes more than units.max_span after the start of its unit",
    Reason.NOTHING_SHOWN: "no item of its request was shown",
    Reason.AMBIGUOUS: "it fits the requests of several users",
    Reason.HEAVY_USER: "its user is past limits.rows_per_user_day",
    Reason.FORGOTTEN: "its user was forgotten",
    Reason.DUPLICATE: "another row says the same, and counts instead",
    Reason.OUTSIDE_WINDOW: "it is stamped after the rows of its request",
}


@dataclass(frozen=True)
class Fate:
    """What became of one row."""

    source: str
    file: str
    time: int | None
    request_id: str | None
    user_id: str | None
    item_id: str | None
    action: str | None
    outcome: str
    """`MATCHED`, `ELSEWHERE`, `EVENT`, or the reason for which it was set aside."""
    why: str


class Traced:
    """The units that some rows make, with each row followed through the stages by a number.

    The number stands in the row's `file`, which every stage hands on.
    """

    def __init__(
        self,
        request: str,
        rows: Rows,
        origins: Origins,
        coverage: Coverage,
        forgotten: Collection[int],
    ) -> None:
        self._request, self._origins, config = request, origins, origins.config
        lent = (loans_in(rows.parts[p]) for p in OF_USERS if "device" in rows.parts[p].columns)
        self._loans = {loan["device"]: loan for loans in lent for loan in loans.to_dicts()}
        rows = drop_strays(_each_once(rows), origins.strays, config.timezone)
        numbered, self._rows = {}, list[Record]()
        for part in PARTS:
            frame, first = rows.parts[part], len(self._rows)
            self._rows += frame.select(pl.exclude("^(feature|weights)_.*$")).to_dicts()
            numbered[part] = frame.with_columns(file=np.arange(first, len(self._rows), dtype="i4"))
        rows = limit_users(drop_timeless(drop_forgotten(Rows(**numbered), forgotten)), config)
        made = assemble_units(rows, config, coverage)

        units = made.units.units.with_columns(pl.col("domain").fill_null(DEFAULT_DOMAIN))
        table = nest(replace(made.units, units=units), config)
        self._units, self._unit_of = table.to_pylist(), made.units.unit_of("items")
        self._items = [item for unit in self._units for item in unit["items"]]
        self._matches = {match["file"]: match for match in made.actions.to_dicts()}
        self._rejected = {r["file"]: r for r in stack([rows.rejected, *made.rejected]).to_dicts()}
        self.units = [unit for unit in self._units if unit["request_id"] == request]
        self.units.sort(key=lambda unit: (unit["time"], unit["domain"], unit["user_id"] or ""))

    def set_aside(self) -> list[Fate]:
        """Returns the request's rows, other than actions, that count in no unit."""
        return _in_order(
            self._fate(row, aside["reason"], aside["detail"] or _CAUSES.get(aside["reason"], ""))
            for number, aside in self._rejected.items()
            if (row := self._rows[number])["request_id"] == self._request
            and not self._is_action(row)
        )

    def actions(self) -> list[Fate]:
        """Returns the actions that name the request, and its users' on its items around then."""
        return _in_order(
            self._fate(row, *self._judge(number, row))
            for number, row in enumerate(self._rows)
            if self._is_action(row)
            and (
                row["request_id"] == self._request
                or any(self._is_near(row, unit) for unit in self.units)
            )
        )

    def _is_action(self, row: Record) -> bool:
        return list(self._origins.config.sources.values())[row["source"]].role == "actions"

    def _is_near(self, row: Record, unit: Record) -> bool:
        config, heir = self._origins.config, self._loans.get(unit["user_hash"], {}).get("heir")
        users = {unit["user_id"], heir} - {None}
        reach = config.units.max_span + longest_window(config) + NEAR_MISS
        return (
            (row["user_hash"] == unit["user_hash"] or row["user_id"] in users)
            and any(item["item_id"] == row["item_id"] for item in unit["items"])
            and -NEAR_MISS <= (row["time"] or 0) - unit["time"] <= reach
        )

    def _fate(self, row: Record, outcome: str, why: str) -> Fate:
        source = list(self._origins.config.sources)[row["source"]]
        ids = (row.get(key) for key in ("time", "request_id", "user_id", "item_id", "action"))
        time, request, user, item, action = ids
        file = self._origins.paths[row["file"]]
        return Fate(source, file, time, request, user, item, action, outcome, why)

    def _judge(self, number: int, action: Record) -> tuple[str, str]:
        config = self._origins.config
        if match := self._matches.get(number):
            unit, item = self._units[self._unit_of[match["row"]]], self._items[match["row"]]
            how = _how_matched(action, unit, item, config)
            if unit["request_id"] == self._request:
                return MATCHED, how
            where = f"request {unit['request_id']}" if unit["request_id"] else "a list with no id"
            return ELSEWHERE, f"it went to {where}: {how}"
        aside = self._rejected.get(number, {"reason": EVENT, "detail": None})
        if aside["reason"] == Reason.DUPLICATE:
            return aside["reason"], f"an earlier {action['action']} on this item counts instead"
        if aside["reason"] not in (EVENT, Reason.ORPHAN, Reason.OUTSIDE_WINDOW):
            return aside["reason"], aside["detail"] or _CAUSES.get(aside["reason"], "")
        # Of several units under one id, the one that comes closest to a match says the most.
        misses = (self._why_not(action, unit) for unit in self.units)
        return aside["reason"], max(misses, default=(0, "the request made no unit"))[1]

    def _why_not(self, action: Record, unit: Record) -> tuple[int, str]:
        """Returns how many of the conditions for a match an action meets, and the one it fails."""
        config, name = self._origins.config, action["action"]
        item = next((i for i in unit["items"] if i["item_id"] == action["item_id"]), None)
        if item is None:
            is_candidate = any(c["item_id"] == action["item_id"] for c in unit["candidates"])
            return 0, "its item was " + ("only a candidate" if is_candidate else "not in the list")
        loan = self._loans.get(unit["user_hash"])
        is_heir = loan is not None and loan["heir"] == action["user_id"]
        for key in ("request_id", "domain", "user_id")[: 2 if is_heir else 3]:
            if None not in (action[key], unit[key]) and action[key] != unit[key]:
                return 1, f"its {key} is {action[key]}, and the list's is {unit[key]}"
        if loan and is_heir and action["time"] < loan["login"]:
            return 2, f"it comes {_span(loan['login'] - action['time'])} before the device's login"
        after, window = config.actions[name].after, config.actions[name].window
        starts = _starts(item, after)
        if not starts:
            return 3, f"it counts only after a {after}, and the item has none"
        start, since = _nearest(starts, action["time"]), _since(after)
        if start <= action["time"]:
            late = f"it comes {_span(action['time'] - start)} after {since}"
            return 4, f"{late}, past its window of {format_duration(window)}"
        early = format_duration(config.matching.early_action)
        allowed = f"only {early} is allowed" if action["request_id"] else "it has no request id"
        return 4, f"it comes {_span(start - action['time'])} before {since}, and {allowed}"


def _how_matched(action: Record, unit: Record, item: Record, config: Config) -> str:
    declared = config.actions[action["action"]]
    waited = action["time"] - _nearest(_starts(item, declared.after), action["time"])
    key = "request id" if action["request_id"] and unit["request_id"] else "user"
    if action["other_user"]:
        key = f"request id, though the list is of {unit['user_id']}"
    if action.get(VIA):
        key = f"user, who logged in on {action[VIA]}"
    if waited < 0:
        when = f"{_span(-waited)} before {_since(declared.after)}, as clocks may differ"
    else:
        window = format_duration(declared.window)
        when = f"{_span(waited)} after {_since(declared.after)}, within its window of {window}"
    return f"by {key}, {when}"


def _starts(item: Record, after: str | None) -> list[int]:
    """Returns the times from which an action's window runs."""
    return list(item[MADE + after] or ()) if after else [item["time"], *(item[AGAIN] or ())]


def _nearest(starts: list[int], time: int) -> int:
    return max((start for start in starts if start <= time), default=min(starts))


def _since(after: str | None) -> str:
    return f"the item's {after}" if after else "the item was shown"


def _span(length: int) -> str:
    hours, minutes, seconds = length // HOUR, length % HOUR // MINUTE, length % MINUTE / SECOND
    parts = (f"{n:g}{unit}" for n, unit in zip((hours, minutes, seconds), "hms", strict=True) if n)
    return "".join(parts) or "0s"


def _in_order(fates: Iterator[Fate]) -> list[Fate]:
    return sorted(
        fates, key=lambda f: (f.time or 0, f.source, f.item_id or "", f.outcome != MATCHED)
    )


def _each_once(rows: Rows) -> Rows:
    """Returns the rows with the lent ones back under their devices, unless those are there too."""
    parts = {part: rows.parts[part] for part in PARTS}
    for part, frame in ((p, f) for p, f in parts.items() if "device" in f.columns):
        own = frame.filter(pl.col("device").is_null())["user_hash"].implode()
        parts[part] = returned(frame.filter(~pl.col("device").is_in(own).fill_null(False)))
    return Rows(**parts)
