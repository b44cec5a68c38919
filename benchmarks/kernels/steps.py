"""A whole training step or inference pass of UniCon, against the baselines."""

from collections.abc import Callable
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor

from benchmarks.batches import SCHEMA, standard_batch
from benchmarks.kernels.baselines import BaselineA, BaselineB
from benchmarks.kernels.timing import median_ms
from ctxunits.model.kernels import backend
from ctxunits.model.networks.ranker import Ranker
from ctxunits.model.networks.unicon import SIZES, UniCon
from ctxunits.model.networks.unicon.layers import Layer
from ctxunits.model.training.acceleration import Uploader, accelerate, mixed_precision
from ctxunits.model.training.id_tables import place_network
from ctxunits.model.training.optimizers import Optimizers
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.step import Step
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.training import Kernels, Training

BATCHES = 3
"""Timed batches differ in shape, so a contender that compiles for each one pays for it."""


def build(name: str, size: str, device: str) -> Ranker:
    """`name` is `ctxunits`, `A`, or B with its two operators, as in `B: flex 64, varlen`."""
    torch.manual_seed(0)
    # As in the paper, which has neither field. The stock operators cannot weigh keys.
    embeddings = replace(SIZES[size].embeddings, matches=False, crosses=False)
    config = replace(SIZES[size], embeddings=embeddings, weigh_candidates=False)
    with torch.device(device):
        network = UniCon(config, SCHEMA)
    if name == "ctxunits":
        return network
    return BaselineA(network) if name == "A" else BaselineB(network, *name[3:].split(", "))


class Contender:
    """A network made ready as the trainer or a server would, and compiled if on a GPU."""

    def __init__(self, name: str, size: str, device: str, job: str) -> None:
        self.device, self.job = torch.device(device), job
        self.network = build(name, size, device)
        self.kernels: Kernels = "auto" if name == "ctxunits" else "torch"
        accelerate(self.network, compile=device == "cuda", recompute=False)
        self.upload = Uploader(self.device, standard_batch(2, 2))
        self.run = self._training_step() if job == "training" else self._inference()

    def batches(self, examples: int, candidates: int) -> list[Batch[Tensor]]:
        batches = [standard_batch(examples, candidates, seed) for seed in range(BATCHES)]
        on_gpu = self.device.type == "cuda"
        return [batch.map(Tensor.pin_memory) if on_gpu else batch for batch in batches]

    def measure(self, examples: int, candidates: int, rounds: int = 3) -> dict[str, float]:
        with backend.chosen(self.kernels):
            return self._measure(examples, candidates, rounds)

    def _measure(self, examples: int, candidates: int, rounds: int) -> dict[str, float]:
        batches, on_gpu = self.batches(examples, candidates), self.device.type == "cuda"
        for batch in batches:
            self.run(batch)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        endless = cycle(batches)
        ms = median_ms(lambda: self.run(next(endless)), self.device.type, rounds, BATCHES)
        return {"ms": ms} | ({"peak_gb": torch.cuda.max_memory_allocated() / 1e9} if on_gpu else {})

    def _training_step(self) -> Callable[[Batch[Tensor]], object]:
        ranks = Ranks(self.device)
        tables = place_network(self.network, ranks, sharded=False)
        optimizers = Optimizers(
            self.network, tables, Training(optimizer="adamw", learning_rate=1e-4)
        )
        optimizers.reset_tables(epoch=0, common={})
        step = Step(self.network, tables, optimizers, ranks, self.upload)
        return lambda batch: step({0: batch}, seed=0)

    def _inference(self) -> Callable[[Batch[Tensor]], object]:
        self.network.eval()
        if self.device.type == "cuda":  # A server narrows its weights once, not in every pass.
            for layer in self.network.modules():
                if isinstance(layer, Layer):
                    layer.bfloat16()

        @torch.no_grad()
        def infer(batch: Batch[Tensor]) -> Tensor:
            with mixed_precision(self.device):
                return self.network(self.upload(batch)).click

        return infer
