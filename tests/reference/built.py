"""Reads a built lake into the reference's terms, and says where the two differ."""

from collections import Counter, defaultdict
from itertools import count

import xxhash

from ctxunits.jobs.dump import dump
from ctxunits.pipelines.shards.snapshot import Snapshot
from tests.reference.awkward import CATEGORIES
from tests.reference.examples import dealt_sizes

_BY_HASH = {0: None} | {
    int.from_bytes(xxhash.xxh64_digest(text.encode(), seed=42), signed=True): text
    for text in CATEGORIES
}


def _values(features, names, row):
    """One row of a batch's features, as the text that was logged."""

    def logged(value):
        if isinstance(value, int):
            return _BY_HASH[value]
        return None if value != value else f"{value:g}"

    return {name: logged(features[name][row].item()) for name in names}


def published(config):
    """The lines of `dump`, with the features that a model is given for each unit and item."""
    lines = list(dump(config))
    by_id = {line.pop("example_id"): line for line in lines}
    assert len(by_id) == len(lines), "example ids repeat"
    of_units, of_items = [*config.features.context, *config.features.user], config.features.item
    snapshot = Snapshot.open(config.output)
    for block in snapshot.blocks():
        batch = snapshot.gatherer(block).batch()
        unit_rows, item_rows = count(), count()
        for line in map(by_id.get, batch.example_ids.tolist()):
            for unit in [*line["history"], line]:
                unit["features"] = _values(batch.units.features, of_units, next(unit_rows))
                for item in unit.get("items") or unit["target"]:
                    item["features"] = _values(batch.items.features, of_items, next(item_rows))
    return lines


def _request(line):
    return line["domain"], line["user_id"], line["request_id"], line["time"]


def assert_same_examples(lines, pages, max_items):
    """Which items of a long page go together is the hash's choice, so only sizes are compared."""
    remaining = defaultdict(list)
    for line in lines:
        remaining[_request(line)].append(line)
    for page in pages:
        wanted = {item["item_id"]: item for item in page["target"]}
        examples = remaining[_request(page)]
        hands = [line for line in examples if line["target"][0]["item_id"] in wanted]
        assert hands, f"no example of {_request(page)} has {list(wanted)}"
        items = [item for line in hands for item in line["target"]]
        found = {
            item["item_id"]: item
            | {"labels": sorted(item["labels"]), "masked": sorted(item["masked"])}
            for item in items
        }
        assert found == wanted, _request(page)
        assert sorted(len(line["target"]) for line in hands) == dealt_sizes(len(wanted), max_items)
        for line in hands:
            for item in (item for unit in line["history"] for item in unit["items"]):
                item["feedback"].sort()
            assert line["features"] == page["features"], _request(page)
            assert line["history"] == page["history"], _request(page)
            examples.remove(line)
    assert not [request for request, examples in remaining.items() if examples]


def comparable(ledger):
    """Totals by source and fate.

    An engine looks only so far for a late action's exposure before it calls the action an orphan,
    and it never reads past the as-of time. Rows with no time belong to no day.
    """
    totals = Counter()
    for (source, fate), rows in ledger.items():
        if fate in ("after as-of", "no time"):
            totals[source, "read"] -= rows
        else:
            totals[source, "orphan action" if fate == "outside window" else fate] += rows
    return +totals
