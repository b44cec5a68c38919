"""Builds the lakes of the experiments. Each function returns the folder of its `pipeline.yaml`."""

import os
from dataclasses import replace
from pathlib import Path

import yaml

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.init import init
from ctxunits.pipelines.simulator import WORKLOADS, Simulation, simulate

WORLDS = {
    "shop": replace(WORKLOADS["small"], max_units=16),
    "cafes": replace(WORKLOADS["cafes"], max_units=16),
}
PRESETS = {"ranklens": "metarank", "kuairand": "kuairand"}
LOST_PERCENTS, SHARD_SIZES = (20, 40), (5, 10)


def build_public(name: str, out: Path) -> Path:
    config = out / name / "pipeline.yaml"
    if not config.exists():
        config.parent.mkdir(parents=True, exist_ok=True)
        init([Path(os.environ["CTXUNITS_DATA"], name)], PRESETS[name], config)
    build(load_config(config))
    return config.parent


def build_simulated(folder: Path, simulation: Simulation) -> Path:
    if not (folder / "pipeline.yaml").exists():
        simulate(folder, simulation)
    reason = "exposures are lost on purpose" if simulation.lost_exposures else None
    build(load_config(folder / "pipeline.yaml"), override=reason)
    return folder


def build_curves(out: Path) -> Path:
    """Builds the shop, and the variants of it that `curves.yaml` names."""
    shop = build_simulated(out / "shop", WORLDS["shop"])
    for lost in LOST_PERCENTS:
        build_simulated(out / f"lost-{lost}", replace(WORLDS["shop"], lost_exposures=lost / 100))
    written = yaml.safe_load((shop / "pipeline.yaml").read_bytes())
    for size in SHARD_SIZES:
        config = shop / f"shard-{size}.yaml"
        changes = {"output": f"lake-shard-{size}", "targets": {"max_items": size}}
        config.write_text(yaml.safe_dump(written | changes, sort_keys=False), encoding="utf-8")
        build(load_config(config))
    return shop
