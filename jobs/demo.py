"""The whole product in one call: simulate logs, build and validate them, and train on them."""

import json
import os
import shlex
import sys
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.report import report
from ctxunits.jobs.train import train
from ctxunits.model.training.metrics import auc
from ctxunits.pipelines.simulator import Simulation, read_truth, simulate
from ctxunits.schemas.config import Config

EPOCHS = 3


@dataclass(frozen=True)
class Demo:
    config: Path
    report: str
    run: Path
    metrics: dict[str, Any]
    best_auc: float | None
    """The AUC of the simulator's true click probabilities on the test day."""
    serve_command: str
    curl_command: str
    """A request to that server, from the morning after the last simulated day."""


def demo(folder: str | os.PathLike[str], simulation: Simulation | None = None) -> Demo:
    folder = Path(folder)
    print(f"Simulating logs in {folder}", file=sys.stderr)
    logs = simulate(folder, simulation)
    config = load_config(logs.config)
    build(config)
    metrics = train(config, folder / "run", epochs=EPOCHS)
    truth = read_truth(folder, logs.days[-1])
    best_auc = auc(truth["probability"].to_numpy(), truth["clicked"].to_numpy())
    run = folder / "run"
    serve = shlex.join(["ctxunits", "serve", str(run.absolute()), "--lake", config.output])
    curl = shlex.join(
        ["curl", "http://127.0.0.1:8000/score", "-d", _request(config, logs.days[-1])]
    )
    return Demo(logs.config, report(config), run, metrics, best_auc, serve, curl)


def _request(config: Config, last: date) -> str:
    """Returns as JSON two items of the last search that a known user made, asked for again."""
    (path,) = config.sources["search"].path
    shown = pl.read_parquet(path.replace("{day}", str(last))).drop_nulls("uid")
    rows = shown.filter(req=shown["req"].max()).unique("sku", maintain_order=True).head(2)
    fields = rows.select("uid", "query", "device", surface=pl.lit("search")).row(0, named=True)
    candidates = rows.select("sku", "category", "price").to_dicts()
    fields["ts"] = f"{last + timedelta(1)}T09:00:00Z"
    return json.dumps({"fields": fields, "candidates": candidates})
