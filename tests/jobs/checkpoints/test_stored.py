"""A checkpoint of each format version keeps its scores, and can be trained on."""

import json
from pathlib import Path

import pytest

from ctxunits.jobs.train import train
from ctxunits.model.training.checkpoints import FORMAT_VERSION
from tests.jobs.checkpoints.make import MODELS, scores


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_old_checkpoint_scores_as_it_did_and_starts_a_new_run(shop, version, model):
    stored = Path(__file__).with_name(f"v{version}") / model
    shop.trade(1, 2, 3, 4, 5).build()
    expected = json.loads((stored / "scores.json").read_text())
    found = scores(stored, shop.config.output)
    assert len(expected) == 4
    assert found == {key: pytest.approx(logits, abs=1e-5) for key, logits in expected.items()}

    settings = {"model": model, "options": MODELS[model], "epochs": 1}
    metrics = train(shop.config, shop.folder / "run", start_from=stored, **settings)
    assert list(metrics["data"]["train"]["versions"]) == ["2026-03-03"]
