import json
import shutil
from collections import Counter
from datetime import UTC, date, datetime
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ctxunits.model.loader import ShardLoader
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import ConfigError, InputError
from tests.pipelines.shards.made import (
    DAY,
    RULES,
    SCHEMA,
    START,
    id_hash,
    make_units,
    publish,
    to_timelines,
    unpack,
)

TIMELINES = to_timelines(make_units(0, users=24))
OPTIONS = {"max_tokens": 600, "lanes": 4, "window_blocks": 2}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    publish(folder, TIMELINES, block_bytes=25_000, shard_bytes=50_000)
    return folder


@pytest.fixture(scope="module")
def examples():
    return {e["id"]: e for e in unpack(Gatherer(TIMELINES, SCHEMA, RULES).batch())}


def open_loader(lake, state=None, **options):
    loader = ShardLoader(lake, **OPTIONS | options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def ids(batches):
    return [batch.example_ids.tolist() for batch in batches]


def flat(batches):
    return [example for batch in batches for example in batch]


@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": False, "threads": 0}, {"by_day": True, "threads": 3, "device": "cpu"}],
)
def test_an_epoch_gives_each_example_once_and_whole_within_the_budget(lake, examples, options):
    loader = open_loader(lake, **options)
    steps, batches = len(loader), list(loader)
    found = flat(map(unpack, batches))
    assert len(found) == len(examples)
    assert {example["id"]: example for example in found} == examples
    tokens = [int(batch.instance_offsets[-1]) for batch in batches]
    assert len(batches) == steps
    assert max(tokens) <= 600
    assert np.mean(tokens) > 400
    assert isinstance(batches[0].unit_offsets, torch.Tensor)


def test_a_requests_examples_are_adjacent_where_they_fit_and_a_large_one_is_kept(lake, examples):
    batches = [batch.request_keys.tolist() for batch in open_loader(lake)]
    for keys in batches:
        assert np.count_nonzero(np.diff(keys)) == len(set(keys)) - 1
    assert set(Counter(flat(map(set, batches))).values()) == {1}
    assert sorted(ids(open_loader(lake, max_tokens=1))) == [[key] for key in sorted(examples)]


def test_the_order_follows_the_seed_and_epoch_and_nothing_else(lake):
    loader = open_loader(lake)
    first, second = ids(loader), ids(loader)
    assert first != second
    assert ids(open_loader(lake, threads=2)) == first
    assert ids(open_loader(lake, seed=1)) not in (first, second)
    loader.set_epoch(1)
    assert ids(islice(loader, 3)) == second[:3]
    loader.set_epoch(1)
    assert ids(loader) == second
    unshuffled = open_loader(lake, shuffle=False)
    assert ids(unshuffled) == ids(unshuffled)


def test_storing_by_user_does_not_set_the_order(lake, examples):
    stored_place = {key: place for place, key in enumerate(examples)}
    correlations = []
    for seed in range(10):
        places = [stored_place[key] for key in flat(ids(open_loader(lake, seed=seed)))]
        correlations.append(np.corrcoef(places, np.arange(len(places)))[0, 1])
    assert abs(np.mean(correlations)) < 0.15

    def users_in_a_batch(**options):
        gatherer = Gatherer(TIMELINES, SCHEMA, RULES)
        users = dict(zip(examples, gatherer.units.users[gatherer.examples.units], strict=True))
        batches = ids(open_loader(lake, window_blocks=8, **options))
        return np.mean([len({users[key] for key in batch}) for batch in batches])

    assert users_in_a_batch() > 2.5 * users_in_a_batch(shuffle=False)


def test_day_by_day_order_finishes_each_day_first(lake):
    days = [
        set(((batch.times - START) // DAY).tolist()) for batch in open_loader(lake, by_day=True)
    ]
    assert flat(days) == sorted(flat(days))
    assert set(map(len, days)) == {1}


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"days": ("2026-03-02", "2026-04-01")}, lambda time, _: time >= DAY),
        ({"days": [date(2026, 3, 1), "2026-03-03"]}, lambda time, _: time // DAY != 1),
        ({"days": "2026-03-02"}, lambda time, _: time // DAY == 1),
        ({"times": (START + 30_000, START + 90_000)}, lambda time, _: 30_000 <= time < 90_000),
        ({"times": (None, datetime(2026, 3, 2, tzinfo=UTC))}, lambda time, _: time < DAY),
        ({"times": (0, 1)}, lambda *_: False),
        ({"domains": ["home feed"]}, lambda _, domain: domain == id_hash("home feed")),
    ],
)
def test_filters_choose_targets_and_leave_histories_alone(lake, examples, options, wanted):
    found = sorted(flat(map(unpack, open_loader(lake, **options))), key=lambda e: e["id"])
    kept = [e for e in examples.values() if wanted(e["time"] - START, e["target"]["domain"])]
    assert found == sorted(kept, key=lambda e: e["id"])


