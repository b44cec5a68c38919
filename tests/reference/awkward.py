"""Seeded logs that sit on the edge of every rule, with a config to match.

Times are a few anchors plus the lengths that the rules name, each give or take a millisecond, and
ids come from small pools. So ties, reuse and exact edges are the usual case and not a rare one.
"""

import csv
import json
import os
from copy import deepcopy
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import product
from random import Random
from uuid import NAMESPACE_OID, UUID, uuid5
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from tests.reference.rows import EPOCH, MILLISECOND, midnight

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000
DAYS = [date(2026, 3, 6) + timedelta(days=n) for n in range(4)]
"""New York's clocks go forward on the third."""

DOMAINS = ["search", "home feed", "搜索"]
ITEMS = ["7", "007", "10", "9", "Tea", "tea", "é", "9007199254740993", "9007199254740992"]
USERS = ["ann", "Ann", "42", "042", "bo b", "李"]
CATEGORIES = ["10", "9", "a", 'b 27", c\\d']
TIME_FORMATS = ["%Y-%m-%dT%H:%M:%S.%fZ", "%d/%m/%Y %H:%M:%S.%f UTC", "%b %d %Y %H:%M:%S.%f %Z"]
IDS = {"request_id": "req", "user_id": "uid", "item_id": "sku", "time": "ts"}


@dataclass
class Case:
    config: dict
    records: dict[str, list[dict]]
    as_of: int

    @property
    def as_of_time(self):
        return EPOCH + self.as_of * MILLISECOND

    def write(self, folder, order):
        """Writes the logs and their config, with rows, files and spellings dealt by seed `order`.

        Under 0, times stay numbers, so that the records themselves can be sent to a scorer.
        """
        random, config = Random(order), deepcopy(self.config)
        for name, records in self.records.items():
            (folder / name).mkdir(parents=True)
            source, shuffled = config["sources"][name], random.sample(records, len(records))
            count = min(random.randint(1, 3), len(records))
            write = random.choice([_write_csv, _write_jsonl, _write_parquet])
            parts, quirks = (
                [shuffled[part::count] for part in range(count)],
                Random(f"{order}{name}"),
            )
            if order and source["columns"].get("time") == "ts" and quirks.random() < 0.4:
                source["time_format"] = form = quirks.choice(TIME_FORMATS)
                parts = [[_with_times_spelt(r, form, config["timezone"]) for r in p] for p in parts]
            if count > 1 and quirks.random() < 0.4:
                key, old = quirks.choice(list(source["columns"].items()))
                source["columns"][key] = f"COALESCE({old}, new_{old})"
                parts[-1] = [{f"new_{k}" if k == old else k: r[k] for k in r} for r in parts[-1]]
            if write is _write_csv and quirks.random() < 0.5:
                write, source["csv"] = _write_csv_as_spark, {"escape": "\\"}
            if write is _write_parquet and quirks.random() < 0.5:
                write = _write_parquet_with_binary_ids
            for number, part in enumerate(parts):
                write(folder / name / f"part{number}", part)
            if parts and quirks.random() < 0.3:
                _commit_as_stream(folder / name)
                write(folder / name / "uncommitted", parts[0])
            for file in (folder / name).iterdir() if records and "exported" in records[0] else ():
                os.utime(file, ns=(records[0]["exported"] * 10**6,) * 2)
        path = folder / "pipeline.yaml"
        path.write_text(yaml.safe_dump(config, sort_keys=False))
        return path


def _with_times_spelt(record, form, zone):
    zone = ZoneInfo(zone if "%Z" in form else "UTC")
    times = {key: record[key] for key in ("ts", "ready") if record.get(key)}
    moments = {key: (EPOCH + time * MILLISECOND).astimezone(zone) for key, time in times.items()}
    return record | {key: moment.strftime(form) for key, moment in moments.items()}


