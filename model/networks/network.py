"""What the networks have in common: the options of their shared parts, and the heads on top.

Shapes: d width; the rest as in `schemas.batch`.
"""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor, nn

from ctxunits.model.networks.embeddings import EmbeddingConfig, FieldEmbeddings
from ctxunits.model.networks.heads import HeadConfig, Heads
from ctxunits.model.networks.ranker import LossTerm, Predictions, Ranker
from ctxunits.schemas.batch import Batch, Labels


@dataclass(frozen=True)
class PathConfig:
    count: Literal[1, 2] = 1
    mutual_weight: float = 20.0
    """Of the squared difference between two paths' probabilities, from the second epoch on."""
    serve: Literal["mean", "first", "second"] = "mean"

    def __post_init__(self) -> None:
        if self.count == 1 and self.serve == "second":
            raise ValueError("serve: there is no second path unless count is 2")


@dataclass(frozen=True)
class NetworkConfig:
    embeddings: EmbeddingConfig = field(default_factory=EmbeddingConfig)
    heads: HeadConfig = field(default_factory=HeadConfig)
    paths: PathConfig = field(default_factory=PathConfig)


def matrix_flops(*modules: nn.Module | None) -> int:
    """The FLOPs of taking one row through each of these modules' linear maps."""
    parts = (part for module in modules if module is not None for part in module.modules())
    return 2 * sum(part.weight.numel() for part in parts if isinstance(part, nn.Linear))


class Network(Ranker):
    """Gives each candidate a vector, from which the same heads predict in every network."""

    heads: Heads

    def add_heads(self, heads: Heads) -> None:
        self.heads, self.action = heads, heads.action

    @abstractmethod
    def represent(self, batch: Batch[Tensor]) -> Tensor:
        """The vector of each candidate, which the heads read: [C, d]."""

    def forward(self, batch: Batch[Tensor]) -> Predictions:
        predictions: Predictions = self.heads(self.represent(batch))
        return predictions

    def supervise(self, batch: Batch[Tensor]) -> tuple[Predictions, dict[str, LossTerm]]:
        if self.heads.delay is None:
            predictions, extra = self(batch), {}
        else:
            candidates = self.represent(batch)
            predictions = self.heads(candidates)
            extra = {"delay": self.heads.delay_loss(candidates, batch.labels)}
        return predictions, self.heads.losses(predictions, batch.labels) | extra

    def losses(self, batch: Batch[Tensor]) -> dict[str, LossTerm]:
        return self.supervise(batch)[1]

    def loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        return {task: rows.sum() for task, rows in self.heads.training_sets(batch.labels).items()}

    def judged(self, labels: Labels[Tensor]) -> Tensor:
        return self.heads.judged(labels)

    def fit_scalers(self, batches: Iterable[Batch[Tensor]]) -> None:
        sample = list(batches)
        for module in self.modules():
            if isinstance(module, FieldEmbeddings):
                module.fit(sample)
        self.heads.fit([batch.labels for batch in sample])
