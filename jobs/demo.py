"""The whole product in one call: simulate logs, build and validate them, and train on them."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.report import report
from ctxunits.jobs.train import train
from ctxunits.model.training.metrics import auc
from ctxunits.pipelines.simulator import Simulation, read_truth, simulate

EPOCHS = 3


@dataclass(frozen=True)
class Demo:
    config: Path
    report: str
    run: Path
    metrics: dict[str, Any]
    best_auc: float | None
    """The AUC of the simulator's true click probabilities on the test day."""


def demo(folder: str | os.PathLike[str], simulation: Simulation | None = None) -> Demo:
    folder = Path(folder)
    print(f"Simulating logs in {folder}", file=sys.stderr)
    logs = simulate(folder, simulation)
    config = load_config(logs.config)
    build(config)
    metrics = train(config, folder / "run", epochs=EPOCHS)
    truth = read_truth(folder, logs.days[-1])
    best_auc = auc(truth["probability"].to_numpy(), truth["clicked"].to_numpy())
    return Demo(logs.config, report(config), folder / "run", metrics, best_auc)
