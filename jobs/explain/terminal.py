"""An explanation, as text for a terminal."""

import json
from collections.abc import Iterator
from datetime import datetime
from itertools import groupby
from zoneinfo import ZoneInfo

from ctxunits.jobs.explain.explanation import Explanation
from ctxunits.jobs.explain.fates import Fate, Record
from ctxunits.pipelines.stages.links import FORGOTTEN_USER
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ACTION, AGAIN, MASKED, Reason


def describe(found: Explanation) -> str:
    config = found.config
    lines = [f"Request {found.request_id}, with times in {config.timezone}", *_raw_rows(found)]
    now, stored = ([*_units(units, config)] for units in (found.units, found.stored))
    if found.rows:
        lines += ["", "They make", *(now or ["", "  No unit."])]
        lines += _fates("Rows set aside", found.set_aside, config)
        lines += _fates("Nearby actions", found.actions, config) or ["", _why_no_actions(found)]
    if not stored:
        lines += ["", "The lake has no unit of it."]
    elif stored == now:
        lines += ["", "The lake has the same."]
    else:
        title = "The lake was built from other rows or rules, and has" if now else "The lake has"
        lines += ["", title, *stored]
    # A log's text must not reach the terminal as control codes.
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def _why_no_actions(found: Explanation) -> str:
    # A forgotten user's actions lose their ids as soon as it is settled whose they are.
    is_acted = any(found.config.sources[row.source].role == "actions" for row in found.rows)
    if is_acted and any(fate.outcome == Reason.FORGOTTEN for fate in found.set_aside):
        return "Its actions are set aside too, since their user was forgotten."
    return "No action is nearby."


def _raw_rows(found: Explanation) -> Iterator[str]:
    yield from ("", "Raw rows" if found.rows else "The logs no longer have a row of it.")
    for (source, file), rows in groupby(found.rows, lambda row: (row.source, row.file)):
        yield from ("", f"  {source} ({found.config.sources[source].role}): {file}")
        for row in rows:
            yield f"    row {row.number}: {json.dumps(row.fields, ensure_ascii=False, default=str)}"


def _units(units: list[Record], config: Config) -> Iterator[str]:
    for unit in units:
        whose = f"user {unit['user_id']}" if unit["user_id"] else "no user"
        yield from ("", f"  A unit of {whose} in {unit['domain']}, at {_at(unit['time'], config)}")
        for item in unit["items"]:
            place = f" at position {item['position']}" if item["position"] else ""
            times = " and ".join(_at(t, config) for t in (item["time"], *(item[AGAIN] or ())))
            notes = [f"shown {times}{place}"]
            for action in config.actions:
                if (known := item[ACTION + action]) is not None:
                    notes.append(f"{action} known from {_at(known, config)}")
                if item[MASKED + action]:
                    notes.append(f"{action} masked")
            yield f"    {item['item_id']}: {'; '.join(notes)}"
        shown = {item["item_id"] for item in unit["items"]}
        if unshown := [c["item_id"] for c in unit["candidates"] if c["item_id"] not in shown]:
            yield f"    Candidates that were not shown: {', '.join(unshown)}"


def _fates(title: str, fates: list[Fate], config: Config) -> list[str]:
    lines = ["", title] if fates else []
    for fate in fates:
        what = f"{fate.action or 'row'} on {fate.item_id}" if fate.item_id else "row"
        user = "a forgotten user" if fate.user_id == FORGOTTEN_USER else fate.user_id
        who = f" by {user}" if user else ""
        when = "" if fate.time is None else f" at {_at(fate.time, config)}"
        lines += ["", f"  {what}{who}{when}, in {fate.source}: {fate.file}"]
        lines.append(f"    {': '.join(filter(None, (fate.outcome, fate.why)))}")
    return lines


def _at(time: int, config: Config) -> str:
    moment = datetime.fromtimestamp(time // 1000, ZoneInfo(config.timezone))
    return f"{moment:%Y-%m-%d %H:%M:%S}" + (f".{time % 1000:03}" if time % 1000 else "")
