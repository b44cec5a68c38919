"""How a run uses a CPU's cores, and sizes its batches."""

import re
import threading
from dataclasses import replace

import pytest
import torch

from ctxunits.model.loader.plan import Totals
from ctxunits.model.networks.unicon import UniCon
from ctxunits.model.training import Training, train
from ctxunits.model.training.batching import with_batch_sizes
from ctxunits.model.training.checkpoints import Checkpoint
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.threads import is_large
from ctxunits.schemas.features import Feature
from tests.model.networks.samples import RICH, make_network
from tests.model.training.runs import QUICK, assert_same_weights, quick


@pytest.fixture
def passes(monkeypatch):
    """The thread of each forward pass, and the threads that torch gave it."""
    seen, represent, before = [], UniCon.represent, torch.get_num_threads()

    def watched(network, batch):
        seen.append((threading.current_thread().name, torch.get_num_threads()))
        return represent(network, batch)

    monkeypatch.setattr(UniCon, "represent", watched)
    torch.set_num_threads(3)
    yield seen
    torch.set_num_threads(before)


def test_batches_side_by_side_give_the_very_weights_of_batches_in_turn(lake, tmp_path, passes):
    options = quick(max_tokens=1024, accumulate=3, together=2, max_steps=6)
    side_by_side = train(lake, tmp_path / "three", options)
    assert torch.get_num_threads() == 3
    assert len(set(passes)) > 1
    assert {count for _, count in passes} == {1}

    torch.set_num_threads(1)
    assert train(lake, tmp_path / "one", options)["test"] == side_by_side["test"]
    assert_same_weights(tmp_path / "three", tmp_path / "one")


def test_a_network_that_is_not_thread_safe_stays_on_one_thread(lake, tmp_path, passes, monkeypatch):
    monkeypatch.setattr(UniCon, "thread_safe", False)
    train(lake, tmp_path, quick(accumulate=2, max_steps=1))
    assert set(passes) == {(threading.current_thread().name, 1)}


def test_a_large_network_keeps_torchs_threads(lake, tmp_path, passes):
    options = QUICK.options | {"width": 256, "attention_heads": 4, "expert_size": 16}
    train(lake, tmp_path, quick(options=options, accumulate=2, max_steps=1, max_units=0))
    assert set(passes) == {(threading.current_thread().name, 3)}


@pytest.mark.parametrize("model", ["base", "rankmixer"])
def test_a_tiny_network_stays_small_on_a_log_with_many_features(model):
    more = (Feature(f"trait{n}", "user", "categorical") for n in range(40))
    schema = replace(RICH, features=(*RICH.features, *more))
    assert not is_large(make_network(model, schema, dsin=True, cim=True))


@pytest.mark.parametrize(("width", "native"), [(256, True), (256, False), (32, True)])
def test_only_a_large_network_trains_in_bf16_and_only_where_it_is_native(
    lake, tmp_path, monkeypatch, width, native
):
    seen, represent = set(), UniCon.represent

    def watched(network, batch):
        seen.add((network.training, torch.is_autocast_enabled("cpu")))
        return represent(network, batch)

    monkeypatch.setattr(UniCon, "represent", watched)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    options = QUICK.options | {"width": width, "attention_heads": 4, "expert_size": 16}
    train(lake, tmp_path, quick(options=options, max_steps=1, max_units=0))
    assert seen == {(True, native and width == 256), (False, False)}


def test_the_first_progress_line_comes_early_and_says_how_long_is_left(lake, tmp_path, capsys):
    train(lake, tmp_path, quick(max_tokens=512, max_steps=12))
    first = next(line for line in capsys.readouterr().err.splitlines() if "tokens/s" in line)
    assert re.search(r"step 10 .* about \d+ s left$", first)


def test_a_resumed_run_keeps_the_sizes_that_are_not_given_again(lake, tmp_path):
    train(lake, tmp_path, quick(max_tokens=512, accumulate=2, together=3, max_steps=1))
    train(lake, tmp_path, quick(max_tokens=None, max_steps=2))
    training = Checkpoint.latest(tmp_path).run.training
    assert (training.max_tokens, training.accumulate, training.together) == (512, 2, 3)


@pytest.mark.parametrize(
    ("requests", "units", "options", "expected"),
    [
        (10_000, 8, {}, (4_096, 1, 1)),
        (100_000, 8, {}, (4_096, 2, 1)),
        (1_000_000, 8, {}, (4_096, 4, 1)),
        (500, 100, {}, (4_096, 2, 1)),
        (4_000, 100, {}, (8_192, 2, 2)),
        (4_000, 100, {"ranks": 2}, (8_192, 1, 2)),
        (4_000, 100, {"is_large": True}, (4_096, 1, 1)),
        (4_000, 100, {"device": "cuda"}, (32_768, 1, 4)),
        (4_000, 100, {"training": Training(max_tokens=1_000, together=5)}, (1_000, 1, 5)),
    ],
)
def test_steps_grow_with_the_data_but_not_with_the_ranks(requests, units, options, expected):
    data = Totals(0, requests, 9 * (units + 1) * requests, units * requests)
    ranks = Ranks(torch.device(options.get("device", "cpu")), count=options.get("ranks", 1))
    training = options.get("training", Training())
    sized = with_batch_sizes(training, data, ranks, options.get("is_large", False))
    assert (sized.max_tokens, sized.accumulate, sized.together) == expected
