"""Rules 4 to 9: units, the actions on their items, and when each became known."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from math import inf

from tests.reference.rows import Row


@dataclass(eq=False)
class Unit:
    first: Row
    """The earliest row, which gives the unit its time, ids and context."""
    shown: list[Row]
    known: int
    candidates: list[Row] = field(default_factory=list)
    adopter: str | None = None
    """For a copy of a device's unit: the user who has it from their `login` on."""
    login: int | None = None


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
        best.repeats = rest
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


def agrees(action, shown, keys=("request_id", "user_id", "domain")):
    both = {key for key in keys if None not in (getattr(action, key), getattr(shown, key))}
    return (
        action.item_id == shown.item_id
        and bool(both & {"request_id", "user_id"})
        and all(getattr(action, key) == getattr(shown, key) for key in both)
    )


def choices_of(action, matches, config):
    """The showings that an action can answer, each as its item and its time."""
    window, early = config.actions[action.action].window, config.matching.early_action
    showings = [(row, showing.time) for row in matches for showing in row.showings]
    before = [(row, time) for row, time in showings if 0 <= action.time - time <= window]
    return before or [
        (row, time)
        for row, time in showings
        if action.request_id and row.request_id and 0 < time - action.time <= early
    ]


def after_login(action, shown_rows, rows, config):
    """The showings of another user's unit that an action answers, if just one unit fits it."""
    back = 12 * 3_600_000 + max(declared.window for declared in config.actions.values())
    has_own = any(
        row.role == "exposures"
        and (row.user_id, row.request_id) == (action.user_id, action.request_id)
        and -config.matching.early_action <= action.time - row.time <= back
        for row in rows
    )
    if has_own or None in (action.user_id, action.request_id):
        return []
    matches = [row for row in shown_rows if agrees(action, row, ("request_id", "domain"))]
    choices = choices_of(action, matches, config)
    return choices if len({row for row, _ in choices}) == 1 and choices[0][0].user_id else []


def across_links(action, shown_rows, logins):
    """The items of the devices that the action's user has been the first to log in on by then."""
    return [
        row
        for device, (time, user) in logins.items()
        if user == action.user_id != device and time <= action.time
        for row in shown_rows
        if row.user_id == device and agrees(replace(action, user_id=device), row)
    ]


def place(action, shown_rows, rows, logins, config):
    """Rules 6 and 9: the row that an action goes to and when it is known, or why there is none."""
    matches = [row for row in shown_rows if agrees(action, row)]
    foreign = after_login(action, shown_rows, rows, config)
    choices = foreign or choices_of(action, matches, config)
    users = {row.user_id for row, _ in choices}
    if len(users) > 1:
        return "ambiguous"
    if users <= {action.user_id}:
        matches += across_links(action, shown_rows, logins)
        choices = choices_of(action, matches, config)
    if not choices:
        return "outside window" if matches else "orphan action"

    def nearness(choice):
        row, time = choice
        return -abs(time - action.time), row.domain, row.request_id or "", row.user_id or ""

    row, time = max(choices, key=nearness)
    if action.request_id and row.request_id:
        waits = None not in (action.user_id, row.user_id) and action.user_id != row.user_id
        return row, max(action.time, time) + waits * config.matching.early_action
    return row, action.time + config.matching.known_delay


def add_feedback(units, rows, logins, config, ledger):
    shown_rows = [row for unit in units for row in unit.shown]
    for row in shown_rows:
        for showing in row.showings:
            delay = config.sources[showing.source].label_delay
            for label in showing.labels:
                wait = config.actions[label].window if delay is None else delay
                row.feedback[label] = min(showing.time + wait, row.feedback.get(label, inf))

    placed = []
    for action in rows:
        if action.role == "actions":
            match place(action, shown_rows, rows, logins, config):
                case row, known:
                    placed.append((known, action.time, row, action))
                case reason:
                    ledger.note(action, reason)
    counted = set()
    for known, _, row, action in sorted(placed, key=lambda entry: entry[:2]):
        is_first = (row, action.action) not in counted
        ledger.note(action, "kept" if is_first else "duplicate")
        if is_first and None not in (action.user_id, row.user_id) and action.user_id != row.user_id:
            ledger.note(action, "user differs")
        counted.add((row, action.action))
        row.feedback[action.action] = min(known, row.feedback.get(action.action, inf))


def table_values(versions, time, config):
    """Rule 8: of one item's or user's versions, each table's latest available at `time`.

    A static feature that this leaves missing has its earliest value. An earlier table wins.
    """
    values = {}
    for name, source in config.sources.items():
        own = sorted((row for row in versions if row.source == name), key=lambda row: row.time or 0)
        for row in [row for row in own if row.available <= time][-1:]:
            values = row.values | values
        for row in sorted(own, key=lambda row: (row.available, -(row.time or 0))):
            values = {k: v for k, v in row.values.items() if k in (source.static or ())} | values
    return values


def build_units(rows, logins, config, ledger):
    units = list(request_units(rows, config, ledger))
    add_feedback(units, rows, logins, config, ledger)
    return units + list(event_units(rows, config, ledger))
