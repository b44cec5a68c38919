"""Builds the lakes that the comparison files in this folder name."""

import os
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import yaml

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.init import init
from ctxunits.model.training.metrics import auc
from ctxunits.pipelines.simulator import Simulation, read_truth, simulate

SHOP = Simulation(max_units=16)
SHOPS = {"shop": SHOP} | {f"lost-{n}": replace(SHOP, lost_exposures=n / 100) for n in (20, 40)}
SHARD_SIZES = (5, 10)
PRESETS = {"ranklens": "metarank", "kuairand": "kuairand"}


def build_public(name: str, folder: Path) -> None:
    config = folder / name / "pipeline.yaml"
    if not config.exists():
        config.parent.mkdir(parents=True, exist_ok=True)
        init([Path(os.environ["CTXUNITS_DATA"], name)], PRESETS[name], config)
    build(load_config(config))


def build_simulated(folder: Path) -> dict[str, float | None]:
    """Returns the AUC of the true click probabilities on each shop's test day."""
    best = {}
    for name, simulation in SHOPS.items():
        config = folder / name / "pipeline.yaml"
        if not config.exists():
            simulate(config.parent, simulation)
        reason = "exposures are lost on purpose" if simulation.lost_exposures else None
        build(load_config(config), override=reason)
        truth = read_truth(config.parent, simulation.start + timedelta(simulation.days - 1))
        best[name] = auc(truth["probability"].to_numpy(), truth["clicked"].to_numpy())

    written = yaml.safe_load((folder / "shop" / "pipeline.yaml").read_bytes())
    for size in SHARD_SIZES:
        config = folder / "shop" / f"shard-{size}.yaml"
        changes = {"output": f"lake-shard-{size}", "targets": {"max_items": size}}
        config.write_text(yaml.safe_dump(written | changes, sort_keys=False), encoding="utf-8")
        build(load_config(config))
    return best
