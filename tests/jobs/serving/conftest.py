"""A simulated shop with features of every kind, built whole and up to noon of its last day."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.jobs.train import train
from ctxunits.pipelines.simulator import Simulation, simulate
from ctxunits.schemas.config import Config

NOON = datetime(2026, 3, 3, 12, tzinfo=UTC)
LOGS = ("search", "feed", "candidates", "clicks", "orders")


@dataclass(frozen=True)
class Shop:
    config: Config
    run: Path
    morning_lake: str
    logs: dict[str, pl.DataFrame]

    def afternoon(self):
        """The logged candidates of each request that the morning's lake lacks."""
        rows = self.logs["candidates"].filter(pl.col("ts").min().over("req") > NOON)
        return rows.partition_by("req")

    def request(self, rows, since):
        """With the user's rows from `since` on: later ones too, which must not show."""
        user = rows["uid"][0]
        recent = (pl.col("uid") == pl.lit(user)) & (pl.col("ts").dt.epoch("ms") >= since)
        own = ["sku", "ts", "category", "price"]
        return {
            "fields": rows.drop(own).row(0, named=True),
            "candidates": rows.select(own).to_dicts(),
            "history": {name: log.filter(recent).to_dicts() for name, log in self.logs.items()},
        }


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    simulation = Simulation(days=3, requests=90, users=8, items=60, late_clicks=0.3, anonymous=0.1)
    file = simulate(folder, simulation).config
    # Coarse stamps make ties: between requests, and between a click and the next request.
    for log in (path for name in LOGS for path in (folder / "logs" / name).iterdir()):
        rows = pl.read_parquet(log).with_columns(pl.col("ts").dt.truncate("10m"))
        rows.with_columns(watched=pl.col("sku") % 7).write_parquet(log)
    _write_items(folder / "logs/items.parquet")

    written = yaml.safe_load(Path(file).read_text())
    items = {"role": "items", "path": "logs/items.parquet"}
    written["sources"]["items"] = items | {"columns": {"item_id": "sku", "time": "ts"}}
    written["features"]["context"]["query"] = {"kind": "text", "token": "intent"}
    written["features"]["item"] |= {
        "tags": {"kind": "ids", "weights": "scores"},
        "look": {"kind": "vector", "width": 3},
        "watched": {"kind": "numeric", "outcome": True},
    }
    written |= {"history": {"max_units": 12}, "targets": {"max_items": 8}}
    Path(file).write_text(yaml.safe_dump(written, sort_keys=False))
    config = load_config(file)

    build(config)
    morning = str(folder / "morning")
    build(config.model_copy(update={"output": morning}), as_of=NOON)
    train(config, folder / "run", max_steps=10, warmup_steps=0, ema=0, max_units=10, device="cpu")
    logs = {name: pl.read_parquet(folder / "logs" / name) for name in LOGS}
    return Shop(config, folder / "run", morning, logs)


def _write_items(path):
    """Two versions of most items; the second arrives in the afternoon."""
    random, rows = np.random.default_rng(0), []
    for stamp in (datetime(2026, 1, 1, tzinfo=UTC), NOON.replace(hour=15)):
        for item in range(55):
            tags = random.choice(["hot", "new", "big"], item % 3).tolist()
            scores, look = random.random(len(tags)).tolist(), random.random(3).tolist()
            rows.append({"sku": item, "ts": stamp, "tags": tags, "scores": scores, "look": look})
    pl.DataFrame(rows).write_parquet(path)


@pytest.fixture(scope="session")
def scorer(shop):
    return Scorer(shop.run, shop.morning_lake)


@pytest.fixture
def small_request():
    fields = {"req": "new", "uid": 1, "ts": "2026-03-03T18:00:00Z", "surface": "feed"}
    return {"fields": fields, "candidates": [{"sku": 1, "price": 3.5}, {"sku": 2, "price": 8}]}
