"""A damaged checkpoint is never used, and a run goes on from an earlier one if it can."""

import json
import shutil
from datetime import date
from pathlib import Path

import pytest
import torch

from ctxunits.model.checksums import read_json, with_checksum
from ctxunits.model.training import load_network, train
from ctxunits.model.training.checkpoints import FORMAT_VERSION, Checkpoint, checkpoint_folders
from ctxunits.model.verify import verify_model
from ctxunits.schemas.errors import InputError
from tests.model.training.runs import assert_same_weights, flip_a_bit, quick

SPECIMENS = Path(__file__).parents[2] / "jobs" / "checkpoints"
FILES = ["tables-0.pt", "dense.pt", "checkpoint.json"]
# So high a rate makes validation worse at once, so the run keeps two checkpoints.
OVERSHOOTING = quick(epochs=50, patience=2, validate_every=2, learning_rate=0.3)


def zero_a_fifth(file):
    data = file.read_bytes()
    fifth = len(data) // 5
    file.write_bytes(data[: 2 * fifth] + bytes(fifth) + data[3 * fifth :])


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-100])


def specimen(version, folder):
    return shutil.copytree(SPECIMENS / f"v{version}" / "unicon", folder / "checkpoint")


@pytest.mark.parametrize("damage", [flip_a_bit, zero_a_fifth, cut_short, Path.unlink])
@pytest.mark.parametrize(
    ("version", "name"), [(1, FILES[0]), (1, FILES[1]), *((2, name) for name in FILES)]
)
def test_a_damaged_file_is_named_in_one_line(tmp_path, version, name, damage):
    path = specimen(version, tmp_path)
    assert verify_model(path) == []
    damage(path / name)
    with pytest.raises(InputError, match=f"^[^\n]*{name}: damaged [^\n]*$") as raised:
        load_network(path)
    assert verify_model(path) == [str(raised.value)]


def test_a_sound_file_of_another_checkpoint_is_refused(tmp_path):
    path = specimen(2, tmp_path)
    shutil.copy(SPECIMENS / "v2" / "unidot" / "tables-0.pt", path)
    with pytest.raises(InputError, match=r"tables-0\.pt: damaged"):
        load_network(path)


def test_a_checkpoint_of_other_objects_than_tensors_is_refused(tmp_path):
    path = specimen(1, tmp_path)
    torch.save({"network": date(2026, 3, 1)}, path / "dense.pt")
    with pytest.raises(InputError, match=r"dense\.pt: damaged \(not tensors"):
        load_network(path)


@pytest.fixture(scope="module")
def finished(lake, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(lake, folder, OVERSHOOTING)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES[1:])
def test_a_run_goes_back_past_a_damaged_checkpoint(lake, finished, run, name, capsys):
    best, latest = checkpoint_folders(run)
    zero_a_fifth(latest / name)
    assert [line.split(": ")[0] for line in verify_model(run)] == [str(latest / name)]
    train(lake, run, OVERSHOOTING)
    assert f"going back to {best.name}" in capsys.readouterr().err
    assert_same_weights(run, finished)
    assert verify_model(run) == []


def test_a_run_whose_best_checkpoint_is_damaged_stops_at_once(lake, run):
    before = checkpoint_folders(run)
    flip_a_bit(before[0] / "dense.pt")
    with pytest.raises(InputError, match=rf"{before[0].name}/dense\.pt: damaged.*restore it"):
        train(lake, run, OVERSHOOTING)
    assert checkpoint_folders(run) == before


def test_a_checkpoint_of_a_later_release_is_not_taken_for_a_damaged_one(lake, run):
    file = Checkpoint.latest(run).path / "checkpoint.json"
    later = read_json(file) | {"format_version": FORMAT_VERSION + 1}
    file.write_text(json.dumps(with_checksum(later)))
    with pytest.raises(InputError, match="but this release reads"):
        train(lake, run, OVERSHOOTING)
