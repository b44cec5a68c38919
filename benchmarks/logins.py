"""How many orders that followed a click become labels, where 45% of visits start anonymous.

It makes up a marketplace's logs, and builds them with the device as a fallback for the user and
with `anonymous_id`. Run it as `python benchmarks/logins.py`.
"""

import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import Any

import polars as pl

from ctxunits.jobs.build import build
from ctxunits.jobs.config import parse_config
from ctxunits.schemas.config.base import DAY, HOUR, MINUTE, SECOND

START = 1_772_323_200_000
USERS, VISITS, DAYS, ITEMS = 3_000, 15_000, 7, 5_000
ANONYMOUS, NEW_DEVICE, SHARED_DEVICE = 0.45, 0.5, 0.03
MAPPINGS = {
    "user_id: COALESCE(uid, device)": {"user_id": "COALESCE(uid, device)"},
    "user_id: uid, anonymous_id: device": {"user_id": "uid", "anonymous_id": "device"},
}


def write_logs(folder: Path) -> set[tuple[str, str]]:
    """Writes the logs, and returns the request and item of each order.

    Ordering takes a login. Orders have no request id, and a third come hours later, from the
    user's usual device, which need not be the one that saw the list.
    """
    random, ordered = Random(0), set()
    logs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for visit in range(VISITS):
        user, time = f"u{random.randrange(USERS)}", START + random.randrange(DAYS * DAY)
        device = usual = f"{user}'s"
        is_anonymous = random.random() < ANONYMOUS
        if is_anonymous and random.random() < NEW_DEVICE:
            device = f"d{visit}"
        elif random.random() < SHARED_DEVICE:
            device = f"u{random.randrange(USERS)}'s"
        who = {"uid": None if is_anonymous else user, "device": device}
        for page in range(random.randint(1, 4)):
            request, time = f"r{visit}-{page}", time + random.randrange(MINUTE, 5 * MINUTE)
            items = [f"i{item}" for item in random.sample(range(ITEMS), 8)]
            logs["shown"] += [who | {"req": request, "sku": item, "ts": time} for item in items]
            if random.random() > 0.4:
                continue
            item, time = random.choice(items), time + random.randrange(SECOND, MINUTE)
            logs["clicks"].append(who | {"req": request, "sku": item, "ts": time})
            if random.random() > 0.25:
                continue
            ordered.add((request, item))
            if random.random() < 1 / 3:
                later = time + random.randrange(HOUR, 20 * HOUR)
                logs["orders"].append({"uid": user, "device": usual, "sku": item, "ts": later})
            else:
                who, time = who | {"uid": user}, time + random.randrange(MINUTE, 10 * MINUTE)
                logs["orders"].append(who | {"sku": item, "ts": time})
    for name, rows in logs.items():
        pl.DataFrame(rows, infer_schema_length=None).write_parquet(folder / f"{name}.parquet")
    return ordered


def labelled(folder: Path, output: str, who: dict[str, str]) -> set[tuple[str, str]]:
    """Builds the logs, and returns the request and item of each order label."""
    item = who | {"item_id": "sku", "time": "ts"}
    listed, acted = item | {"request_id": "req"}, {"role": "actions", "complete": True}
    sources: dict[str, dict[str, Any]] = {
        "shown": {"role": "exposures", "columns": listed},
        "clicks": acted | {"action": "click", "columns": listed},
        "orders": acted | {"action": "order", "columns": item},
    }
    settings = {
        "output": output,
        "sources": {name: source | {"path": f"{name}.parquet"} for name, source in sources.items()},
        "actions": {"click": {"window": "30m"}, "order": {"window": "1d", "after": "click"}},
    }
    build(parse_config(settings, folder / "pipeline.yaml"), override="the last day is a stub")
    targets = pl.read_delta(folder / output / "units").filter("target")
    items = targets.select("request_id", "items").explode("items").unnest("items")
    return set(items.drop_nulls("action_order").select("request_id", "item_id").rows())


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        ordered = write_logs(Path(name))
        for number, (title, who) in enumerate(MAPPINGS.items()):
            labels = labelled(Path(name), f"lake{number}", who)
            right, wrong = len(labels & ordered), len(labels - ordered)
            print(f"{title}: {right:,} of {len(ordered):,} orders are labels, and {wrong} wrong")


if __name__ == "__main__":
    main()
