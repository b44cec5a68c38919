"""What the trainer and the exporter need of any network. Shapes are as in `schemas.batch`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from ctxunits.model.networks.tasks import RowWeights, Task
from ctxunits.schemas.batch import Batch


class Predictions(tuple[Tensor, ...]):
    """Float32 logits for each candidate, with P positions, in the order of a bundle's outputs.

    They are `click`, `exposure` and `position`, and then one like `click` for each further action.
    """

    @property
    def click(self) -> Tensor:
        """The first action's, [C, 1 + P]: column p is position p, and 0 is no known position."""
        return self[0]

    @property
    def exposure(self) -> Tensor:  # [C]
        return self[1]

    @property
    def position(self) -> Tensor:  # [C, P]
        return self[2]

    @property
    def actions(self) -> tuple[Tensor, ...]:
        """The logits of every predicted action, in the order of `Ranker.tasks`."""
        return (self[0], *self[3:])

    def click_at(self, positions: Tensor) -> Tensor:
        return logits_at(self.click, positions)


def logits_at(logits: Tensor, positions: Tensor) -> Tensor:
    """Each candidate's logit at its position. Positions past P share the last column."""
    columns = positions.long().clamp(max=logits.shape[1] - 1)
    return logits.gather(1, columns[:, None]).squeeze(1)


class LossTerm(NamedTuple):
    """A loss as a sum over rows, so that ranks and accumulated batches combine exactly.

    The objective is the sum over terms of `weight * total / rows`, with rows from `loss_rows`.
    """

    total: Tensor
    weight: float


class Ranker(nn.Module, ABC):
    """A network that scores a batch's candidates. Its embedding tables have sparse gradients."""

    tasks: tuple[Task, ...]
    """The actions that it predicts. `click` is the first, whatever its name."""
    row_weights: RowWeights | None = None
    thread_safe: bool = False
    """Whether passes may run side by side: they change no attribute or buffer, and draw random
    numbers only by `noise.uniform`, outside the `regions`."""

    @abstractmethod
    def forward(self, batch: Batch[Tensor]) -> Predictions: ...

    @abstractmethod
    def losses(self, batch: Batch[Tensor]) -> dict[str, LossTerm]:
        """Runs the network and compares it with the batch's labels."""

    @abstractmethod
    def loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        """The rows behind each of `losses`, counted or weighed without running the network."""

    @abstractmethod
    def fit_scalers(self, batches: Iterable[Batch[Tensor]]) -> None:
        """Fits what is not learned, such as the bins of numbers, to some training batches."""

    @abstractmethod
    def regions(self) -> list[nn.Module]:
        """The repeated modules, each of which can be compiled or checkpointed by itself."""

    @abstractmethod
    def flops(self, batch: Batch[Tensor]) -> float:
        """The matrix-product FLOPs of a forward pass, estimated from a batch on the host."""

    def start_epoch(self, epoch: int) -> None:
        """Announces each epoch, counted from 0, for a loss that changes with it."""
