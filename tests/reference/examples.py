"""Rules 10 to 13: each request's pages, with the history and labels that they may see."""

from dataclasses import dataclass
from math import ceil, inf

from tests.reference.coverage import reached, silences
from tests.reference.links import adopted_units, give_owners, logins_of
from tests.reference.rows import Ledger, day_of, usable_rows
from tests.reference.units import build_units, rank, split_at_pauses, table_values


@dataclass
class Expected:
    pages: list[dict]
    """Lines as `dump` prints them, before a long page is dealt into several examples."""
    ledger: Ledger
    days: list
    """The days that have a request."""


def expect(records, config, as_of):
    """What a build of every day gives, from each source's rows as a list of dicts."""
    world = World(records, config, as_of)
    pages = [page for unit in world.units for page in world.pages(unit)]
    days = sorted({day_of(page["time"], config.timezone) for page in pages})
    return Expected(pages, world.ledger, days)


def dealt_sizes(items, max_items):
    """The sizes of the examples that a page is dealt into, round-robin."""
    hands = ceil(items / max_items)
    return sorted(len(range(hand, items, hands)) for hand in range(hands))


class World:
    """All that the logs say, up to the as-of time."""

    def __init__(self, records, config, as_of):
        self.config, self.ledger = config, Ledger()
        links = []
        rows = list(usable_rows(records, config, as_of, self.ledger, links))
        give_owners(rows, links)
        self.units = build_units(rows, logins_of(links), config, self.ledger)
        self.adopted = list(adopted_units(self.units, logins_of(links)))
        self.tables = [row for row in rows if row.role in ("items", "users")]
        self.gaps = {name: self.uncovered(name, rows, as_of) for name in config.actions}

    def uncovered(self, action, rows, as_of):
        """Rule 13: the stretches of time that an action's logs do not cover."""
        shown, zone, gaps = (
            [r.time for r in rows if r.role == "exposures"],
            self.config.timezone,
            [],
        )
        for name, source in self.config.sources_of("actions").items():
            if source.action == action:
                times = [row.time for row in rows if row.source == name]
                gaps.append(
                    ((as_of if source.complete and times else reached(times, zone)) + 1, inf)
                )
                gaps += silences(times, shown, zone)
        return gaps

    def pages(self, unit):
        """Rule 12."""
        first = unit.first
        if first.role == "events" or first.domain in self.config.targets.history_only:
            return
        history = self.history(first.user_id, first.time)
        for page in split_at_pauses(unit.candidates or unit.shown, self.config.targets.page_pause):
            yield {
                **self.heading(unit),
                "user_id": first.user_id,
                "time": first.time,
                "target": [self.target_item(row, unit) for row in page],
                "history": history,
            }

    def target_item(self, row, unit):
        shown = next((other for other in unit.shown if other.item_id == row.item_id), None)
        item = {"item_id": row.item_id, "features": self.item_features(row, unit)}
        if shown is None:
            return item | {"exposed": False, "position": None, "labels": [], "masked": []}
        last = max(showing.time for showing in shown.showings)
        masked = [
            name
            for name, action in self.config.actions.items()
            if any(
                shown.time < stop and start <= last + action.window
                for start, stop in self.gaps[name]
            )
        ]
        never_labels = set(self.config.action_names) - set(self.config.actions)
        labels = sorted(shown.feedback)
        return item | {
            "exposed": True,
            "position": shown.position,
            "labels": labels,
            "masked": sorted([*masked, *never_labels]),
        }

    def history(self, user_id, time):
        """Rules 10 and 11."""
        rules = self.config.history
        known = [
            unit
            for unit in [*self.units, *self.adopted]
            if user_id is not None
            and (unit.adopter or unit.first.user_id) == user_id
            and 0 < time - unit.known <= rules.lookback
        ]

        def order(unit):
            first, shown = unit.first, min(row.time for row in unit.shown)
            lead = min(0, shown - unit.login) if unit.adopter else 0
            item = min(row.item_id for row in unit.shown)
            ids = first.domain, first.request_id or "", item
            return unit.known, lead, *ids, unit.login or first.time, bool(unit.adopter)

        known.sort(key=order)
        kept = []
        for unit in reversed(known):
            domain = unit.first.domain
            of_domain = sum(other.first.domain == domain for other in kept)
            if len(kept) < rules.max_units and of_domain < rules.domain_caps.get(domain, inf):
                kept.insert(0, unit)
        return [self.as_known(unit, time) for unit in kept]

    def as_known(self, unit, time):
        shown = [row for row in unit.shown if row.time < time]
        return {
            **self.heading(unit),
            "time": min(row.time for row in shown),
            "items": [
                {
                    "item_id": row.item_id,
                    "position": row.position,
                    "feedback": sorted(name for name, at in row.feedback.items() if at < time),
                    "features": self.item_features(row, unit),
                }
                for row in sorted(shown, key=lambda row: (rank(row), row.time, row.item_id))
            ],
        }

    def heading(self, unit):
        first, features = unit.first, self.config.features
        versions = [r for r in self.tables if r.role == "users" and r.user_id == first.user_id]
        values = table_values(versions, first.time, self.config) | first.values
        return {
            "request_id": first.request_id,
            "domain": first.domain,
            "features": {name: values.get(name) for name in (*features.context, *features.user)},
        }

    def item_features(self, row, unit):
        versions = [r for r in self.tables if r.role == "items" and r.item_id == row.item_id]
        values = table_values(versions, unit.first.time, self.config) | row.values
        return {name: values.get(name) for name in self.config.features.item}
