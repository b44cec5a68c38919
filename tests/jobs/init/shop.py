"""A made-up shop's visits, and ways to write rows under names that say nothing."""

import csv
import hashlib
import json
import random
from datetime import UTC, datetime
from typing import NamedTuple

import polars as pl

START = 1_772_323_200_000
LISTS, SHOWN = 240, 5


class Visit(NamedTuple):
    request: str
    user: int
    time: int
    items: list[int]
    clicked: list[int]
    bought: list[int]


def _visits():
    draw = random.Random(0)
    for number in range(LISTS):
        items = draw.sample(range(1000, 1150), SHOWN)
        clicked = [item for at, item in enumerate(items) if draw.random() < 0.45 / (1 + at)]
        bought = [item for item in clicked if draw.random() < 0.25]
        time = START + number * 1_000_000 + draw.randrange(900_000)
        yield Visit(
            f"{draw.getrandbits(48):012x}", 7000 + draw.randrange(30), time, items, clicked, bought
        )


VISITS = list(_visits())
ROWS = [(visit, at, item) for visit in VISITS for at, item in enumerate(visit.items, 1)]
CLICKS = [(visit, item) for visit in VISITS for item in visit.clicked]
ORDERS = [(visit, item) for visit in VISITS for item in visit.bought]


def iso(milliseconds):
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat()


def masked(name):
    """A name that says nothing."""
    return "z" + "".join(
        "ghjkmnpqrvwx"[byte % 12] for byte in hashlib.md5(name.encode()).digest()[:6]
    )


def unnamed(value, salt=""):
    """The value with every key masked, and in another order."""
    if isinstance(value, dict):
        return dict(sorted((masked(salt + key), unnamed(one, salt)) for key, one in value.items()))
    return [unnamed(one, salt) for one in value] if isinstance(value, list) else value


def write(path, rows):
    """Writes text, or records in the format that the name ends with."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(rows, str):
        path.write_text(rows, encoding="utf-8")
    elif path.suffix == ".parquet":
        pl.DataFrame(rows, infer_schema_length=None).write_parquet(path)
    elif path.suffix in (".csv", ".txt"):
        with path.open("w", newline="", encoding="utf-8") as file:
            names = list(dict.fromkeys(key for row in rows for key in row))
            writer = csv.DictWriter(file, names, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
