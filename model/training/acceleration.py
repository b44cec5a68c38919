"""What makes a large network fast: bf16, compiled regions, and uploads beside a GPU's work."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ctxunits.model.networks.ranker import Ranker
from ctxunits.model.training.threads import is_large
from ctxunits.schemas.batch import Batch

RECOMPILE_LIMIT = 64
"""Regions share their code but not their settings, and each variant counts as a recompilation."""

PEAK_TFLOPS = {
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "B200": 2250,
    "L40S": 362,
}
"""NVIDIA's figures for dense bf16. The first name that matches counts."""


class Uploader:
    """Moves pinned batches to the device on a side stream, while the last step is still running.

    An empty batch becomes the stand-in, whose results the caller must drop: ranks exchange
    gradients and table rows in every pass, so one with nothing to do must still make a pass.
    """

    def __init__(self, device: torch.device, stand_in: Batch[Tensor]) -> None:
        self._device, self._stand_in = device, stand_in
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, batch: Batch[Tensor]) -> Batch[Tensor]:
        batch = batch if len(batch) else self._stand_in
        if self._stream is None:
            return batch
        main_stream = torch.cuda.current_stream(self._device)

        def upload(array: Tensor) -> Tensor:
            uploaded = array.to(self._device, non_blocking=True)
            uploaded.record_stream(main_stream)
            return uploaded

        with torch.cuda.stream(self._stream):
            batch = batch.map(upload)
        main_stream.wait_stream(self._stream)
        return batch


def accelerate(network: Ranker, compile: bool, recompute: bool) -> ExitStack:
    """Compiles or checkpoints the network's regions. Closing the result resets the compiler."""
    if compile or recompute:
        # The compiler's state is the process's, and a checkpoint sets torch's random state.
        network.thread_safe = False
    for region in network.regions():
        if recompute:
            # Compiled inside the checkpoint: a graph break within one would undo the compiling.
            forward = torch.compile(region.forward, dynamic=True, disable=not compile)
            region.forward = partial(checkpoint, forward, use_reentrant=False)
        elif compile:
            region.compile(dynamic=True)
    return _set_up_compiler() if compile else ExitStack()


def _set_up_compiler() -> ExitStack:
    """Makes the compiler keep one graph for each region, whatever the batch."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    settings: list[tuple[Any, str, object]] = [
        (dynamo, "recompile_limit", RECOMPILE_LIMIT),
        (dynamo, "capture_scalar_outputs", True),  # Compression reads its result's size.
        (dynamo, "specialize_float", True),
        (dynamo, "optimize_ddp", False),  # Regions are small enough for DDP to overlap with.
        (shapes, "use_duck_shape", False),  # Sizes that are equal at first may not be later.
        # These choose kernels by size, so they recompile when it crosses a threshold.
        (inductor, "triton.mix_order_reduction", False),
        (inductor, "shape_padding", False),
        (inductor, "online_softmax", False),  # It only warns, on softmaxes as narrow as a router's.
    ]
    patches = ExitStack()
    for config, name, value in settings:
        patches.enter_context(config.patch(name, value))
    return patches


def mixed_precision(device: torch.device, on_cpu_too: bool = False) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda" or on_cpu_too)


def trains_faster_in_bf16(network: Ranker) -> bool:
    """Whether this processor multiplies bf16 itself, and the network is large enough to gain."""
    return torch.cpu.get_capabilities().get("avx512_bf16", False) and is_large(network)


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * peak for model, peak in PEAK_TFLOPS.items() if model in name), None)
