import json
import sys
from datetime import UTC, date, datetime

import polars as pl
import pytest
import yaml
from typer.testing import CliRunner

from ctxunits.jobs.build import build
from ctxunits.jobs.cli import app, main
from ctxunits.jobs.config import load_config, parse_config
from ctxunits.jobs.init import init
from ctxunits.jobs.serving.batches import score_shards
from ctxunits.jobs.status import status
from ctxunits.jobs.train import retrain, train
from ctxunits.model.training import evaluate
from ctxunits.pipelines.simulator import Simulation, simulate

pytestmark = pytest.mark.slow

TRAINING = {
    "epochs": 1,
    "device": "cpu",
    "learning_rate": "1e-3",
    "options": {"embeddings": {"item_rows": 100, "rows": 100}},
}


def write_config(folder, **training):
    file = folder / "pipeline.yaml"
    written = yaml.safe_load(file.read_text()) | {"training": TRAINING | training}
    file.write_text(yaml.safe_dump(written))
    return file


def shop(folder, days):
    simulate(folder, Simulation(days=days, requests=60, users=30, items=40, pool=10, max_units=3))
    return load_config(write_config(folder))


def test_retraining_takes_each_new_day_once_and_compares_on_a_held_out_one(tmp_path):
    config, runs = shop(tmp_path, days=4), tmp_path / "runs"
    build(config, [date(2026, 3, day) for day in (1, 2, 3)])
    first = retrain(config, runs)
    assert (first["old"], list(first["data"]["train"]["versions"])) == (None, ["2026-03-01"])
    assert retrain(config, runs) is None

    build(config, [date(2026, 3, 4)])
    second = retrain(config, runs)
    assert list(second["data"]["train"]["versions"]) == ["2026-03-02"]
    for name, run in {"old": first["run"], "new": second["run"]}.items():
        held_out = evaluate(config.output, run, ("2026-03-04", None), device="cpu")
        assert second[name]["logloss"] == held_out["logloss"]
    assert json.loads((runs / "2026-03-04" / "comparison.json").read_text()) == second


def test_retraining_holds_out_no_immature_day_and_returns_to_a_late_one(tmp_path):
    config, runs = shop(tmp_path, days=7), tmp_path / "runs"
    slow = config.actions["click"].model_copy(update={"window": 4 * 3_600_000})
    config = config.model_copy(update={"actions": config.actions | {"click": slow}})
    evening = datetime(2026, 3, 6, 23, tzinfo=UTC)
    build(config, [date(2026, 3, day) for day in (1, 3, 4, 5, 6)], as_of=evening)
    assert status(config, evening)[5].state == "immature"
    first = retrain(config, runs)["data"]
    assert list(first["train"]["versions"]) == ["2026-03-01", "2026-03-03"]
    assert list(first["test"]["versions"]) == ["2026-03-05"]

    build(config, [date(2026, 3, day) for day in (2, 6)])
    second = retrain(config, runs)["data"]
    assert list(second["train"]["versions"]) == ["2026-03-02", "2026-03-04"]


def test_current_moves_only_to_a_model_that_is_no_worse(tmp_path):
    config, runs = shop(tmp_path, days=5), tmp_path / "runs"
    found = []
    for day, changes in {3: {}, 4: {"learning_rate": 5, "warmup_steps": 0, "ema": 0}}.items():
        build(config, [date(2026, 3, earlier + 1) for earlier in range(day)])
        found.append(retrain(config, runs, **changes))
        assert (runs / "current").readlink().name == "2026-03-03"
    assert (found[0]["against"], found[1]["current"]) == (None, found[0]["run"])
    assert found[1]["against"]["logloss"]["low"] > 0
    assert 1 < found[1]["against"]["users"] <= 30

    # Back to the first model, to learn further, and with the ruined one as the one to beat.
    (runs / "2026-03-04").rename(runs / "ruined")
    (runs / "current").unlink()
    (runs / "current").symlink_to("ruined")
    build(config)
    assert retrain(config, runs)["against"]["no_worse"]
    assert (runs / "current").readlink().name == "2026-03-05"


def test_the_commands_train_and_evaluate(tmp_path):
    config, run = shop(tmp_path, days=1), tmp_path / "run"
    build(config)

    def command(*words):
        return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False).stdout

    trained = command("train", config.file, "--out", run, "--seed", 3, "--kernels", "torch")
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["seed"] == 3
    assert f"{metrics['valid']['auc']:.4f}" in trained
    assert parse_config(json.loads((run / "pipeline.json").read_text())).sources == config.sources
    test = json.loads(command("evaluate", config.file, run, "--json"))
    assert test["gauc"] == metrics["test"]["gauc"]
    assert "domain search" in command("evaluate", config.file, run, "--day", "2026-03-01")
    decided = command("evaluate", config.file, run, "--against", run, "--importance")
    for words in ("NDCG", "+0.0000 to +0.0000", "This run is no worse", "  item_statistics.shown"):
        assert words in decided


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"epochs": 0}, "pipeline.yaml: training.epochs: must be above 0"),
        ({"epoch": 1}, "pipeline.yaml: training.epoch: unknown key"),
        ({"options": {"depth": 1}}, "pipeline.yaml: training.options.depth: unknown option"),
        ({"device": "cuda:99"}, "there is no cuda:99"),
        ({}, "run `ctxunits build` first"),
    ],
)
def test_a_wrong_request_is_one_line_and_exit_2(tmp_path, monkeypatch, capsys, training, message):
    shop(tmp_path, days=1)
    file = write_config(tmp_path, **training)
    monkeypatch.setattr(sys, "argv", ["ctxunits", "train", str(file), "--out", f"{tmp_path}/run"])
    with pytest.raises(SystemExit, match="2"):
        main()
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("preset", "logs", "metric", "item_click_rate"),
    [
        ("metarank", "ranklens/events.jsonl.gz", "gauc", 0.749),
        ("kuairand", "kuairand", "auc", 0.669),
    ],
)
def test_a_short_run_beats_the_item_click_rate(
    data, tmp_path, preset, logs, metric, item_click_rate
):
    init([str(data / logs)], preset, tmp_path / "pipeline.yaml")
    config = load_config(tmp_path / "pipeline.yaml")
    build(config)
    assert train(config, tmp_path / "run", max_steps=140)["test"][metric] > item_click_rate


def test_train_takes_a_config_its_file_or_a_lake(tmp_path):
    config = shop(tmp_path, days=3)
    build(config)
    calls = {
        "config": (config,),
        "file": (config.file,),
        "lake": (tmp_path / "lake", config.training),
    }
    found = [train(data, tmp_path / n, *rest, epochs=2) for n, (data, *rest) in calls.items()]
    assert [metrics["steps"] for metrics in found] == [2, 2, 2]
    assert found[0]["test"] == found[1]["test"] == found[2]["test"]
    assert [(tmp_path / name / "pipeline.json").exists() for name in calls] == [True, True, False]
    for name in ("config", "lake"):
        score_shards(tmp_path / name, config.output, tmp_path / f"{name}.parquet")
    assert pl.read_parquet(tmp_path / "lake.parquet").equals(
        pl.read_parquet(tmp_path / "config.parquet")
    )
