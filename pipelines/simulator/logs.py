"""Writes a simulation's logs, a Parquet file per log and day, and the config that reads them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from ctxunits.pipelines.simulator.cafes import Cafes
from ctxunits.pipelines.simulator.loggers import CLICK_WINDOW_MS, log_rows
from ctxunits.pipelines.simulator.shop import SEGMENTS, Shop
from ctxunits.pipelines.simulator.simulation import Simulation
from ctxunits.schemas.config.base import DAY, MINUTE
from ctxunits.schemas.errors import ConfigError

CANDIDATES_AT_ONCE = 500_000
"""Bounds memory: a day is generated in slices of about this many candidates."""
CONFIG_HEADER = "# Reads the logs that `ctxunits simulate` wrote beside this file.\n"


@dataclass(frozen=True)
class SimulatedLogs:
    config: Path
    days: tuple[date, ...]
    rows: dict[str, int]
    """The rows written to each log."""


def simulate(folder: str | Path, simulation: Simulation | None = None) -> SimulatedLogs:
    """Writes `pipeline.yaml`, `logs/` and `truth/` into a folder that has none of them."""
    folder, simulation = Path(folder), simulation or Simulation()
    for name in ("pipeline.yaml", "logs", "truth"):
        if (folder / name).exists():
            raise ConfigError(f"{folder / name} already exists: simulate into another folder")
    try:
        (folder / "logs").mkdir(parents=True)
    except OSError as error:
        raise ConfigError(f"{folder}: cannot write there ({error.strerror})") from error

    shop = world_of(simulation)
    days = tuple(simulation.start + timedelta(index) for index in range(simulation.days))
    rows: Counter[str] = Counter()
    carried: list[tuple[str, pa.Table]] = []
    for day in days:
        carried = _write_day(folder, day, chain(carried, _day_rows(shop, day)), rows)
    # Clicks after the last midnight label the last day. Orders would only make a day of no lists.
    clicks = ((name, table) for name, table in carried if name == "clicks")
    _write_day(folder, days[-1] + timedelta(1), clicks, rows)
    del rows["truth"]

    if simulation.user_table:
        segments = pa.array(SEGMENTS).take(shop.users.segments)
        users = pa.table({"uid": np.arange(1, simulation.users + 1), "segment": segments})
        pq.write_table(users, folder / "logs" / "users.parquet")
        rows["users"] = len(users)
    config = folder / "pipeline.yaml"
    text = yaml.safe_dump(_config(simulation), sort_keys=False, default_flow_style=None, width=120)
    config.write_text(CONFIG_HEADER + text, encoding="utf-8")
    return SimulatedLogs(config, days, dict(rows))


def world_of(simulation: Simulation) -> Shop:
    """Returns the catalogue, users and rules behind a simulation's logs."""
    world = {"shop": Shop, "cafes": Cafes}[simulation.world]
    return world(simulation, np.random.default_rng(simulation.seed))


def read_truth(folder: str | Path, day: date) -> pa.Table:
    """Reads a day's exposures, each with its `probability` of a click and whether it `clicked`."""
    return pq.read_table(_path(Path(folder), "truth", day))


def _day_rows(shop: Shop, day: date) -> Iterator[tuple[str, pa.Table]]:
    simulation = shop.simulation
    slices = -(-simulation.requests * simulation.pool // CANDIDATES_AT_ONCE)
    for index in range(slices):
        rng = np.random.default_rng([simulation.seed, day.toordinal(), index])
        first, end = (simulation.requests * edge // slices for edge in (index, index + 1))
        offsets = rng.integers(DAY * index // slices, DAY * (index + 1) // slices, end - first)
        requests = shop.serve(_midnight(day) + np.sort(offsets), rng)
        first_id = (day - simulation.start).days * simulation.requests + first + 1
        yield from log_rows(shop, requests, first_id, rng).items()


def _write_day(
    folder: Path, day: date, tables: Iterable[tuple[str, pa.Table]], rows: Counter[str]
) -> list[tuple[str, pa.Table]]:
    """Writes the rows stamped on this day, counts them in `rows`, and returns the later ones."""
    writers: dict[str, pq.ParquetWriter] = {}
    later = []
    with ExitStack() as open_files:
        for name, table in tables:
            if name not in writers:
                path = _path(folder, name, day)
                path.parent.mkdir(exist_ok=True)
                writers[name] = open_files.enter_context(pq.ParquetWriter(path, table.schema))
            is_today = table["ts"].cast(pa.int64()).to_numpy() < _midnight(day) + DAY
            if not is_today.all():
                later.append((name, table.filter(~is_today)))
                table = table.filter(is_today)
            writers[name].write_table(table)
            rows[name] += len(table)
    return later


def _path(folder: Path, name: str, day: date) -> Path:
    return folder / ("truth" if name == "truth" else f"logs/{name}") / f"{day}.parquet"


def _midnight(day: date) -> int:
    return (day - date(1970, 1, 1)).days * DAY


def _config(simulation: Simulation) -> dict[str, Any]:
    def source(role: str, log: str, columns: dict[str, str], **keys: object) -> dict[str, Any]:
        shared = {"user_id": "uid", "item_id": "sku", "time": "ts"}
        path = f"logs/{log}/{{day}}.parquet"
        return {"role": role, "path": path, **keys, "columns": shared | columns}

    listed = {"request_id": "req", "position": "pos"}
    sources = {
        "search": source("exposures", "search", listed, domain="search"),
        "feed": source("exposures", "feed", listed, domain="feed"),
        "clicks": source("actions", "clicks", {"request_id": "req"}, action="click", complete=True),
        "orders": source("events", "orders", {}, domain="orders", action="order"),
    }
    features = {
        "item": {"category": "categorical", "price": "numeric"},
        "context": {"query": "categorical", "device": "categorical"},
    }
    if simulation.log_candidates:
        columns = {"request_id": "req", "domain": "surface"}
        sources["candidates"] = source("candidates", "candidates", columns)
    if simulation.user_table:
        path = "logs/users.parquet"
        sources["users"] = {"role": "users", "path": path, "columns": {"user_id": "uid"}}
        sources["users"]["static"] = ["segment"]
        features["user"] = {"segment": "categorical"}
    return {
        "output": "lake",
        "timezone": "UTC",
        "sources": sources,
        "actions": {"click": {"window": f"{CLICK_WINDOW_MS // MINUTE}m"}},
        "features": features,
        "history": {"max_units": simulation.max_units, "lookback": "365d"},
    }
