"""What the trainer and the exporter need of any network. Shapes are as in `schemas.batch`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from ctxunits.schemas.batch import Batch, Labels


class Predictions(NamedTuple):
    """Float32 logits for each candidate, with P positions."""

    click: Tensor  # [C, 1 + P]: column p is position p; column 0 is for no known position
    exposure: Tensor  # [C]
    position: Tensor  # [C, P]

    def click_at(self, positions: Tensor) -> Tensor:
        """Each candidate's click logit at its position. Positions past P share the last column."""
        columns = positions.long().clamp(max=self.click.shape[1] - 1)
        return self.click.gather(1, columns[:, None]).squeeze(1)


class LossTerm(NamedTuple):
    """A loss as a sum over rows, so that ranks and accumulated batches combine exactly.

    The objective is the sum over terms of `weight * total / rows`, with rows from `loss_rows`.
    """

    total: Tensor
    weight: float


class Ranker(nn.Module, ABC):
    """A network that scores a batch's candidates. Its embedding tables have sparse gradients."""

    action: int = 0
    """The column of the labels that `click` predicts."""

    @abstractmethod
    def forward(self, batch: Batch[Tensor]) -> Predictions: ...

    @abstractmethod
    def losses(self, batch: Batch[Tensor]) -> dict[str, LossTerm]:
        """Runs the network and compares it with the batch's labels."""

    @abstractmethod
    def loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        """The number of rows behind each of `losses`, from the labels alone."""

    @abstractmethod
    def fit_scalers(self, batches: Iterable[Batch[Tensor]]) -> None:
        """Fits what is not learned, such as the bins of numbers, to some training batches."""

    @abstractmethod
    def regions(self) -> list[nn.Module]:
        """The repeated modules, each of which can be compiled or checkpointed by itself."""

    @abstractmethod
    def flops(self, batch: Batch[Tensor]) -> float:
        """The matrix-product FLOPs of a forward pass, estimated from a batch on the host."""

    def judged(self, labels: Labels[Tensor]) -> Tensor:
        """The candidates on which `click` is trained and measured: bool [C]."""
        return labels.actions_known[:, self.action]

    def start_epoch(self, epoch: int) -> None:
        """Announces each epoch, counted from 0, for a loss that changes with it."""
