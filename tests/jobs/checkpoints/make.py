"""Writes small checkpoints of today's format: `python -m tests.jobs.checkpoints.make`.

Run it once for each new format version, and leave those of released versions as they are.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch

from ctxunits.jobs.train import train
from ctxunits.model.loader import ShardLoader
from ctxunits.model.training import load_network
from ctxunits.model.training.checkpoints import FORMAT_VERSION, Checkpoint
from tests.jobs.shop import Shop

_TABLES = {"embeddings": {"size": 4, "item_rows": 16, "rows": 8}}
MODELS = {
    "unicon": _TABLES | {"width": 16, "expert_size": 16, "experts": 2, "heads": {"hidden": 8}},
    "unidot": _TABLES | {"layers": 1, "readout_size": 8, "heads": {"hidden": 8}},
}


def scores(run, lake):
    """The click logits of the fourth day's candidates, by example."""
    network, found = load_network(run).network, {}
    with torch.no_grad():
        for batch in ShardLoader(lake, days=("2026-03-04", "2026-03-04"), max_tokens=1):
            found[str(int(batch.example_ids[0]))] = network(batch).click.flatten().tolist()
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        shop = Shop(folder).trade(1, 2, 3, 4)
        shop.build()
        for model, options in MODELS.items():
            run, target = (
                Path(folder, model),
                Path(__file__).with_name(f"v{FORMAT_VERSION}") / model,
            )
            train(shop.config, run, model=model, options=options, epochs=2, warmup_steps=0)
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(Checkpoint.best(run).path, target)
            (target / "scores.json").write_text(json.dumps(scores(target, shop.config.output)))
