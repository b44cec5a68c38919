"""Everything that needs a GPU, in one run: the tests, a short training and the timings.

It needs only torch, Triton, NumPy, Numba, PyArrow, fsspec, Rich and pytest.
"""

from typing import Any

import torch

from benchmarks.kernels import attention
from benchmarks.kernels.steps import Contender

# Examples in a batch, by batch size and number of candidates. The large ones fill half of an
# 80 GB card under baseline B.
CASES = {("small", 10): 16, ("small", 300): 16, ("large", 10): 128, ("large", 300): 64}
STOCK = ["B: varlen, varlen", "B: flex 64, varlen", "B: flex 64, flex 128"]
NETWORKS = {"training": ["ctxunits", *STOCK], "inference": ["ctxunits", "A", STOCK[1]]}


def warm_network(job: str, name: str) -> None:
    """Fills the compiler's cache. `small` has the same compiled regions as `large`."""
    contender = Contender(name, "small", "cuda", job)
    contender.run(contender.batches(16, 10)[0])


def warm_attention(level: str) -> None:
    for name in attention.CONTENDERS[level]:
        attention.measure(name, level, 16, 10)


def time_network(job: str, name: str) -> dict[str, Any]:
    contender = Contender(name, "large", "cuda", job)
    results = {f"{size}, {c}": contender.measure(n, c) for (size, c), n in CASES.items()}
    return results | {"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def time_attention(level: str) -> dict[str, Any]:
    return {
        name: {f"{s}, {c}": attention.measure(name, level, n, c) for (s, c), n in CASES.items()}
        for name in attention.CONTENDERS[level]
    }
