import json
import shutil
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ctxunits.model.checksums import read_json, with_checksum
from ctxunits.model.kernels import backend
from ctxunits.model.loader import ShardLoader
from ctxunits.model.networks.unicon import UniCon
from ctxunits.model.training import evaluate, load_network, train
from ctxunits.model.training.acceleration import RECOMPILE_LIMIT, accelerate
from ctxunits.model.training.checkpoints import Checkpoint
from ctxunits.model.training.metrics import auc
from ctxunits.model.training.monitor import DivergedError
from ctxunits.pipelines.simulator import read_truth
from ctxunits.schemas.errors import ConfigError, InputError
from tests.model.training.runs import QUICK, assert_same_weights, last_weights, quick

pytestmark = pytest.mark.slow


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def test_metrics_are_those_of_the_best_checkpoint_on_the_test_day(config, unbroken):
    test = metrics_of(unbroken)["test"]
    [batch] = ShardLoader(config.output, days="2026-03-05")
    with torch.no_grad():
        predictions = load_network(unbroken).network(batch)
    shown = batch.labels.exposed
    clicked = batch.labels.actions[shown, 0].numpy()
    placed = predictions.click_at(batch.labels.positions)[shown].numpy()
    anywhere = predictions.click[shown, 0].numpy()
    truth = read_truth(Path(config.file).parent, date(2026, 3, 5))

    assert (test["rows"], test["positives"]) == (len(truth), np.sum(truth["clicked"].to_numpy()))
    assert test["auc"] == pytest.approx(auc(placed, clicked), abs=1e-4)
    assert test["without_position"]["auc"] == pytest.approx(auc(anywhere, clicked), abs=1e-4)
    assert list(test["by_domain"]) == ["feed", "search"]
    assert list(test["by_history"]) == ["0", "1-3", "4-15"]
    for grouping in ("by_domain", "by_history"):
        assert sum(part["rows"] for part in test[grouping].values()) == test["rows"]
    lengths = (batch.example_offsets.diff() - 1).repeat_interleave(batch.labels.offsets.diff())
    assert test["by_history"]["0"]["rows"] == (lengths[shown] == 0).sum()


def test_evaluate_gives_the_metrics_of_training_again(lake, unbroken):
    metrics = metrics_of(unbroken)
    assert evaluate(lake, unbroken, device="cpu")["logloss"] == metrics["test"]["logloss"]
    valid = evaluate(lake, unbroken, ("2026-03-04", "2026-03-04"), device="cpu")
    assert valid["logloss"] == metrics["valid"]["logloss"]
    assert not valid["overlaps_training"]
    assert evaluate(lake, unbroken, ("2026-03-03", None), device="cpu")["overlaps_training"]


def test_tensorboard_has_losses_speed_and_validation(unbroken):
    board = EventAccumulator(str(unbroken / "tensorboard")).Reload()
    assert {"train/click", "speed/tokens_per_second", "speed/data_wait"} < {
        *board.Tags()["scalars"]
    }
    best = min(event.value for event in board.Scalars("valid/logloss"))
    assert best == pytest.approx(metrics_of(unbroken)["valid"]["logloss"])


