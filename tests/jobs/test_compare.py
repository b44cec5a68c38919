import csv
import json
import shutil

import pytest
import torch
import yaml
from typer.testing import CliRunner

from ctxunits.jobs.build import build
from ctxunits.jobs.cli import app
from ctxunits.jobs.compare import compare, load_comparison
from ctxunits.jobs.config import load_config
from ctxunits.model.export.samples import random_batch
from ctxunits.model.training import load_network
from ctxunits.pipelines.simulator import Simulation, simulate
from ctxunits.schemas.errors import ConfigError

pytestmark = pytest.mark.slow

SMALL = {"max_steps": 3, "device": "cpu", "options": {"embeddings": {"item_rows": 64, "rows": 16}}}
ENTRIES = {
    "base": {"training": {"model": "base"}},
    "unidot": {"training": {"model": "unidot", "options": {"paths": {"count": 2}}}},
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    simulation = Simulation(days=3, requests=60, users=20, items=40, pool=10, max_units=4)
    config = simulate(tmp_path_factory.mktemp("shop"), simulation).config
    build(load_config(config))
    return config


def write(folder, shop, entries=ENTRIES, **keys):
    written = {"config": str(shop), "seeds": [0, 1], "training": SMALL, "entries": entries} | keys
    (folder / "compare.yaml").write_text(yaml.safe_dump(written, sort_keys=False))
    return folder / "compare.yaml"


@pytest.fixture(scope="module")
def compared(shop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    arguments = ["compare", str(write(folder, shop)), "--out", str(folder / "out")]
    return folder, CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_the_table_holds_what_the_runs_measured(compared):
    folder, printed = compared
    out = folder / "out"
    aucs = {
        name: [
            json.loads((out / f"runs/{name}/seed-{s}/metrics.json").read_text())["test"]["auc"]
            for s in (0, 1)
        ]
        for name in ENTRIES
    }
    base, unidot = csv.DictReader((out / "comparison.csv").read_text().splitlines())
    assert aucs["base"][0] != aucs["base"][1]
    assert float(base["auc"]) == pytest.approx(sum(aucs["base"]) / 2)
    assert float(unidot["auc_difference"]) == pytest.approx(
        (sum(aucs["unidot"]) - sum(aucs["base"])) / 2
    )
    assert float(unidot["flops_per_candidate"]) > float(base["flops_per_candidate"]) > 0
    assert (out / "comparison.md").read_text() in printed
    assert (out / "comparison.png").read_bytes().startswith(b"\x89PNG")


def test_it_trains_only_what_is_missing_and_workers_agree(compared, tmp_path):
    folder, out = compared[0], shutil.copytree(compared[0] / "out", tmp_path / "out")
    before = json.loads((out / "runs/base/seed-1/trial.json").read_text())
    shutil.rmtree(out / "runs/base/seed-1")
    shutil.rmtree(out / "runs/unidot/seed-0/checkpoints")
    compare(folder / "compare.yaml", out, workers=2)
    after = json.loads((out / "runs/base/seed-1/trial.json").read_text())
    assert after["test"] == pytest.approx(before["test"], abs=1e-3)
    assert not (out / "runs/unidot/seed-0/checkpoints").exists()


@pytest.mark.parametrize(
    ("name", "value"), [("learning_rate", 0.0001), ("max_steps", 2), ("accumulate", 2)]
)
def test_a_changed_entry_is_not_taken_for_the_finished_one(compared, shop, tmp_path, name, value):
    file = write(tmp_path, shop, {"base": {"training": {"model": "base", name: value}}})
    with pytest.raises(ConfigError, match=f"its {name} is .*, not {value}"):
        compare(file, compared[0] / "out")


def test_a_trial_goes_on_when_its_limit_is_raised(compared, shop, tmp_path):
    out = shutil.copytree(compared[0] / "out", tmp_path / "out")
    entries = {"base": {"training": {"model": "base", "max_steps": 4, "patience": 9}}}
    compare(write(tmp_path, shop, entries, seeds=[0]), out)
    assert json.loads((out / "runs/base/seed-0/metrics.json").read_text())["steps"] == 4


def test_either_path_of_a_trained_run_serves_alone(compared):
    network, schema, _ = load_network(compared[0] / "out/runs/unidot/seed-0")
    batch, alone = random_batch([[3, 2, 4]], schema), []
    both = network(batch).click
    for network.serve in ("first", "second"):
        alone.append(network(batch).click)
    assert not torch.equal(*alone)
    torch.testing.assert_close(both, sum(alone) / 2)


def test_models_get_the_same_losses_unless_told_otherwise(shop, tmp_path):
    told = {"training": {"model": "unidot", "options": {"heads": {"delay_weight": 0.5}}}}
    shared = {"options": {"heads": {"exposure_weight": 0}}}
    entries, _ = load_comparison(write(tmp_path, shop, ENTRIES | {"told": told}, training=shared))
    base, unidot, told = (entry.training.options["heads"] for entry in entries)
    assert base == unidot == told | {"delay_weight": 0}
    assert (base["exposure_weight"], told["delay_weight"]) == (0, 0.5)


@pytest.mark.parametrize(
    ("entries", "keys", "message"),
    [
        ({"a": {"training": {"modle": "base"}}}, {}, "entries.a.training.modle: unknown key"),
        ({"a": {"training": {"options": {"widht": 8}}}}, {}, "entries.a.training: widht: unknown"),
        ({"a": {"training": {"options": {"heads": {"given": "x"}}}}}, {}, "no action is named"),
        ({"a": {"training": {"seed": 4}}}, {}, "list the seeds"),
        ({"../a": {}}, {}, "should match pattern"),
        ({"a": {}}, {"seeds": [1, 1]}, "seeds: a seed is repeated"),
        ({}, {}, "entries"),
    ],
)
def test_a_wrong_file_is_refused_before_any_training(shop, tmp_path, entries, keys, message):
    with pytest.raises(ConfigError, match=message):
        compare(write(tmp_path, shop, entries, **keys), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_lightgbm_and_a_model_of_ones_own_are_measured_on_the_same_rows(shop, tmp_path, capsys):
    entries = {
        "own": {"training": {"model": "examples.gated:Gated"}},
        "trees": {"training": {"model": "lightgbm", "options": {"min_data_in_leaf": 10}}},
    }
    file = write(tmp_path, shop, entries, seeds=[0])
    own, trees = compare(file, tmp_path / "out")
    assert {"own, seed 0:", "trees, seed 0:"} <= set(capsys.readouterr().err.splitlines())
    assert trees.metrics["auc"].mean > 0.55
    assert trees.differences["auc"].mean == trees.metrics["auc"].mean - own.metrics["auc"].mean
    assert compare(file, tmp_path / "out") == [own, trees]

    entries["trees"]["training"]["options"] = {"leaves": 3}
    with pytest.raises(ConfigError, match=r"entries\.trees\.training: leaves: unknown option"):
        load_comparison(write(tmp_path, shop, entries))
