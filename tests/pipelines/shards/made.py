"""Random timelines with every kind of feature, and what their examples should be, found slowly."""

import math
import random
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
from xxhash import xxh64_intdigest

from ctxunits.pipelines.shards.blocks import BLOCK_BYTES, standalone_blocks
from ctxunits.pipelines.shards.manifest import Manifest, Pointer
from ctxunits.pipelines.shards.store import ShardStore, new_set_name
from ctxunits.pipelines.shards.timelines import ExampleRules, Timelines
from ctxunits.pipelines.shards.writer import SHARD_BYTES, write_blocks
from ctxunits.schemas.batch import Lists
from ctxunits.schemas.features import DOMAIN, ITEM_ID, Feature, FeatureSchema

DAY = 86_400_000
START = 1_772_323_200_000  # 2026-03-01
SCHEMA = FeatureSchema(
    (
        ITEM_ID,
        Feature("category", "item", "categorical"),
        Feature("price", "item", "numeric"),
        Feature("score", "item", "numeric"),
        Feature("tags", "item", "ids", weighted=True),
        Feature("image", "item", "vector", width=3),
        Feature("watched", "item", "numeric", outcome=True),
        Feature("sales", "item", "numeric", width=2, candidates_only=True),
        DOMAIN,
        Feature("query", "context", "text", token="query"),
        Feature("gender", "user", "categorical"),
    ),
    ("click", "order"),
)
RULES = ExampleRules(max_units=6, lookback_ms=2 * DAY, max_candidates=4)

_TYPES = {
    **dict.fromkeys(["user_id", "request_id", "domain", "item_id"], pa.large_string()),
    **dict.fromkeys(["feature.tags", "feature.query"], pa.large_list(pa.int64())),
    **dict.fromkeys(["feature.price", "feature.score", "feature.watched", "delay"], pa.float32()),
    **dict.fromkeys(["event", "candidate"], pa.bool_()),
    "day": pa.date32(),
    "weights.tags": pa.large_list(pa.float32()),
    "feature.image": pa.list_(pa.float32(), 3),
    "feature.sales": pa.list_(pa.float32(), 2),
}


def id_hash(text):
    return int(np.uint64(xxh64_intdigest(text.encode(), 42)).view(np.int64))


def make_units(seed, users=6, units_each=12, days=3):
    """Units as dicts, with their rows under `items`. Times are coarse, so many are equal."""
    rng = random.Random(seed)
    units = []
    for user in [*(f"u{number}" for number in range(users)), None]:
        own = [_unit(rng, user, number, days) for number in range(rng.randint(1, 2 * units_each))]
        units += sorted(own, key=lambda unit: unit["known"])
    return units


def _unit(rng, user, number, days):
    time = START + rng.randrange(days) * DAY + rng.randrange(12) * 30_000
    event = user is not None and rng.random() < 0.2
    shown = rng.sample(range(30), 1 if event else rng.randint(1, 6))
    pool = rng.sample(range(30), 9) if not event and rng.random() < 0.3 else []
    items = [
        _row(rng, item, time + rng.choice([0, 0, 0, 1_000, 2_001, 60_000]) * (not event), position)
        for position, item in enumerate(shown, 1)
    ]
    known = min(item["time"] for item in items) + 60_000 * event
    for item in pool:
        row = _row(rng, item, time + rng.choice([0, 0, 0, 5_000]), None) | {"candidate": True}
        items.insert(rng.randint(0, len(items)), row)
    time = min(item["time"] for item in items)
    return {
        "user_id": user,
        "request_id": None if event else f"{user}-请求{number}",
        "domain": "orders" if event else rng.choice(["search", "home feed"]),
        "time": time,
        "known": known,
        "day": None if event else datetime.fromtimestamp(time / 1000, UTC).date(),
        "event": event,
        "feature.query": rng.choice([None, [], [1], [2, -3, 4]]),
        "feature.gender": rng.choice([None, 5, -6]),
        "items": items,
    }


def _row(rng, item, time, position):
    def later(share):
        return time + rng.choice([0, 30_000, 90_000, DAY]) if rng.random() < share else None

    return {
        "item_id": f"item {item}",
        "time": time,
        "position": position if rng.random() < 0.9 else None,
        "candidate": False,
        "action.click": later(0.3),
        "action.order": later(0.1),
        "closed": rng.choice([3, 3, 1, 0]),
        "delay": rng.choice([None, 2.5]),
        "feature.category": item % 4 or None,
        "feature.price": None if item == 3 else item + 0.5 * (item == 7 and time > START + DAY),
        "feature.score": rng.randrange(4096) / 4096,
        "feature.tags": [item, -item][: item % 3] if item % 5 else None,
        "weights.tags": [0.5, item][: item % 3] if item % 5 else None,
        "feature.image": [item, 0.25, -1] if item % 7 else None,
        "feature.watched": rng.choice([None, 1.0, 8.0]),
        "known.watched": later(0.8),
        "feature.sales": [item, item / 2],
    }


