"""How weights change: Adagrad for id tables, AdamW or Muon for the rest, warm-up and averaging."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ctxunits.model.networks.common_ids import CommonRows
from ctxunits.model.training.id_tables import PlacedTable
from ctxunits.model.training.muon import CpuMuon
from ctxunits.model.training.seeds import derive_seed
from ctxunits.schemas.training import Training

BETAS = (0.9, 0.99)


class Optimizers:
    """Updates a network's dense weights and id tables. Nothing in `step` waits for the GPU."""

    def __init__(
        self,
        network: nn.Module,
        tables: list[PlacedTable],
        training: Training,
        resting: Collection[nn.Module] = (),
    ) -> None:
        """The tables under `resting` start at zero, and do not learn."""
        self._tables, self._training, self._resting = tables, training, resting
        in_tables = {id(table.weight) for table in tables}
        self._dense = {
            name: weight
            for name, weight in network.named_parameters()
            if id(weight) not in in_tables and weight.requires_grad
        }
        self._optimizers = _dense_optimizers(network, list(self._dense.values()), training)
        self.averages = {name: weight.detach().clone() for name, weight in self._dense.items()}
        self.squares = {table.name: torch.zeros_like(table.weight) for table in tables}
        """Adagrad's sums of squared gradients."""
        self._steps = 0
        """Steps since the tables were last drawn."""

    def reset_tables(self, epoch: int, common: Mapping[nn.Module, CommonRows]) -> None:
        """Draws the id tables afresh, and starts to warm up."""
        seed = derive_seed(self._training.seed, epoch)
        for table in self._tables:
            scale = 0 if table.module in self._resting else self._training.embedding_scale
            table.draw(scale, seed, common.get(table.module))
            self.squares[table.name].zero_()
        self._steps = 0

    @torch.no_grad()
    def step(self) -> Tensor:
        """Applies and clears the gradients. Returns the dense ones' norm before clipping."""
        training = self._training
        self._steps += 1
        warmth = min(1, self._steps / max(training.warmup_steps, 1))
        weights = list(self._dense.values())
        norm = nn.utils.clip_grad_norm_(weights, training.max_gradient_norm)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = warmth * training.learning_rate
                group["weight_decay"] = training.weight_decay if group["decays"] else 0.0
            optimizer.step()
            optimizer.zero_grad()
        for table in self._tables:
            gradient = table.take_gradient()
            if table.module in self._resting:
                continue
            adagrad_step(
                table.weight,
                self.squares[table.name],
                *gradient,
                rate=warmth * training.embedding_learning_rate,
                epsilon=training.embedding_epsilon,
            )

        # The average is pinned to the weights while warming up, then lengthens with the run.
        warm_steps = max(self._steps - training.warmup_steps, 0)
        decay = min(training.ema, warm_steps / (warm_steps + 9))
        torch._foreach_lerp_(list(self.averages.values()), weights, 1 - decay)  # type: ignore[arg-type]
        return norm

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Gives the network the averages of its dense weights for the length of the block."""
        live = {name: weight.data for name, weight in self._dense.items()}
        for name, weight in self._dense.items():
            weight.data = self.averages[name]
        try:
            yield
        finally:
            for name, weight in self._dense.items():
                weight.data = live[name]

    def state_dict(self) -> dict[str, Any]:
        """The dense weights' state. A checkpoint stores `squares` with the tables' slices."""
        states = [optimizer.state_dict()["state"] for optimizer in self._optimizers]
        return {"steps": self._steps, "averages": self.averages, "states": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        for name, average in self.averages.items():
            average.copy_(state["averages"][name])
        for optimizer, stored in zip(self._optimizers, state["states"], strict=True):
            # The groups stay this run's, whose settings may differ from the stored run's.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": stored})


def adagrad_step(
    weight: Tensor, squares: Tensor, rows: Tensor, gradients: Tensor, rate: float, epsilon: float
) -> None:
    """Adagrad on the given rows, whose repeats are added up first.

    `torch.optim.Adagrad` coalesces the gradient, which waits for the GPU to count distinct rows.
    """
    if weight.is_cuda:
        rows, gradients = sum_repeats_in_place(rows, gradients)
    else:
        rows, places = rows.unique(return_inverse=True)
        gradients = weight.new_zeros(len(rows), weight.shape[1]).index_add_(0, places, gradients)
    squares.index_add_(0, rows, gradients.square())
    divisors = squares.index_select(0, rows).sqrt_().add_(epsilon)
    weight.index_add_(0, rows, gradients.div_(divisors), alpha=-rate)


def sum_repeats_in_place(rows: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """The rows sorted, with each one's whole gradient at its first place and zero at the others."""
    ordered = rows.sort().values
    firsts = torch.searchsorted(ordered, rows)
    return ordered, torch.zeros_like(gradients).index_add_(0, firsts, gradients)


def _dense_optimizers(
    network: nn.Module, weights: list[nn.Parameter], training: Training
) -> list[torch.optim.Optimizer]:
    lookups = {id(part.weight) for part in network.modules() if isinstance(part, nn.Embedding)}
    for_muon, decayed, undecayed = [], [], []
    for weight in weights:
        if weight.ndim < 2 or id(weight) in lookups:
            undecayed.append(weight)
        elif training.optimizer == "muon" and weight.ndim == 2 and min(weight.shape) > 1:
            for_muon.append(weight)
        else:
            decayed.append(weight)
    groups = [{"params": decayed, "decays": True}, {"params": undecayed, "decays": False}]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, betas=BETAS, fused=True)]
    if for_muon:
        groups = [{"params": for_muon, "decays": True}]
        muon = CpuMuon if for_muon[0].is_cpu else torch.optim.Muon
        optimizers.append(muon(groups, adjust_lr_fn="match_rms_adamw"))
    return optimizers
