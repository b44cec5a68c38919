"""Awkward timelines as plain dicts, and the tables that the feature functions take."""

import random
from datetime import date

import pyarrow as pa

from ctxunits.jobs.config import parse_config
from ctxunits.pipelines.shards.timelines import Timelines

ACTIONS = ("click", "order")
DOMAINS = ("feed", "orders", "搜索")
MINUTE = 60_000
START = 1_772_956_800_000 - 9 * 60 * MINUTE  # shortly before New York's day of 23 hours


def config_with(features, **keys):
    columns = {"request_id": "req", "user_id": "uid", "item_id": "sku", "time": "ts"}
    sources = {"shown": {"role": "exposures", "path": "shown.csv", "columns": columns}}
    columns |= {name: name for name in features.get("item", {})}
    actions = {"click": {"window": "30m"}, "order": {"window": "1d"}}
    return parse_config({"sources": sources, "actions": actions, "features": features, **keys})


def draw_units(seed, count=60):
    """In timeline order. Times lie on a coarse grid, so ties and window edges are common."""
    draw = random.Random(seed)
    step = draw.choice([1, 10, 60]) * MINUTE
    units = [_draw_unit(draw, f"r{number}", step) for number in range(count)]
    return sorted(
        units, key=lambda u: (u["user_id"] or "", u["known"], u["domain"], u["request_id"])
    )


def _draw_unit(draw, request_id, step):
    time = START + draw.randrange(50) * step
    domain = draw.choice(DOMAINS)
    event = domain == "orders"
    known = time + (MINUTE if event else draw.choice([0, 0, step]))
    ids = draw.sample("abcdefg", 1 if event else draw.randint(1, 4))
    items = []
    for item_id in ids:
        shown = time if event else known + (draw.choice([0, 0, 2 * step]) if items else 0)
        taken = {a: draw.choice([None, None, shown, shown + 3 * step]) for a in ACTIONS}
        if event:
            taken = {"click": None, "order": known}
        items.append(_row(draw, item_id, shown, taken, candidate=False))
    if not event and draw.random() < 0.3:
        nothing = dict.fromkeys(ACTIONS)
        items += [_row(draw, i, time, nothing, candidate=True) for i in draw.sample("abcdefgh", 3)]
    return {
        "user_id": draw.choice(["ann", "ann", "ann", "bo", "cy", *([] if event else [None])]),
        "request_id": request_id,
        "domain": domain,
        "time": time,
        "known": known,
        "event": event,
        "day": None if event or draw.random() < 0.2 else date(2026, 3, 8),
        "items": items,
    }


def _row(draw, item_id, time, taken, candidate):
    return {
        "item_id": item_id,
        "time": time,
        "candidate": candidate,
        "feature.category": draw.choice(["tea", "cake", None]),
        "feature.tags": draw.choice([None, [], ["hot"], ["hot", "new"], ["new", "new", "big"]]),
        **{f"action.{action}": taken[action] for action in ACTIONS},
    }


def shown_rows(unit):
    return [row for row in unit["items"] if not row["candidate"]]


def as_timelines(units):
    heads = [{**unit, "rows": len(unit["items"]), "items": None} for unit in units]
    rows = [row for unit in units for row in unit["items"]]
    return Timelines(pa.Table.from_pylist(heads).drop("items"), pa.Table.from_pylist(rows))


def as_units_table(units):
    """The columns of the units table that item statistics read."""
    stamps = [("time", pa.int64()), *((f"action_{action}", pa.int64()) for action in ACTIONS)]
    items = pa.list_(pa.struct([("item_id", pa.string()), *stamps]))
    heads = [("day", pa.date32()), ("time", pa.int64()), ("event", pa.bool_())]
    rows = [
        {
            **unit,
            "day": date(2026, 3, 8),
            "items": [{k.replace(".", "_"): v for k, v in row.items()} for row in shown_rows(unit)],
        }
        for unit in units
    ]
    return pa.Table.from_pylist(rows, pa.schema([*heads, ("items", items)]))
