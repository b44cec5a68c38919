"""Attention alone, forward and backward, against each stock operator."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from benchmarks.batches import standard_batch
from benchmarks.kernels.stock_attention import OPERATORS
from benchmarks.kernels.timing import replay_ms
from ctxunits.model.kernels import segment_attention
from ctxunits.model.kernels.segments import offsets_of

HEADS, HEAD_SIZE = 4, 128
LONGEST_SHORT = 16
CONTENDERS = {
    "intra": ["ctxunits", "varlen", "varlen apart", "flex 128", "flex 64", "flex 32"],
    "inter": ["ctxunits", "varlen", "flex 128", "flex 64"],
}
# The forward pass reads Q, K and V and writes O. The backward pass reads those four and O's
# gradient, and writes three gradients.
LEAST_BYTES_PER_TOKEN = 12 * HEADS * HEAD_SIZE * 2


@cache
def _operator(device: str, name: str, level: str) -> Callable[..., Tensor]:
    def ours(q: Tensor, kv: Tensor, offsets: Tensor, longest: int) -> Tensor:
        return segment_attention(q, kv, offsets, offsets, short=level == "intra")

    operator = ours if name == "ctxunits" else OPERATORS[name.removesuffix(" apart")]
    return torch.compile(operator, dynamic=True, disable=device == "cpu")


def _passes(device: str, name: str, level: str, lengths: Tensor) -> Callable[[], object]:
    tokens, longest, offsets = (
        int(lengths.sum()),
        int(lengths.max()),
        offsets_of(lengths).to(device),
    )
    q, grad, kv = (
        torch.randn(tokens, *parts, HEADS, HEAD_SIZE, device=device, dtype=torch.bfloat16)
        for parts in [(), (), (2,)]
    )
    inputs, attend = [q.requires_grad_(), kv.requires_grad_()], _operator(device, name, level)
    return lambda: torch.autograd.grad(attend(q, kv, offsets, longest), inputs, grad)


def measure(device: str, level: str, name: str, examples: int, candidates: int) -> dict[str, float]:
    batch = standard_batch(examples, candidates)
    lengths = (batch.unit_offsets if level == "intra" else batch.instance_offsets).diff()
    # Short and long segments come already separated, which is the best case for calling apart.
    is_short = lengths <= LONGEST_SHORT
    groups = [lengths[is_short], lengths[~is_short]] if name.endswith("apart") else [lengths]
    calls = [_passes(device, name, level, group) for group in groups if len(group)]

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for call in calls:
        call()
    peak = torch.cuda.max_memory_allocated() - before
    ms = replay_ms(lambda: [call() for call in calls], device)
    traffic = int(lengths.sum()) * LEAST_BYTES_PER_TOKEN / ms / 1e6
    return {"ms": ms, "peak_gb": peak / 1e9, "gb_per_second": traffic}


def copy_bandwidth(device: str) -> dict[str, float]:
    """GB a second, read and written, by a plain copy and by a pointwise kernel."""
    source = torch.randn(2**28 if device == "cuda" else 2**20, device=device)
    target = torch.empty_like(source)
    ways = {"copy": lambda: target.copy_(source), "kernel": lambda: torch.neg(source, out=target)}
    return {name: 2 * source.nbytes / replay_ms(run, device) / 1e6 for name, run in ways.items()}
