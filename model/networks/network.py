"""What the networks have in common: the options of their shared parts, and the heads on top.

Shapes: d width; the rest as in `schemas.batch`.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

from torch import Tensor, nn

from ctxunits.model.networks.embeddings import EmbeddingConfig, FieldEmbeddings
from ctxunits.model.networks.heads import HeadConfig, Heads
from ctxunits.model.networks.ranker import LossTerm, Predictions, Ranker
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError

Term = TypeVar("Term")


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


def joined_terms(first: dict[str, Term], second: dict[str, Term]) -> dict[str, Term]:
    """The loss terms of both. One name in both is an error, since a term would be dropped."""
    if taken := first.keys() & second.keys():
        raise ConfigError(f"two terms of the loss are named {min(taken)!r}; rename yours")
    return first | second


class Network(Ranker):
    """Gives each candidate a vector, from which the same heads predict in every network."""

    sizes: ClassVar[Mapping[str, Any]] = {"tiny": NetworkConfig()}
    """The config of each size, for a network that `model` names by its import path."""
    heads: Heads

    def add_heads(self, heads: Heads) -> None:
        self.heads, self.tasks, self.row_weights = heads, heads.tasks, heads.row_weights

    @abstractmethod
    def represent(self, batch: Batch[Tensor]) -> Tensor:
        """The vector of each candidate, which the heads read: [C, d]."""

    def forward(self, batch: Batch[Tensor]) -> Predictions:
        predictions: Predictions = self.heads(self.represent(batch))
        return predictions

    def represent_with_losses(self, batch: Batch[Tensor]) -> tuple[Tensor, dict[str, LossTerm]]:
        """What `represent` returns, and terms like `own_losses` on values that arise within it."""
        return self.represent(batch), {}

    def own_losses(
        self, batch: Batch[Tensor], candidates: Tensor, predictions: Predictions
    ) -> dict[str, LossTerm]:
        """Terms to add to the heads', by name. `candidates` is what `represent` returned."""
        return {}

    def own_loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        """The number of rows behind each of its own terms, found without running the network."""
        return {}

    def supervise(self, batch: Batch[Tensor]) -> tuple[Predictions, dict[str, LossTerm]]:
        candidates, inner = self.represent_with_losses(batch)
        predictions = self.heads(candidates)
        losses = self.heads.losses(predictions, batch)
        if self.heads.delay is not None:
            losses["delay"] = self.heads.delay_loss(candidates, batch.labels)
        own = joined_terms(inner, self.own_losses(batch, candidates, predictions))
        return predictions, joined_terms(losses, own)

    def losses(self, batch: Batch[Tensor]) -> dict[str, LossTerm]:
        return self.supervise(batch)[1]

    def loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        return joined_terms(self.heads.loss_rows(batch), self.own_loss_rows(batch))

    def regions(self) -> list[nn.Module]:
        return [self.heads]

    def flops(self, batch: Batch[Tensor]) -> float:
        return matrix_flops(self) * len(batch.labels.exposed)

    def fit_scalers(self, batches: Iterable[Batch[Tensor]]) -> None:
        sample = list(batches)
        for module in self.modules():
            if isinstance(module, FieldEmbeddings):
                module.fit(sample)
        self.heads.fit(sample)