def to_timelines(units):
    def table(rows):
        names = [name for name in rows[0] if name != "items"]
        return pa.table(
            {n: pa.array([r[n] for r in rows], _TYPES.get(n, pa.int64())) for n in names}
        )

    return Timelines(
        table([unit | {"rows": len(unit["items"])} for unit in units]),
        table([item for unit in units for item in unit["items"]]),
    )


def publish(
    lake,
    timelines,
    schema=SCHEMA,
    rules=RULES,
    days=None,
    storage_options=None,
    block_bytes=BLOCK_BYTES,
    shard_bytes=SHARD_BYTES,
):
    store, name = ShardStore(lake, storage_options), new_set_name()
    blocks = standalone_blocks(timelines, schema.actions, rules, block_bytes)
    shards = write_blocks(store, name, blocks, schema, shard_bytes)
    manifest = Manifest(name, schema, rules, "fingerprint", tuple(shards))
    store.write_manifest(manifest)
    for day in days or {day for shard in shards for day in shard.days}:
        store.publish(Pointer(day, name, 0))
    return manifest


def expected_history(units, target, rules=RULES):
    """In the form that `unpack` gives."""
    time = target["time"]
    known = [
        unit
        for unit in units
        if target["user_id"] is not None
        and unit["user_id"] == target["user_id"]
        and time - rules.lookback_ms <= unit["known"] < time
    ]
    for domain, cap in rules.domain_caps.items():
        over = [id(unit) for unit in known if unit["domain"] == domain][:-cap]
        known = [unit for unit in known if id(unit) not in over]
    history = []
    for unit in known[max(len(known) - rules.max_units, 0) :]:
        shown = [item for item in unit["items"] if not item["candidate"]]
        items = [expected_item(item, time) for item in shown if item["time"] < time]
        age = round((time - min(item["time"] for item in shown)) / 1000)
        history.append(expected_unit(unit) | {"age": age, "items": items})
    return history


def expected_unit(unit):
    return {
        "domain": id_hash(unit["domain"]),
        "query": unit["feature.query"] or [],
        "gender": unit["feature.gender"] or 0,
    }


def expected_item(item, time=None):
    """As a history shows it at that time, or else as a target does."""

    def known(name):
        return time is not None and item[name] is not None and item[name] < time

    return {
        "item_id": id_hash(item["item_id"]),
        "position": 0 if time is None else item["position"] or 0,
        "feedback": known("action.click") + 2 * known("action.order"),
        "category": item["feature.category"] or 0,
        "price": item["feature.price"],
        "score": item["feature.score"],
        "tags": list(zip(item["feature.tags"] or [], item["weights.tags"] or [], strict=True)),
        "image": item["feature.image"] or [None] * 3,
        "watched": item["feature.watched"] if known("known.watched") else None,
    }


def unpack(batch):
    """A batch of NumPy arrays or tensors as a dict for each example, with None for NaN."""
    batch = batch.map(lambda array: _plain(array.tolist()))
    per_item = {name: column for name, column in batch.items.features.items() if name != "sales"}
    per_item |= {"position": batch.items.positions, "feedback": batch.items.feedback}
    per_candidate = {
        name: value
        for name, value in vars(batch.labels).items()
        if name != "offsets" and value is not None
    }

    def unit(row):
        items = range(*batch.units.item_offsets[row : row + 2])
        return _row_of(batch.units.features, row) | {
            "age": round(batch.units.ages[row]),
            "items": [_row_of(per_item, item) for item in items],
        }

    examples = []
    for number, example_id in enumerate(batch.example_ids):
        *history, target = map(unit, range(*batch.example_offsets[number : number + 2]))
        candidates = range(*batch.labels.offsets[number : number + 2])
        examples.append(
            {
                "id": example_id,
                "request": batch.request_keys[number],
                "time": batch.times[number],
                "history": history,
                "target": target,
                "sales": batch.items.features.get("sales", [])[candidates.start : candidates.stop],
                "labels": [_row_of(per_candidate, candidate) for candidate in candidates],
            }
        )
    return examples


def _plain(value):
    if isinstance(value, list):
        return [_plain(part) for part in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _row_of(columns, row):
    def cell(column):
        if not isinstance(column, Lists):
            return column[row]
        span = slice(*column.offsets[row : row + 2])
        if column.weights is None:
            return column.values[span]
        return list(zip(column.values[span], column.weights[span], strict=True))

    return {name: cell(column) for name, column in columns.items()}
