"""Two dense copies of any network over the same id tables, each learning from the other."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ctxunits.model.networks.embeddings import SharedTable, Table
from ctxunits.model.networks.network import Network, PathConfig, joined_terms
from ctxunits.model.networks.ranker import LossTerm, Predictions, Ranker, logits_at
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError


class MutualPaths(Ranker):
    def __init__(self, first: Network, second: Network, config: PathConfig) -> None:
        super().__init__()
        if type(first).losses is not Network.losses:
            raise ConfigError(
                f"paths.count: two paths would drop what {type(first).__name__}.losses adds; "
                "return those terms from own_losses"
            )
        for name, module in first.named_modules():
            if isinstance(module, Table | SharedTable):
                second.set_submodule(name, SharedTable(module))
        self.first, self.second = first, second
        self.tasks, self.row_weights = first.tasks, first.row_weights
        self.thread_safe = first.thread_safe
        self.serve = config.serve
        """Which path scores, or `mean` for the mean of their logits. It may change at any time."""
        self._mutual_weight, self._is_mutual = config.mutual_weight, False

    def forward(self, batch: Batch[Tensor]) -> Predictions:
        if self.serve != "mean":
            alone: Predictions = self.get_submodule(self.serve)(batch)
            return alone
        pairs = zip(self.first(batch), self.second(batch), strict=True)
        return Predictions((first + second) / 2 for first, second in pairs)

    def losses(self, batch: Batch[Tensor]) -> dict[str, LossTerm]:
        """Both paths' losses. A total is their mean, like one path's, so its weight doubles."""
        (first, ours), (second, theirs) = self.first.supervise(batch), self.second.supervise(batch)
        losses = {
            task: LossTerm((term.total + theirs[task].total) / 2, 2 * term.weight)
            for task, term in ours.items()
        }
        gaps = []
        for task, *paths in zip(self.tasks, first.actions, second.actions, strict=True):
            p, q = (logits_at(logits, batch.labels.positions).sigmoid() for logits in paths)
            squares = ((p - q.detach()).square() + (q - p.detach()).square()) / 2
            gaps.append(torch.where(task.judged(batch.labels), squares, 0).sum())
        mutual = LossTerm(torch.stack(gaps).sum(), 2 * self._mutual_weight * self._is_mutual)
        return joined_terms(losses, {"mutual": mutual})

    def loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        judged = torch.stack([task.judged(batch.labels) for task in self.tasks])
        return joined_terms(self.first.loss_rows(batch), {"mutual": judged.sum()})

    def fit_scalers(self, batches: Iterable[Batch[Tensor]]) -> None:
        sample = list(batches)
        self.first.fit_scalers(sample)
        self.second.fit_scalers(sample)

    def regions(self) -> list[nn.Module]:
        return self.first.regions() + self.second.regions()

    def flops(self, batch: Batch[Tensor]) -> float:
        return 2 * self.first.flops(batch)

    def start_epoch(self, epoch: int) -> None:
        self._is_mutual = epoch > 0
        self.first.start_epoch(epoch)
        self.second.start_epoch(epoch)
