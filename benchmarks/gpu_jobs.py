"""The jobs that `benchmarks.gpu` runs. Each also runs on a CPU, at a small size, as a rehearsal."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.batches import SCHEMA, split_request, standard_batch
from benchmarks.kernels import attention
from benchmarks.kernels.steps import Contender
from benchmarks.kernels.timing import call_times_ms
from ctxunits.model.export import export_bundle
from ctxunits.model.networks.catalog import FAMILIES, build_network, network_config
from ctxunits.model.training import Training, train
from ctxunits.model.training.checkpoints import Checkpoint

Job = Generator[Any]
"""Yields once when it is warm, and then its result."""
Jobs = dict[str, Callable[[], Job]]

SCALE_TESTS = "tests/model/kernels/test_scale.py"
NETWORK_TESTS = "tests/model/networks/test_bf16.py"
OTHER_TESTS = "tests/model/networks/test_unicon.py", "tests/model/loader/test_shard_loader.py"


class Scale(NamedTuple):
    """How large the jobs are on a device."""

    device: str
    cases: list[tuple[int, int]]
    """Examples in a batch, and candidates in each."""
    operators: dict[str, list[str]]
    networks: dict[str, list[str]]
    steps: int
    rounds: int

    def size(self, on_gpu: str) -> str:
        return on_gpu if self.device == "cuda" else "tiny"


# The large batches fill most of the card under B.
FULL = Scale(
    device="cuda",
    cases=[(16, 10), (16, 300), (128, 10), (64, 300)],
    operators=attention.CONTENDERS,
    networks={
        "training": ["ctxunits", "B: varlen, varlen", "B: flex 64, varlen"],
        "inference": ["ctxunits", "A"],
    },
    steps=150,
    rounds=200,
)
REHEARSAL = Scale(
    device="cpu",
    cases=[(1, 10)],
    operators={"intra": ["ctxunits", "bucketed"]},
    networks={"training": ["ctxunits", "B: bucketed, bucketed"], "inference": ["ctxunits", "A"]},
    steps=3,
    rounds=3,
)


def kernel_jobs(scale: Scale, _: str) -> Jobs:
    return {
        "kernel tests": partial(
            _tests, "tests/model/kernels", f"--ignore={SCALE_TESTS}", *OTHER_TESTS
        ),
        "scale tests": _scale_tests,
        "copy GB/s": partial(_bandwidth, scale),
        **{f"{level} attention": partial(_operators, scale, level) for level in scale.operators},
        **{
            f"{job}, {name}": partial(_network, scale, job, name)
            for job, names in scale.networks.items()
            for name in names
        },
    }


def training_jobs(models: list[str], scale: Scale, lake: str) -> Jobs:
    jobs: Jobs = {f"{name} tests": partial(_tests, NETWORK_TESTS, "-k", name) for name in models}
    for model in models:
        for size in dict.fromkeys(map(scale.size, FAMILIES[model].sizes)):
            jobs[f"{model} {size}"] = partial(_default_training, scale, lake, model, size)
    return jobs


def export_jobs(scale: Scale, _: str) -> Jobs:
    sizes = {"unicon": scale.size("large"), "unidot": scale.size("d64")}
    return {f"{name} bundle": partial(_bundle, scale, name, size) for name, size in sizes.items()}


PARTS = {
    "kernels": kernel_jobs,
    "unicon": partial(training_jobs, ["unicon"]),
    "others": partial(training_jobs, [model for model in FAMILIES if model != "unicon"]),
    "export": export_jobs,
}


def _output_of(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError((done.stdout + done.stderr)[-8000:])
    return done.stdout


def _pytest(*selection: str) -> str:
    options = "-q", "-m", "gpu", "--tb=short"
    return _output_of(sys.executable, "-m", "pytest", *options, *selection).splitlines()[-1]


def _tests(*selection: str) -> Job:
    summary = _pytest(*selection)
    yield
    yield summary


def _scale_tests() -> Job:
    """These need most of the GPU's memory, so they wait for their turn."""
    yield
    yield _pytest(SCALE_TESTS)


def _by_case(scale: Scale, measure: Callable[[int, int], Any]) -> dict[str, Any]:
    return {f"{n} examples, {c} candidates": measure(n, c) for n, c in scale.cases}


def _bandwidth(scale: Scale) -> Job:
    yield
    yield attention.copy_bandwidth(scale.device)


def _operators(scale: Scale, level: str) -> Job:
    measure = partial(attention.measure, scale.device, level)
    for name in scale.operators[level]:
        measure(name, *scale.cases[0])
    yield
    yield {name: _by_case(scale, partial(measure, name)) for name in scale.operators[level]}


def _network(scale: Scale, job: str, name: str) -> Job:
    # `small` has the graphs of `large`.
    Contender(name, scale.size("small"), scale.device, job).measure(*scale.cases[0], rounds=1)
    yield
    compiled = torch._dynamo.utils.counters["stats"]
    graphs = compiled["unique_graphs"]
    results = _by_case(scale, Contender(name, scale.size("large"), scale.device, job).measure)
    yield {"cases": results, "recompilations": compiled["unique_graphs"] - graphs}


def _default_training(scale: Scale, lake: str, model: str, size: str) -> Job:
    """Trains with every default but the length. A stable run's validation losses fall."""
    options = {"model": model, "size": size, "device": scale.device}
    with tempfile.TemporaryDirectory() as run:
        train(lake, run, Training(**options, max_tokens=2_048, max_steps=2))
    yield
    with tempfile.TemporaryDirectory() as run:
        length = {"max_steps": scale.steps, "validate_every": scale.steps // 3}
        metrics = train(lake, run, Training(**options, **length, patience=3))
        validations = Checkpoint.latest(Path(run)).run.progress.validations
    losses = {entry["step"]: entry["valid"]["logloss"] for entry in validations}
    yield {"losses": losses, "test_auc": metrics["test"]["auc"], "speed": metrics["speed"][-1]}


def _bundle(scale: Scale, model: str, size: str) -> Job:
    """Exports a network, scores with it from C++, and times a request with 256 units of history."""
    requests = {count: split_request(256, count) for count in (10, 300, 1500)}
    with torch.device(scale.device):
        network = build_network(model, network_config(model, size), SCHEMA)
    with tempfile.TemporaryDirectory() as folder:
        file, batch = Path(folder, "bundle.pt2"), Path(folder, "batch.pt")
        bundle = export_bundle(network, SCHEMA, [requests[10], standard_batch(5, 1)], file)
        torch.save(bundle.inputs(requests[10]), batch)
        source = Path("examples/cpp").resolve()
        build = f"--file={source}/Makefile", f"VPATH={source}", f"PYTHON={sys.executable}"
        _output_of("make", "--always-make", f"--directory={folder}", *build)
        printed = np.loadtxt(
            StringIO(_output_of(Path(folder, "score"), file, batch)), delimiter=","
        )
    expected = bundle(requests[10]).click.sigmoid().cpu()
    np.testing.assert_allclose(printed[:, 1:], expected, atol=1e-3)
    yield
    results = {}
    for count, request in requests.items():
        times = call_times_ms(lambda b=request: bundle(b).click.cpu(), scale.device, scale.rounds)
        p50, p99 = np.percentile(times, [50, 99])
        results[f"{count} candidates"] = {"p50_ms": p50, "p99_ms": p99}
    yield results
