"""Training in real processes: two ranks on gloo, a killed run, and a host with no data engine."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from ctxunits.model.loader import ShardLoader
from ctxunits.model.training import train
from ctxunits.model.training.id_tables import place_network
from tests.model.training.runs import assert_same_weights, quick

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1"]
ROUNDING = 1e-4
RECIPE = {"reset_embeddings": True, "max_tokens": 3800}
SIF = RECIPE | {"model": "sif", "max_steps": 4}

# The caller's group carries no CPU tensors, as a plain NCCL group does not.
TWO_RANKS = f"""
import sys, torch
from ctxunits.model.training import train
from ctxunits.model.training.ranks import join_ranks
from tests.model.training.runs import quick
from tests.model.training.test_processes import check_sharded_lookups

lake, out = sys.argv[1:]
torch.distributed.init_process_group("cuda:gloo")
with join_ranks("cpu") as ranks:
    check_sharded_lookups(ranks)
    options = {RECIPE} | {{"accumulate": 2}}
    train(lake, out + "/copied", quick(**options))
    train(lake, out + "/sharded", quick(**options, shard_embeddings=True))
    train(lake, out + "/stopped", quick(**options, shard_embeddings=True, max_steps=2))
    train(lake, out + "/sif", quick(**{SIF} | {{"accumulate": 2, "max_steps": 2}}))
torch.distributed.destroy_process_group()
"""

WATCHED_COMMAND = """
import gc, torch
from ctxunits.jobs.cli import main

def leave(destroy=torch.distributed.destroy_process_group):
    alive = [o for o in gc.get_objects() if type(o) is torch.nn.parallel.DistributedDataParallel]
    print(f"left with {len(alive)} DDP modules")
    destroy()

torch.distributed.destroy_process_group = leave
main()
"""

BARE_HOST = """
import sys
sys.modules.update(dict.fromkeys(["polars", "pyspark", "deltalake", "great_expectations"]))
from ctxunits.jobs.cli import main
main()
"""

KILLED_IN_A_CHECKPOINT = """
import itertools, os, signal
writes, sync = itertools.count(1), os.fsync
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(writes) == 11 else sync(file)
"""


def write_config(config, folder, training):
    written = yaml.safe_load(Path(config.file).read_text())
    written |= {"output": config.output, "training": asdict(training)}
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(written))
    return folder / "pipeline.yaml"


def check_sharded_lookups(ranks):
    """Runs on each rank: a sharded table acts as a whole one does, even on a rank with no ids."""
    torch.manual_seed(ranks.rank)
    ids = torch.randint(7, (12 * ranks.rank,))
    found = []
    for sharded in (False, True):
        network = nn.Sequential(nn.Embedding(7, 3, sparse=True))
        [table] = place_network(network, ranks, sharded)
        table.draw(1.0, seed=0)
        vectors = network[0](ids)
        vectors.square().sum().backward()
        gradient = torch.zeros_like(table.weight).index_add_(0, *table.take_gradient())
        found.append((vectors, gradient))
    (whole_vectors, whole_gradient), (vectors, gradient) = found
    assert len(table.weight) == 3 + ranks.rank
    assert whole_gradient.any()
    torch.testing.assert_close(vectors, whole_vectors)
    torch.testing.assert_close(gradient, whole_gradient[table.rows.start : table.rows.stop])


@pytest.fixture(scope="module")
def runs(lake, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    (out / "two_ranks.py").write_text(TWO_RANKS)
    command = [*TORCHRUN, out / "two_ranks.py", lake, out]
    subprocess.run(command, env=ENVIRONMENT, check=True, timeout=600)
    train(lake, out / "one", quick(accumulate=4, **RECIPE))
    return out


def test_one_of_the_two_ranks_runs_out_of_batches(lake):
    days = ("2026-03-01", "2026-03-03")
    assert len(ShardLoader(lake, days=days, max_tokens=RECIPE["max_tokens"])) % 2


@pytest.mark.parametrize("tables", ["copied", "sharded"])
def test_two_ranks_reach_the_weights_and_metrics_of_one(runs, tables):
    assert_same_weights(runs / tables, runs / "one", ROUNDING)
    two, one = (json.loads((runs / n / "metrics.json").read_text()) for n in (tables, "one"))
    for name in ("rows", "positives", "auc", "gauc", "logloss"):
        assert two["test"][name] == pytest.approx(one["test"][name], abs=ROUNDING)


def test_a_run_of_two_ranks_resumes_on_one(lake, runs):
    assert len(list((runs / "stopped").glob("checkpoints/*/tables-*.pt"))) == 2
    train(lake, runs / "stopped", quick(accumulate=4, **RECIPE))
    assert_same_weights(runs / "stopped", runs / "one", ROUNDING)


def test_the_codebooks_of_sif_hold_across_ranks_accumulation_and_a_resume(lake, runs):
    for name in ("sif", "sif-on-one"):
        train(lake, runs / name, quick(accumulate=4, **SIF))
    assert_same_weights(runs / "sif", runs / "sif-on-one", ROUNDING)


def test_the_command_under_torchrun_drops_ddp_before_it_leaves_the_group(config, tmp_path):
    (tmp_path / "command.py").write_text(WATCHED_COMMAND)
    file = write_config(config, tmp_path, quick(max_steps=1))
    command = [*TORCHRUN, tmp_path / "command.py", "train", file, "--out", tmp_path / "run"]
    printed = subprocess.check_output(command, env=ENVIRONMENT, text=True, timeout=600)
    assert printed.count("left with 0 DDP modules") == 2
    assert printed.count("Metrics:") == 1


def test_a_killed_command_continues_to_the_same_weights_with_no_data_engine(
    config, unbroken, tmp_path
):
    file, run = write_config(config, tmp_path, quick(checkpoint_every=1)), tmp_path / "run"

    def command(script):
        arguments = [sys.executable, "-c", script, "train", file, "--out", run]
        return subprocess.run(arguments, check=False, capture_output=True, text=True)

    assert command(KILLED_IN_A_CHECKPOINT + BARE_HOST).returncode == -signal.SIGKILL
    assert (run / "checkpoints" / "partial").exists()
    resumed = command(BARE_HOST)

    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming" in resumed.stderr
    assert "without position" in resumed.stdout
    assert_same_weights(run, unbroken)