@pytest.mark.parametrize("max_units", [0, 2])
def test_a_shorter_history_keeps_the_newest_units(lake, examples, max_units):
    batches = list(open_loader(lake, max_units=max_units))
    assert max(int(batch.instance_offsets[-1]) for batch in batches) <= 600
    assert {e["id"]: e["history"] for e in flat(map(unpack, batches))} == {
        key: e["history"][::-1][:max_units][::-1] for key, e in examples.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 100])
def test_ranks_take_turns_at_one_sequence_of_batches(lake, ranks):
    loaders = [open_loader(lake, rank=rank, world_size=ranks) for rank in range(ranks)]
    steps = list(zip(*map(ids, loaders), strict=True))
    alone = ids(open_loader(lake))
    assert flat(steps) == alone + [[]] * (-len(alone) % ranks)


def test_ranks_read_only_their_own_share_of_the_blocks(lake, monkeypatch):
    fetched, fetch = [], Snapshot.fetch
    monkeypatch.setattr(
        Snapshot, "fetch", lambda s, block: fetched.append(block) or fetch(s, block)
    )
    loader = open_loader(lake, window_blocks=1, rank=1, world_size=4)
    list(loader)
    assert len(fetched) <= len(loader.snapshot.blocks()) / 4 + 2


def test_stopping_after_every_step_gives_the_batches_of_an_unbroken_run(lake):
    unbroken = open_loader(lake, max_tokens=3000)
    expected = ids(unbroken) + ids(unbroken)
    found, state = [], None
    while not state or state["epoch"] < 2:
        loader = open_loader(lake, state, max_tokens=3000)
        loader.set_epoch(loader.epoch)
        found += ids(islice(loader, 1))
        state = loader.state_dict()
    assert found == expected


def test_resuming_on_other_numbers_of_ranks_gives_each_remaining_example_once(lake, examples):
    found, state = [], None
    for ranks, steps in [(2, 5), (3, 4), (1, 3), (5, None)]:
        loaders = [open_loader(lake, state, rank=r, world_size=ranks) for r in range(ranks)]
        found += flat(flat(ids(islice(loader, steps))) for loader in loaders)
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert sorted(found) == sorted(examples)


def test_resuming_near_the_end_reads_only_the_blocks_that_remain(lake, monkeypatch):
    loader = open_loader(lake)
    expected = ids(islice(loader, len(loader)))[-1:]
    state = loader.state_dict(steps=len(loader) - 1)
    fetched, fetch = [], Snapshot.fetch
    monkeypatch.setattr(
        Snapshot, "fetch", lambda s, block: fetched.append(block) or fetch(s, block)
    )
    assert ids(open_loader(lake, state)) == expected
    assert len(fetched) <= 4 < len(loader.snapshot.blocks())


def test_dataloader_workers_give_the_same_batches_and_resume_when_some_are_done(lake):
    expected = ids(open_loader(lake))
    loader = open_loader(lake)
    taken = ids(islice(DataLoader(loader, batch_size=None, num_workers=2), len(expected) - 1))
    with pytest.raises(ConfigError, match="pass `steps`"):
        loader.state_dict()
    resumed = open_loader(lake, loader.state_dict(steps=len(taken)))
    workers = DataLoader(resumed, batch_size=None, num_workers=2)
    assert taken + ids(workers) == expected
    resumed.set_epoch(1)
    assert ids(workers) == ids(open_loader(lake, loader.state_dict(0) | {"epoch": 1}))


