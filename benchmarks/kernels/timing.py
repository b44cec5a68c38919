"""Times a function on the CPU or the GPU."""

import statistics
import time
from collections.abc import Callable

import torch


def call_times_ms(
    run: Callable[[], object], device: str, rounds: int, calls: int = 1
) -> list[float]:
    """The wall time of a call, in each of some rounds. Warm the function up first."""
    finish = torch.get_device_module(device).synchronize
    times = []
    for _ in range(rounds):
        finish()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        finish()
        times.append((time.perf_counter() - start) * 1000 / calls)
    return times


def median_ms(run: Callable[[], object], device: str, rounds: int, calls: int = 1) -> float:
    return statistics.median(call_times_ms(run, device, rounds, calls))


def replay_ms(run: Callable[[], object], device: str) -> float:
    """The GPU's own time for a call, replayed from a graph so that launching costs nothing."""
    if device == "cpu":
        return median_ms(run, device, rounds=1)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return median_ms(graph.replay, "cuda", rounds=5, calls=10)
