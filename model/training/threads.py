"""How a CPU's cores share the work of a small network: each takes whole batches.

Torch's own threads share every operator, and spin while they wait for one another. A small
network's operators are too short to gain from that, and on a busy machine each of them waits for a
thread that the system has set aside. Batches on threads of their own wait once a step, asleep.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import TypeVar

import torch
from torch import nn

from ctxunits.model.networks.ranker import Ranker
from ctxunits.model.training.ranks import Ranks

Job = TypeVar("Job")
Result = TypeVar("Result")

LARGE_MATRIX = 2**16
"""A dense matrix of this many weights has products that are worth sharing."""
LARGE_NETWORK = 2**18
"""A large network has this many weights in such matrices. A small one may have one of them, as its
first layer on a log with many features."""
MOST_THREADS = 8
"""More would only wait for Python's lock."""


class BatchThreads:
    """Runs a function on batches side by side. With a `count` of 1 it starts no thread."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count, "ctxunits-batch")

    def map(self, work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """Yields the results in order, and reads only a few jobs ahead."""
        if self.count == 1:
            yield from map(work, jobs)
            return
        pending: deque[Future[Result]] = deque()
        for job in jobs:
            pending.append(self._pool.submit(work, job))
            if len(pending) > 2 * self.count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


@contextmanager
def threads_for(network: Ranker, ranks: Ranks) -> Iterator[BatchThreads]:
    """Hands torch's threads over to whole batches, for the length of the block.

    A large network keeps them. A small one takes one batch at a time if it is not `thread_safe`,
    or if its passes talk to other ranks.
    """
    cores = torch.get_num_threads()
    if ranks.device.type != "cpu" or is_large(network):
        yield BatchThreads()
        return
    side_by_side = network.thread_safe and ranks.count == 1
    with closing(BatchThreads(min(cores, MOST_THREADS) if side_by_side else 1)) as threads:
        torch.set_num_threads(1)
        try:
            yield threads
        finally:
            torch.set_num_threads(cores)


def is_large(network: nn.Module) -> bool:
    dense = (module for module in network.modules() if not isinstance(module, nn.Embedding))
    weights = (weight for module in dense for weight in module.parameters(recurse=False))
    large = (w for w in weights if w.numel() >= LARGE_MATRIX and min(w.shape) >= 128)
    return sum(weight.numel() for weight in large) >= LARGE_NETWORK
