"""A shop whose days run into each other, and a comparison of its nights with a backfill."""

import random
from datetime import timedelta

import numpy as np

from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.shards.store import ShardStore
from tests.jobs.shop import COLUMNS, Shop, at, march

ACTIVITY = {"windows": ["1h", "1d", "3d"], "domains": ["feed"]}


class NightShop(Shop):
    """Its users come around midnight and at whole half minutes, so that days interleave and tie.

    Some scroll and click into the next day, some have no id, and orders are events.
    """

    def __init__(self, folder, **settings):
        super().__init__(folder)
        sources = self.settings["sources"]
        del sources["shown"]["domain"]
        sources["shown"]["columns"]["domain"] = "surface"
        sources["pool"] = {
            "role": "candidates",
            "path": "pool/{day}.csv",
            "columns": {**COLUMNS, "domain": "surface"},
        }
        sources["orders"] = {
            "role": "events",
            "path": "orders/{day}.csv",
            "domain": "orders",
            "action": "order",
            "columns": {name: COLUMNS[name] for name in ("user_id", "item_id", "time")},
        }
        self.settings["features"]["derived"] = {"activity": ACTIVITY}
        self.settings |= {"history": {"max_units": 5}} | settings

    def trade(self, *numbers):
        logs = {name: [] for name in self.settings["sources"]}
        for day in numbers:
            rng = random.Random(day)
            for user in (*(f"u{n}" for n in range(8) if n < 4 or rng.random() < 0.3), None):
                for minute in (0, 0.5, 600, 1439, 1439.5):
                    if rng.random() < 0.6:
                        _visit(rng, logs, user, at(day) + timedelta(minutes=minute))
        for name, rows in logs.items():
            for day in range(numbers[0], numbers[-1] + 2):
                if own := [row for row in rows if row["ts"].date() == march(day)]:
                    self.write(name, day, own)
        return self

    def build(self, *arguments, **options):
        return super().build(*arguments, override="the shop is too small to judge", **options)

    def night(self, day, **options):
        """The build just after a day's end, which leaves its last labels open."""
        return self.build([march(day)], as_of=at(day + 1), **options)

    def kinds(self):
        store = ShardStore(self.config.output)
        return [store.manifest(name).kind for name in self.sets().values()]

    def assert_as_backfill(self, last, **options):
        twin = NightShop(self.folder, **self.settings)
        twin.file = self.folder / "twin.yaml"
        twin.settings["output"] = f"twin{len(list(self.folder.iterdir()))}"
        twin.settings["lake"] = {"standalone": True}
        twin.build(list(self.sets()), as_of=at(last + 1), **options)
        expected = inputs(twin.config.output)
        assert inputs(self.config.output) == expected
        assert self.examples() == twin.examples()
        alone = [inputs(self.config.output, day) for day in self.sets()]
        assert {key: value for of_day in alone for key, value in of_day.items()} == expected


def _visit(rng, logs, user, time):
    def later(*seconds):
        return time + timedelta(seconds=rng.choice(seconds))

    ids = {"req": f"{rng.randrange(10**9)}", "uid": user, "surface": rng.choice(["feed", "search"])}
    skus = rng.sample(range(40), 30)
    has_pool = rng.random() < 0.4
    if has_pool:
        logs["pool"] += [{**ids, "sku": sku, "ts": time, "price": sku} for sku in skus]
    for place, sku in enumerate(skus[: rng.randint(1, 4)], 1):
        shown = later(0, 0, 30, 60, 90) if place > 1 or has_pool else time
        logs["shown"].append({**ids, "sku": sku, "ts": shown, "pos": place, "price": sku})
        if rng.random() < 0.4:
            logs["clicks"].append({**ids, "sku": sku, "ts": later(90, 120, 900)})
    if user and rng.random() < 0.5:
        logs["orders"].append({"uid": user, "sku": skus[0], "ts": time})


def inputs(lake, days=None):
    """Every array of each example, and what its index says of it, by the example's id."""
    snapshot, found = Snapshot.open(lake, days), {}
    for block in snapshot.blocks():
        gatherer, index = snapshot.gatherer(block), snapshot.index(block)
        tokens = index.tokens(snapshot.schema.extra_tokens, snapshot.rules.max_units)
        for number, planned in zip(gatherer.indexed, tokens, strict=True):
            batch = gatherer.batch(np.array([number]))
            assert batch.example_ids[0] not in found
            assert batch.instance_offsets[-1] == planned
            found[batch.example_ids[0]] = batch.map(np.ndarray.tobytes)
    return found
