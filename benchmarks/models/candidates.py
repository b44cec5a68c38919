"""Whether UniCon's mean score depends on how many candidates a `Scorer` is sent at once.

python -m benchmarks.models.candidates --out FOLDER

It trains on two simulated shops, of which only one logs its candidates. Then it scores the whole
catalogue for a few users, in a random order and cut into requests of each size.
"""

import argparse
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

from ctxunits import Scorer, build, load_config, train
from ctxunits.pipelines.simulator import Simulation, simulate

POOLS = Simulation(days=5, requests=1000, users=500, items=1500, max_units=8)
SHOPS = {"pools": POOLS, "lists": replace(POOLS, log_candidates=False)}
SIZES = (10, 50, 300, 1500)
USERS = 8


def mean_scores(shop: Path, simulation: Simulation) -> list[float]:
    """The mean click probability of the same users and items, for each size of request."""
    shown = pl.read_parquet(shop / "logs" / "feed" / "*.parquet")
    items = shown.select("sku", "category", "price").unique("sku").sort("sku")
    catalogue = pl.DataFrame({"sku": range(simulation.items)}).cast({"sku": items["sku"].dtype})
    items = catalogue.join(items, on="sku", how="left").sort("sku")
    scorer = Scorer(shop / "run", lake=shop / "lake")
    time = f"{simulation.start + timedelta(simulation.days)}T09:00:00Z"
    scores: dict[int, list[float]] = {size: [] for size in SIZES}
    for user in range(USERS):
        fields = {"uid": user, "ts": time, "surface": "feed", "device": "phone"}
        shuffled = items.sample(fraction=1, shuffle=True, seed=user)
        for size in SIZES:
            for candidates in shuffled.iter_slices(size):
                found = scorer.score({"fields": fields, "candidates": candidates})
                scores[size] += found.click_at(0).tolist()
    return [float(np.mean(scores[size])) for size in SIZES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/candidates"))
    folder = parser.parse_args().out
    rows = []
    for name, simulation in SHOPS.items():
        shop = folder / name
        if not (shop / "pipeline.yaml").exists():
            simulate(shop, simulation)
        config = load_config(shop / "pipeline.yaml")
        build(config)
        calibration = train(config, shop / "run")["test"]["calibration"]
        means = [f"{mean:.4f}" for mean in mean_scores(shop, simulation)]
        rows.append([name, f"{calibration:.3f}", *means])
    for row in ["Trained on", "Calibration", *SIZES], ["---"] * (2 + len(SIZES)), *rows:
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
