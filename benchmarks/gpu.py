"""Everything that needs a GPU, in parts that each end within eight minutes.

python -m benchmarks.gpu [PART] [--lake LAKE] [--rehearse]

Compiling takes most of the time, so each job is a process, and all warm up at once. Then they take
turns on the GPU. It wants 80 GB of GPU memory, and nothing that a bare GPU host lacks.
"""

import argparse
import gc
import json
import os
import queue
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import triton

from benchmarks.gpu_jobs import FULL, PARTS, REHEARSAL, Job, Jobs, Scale
from benchmarks.kernels.table import print_comparisons

WARMING_SHARE = 0.6
"""After this share of the time, the jobs that are warm begin without the others."""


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


def run_jobs(jobs: Jobs, seconds: float) -> Iterator[tuple[str, Any]]:
    """Each job's name and result, as it finishes. Those that run out of time have an error."""
    began, context = time.monotonic(), get_context("spawn")
    warm, go, gpu, done = context.Semaphore(0), context.Event(), context.Lock(), context.Queue()
    workers = {
        name: context.Process(target=take_turn, args=(name, start, warm, go, gpu, done))
        for name, start in jobs.items()
    }

    def left(share: float) -> float:
        return max(began + share * seconds - time.monotonic(), 0)

    for worker in workers.values():
        worker.start()
    try:
        for _ in workers:
            warm.acquire(timeout=left(WARMING_SHARE))
        go.set()
        while workers:
            name, result = done.get(timeout=left(1))
            workers.pop(name).join()
            yield name, result
    except queue.Empty:
        yield from (
            (name, {"error": "it ran out of time; name it under --only"}) for name in workers
        )
    finally:
        for worker in workers.values():
            worker.kill()


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def print_timings(scale: Scale, results: dict[str, Any]) -> None:
    """Prints the comparisons whose contenders all finished, and then the other results."""
    rest = dict(results)
    for title in (f"{level} attention" for level in scale.operators):
        if title in rest:
            print_comparisons(title, rest.pop(title))
    for job, names in scale.networks.items():
        if all(f"{job}, {name}" in rest for name in names):
            print_comparisons(job, {name: rest.pop(f"{job}, {name}")["cases"] for name in names})
    for name, result in rest.items():
        print(f"{name}: {json.dumps(result)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, default="kernels")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="some of the part's jobs")
    parser.add_argument("--lake", help="for the parts that train")
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), help="where to write")
    parser.add_argument("--seconds", type=float, default=450, help="when to give up")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at small sizes")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        sys.exit("error: no GPU here; --rehearse tries these jobs on a CPU")
    if arguments.part in ("unicon", "others") and not arguments.lake:
        parser.error(f"{arguments.part} needs a --lake to train on")
    scale = REHEARSAL if arguments.rehearse else FULL
    jobs = PARTS[arguments.part](scale, arguments.lake)
    if unknown := set(arguments.only or ()) - jobs.keys():
        parser.error(f"no job is named {min(unknown)!r}; choose from {list(jobs)}")

    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    machine = {
        "gpu": None if arguments.rehearse else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    began, results, failed = time.perf_counter(), {}, {}
    chosen = {name: jobs[name] for name in arguments.only or jobs}
    for name, result in run_jobs(chosen, arguments.seconds):
        (failed if isinstance(result, dict) and "error" in result else results)[name] = result
        written = machine | results | failed | {"seconds": time.perf_counter() - began}
        arguments.json.write_text(json.dumps(written, indent=1))
    print_timings(scale, results)
    if failed:
        sys.exit("\n".join(f"{name} failed:\n{own['error']}" for name, own in failed.items()))


if __name__ == "__main__":
    main()
