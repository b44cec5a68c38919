"""Everything that needs a GPU, in one run: the tests, a training from shards, and the timings.

Compiling takes most of the time, so each job is a process, and all warm up at once. Then they take
turns on the GPU. It wants 80 GB of GPU memory, and nothing that a bare GPU host lacks.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import triton

from benchmarks.batches import SCHEMA, split_request, standard_batch
from benchmarks.kernels import attention
from benchmarks.kernels.steps import Contender, build
from benchmarks.kernels.table import print_comparisons
from benchmarks.kernels.timing import call_times_ms
from ctxunits.model.export import export_bundle
from ctxunits.model.networks.catalog import FAMILIES
from ctxunits.model.training import Training, train

Job = Generator[Any]
"""Yields once when it is warm, and then its result."""

# Examples in a batch, and candidates in each. The large batches fill most of the card under B.
CASES = [(16, 10), (16, 300), (128, 10), (64, 300)]
NETWORKS = {
    "training": ["ctxunits", "B: varlen, varlen", "B: flex 64, varlen"],
    "inference": ["ctxunits", "A"],
}
PATIENCE_SECONDS = 480
SCALE_TESTS = "tests/model/kernels/test_scale.py"
NETWORK_TESTS = "tests/model/networks/test_on_gpu.py"
OTHER_TESTS = "tests/model/networks/test_unicon.py", "tests/model/loader/test_shard_loader.py"


def by_case(measure: Callable[[int, int], dict[str, float]]) -> dict[str, dict[str, float]]:
    return {f"{n} examples, {c} candidates": measure(n, c) for n, c in CASES}


def pytest(*selection: str) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", *selection]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stdout[-8000:])
    return done.stdout.splitlines()[-1]


def tests(*selection: str) -> Job:
    summary = pytest(*selection)
    yield
    yield summary


def scale_tests() -> Job:
    """These need most of the GPU's memory, so they wait for their turn."""
    yield
    yield pytest(SCALE_TESTS)


def training(lake: str) -> Job:
    """The real trainer, from shards to metrics. The warm-up tries activation checkpointing."""
    adamw = dict(optimizer="adamw", learning_rate=3e-4)
    with tempfile.TemporaryDirectory() as runs:
        options = dict(size="small", max_tokens=16_384, max_steps=4, recompute=True)
        train(lake, Path(runs, "warm"), Training(**options, **adamw))
        yield
        options = dict(size="small", max_tokens=131_072, max_steps=80, log_every=20)
        metrics = train(lake, Path(runs, "timed"), Training(**options, **adamw))
    yield {"test_auc": metrics["test"]["auc"], "speed": metrics["speed"]}


def serving() -> Job:
    """`large`, exported, on one request with 256 units of history."""
    requests = {count: split_request(256, count) for count in (10, 300, 1500)}
    with tempfile.TemporaryDirectory() as folder:
        samples = [*requests.values(), standard_batch(5, 1)]
        bundle = export_bundle(
            build("ctxunits", "large", "cuda"), SCHEMA, samples, f"{folder}/b.pt2"
        )
    yield
    results = {}
    for count, batch in requests.items():
        times = sorted(call_times_ms(lambda b=batch: bundle(b).click.cpu(), "cuda", rounds=200))
        results[f"{count} candidates"] = {"p50_ms": times[100], "p99_ms": times[197]}
    yield results


def operators(level: str) -> Job:
    for name in attention.CONTENDERS[level]:
        attention.measure(name, level, *CASES[0])
    yield
    yield {n: by_case(partial(attention.measure, n, level)) for n in attention.CONTENDERS[level]}


def network(job: str, name: str) -> Job:
    Contender(name, "small", "cuda", job).measure(*CASES[0], rounds=1)  # It has `large`'s graphs.
    yield
    compiled = torch._dynamo.utils.counters["stats"]
    graphs = compiled["unique_graphs"]
    results = by_case(Contender(name, "large", "cuda", job).measure)
    yield {"cases": results, "recompilations": compiled["unique_graphs"] - graphs}


def bandwidth() -> Job:
    yield
    yield attention.copy_bandwidth()


def take_turn(name: str, start: Callable[[], Job], warm: Any, go: Any, gpu: Any, done: Any) -> None:
    def advance(job: Job) -> Any:
        began = time.perf_counter()
        result = next(job)
        print(f"{name}: {time.perf_counter() - began:.0f} s", file=sys.stderr, flush=True)
        return result

    try:
        advance(job := start())
        _free_memory()
        warm.release()
        go.wait()
        with gpu:
            result = advance(job)
            job.close()
            _free_memory()
    except Exception:
        warm.release()
        result = {"error": traceback.format_exc()}
    done.put((name, result))


def run_jobs(jobs: dict[str, Callable[[], Job]]) -> Iterator[tuple[str, Any]]:
    """Each job's name and result, as it finishes."""
    context = get_context("spawn")
    warm, go, gpu, done = context.Semaphore(0), context.Event(), context.Lock(), context.Queue()
    workers = [
        context.Process(target=take_turn, args=(*job, warm, go, gpu, done)) for job in jobs.items()
    ]
    for worker in workers:
        worker.start()
    for _ in workers:
        warm.acquire(timeout=PATIENCE_SECONDS)
    go.set()
    try:
        for _ in workers:
            yield done.get(timeout=PATIENCE_SECONDS)
    finally:
        for worker in workers:
            worker.kill()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lake", default="tests/jobs/lakes/v1", help="to train on")
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), help="where to write")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: no GPU here; `python -m benchmarks.cpu` times the networks on a CPU")

    jobs = {
        "kernel tests": partial(
            tests, "tests/model/kernels", f"--ignore={SCALE_TESTS}", *OTHER_TESTS
        ),
        "scale tests": scale_tests,
        **{f"{model} tests": partial(tests, NETWORK_TESTS, "-k", model) for model in FAMILIES},
        "training from shards": partial(training, arguments.lake),
        "serving": serving,
        "copy GB/s": bandwidth,
        **{f"{level} attention": partial(operators, level) for level in attention.CONTENDERS},
        **{f"{job}, {n}": partial(network, job, n) for job in NETWORKS for n in NETWORKS[job]},
    }
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    results = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    began, failed = time.perf_counter(), {}
    for name, result in run_jobs(jobs):
        results |= {name: result, "seconds": time.perf_counter() - began}
        arguments.json.write_text(json.dumps(results, indent=1))
        if isinstance(result, dict) and "error" in result:
            failed[name] = result["error"]
    for title in (f"{level} attention" for level in attention.CONTENDERS):
        if title not in failed:
            print_comparisons(title, results[title])
    for job, names in NETWORKS.items():
        if not any(f"{job}, {name}" in failed for name in names):
            print_comparisons(job, {name: results[f"{job}, {name}"]["cases"] for name in names})
    if failed:
        sys.exit("\n".join(f"{name} failed:\n{error}" for name, error in failed.items()))


if __name__ == "__main__":
    main()
