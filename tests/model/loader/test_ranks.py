"""Two real processes on gloo, each with two DataLoader workers."""

import json
import os
import subprocess
import sys
from datetime import date, timedelta

import pytest
import torch
import torch.distributed as distributed
from torch.utils.data import DataLoader

from ctxunits.model.loader import ShardLoader
from tests.pipelines.shards.made import DAY, START, make_units, publish, to_timelines

pytestmark = pytest.mark.slow


def run_rank(folder, rank):
    """Every step waits for the other rank, as training does, so unequal step counts would hang."""
    distributed.init_process_group(
        "gloo", f"file://{folder}/group", timedelta(minutes=10), world_size=2, rank=rank
    )

    def run(batches, steps=None):
        taken = []
        for batch in batches:
            distributed.all_reduce(torch.ones(1))
            taken.append(batch.example_ids.tolist())
            if len(taken) == steps:
                break
        distributed.barrier()
        return taken

    one_shard = ShardLoader(f"{folder}/one shard", max_tokens=500)
    stopped = ShardLoader(f"{folder}/one shard", max_tokens=500)
    found = {
        "workers": run(DataLoader(one_shard, batch_size=None, num_workers=2)),
        "evaluation": run(ShardLoader(f"{folder}/five days", max_tokens=1, shuffle=False)),
        "stopped": run(stopped, steps=4),
        "state": stopped.state_dict(),
    }
    print(json.dumps(found))
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    assert len(publish(folder / "one shard", to_timelines(make_units(0))).shards) == 1
    unit = next(unit for unit in make_units(0) if unit["day"])
    item = unit["items"][0] | {"candidate": False}
    for day in range(5):
        time = {"time": START + day * DAY}
        request = unit | time | {"known": time["time"], "day": date(2026, 3, day + 1)}
        units = [request | {"user_id": f"u{user}", "items": [item | time]} for user in range(9)]
        publish(folder / "five days", to_timelines(units))
    return folder


@pytest.fixture(scope="module")
def ranks(folder, pytestconfig):
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.model.loader.test_ranks", folder, str(rank)],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        return [json.loads(process.communicate(timeout=900)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def examples(*runs):
    return sorted(example for run in runs for batch in run for example in batch)


def alone(lake, state=None):
    loader = ShardLoader(lake, max_tokens=500)
    if state:
        loader.load_state_dict(state)
    return [batch.example_ids.tolist() for batch in loader]


def test_one_shard_feeds_two_ranks_of_two_workers_for_equal_steps(folder, ranks):
    steps = zip(*(rank["workers"] for rank in ranks), strict=True)
    assert [batch for step in steps for batch in step if batch] == alone(folder / "one shard")


def test_five_days_of_nine_examples_are_each_evaluated_once(ranks):
    first, second = (rank["evaluation"] for rank in ranks)
    assert len(first) == len(second) == 23
    assert second[-1] == []
    assert len(examples(first, second)) == len(set(examples(first, second))) == 45


def test_one_process_finishes_the_epoch_that_two_ranks_began(folder, ranks):
    assert ranks[0]["state"] == ranks[1]["state"]
    rest = alone(folder / "one shard", ranks[0]["state"])
    assert examples(*(r["stopped"] for r in ranks), rest) == examples(alone(folder / "one shard"))


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