def test_a_run_stopped_again_and_again_reaches_the_same_weights(lake, tmp_path):
    options = quick(optimizer="muon", reset_embeddings=True, accumulate=2)
    whole = train(lake, tmp_path / "whole", options)["steps"]
    for steps in (1, whole // 2, whole // 2 + 1, None):
        train(lake, tmp_path / "parts", replace(options, max_steps=steps))
    assert_same_weights(tmp_path / "parts", tmp_path / "whole")


def test_a_resumed_run_keeps_the_data_that_it_started_on(config, unbroken, tmp_path):
    lake = shutil.copytree(config.output, tmp_path / "lake")
    train(lake, tmp_path / "run", quick(max_steps=3))
    (tmp_path / "run" / "metrics.json").unlink()
    (lake / "days" / "2026-03-02.json").unlink()
    train(lake, tmp_path / "run", QUICK)
    assert_same_weights(tmp_path / "run", unbroken)
    with pytest.raises(ConfigError, match="finished run on other data"):
        train(lake, tmp_path / "run", QUICK)


def test_a_finished_run_does_not_pass_for_one_with_another_validation_day(lake, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    file = Checkpoint.latest(run).path / "checkpoint.json"
    stored = read_json(file)
    stored["split"]["valid"]["versions"]["2026-03-04"] = "since-replaced"
    file.write_text(json.dumps(with_checksum(stored)))
    with pytest.raises(ConfigError, match="finished run on other data"):
        train(lake, run, QUICK)


def test_a_run_is_not_resumed_with_other_settings(lake, unbroken):
    with pytest.raises(ConfigError, match="its seed is 0, not 1"):
        train(lake, unbroken, quick(seed=1))
    with pytest.raises(ConfigError, match="its days is"):
        train(lake, unbroken, QUICK, days=("2026-03-02", None))


def test_two_runs_cannot_share_a_folder(lake, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(ConfigError, match="another process"):
        train(lake, tmp_path, QUICK)


def test_recomputing_activations_changes_no_weight(lake, unbroken, tmp_path):
    train(lake, tmp_path, quick(recompute=True))
    assert_same_weights(tmp_path, unbroken, 1e-5)


def test_training_stops_once_validation_stops_improving(lake, tmp_path):
    metrics = train(
        lake, tmp_path, quick(epochs=50, patience=2, validate_every=2, learning_rate=0.3)
    )
    losses = [e["valid"]["logloss"] for e in Checkpoint.latest(tmp_path).run.progress.validations]
    assert losses.index(min(losses)) == len(losses) - 3
    assert metrics["valid"]["logloss"] == min(losses)
    assert metrics["best_step"] < metrics["steps"]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


@pytest.mark.slow
def test_short_epochs_go_on_by_default_unless_the_weights_are_trained_already(lake, tmp_path):
    def epochs(name, **options):
        settings = quick(epochs=None, patience=20, max_tokens=2**20)
        train(lake, tmp_path / name, settings, **options)
        return Checkpoint.latest(tmp_path / name).run.progress.epoch

    assert epochs("new", days=(None, "2026-03-04")) == 16
    assert epochs("continued", start_from=tmp_path / "new") == 4


def test_a_loss_that_is_not_finite_names_its_batch_and_is_never_saved(lake, tmp_path, monkeypatch):
    seen, losses = [], UniCon.losses

    def spoiled(network, batch):
        seen.append(int(batch.example_ids[0]))
        terms = losses(network, batch)
        if len(seen) == 4:
            terms["click"] = terms["click"]._replace(total=terms["click"].total * torch.inf)
        return terms

    monkeypatch.setattr(UniCon, "losses", spoiled)
    with pytest.raises(DivergedError, match="loss is not finite at step 2, in batch 3 of") as error:
        train(lake, tmp_path, quick(accumulate=2, checkpoint_every=1))
    assert str(seen[3]) in str(error.value)
    assert all(weight.isfinite().all() for weight in last_weights(tmp_path).values())


def test_a_later_day_continues_from_an_earlier_checkpoint(lake, tmp_path):
    train(lake, tmp_path / "old", quick(epochs=1), days=(None, "2026-03-04"))
    frozen = quick(epochs=1, learning_rate=1e-12, embedding_learning_rate=0, ema=0.999)
    metrics = train(lake, tmp_path / "new", frozen, start_from=tmp_path / "old")
    assert list(metrics["data"]["train"]["versions"]) == ["2026-03-03"]
    old, new = last_weights(tmp_path / "old"), last_weights(tmp_path / "new")
    assert all(torch.equal(old[name], new[name]) for name in old if "table" in name)
    torch.testing.assert_close(old, new, rtol=0, atol=0.01)

    with pytest.raises(InputError, match="no new day"):
        train(lake, tmp_path / "again", QUICK, start_from=tmp_path / "new")
    with pytest.raises(ConfigError, match="reset_embeddings"):
        train(lake, tmp_path / "reset", quick(reset_embeddings=True), start_from=tmp_path / "old")


def test_training_and_loading_leave_the_process_as_it_was(lake, unbroken, tmp_path):
    state = torch.get_rng_state()
    with backend.chosen("triton"):
        train(lake, tmp_path, quick(max_steps=1))
        evaluate(lake, unbroken, device="cpu")
        load_network(unbroken)
        assert backend.uses_triton(torch.device("cpu"))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_compilers_settings_last_only_as_long_as_the_training(unbroken):
    before = torch._dynamo.config.recompile_limit
    with accelerate(load_network(unbroken).network, compile=True, recompute=False):
        assert torch._dynamo.config.recompile_limit == RECOMPILE_LIMIT != before
    assert torch._dynamo.config.recompile_limit == before


def test_long_histories_do_not_crowd_out_the_targets_whose_ids_are_counted(
    lake, tmp_path, monkeypatch
):
    monkeypatch.setattr("ctxunits.model.training.trainer.SCALER_TOKENS", 4096)
    train(lake, tmp_path, quick(max_tokens=2048, max_steps=1, options={"width": 16}))
    network = load_network(tmp_path).network
    queries = network.tokenizer.embeddings.context.encoders["of_query"].table.weight
    assert (queries.std(1) > 0.1).sum() >= 6
