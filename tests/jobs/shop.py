"""A small shop's logs that a test writes day by day, and ways to look at what was built."""

import json
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import yaml

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.dump import dump
from ctxunits.pipelines.shards.store import ShardStore

USERS = ("ann", "bo", "cy", "di")
COLUMNS = {"request_id": "req", "user_id": "uid", "item_id": "sku", "time": "ts"}


def march(day):
    return date(2026, 3, 1) + timedelta(day - 1)


def days(first, last):
    return [march(day) for day in range(first, last + 1)]


def at(day, hour=0, minute=0, second=0):
    midnight = datetime.combine(march(day), datetime.min.time(), UTC)
    return midnight + timedelta(hours=hour, minutes=minute, seconds=second)


class Shop:
    """Each day every user is shown tea and jam at 10:00, and clicks the tea."""

    def __init__(self, folder, **settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.file = self.folder / "pipeline.yaml"
        self.settings = {
            "sources": {
                "shown": {
                    "role": "exposures",
                    "path": "shown/{day}.csv",
                    "domain": "search",
                    "columns": {**COLUMNS, "position": "pos"},
                },
                "clicks": {
                    "role": "actions",
                    "path": "clicks/{day}.csv",
                    "action": "click",
                    "complete": True,
                    "columns": dict(COLUMNS),
                },
            },
            "actions": {"click": {"window": "30m"}},
            "features": {"item": {"price": "numeric"}},
        } | settings

    def save(self):
        self.file.write_text(yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True))
        return self.file

    @property
    def config(self):
        return load_config(self.save())

    def write(self, source, day, rows, append=False):
        path = self.folder / source / f"{march(day)}.csv"
        path.parent.mkdir(exist_ok=True)
        frame = pl.DataFrame([{**row, "ts": row["ts"].isoformat()} for row in rows])
        with path.open("a" if append else "w") as file:
            frame.write_csv(file, include_header=not append)
        return path

    def trade(self, *numbers):
        for day in numbers:
            ids = [{"req": f"{user}{day}", "uid": user} for user in USERS]
            shown = [
                {**of, "sku": sku, "ts": at(day, 10), "pos": place, "price": 3, "shelf": "top"}
                for of in ids
                for place, sku in enumerate(("tea", "jam"), 1)
            ]
            self.write("shown", day, shown)
            self.write("clicks", day, [{**of, "sku": "tea", "ts": at(day, 10, 1)} for of in ids])
        return self

    def click_jam(self, day):
        click = {"req": f"ann{day}", "uid": "ann", "sku": "jam", "ts": at(day, 10, 2)}
        self.write("clicks", day, [click], append=True)

    def build(self, *arguments, **options):
        return build(self.config, *arguments, **options)

    def examples(self, day=None):
        return sorted(dump(self.config, day), key=lambda example: example["example_id"])

    def units(self):
        return pl.read_delta(f"{self.config.output}/units")

    def sets(self):
        pointers = ShardStore(self.config.output).pointers()
        return {date.fromisoformat(day): pointer.shard_set for day, pointer in pointers.items()}

    def afresh(self, **options):
        """The examples of one backfill of the same logs, into a new lake."""
        twin = Shop(self.folder, **self.settings)
        twin.file = self.folder / "afresh.yaml"
        twin.settings["output"] = f"afresh{len(list(self.folder.iterdir()))}"
        twin.build(**options)
        return twin.examples()

    def lake_files(self):
        lake = Path(self.config.output)
        return {path: path.stat().st_mtime_ns for path in lake.rglob("*") if path.is_file()}


def derived_inputs(snapshot):
    """Each example's derived features, which `dump` does not show."""
    found = {}
    for block in snapshot.blocks():
        gatherer = snapshot.gatherer(block)
        for index in range(len(gatherer.batch())):
            batch = gatherer.batch(np.array([index]))
            derived = batch.units.features["user_activity"], batch.items.features["item_statistics"]
            found[batch.example_ids[0]] = [values.tobytes() for values in derived]
    return found


def command(*arguments, before=""):
    """The command line of a new process, which first runs the code in `before`."""
    code = f"{before}\nfrom ctxunits.jobs.cli import main\nmain()"
    return [sys.executable, "-c", code, *map(str, arguments)]


def run(*arguments, before=""):
    return subprocess.run(command(*arguments, before=before), capture_output=True, text=True)


def assert_worked(examples, folder):
    """The order of lines and of a target's items is free, and so are further keys."""

    def stated(example):
        target = [
            {key: item[key] for key in ("item_id", "exposed", "position", "labels")}
            for item in sorted(example["target"], key=lambda item: item["item_id"])
        ]
        history = [
            {key: unit[key] for key in ("request_id", "domain", "time")}
            | {"items": [[i["item_id"], i["position"], i["feedback"]] for i in unit["items"]]}
            for unit in example["history"]
        ]
        ids = [example[key] for key in ("request_id", "user_id", "domain", "time")]
        return json.dumps([ids, target, history])

    expected = map(json.loads, (folder / "expected.jsonl").read_text().splitlines())
    assert sorted(map(stated, examples)) == sorted(map(stated, expected))