def epoch_ids(lake, epoch):
    loader = open_loader(lake)
    loader.set_epoch(epoch)
    return ids(loader)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_pass_is_a_new_epoch_unless_one_is_named(lake, workers, persistent):
    epochs = [epoch_ids(lake, epoch) for epoch in range(3)]
    loader = open_loader(lake)
    passes = DataLoader(loader, None, num_workers=workers, persistent_workers=persistent)
    # Left where one worker has finished and the other has not.
    assert ids(islice(passes, len(epochs[0]) - 4)) == epochs[0][:-4]
    assert ids(islice(passes, 3)) == epochs[1][:3]
    state = loader.state_dict(steps=3)
    loader.set_epoch(0)
    assert ids(islice(passes, 1)) == epochs[0][:1]
    loader.load_state_dict(state)
    assert ids(passes) == epochs[1][3:]
    assert ids(passes) == epochs[2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_taken_after_a_whole_pass_loses_nothing_of_the_next_epoch(lake, workers):
    loader = open_loader(lake)
    steps = len(ids(DataLoader(loader, None, num_workers=workers)))
    resumed = open_loader(lake, loader.state_dict(steps=steps))
    iter(resumed)  # As some frameworks do, to check that it is iterable.
    assert (ids(resumed) or ids(resumed)) == epoch_ids(lake, 1)


def test_persistent_workers_refuse_a_state_of_other_data(tmp_path):
    publish(tmp_path, TIMELINES)
    state = open_loader(tmp_path).state_dict()
    publish(tmp_path, TIMELINES)
    loader = open_loader(tmp_path)
    passes = DataLoader(loader, None, num_workers=1, persistent_workers=True)
    next(iter(passes))
    loader.load_state_dict(state)
    with pytest.raises(ConfigError, match="persistent workers still hold other versions"):
        list(passes)


@pytest.mark.slow
def test_a_run_keeps_its_versions_until_they_are_removed(tmp_path):
    old = publish(tmp_path, TIMELINES)
    expected, loader = ids(open_loader(tmp_path)), open_loader(tmp_path)
    taken = ids(islice(loader, 3))
    state = loader.state_dict()
    publish(tmp_path, to_timelines(make_units(1, days=4)))
    assert taken + ids(open_loader(tmp_path, state)) == expected
    assert ids(open_loader(tmp_path, versions=loader.versions)) == expected
    loader.set_epoch(0)
    assert ids(loader) == expected
    shutil.rmtree(tmp_path / "shards" / old.name)
    with pytest.raises(InputError, match=rf"{old.name}.*gone.*forget"):
        list(loader)
    with pytest.raises(InputError, match=rf"{old.name}.*gone.*forget"):
        open_loader(tmp_path, state)


@pytest.mark.parametrize("change", [{"seed": 1}, {"max_tokens": 700}, {"days": "2026-03-01"}])
def test_a_state_is_refused_by_a_loader_that_would_order_batches_otherwise(lake, change):
    with pytest.raises(ConfigError, match=f"^{next(iter(change))}: the state"):
        open_loader(lake, open_loader(lake).state_dict(), **change)


@pytest.mark.parametrize(
    "wrong",
    [
        {"max_tokens": 0},
        {"max_units": 7},
        {"domains": ["serach"]},
        {"days": "3/1/2026"},
        {"times": (datetime(2026, 3, 1), None)},
        {"rank": 2, "world_size": 2},
        *([] if torch.cuda.is_available() else [{"device": "cuda"}, {"pin_memory": True}]),
    ],
)
def test_a_wrong_option_is_named(lake, wrong):
    with pytest.raises(ConfigError, match=f"^{next(iter(wrong))}: "):
        len(open_loader(lake, **wrong))


@pytest.mark.parametrize("damage", ["mid-member", "at a member", "flipped", "index", "missing"])
def test_a_damaged_shard_is_an_error_that_names_it(tmp_path, damage):
    shard = publish(tmp_path, TIMELINES, block_bytes=100_000, shard_bytes=50_000).shards[0]
    path, last = tmp_path / shard.path, shard.blocks[-1]
    stored = bytearray(path.read_bytes())
    if damage in ("flipped", "index"):
        stored[(last.data if damage == "flipped" else last.index).offset + 600] ^= 1
    else:
        del stored[last.data.offset + 600 if damage == "mid-member" else last.index.offset :]
    path.unlink() if damage == "missing" else path.write_bytes(stored)
    with pytest.raises(InputError, match=shard.path):
        list(open_loader(tmp_path))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_batches_reach_a_gpu_unchanged(lake):
    assert next(iter(open_loader(lake, pin_memory=True))).unit_offsets.is_pinned()
    moved = list(open_loader(lake, device="cuda"))
    assert moved[0].unit_offsets.is_cuda
    assert list(map(unpack, moved)) == list(map(unpack, open_loader(lake)))