def _commit_as_stream(folder):
    entries = [json.dumps({"path": file.as_uri(), "action": "add"}) for file in folder.iterdir()]
    (folder / "_spark_metadata").mkdir()
    (folder / "_spark_metadata" / "0").write_text("\n".join(["v1", *entries]))


def _write_csv_as_spark(stem, records):
    def cell(value):
        text = "" if value is None else str(value)
        return json.dumps(text, ensure_ascii=False) if {*text} & {*'",'} else text

    rows = [records[0], *(map(record.get, records[0]) for record in records)]
    lines = (",".join(map(cell, row)) + "\n" for row in rows)
    stem.with_suffix(".csv").write_text("".join(lines), encoding="utf-8")


def _write_parquet_with_binary_ids(stem, records):
    def binary(id_):
        is_uuid = len(str(id_).strip()) == 36
        return UUID(id_.strip()).bytes if is_uuid else None if id_ is None else str(id_).encode()

    ids = [key for key in records[0] if key.removeprefix("new_") in ("req", "uid", "sku")]
    _write_parquet(stem, [record | {key: binary(record[key]) for key in ids} for record in records])


def _write_csv(stem, records):
    with stem.with_suffix(".csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)


def _write_jsonl(stem, records):
    stem.with_suffix(".jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))


def _write_parquet(stem, records):
    def column(values):
        mixed = any(isinstance(value, str) for value in values)
        return [str(value) if mixed and value is not None else value for value in values]

    table = pa.table({key: column([record[key] for record in records]) for key in records[0]})
    pq.write_table(table, stem.with_suffix(".parquet"))


def awkward_case(seed, visits=60):
    """Logs of `visits` bursts of requests. Consecutive seeds step through the config's choices."""
    return _Maker(seed).make(visits)


class _Maker:
    def __init__(self, seed):
        self.seed, self.random = seed, Random(seed)
        self.pick = self.random.choice
        self.zone = self.cycle("America/New_York", "UTC", "Asia/Kolkata")
        self.lookback = self.cycle(365 * DAY, DAY, 365 * DAY, 2 * HOUR, DAY)
        self.windows = {"click": 30 * MINUTE, "buy": self.cycle(26 * HOUR, HOUR), "like": MINUTE}
        self.midnights = [midnight(day, self.zone) for day in DAYS]
        names = ("shown", "scored", "clicks", "buys", "orders", "items", "users")
        self.records = {name: [] for name in names}

    def cycle(self, *choices):
        return choices[self.seed % len(choices)]

    def chance(self, share):
        return self.random.random() < share

    def near(self, *edges):
        return self.pick(edges) + self.pick([-1, 0, 0, 1])

    def spelt(self, id_):
        """One of the ways to write an id that must not change it."""
        if id_ is None:
            return self.pick([None, "", " ", "n/a"])
        is_number = id_.isdigit() and not id_.startswith("0")
        return self.pick([id_, id_, f" {id_} ", int(id_) if is_number else id_])

    def add(self, source, time, **fields):
        """Logs a row: now and then twice, or with its time or item lost."""
        ids = {key: self.spelt(fields[key]) for key in ("req", "uid", "sku") if key in fields}
        record = fields | ids | {"ts": time}
        if self.chance(0.02):
            record[self.pick(["ts", "sku"])] = None
        self.records[source] += [record] * (2 if self.chance(0.05) else 1)

    def make(self, visits):
        anchors = []
        for _ in range(visits):
            hour = self.pick([0, 0, 0, -1, -6, 2, 9, 12])
            day = self.pick(self.midnights[1:] if hour <= 0 else self.midnights)
            anchors.append(day + hour * HOUR - self.pick([0, 0, SECOND, MINUTE, 30 * MINUTE]))
            self.visit(anchors[-1])
        if self.cycle(False, True, False):
            self.steady_hours()
        for item in ITEMS[1:]:
            self.versions(item, anchors)
        for user in USERS[1:]:
            for day in self.random.sample([DAYS[0] - timedelta(days=30), *DAYS], 3):
                version = {"uid": user, "day": day.isoformat(), "age": self.random.randint(1, 99)}
                self.records["users"].append(version)
        self.exports(anchors)
        self.bots()
        late = self.midnights[-1] + 30 * DAY
        as_of = self.cycle(late, self.midnights[-1] + 30 * MINUTE, late, self.midnights[-1])
        return Case(self.config(), self.records, as_of)

    def versions(self, item, anchors):
        for stamp in self.random.sample(sorted(set(anchors)), min(3, len(set(anchors)))):
            ready = stamp + self.pick([0, 1, 6 * HOUR, DAY])
            price = self.random.randint(1, 99)
            self.records["items"].append({"sku": item, "ts": stamp, "ready": ready, "price": price})

    def exports(self, anchors):
        """Two tables with one row for each id, exported amid the logs. One says when it changed."""
        random = Random(f"{self.seed} exports")
        exported = random.choice(anchors) // SECOND * SECOND
        self.records["stock"] = [
            {"sku": item, "ts": exported - random.choice([0, HOUR, 9 * DAY]), "exported": exported}
            | {"left": random.randint(1, 99), "brand": random.choice([*CATEGORIES, None])}
            for item in ITEMS[:-1]
        ]
        exported = random.choice(anchors) // SECOND * SECOND
        self.records["profiles"] = [
            {"uid": user, "exported": exported}
            | {"spent": random.randint(1, 99), "born": random.randint(1, 99)}
            for user in USERS[:-1]
        ]

    def bots(self):
        """Adds exposures for `where` to drop. Of the others, most leave the flag blank."""
        random, shown = Random(f"{self.seed} bots"), self.records["shown"]
        bots = [
            row | {"sku": "bait", "bot": True} for row in random.sample(shown, len(shown) // 20)
        ]
        shown[:] = [row | {"bot": random.choice([False, None, ""])} for row in shown] + bots

    def visit(self, anchor):
        user = self.pick([*USERS, None])
        for _ in range(self.random.randint(1, 4)):
            lengths = (0, 0, SECOND, MINUTE, 2 * MINUTE, 30 * MINUTE, HOUR, min(self.lookback, DAY))
            self.request(anchor + self.near(*lengths), user if self.chance(0.9) else None)
        for _ in range(self.random.randint(0, 2)):
            time = anchor + self.near(-MINUTE, 0, MINUTE)
            self.add("orders", time, uid=user, sku=self.pick(ITEMS), category="a")

    def request(self, start, user):
        own = f"r{len(self.records['shown'])}"
        own = self.cycle(own, str(uuid5(NAMESPACE_OID, own)))
        ids = {"req": self.pick([own, own, "a", "b", None]), "uid": user}
        ids["surface"] = self.pick(DOMAINS)

        def values():
            return {"category": self.pick(CATEGORIES), "device": self.pick(CATEGORIES)}

        if self.chance(0.35):
            time = start - self.pick([0, 0, 1, SECOND, HOUR, HOUR + 1])
            for item in self.random.choices(ITEMS, k=self.random.randint(1, 9)):
                self.add("scored", time, sku=item, **ids, **values())
                time += self.pick([0, 0, 0, 0, 0, SECOND, SECOND + 1])

        if self.chance(0.06):
            times = [start + n * HOUR for n in range(7)] + [start + 6 * HOUR + 1, start + 7 * HOUR]
        else:
            times = [start] * self.random.randint(1, 4)
            while self.chance(0.5):
                times.append(times[-1] + max(0, self.near(0, SECOND, MINUTE, HOUR)))
        for time in times:
            item, position = self.pick(ITEMS), self.pick([1, 2, 3, 4, 10, None])
            liked = self.liked(time, item)
            for _ in range(self.pick([1, 1, 1, 2])):
                self.add("shown", time, sku=item, pos=position, liked=liked, **ids, **values())
            while self.chance(0.4):
                self.action(time, item, ids)

    def liked(self, time, item):
        """Tied rows differ in one value at most, as the rules leave the columns' order open."""
        return int(Random(f"{self.seed} {time} {item}").random() < 0.2)

    def steady_hours(self):
        """Each afternoon has a list a minute, and most get a click. On one the click log stalls."""
        stalled, stray = self.pick(self.midnights[:-1]), self.random.randrange(10, 40)
        for midnight_, minute in product(self.midnights[:-1], range(50)):
            time, item = midnight_ + 16 * HOUR + minute * MINUTE, self.pick(ITEMS)
            ids = {"req": f"s{time}", "uid": None, "surface": "search", "sku": item}
            self.add("shown", time, pos=1, liked=0, category="a", device="a", **ids)
            if midnight_ != stalled or minute == stray:
                self.add("clicks", time + SECOND, **ids)

    def action(self, shown, item, ids):
        name = self.pick(["click", "click", "buy"])
        time = shown + self.near(-MINUTE, -SECOND, 0, SECOND, MINUTE, self.windows[name])
        kept = {key: value if self.chance(0.7) else None for key, value in ids.items()}
        if self.chance(0.05):
            kept["req"] = "never logged"
        if self.chance(0.15):
            kept["uid"] = self.pick(USERS)
        if name == "buy":
            del kept["surface"]
        if kept["req"] or kept["uid"]:
            self.add(f"{name}s", time, sku=item, **kept)

    def config(self):
        listed = IDS | {"domain": "surface"}
        event = {key: column for key, column in IDS.items() if key != "request_id"}
        sources = {
            "shown": {
                "role": "exposures",
                "columns": listed | {"position": "pos"},
                "where": self.cycle("NOT bot", "bot = false", "bot = 0", "bot <> 1"),
                "labels": {"like": "liked"},
                "label_delay": self.cycle(None, 0, "1s"),
            },
            "scored": {"role": "candidates", "columns": dict(listed)},
            "clicks": {"role": "actions", "action": "click", "columns": dict(listed)},
            "buys": {
                "role": "actions",
                "action": "buy",
                "columns": dict(IDS),
                "complete": self.cycle(False, True, True),
            },
            "orders": {"role": "events", "domain": "orders", "action": "order", "columns": event},
            "items": {
                "role": "items",
                "columns": {"item_id": "sku", "time": "ts", "available_time": "ready"},
                "static": self.cycle(None, None, None, ["price"]),
            },
            "users": {"role": "users", "columns": {"user_id": "uid", "time": "day"}},
            "stock": {
                "role": "items",
                "columns": {"item_id": "sku", "time": "ts", "units_left": "left"},
                "static": self.cycle(["brand"], [], ["brand", "units_left"]),
            },
            "profiles": {
                "role": "users",
                "columns": {"user_id": "uid"},
                "static": self.cycle([], ["born"]),
            },
        }
        return {
            "timezone": self.zone,
            "null_ids": ["n/a"],
            "sources": {name: source | {"path": name} for name, source in sources.items()},
            "actions": {name: {"window": f"{ms}ms"} for name, ms in self.windows.items()},
            "features": {
                "item": {"category": "categorical", "price": "numeric"}
                | {"units_left": "numeric", "brand": "categorical"},
                "context": {"device": "categorical"},
                "user": {"age": "numeric", "spent": "numeric", "born": "numeric"},
            },
            "history": {
                "max_units": self.cycle(6, 256, 3, 12),
                "lookback": f"{self.lookback}ms",
                "domain_caps": self.cycle({"home feed": 1, "orders": 2}, {}),
            },
            "targets": {
                "max_items": self.cycle(3, 300, 2),
                "history_only": self.cycle([], [], [], ["搜索"]),
            },
        }
