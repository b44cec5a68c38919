"""A very small training run, and ways to compare runs."""

import zipfile
from dataclasses import replace

import torch

from ctxunits.model.training import Training, load_network
from ctxunits.model.training.checkpoints import Checkpoint

QUICK = Training(
    options={"width": 16, "embeddings": {"size": 4, "item_rows": 301, "rows": 50}},
    epochs=2,
    patience=5,
    max_tokens=4096,
    optimizer="adamw",  # Muon rounds to bf16, which would blur the comparisons of weights.
    learning_rate=2e-3,
    warmup_steps=3,
    device="cpu",
)


def quick(**changes):
    return replace(QUICK, **changes)


def last_weights(run):
    return load_network(Checkpoint.latest(run).path).network.state_dict()


def assert_same_weights(run, other, tolerance=0):
    torch.testing.assert_close(last_weights(run), last_weights(other), rtol=0, atol=tolerance)


def flip_a_bit(file):
    """Changes the middle of a file's largest member, or a digit of a JSON file."""
    data = bytearray(file.read_bytes())
    if file.suffix == ".json":
        place = data.index(b'"seed": 0') + 8
    else:
        with zipfile.ZipFile(file) as archive:
            member = max(archive.infolist(), key=lambda member: member.compress_size)
        place = member.header_offset + member.compress_size // 2 + 128
    data[place] ^= 1
    file.write_bytes(data)
