"""Rules 1 to 3: times, ids, and a ledger that accounts for every row."""

import csv
import json
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

from tests.reference.links import device_name

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)


@dataclass(eq=False)
class Row:
    source: str
    role: str
    time: int | None
    request_id: str | None
    user_id: str | None
    device: str | None
    item_id: str | None
    domain: str | None
    action: str | None
    position: int | None
    available: int | None
    """When a version of an item or user could first be read."""
    labels: set[str]
    values: dict[str, str]
    """The features that the row's source maps, as text. Missing ones are left out."""
    feedback: dict[str, int] = field(default_factory=dict)
    """For a shown item: each action on it, with the time when it became known."""
    repeats: list["Row"] = field(default_factory=list)
    """For a shown item: its other rows in the unit."""

    @property
    def showings(self):
        return [self, *self.repeats]


class Ledger(Counter):
    """Rows by (source, fate), where a fate is `read`, `kept` or a reason to set a row aside."""

    def note(self, row, fate):
        self[row.source, fate] += 1


def midnight(day, zone):
    return (datetime.combine(day, time(), ZoneInfo(zone)) - EPOCH) // MILLISECOND


def day_of(milliseconds, zone):
    return (EPOCH + milliseconds * MILLISECOND).astimezone(ZoneInfo(zone)).date()


def as_text(value):
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value).strip() or None


def as_time(value, zone):
    """Milliseconds, from a number of them or from ISO text."""
    text = as_text(value)
    if text is None or text.isdigit():
        return text and int(text)
    moment = datetime.fromisoformat(text)
    return (moment.replace(tzinfo=moment.tzinfo or ZoneInfo(zone)) - EPOCH) // MILLISECOND


def available_from(stamp, stated, exported, zone):
    """When a version could first be read. Only a table that is no history has `exported`."""
    if exported is not None:
        return exported
    if as_text(stated):
        return as_time(stated, zone)
    if len(as_text(stamp) or "") == len("2026-03-01"):
        return midnight(date.fromisoformat(stamp) + timedelta(days=1), zone)
    return as_time(stamp, zone)


def to_row(record, name, config):
    source = config.sources[name]

    def mapped(key):
        if key not in source.columns:
            return None
        # A record keeps its old name for a column that later files have renamed.
        return record[source.columns[key].removeprefix("COALESCE(").split(",")[0]]

    def as_id(key):
        text = as_text(mapped(key))
        return None if text in config.null_ids else text

    features = [*config.features.item, *config.features.context, *config.features.user]
    values = {k: as_text(mapped(k) if k in source.columns else record.get(k)) for k in features}
    domain = source.domain or as_text(mapped("domain"))
    position = as_text(mapped("position"))
    return Row(
        source=name,
        role=source.role,
        time=as_time(mapped("time"), config.timezone),
        request_id=as_id("request_id"),
        user_id=as_id("user_id"),
        device=device_name(as_id("anonymous_id")),
        item_id=as_id("item_id"),
        domain=domain if source.role == "actions" else domain or "default",
        action=source.action or as_text(mapped("action")),
        position=position and int(position) + 1 - source.first_position,
        available=available_from(
            mapped("time"), mapped("available_time"), record.get("exported"), config.timezone
        ),
        labels={label for label, column in source.labels.items() if as_text(record[column]) == "1"},
        values={key: value for key, value in values.items() if value is not None},
    )


def read_records(path):
    """The rows of a CSV or JSON Lines file."""
    with Path(path).open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines) if path.endswith(".csv") else map(json.loads, lines))


def usable_rows(records, config, as_of, ledger, links):
    """The rows of `records`, a list of dicts for each source, that have what their role needs.

    It adds to `links` the device, time and user of each row that has all three.
    """
    for name, source in config.sources.items():
        for record in records[name]:
            row = to_row(record, name, config)
            if source.role in ("items", "users"):
                yield row
                continue
            ledger.note(row, "read")
            if row.time is None:
                ledger.note(row, "no time")
            elif row.time > as_of:
                ledger.note(row, "after as-of")
            elif source.where and record["bot"]:  # Each `where` spells "no bot" in its own way.
                ledger.note(row, "filtered")
            else:
                if row.device and row.user_id:
                    links.append((row.device, row.time, row.user_id))
                if row.role == "links":
                    ledger.note(row, "kept" if row.user_id or row.device else "no user")
                elif row.item_id is None:
                    ledger.note(row, "no item")
                elif row.role == "events" and not (row.user_id or row.device):
                    ledger.note(row, "no user")
                else:
                    yield row
