"""Rules 4 to 9: units, the actions on their items, and when each became known."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

from tests.reference.rows import Row


@dataclass(eq=False)
class Unit:
    first: Row
    """The earliest row, which gives the unit its time, ids and context."""
    shown: list[Row]
    known: int
    candidates: list[Row] = field(default_factory=list)


def group(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def split_at_pauses(rows, pause):
    runs = []
    for row in sorted(rows, key=lambda row: row.time):
        if not runs or row.time - runs[-1][-1].time > pause:
            runs.append([])
        runs[-1].append(row)
    return runs


def rank(row):
    """A position that sorts an unknown one last."""
    return inf if row.position is None else row.position


def once_each(rows, ledger):
    """Rule 5: of an item's rows, the earliest, then the lowest, then the least as text."""
    kept = []
    for repeats in group(rows, lambda row: row.item_id):
        best, *rest = sorted(repeats, key=lambda r: (r.time, rank(r), sorted(r.values.items())))
        kept.append(best)
        for row in rest:
            ledger.note(row, "duplicate")
    return kept


def request_units(rows, config, ledger):
    """Rule 4."""

    def request(row):
        return row.domain, row.user_id, row.request_id or row.time

    def context(row):
        return [row.values.get(name, "") for name in config.features.context]

    listed = [row for row in rows if row.role in ("exposures", "candidates")]
    for same_request in group(listed, request):
        for run in split_at_pauses(same_request, config.units.max_pause):
            first = min(run, key=lambda row: (row.time, context(row)))
            inside = []
            for row in run:
                if row.time - first.time > config.units.max_span:
                    ledger.note(row, "past span")
                else:
                    inside.append(row)
            shown = once_each([row for row in inside if row.role == "exposures"], ledger)
            candidates = once_each([row for row in inside if row.role == "candidates"], ledger)
            for row in shown + candidates:
                ledger.note(row, "kept" if shown else "nothing shown")
            if shown:
                yield Unit(first, shown, min(row.time for row in shown), candidates)


def event_units(rows, config, ledger):
    """Rule 7."""

    def whole(row):
        return row.user_id, row.domain, row.item_id, row.time, row.action

    for event, *repeats in group([row for row in rows if row.role == "events"], whole):
        ledger.note(event, "kept")
        for row in repeats:
            ledger.note(row, "duplicate")
        known = event.time + config.matching.known_delay
        event.feedback[event.action] = known
        yield Unit(event, [event], known)


def agrees(action, shown):
    both = {
        key
        for key in ("request_id", "user_id", "domain")
        if getattr(action, key) is not None and getattr(shown, key) is not None
    }
    return (
        action.item_id == shown.item_id
        and bool(both & {"request_id", "user_id"})
        and all(getattr(action, key) == getattr(shown, key) for key in both)
    )


def place(action, shown_rows, config):
    """Rules 6 and 9: the row that an action goes to and when it is known, or why there is none."""
    matches = [row for row in shown_rows if agrees(action, row)]
    window = config.actions[action.action].window
    before = [row for row in matches if 0 <= action.time - row.time <= window]
    just_after = [
        row
        for row in matches
        if action.request_id
        and row.request_id
        and 0 < row.time - action.time <= config.matching.early_action
    ]
    choices = before or just_after
    if not choices:
        return "outside window" if matches else "orphan action"
    if len({row.user_id for row in choices}) > 1:
        return "ambiguous"
    row = max(choices, key=lambda r: (-abs(r.time - action.time), r.domain, r.request_id or ""))
    if action.request_id and row.request_id:
        return row, max(action.time, row.time)
    return row, action.time + config.matching.known_delay


def add_feedback(units, rows, config, ledger):
    shown_rows = [row for unit in units for row in unit.shown]
    for row in shown_rows:
        delay = config.sources[row.source].label_delay
        for label in row.labels:
            wait = config.actions[label].window if delay is None else delay
            row.feedback[label] = row.time + wait

    placed = []
    for action in rows:
        if action.role == "actions":
            match place(action, shown_rows, config):
                case row, known:
                    placed.append((known, row, action))
                case reason:
                    ledger.note(action, reason)
    counted = set()
    for known, row, action in sorted(placed, key=lambda entry: entry[0]):
        ledger.note(action, "duplicate" if (row, action.action) in counted else "kept")
        counted.add((row, action.action))
        row.feedback[action.action] = min(known, row.feedback.get(action.action, inf))


def table_values(versions, time):
    """Rule 8: of one item's or user's versions, the values of the latest available at `time`."""
    available = [row for row in versions if row.time is None or row.available <= time]
    return max(available, key=lambda row: row.time).values if available else {}


def build_units(rows, config, ledger):
    units = list(request_units(rows, config, ledger))
    add_feedback(units, rows, config, ledger)
    return units + list(event_units(rows, config, ledger))
