"""Two dense copies of any network over the same id tables, each learning from the other."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ctxunits.model.networks.embeddings import SharedTable, Table
from ctxunits.model.networks.network import Network, PathConfig
from ctxunits.model.networks.ranker import LossTerm, Predictions, Ranker
from ctxunits.schemas.batch import Batch, Labels


class MutualPaths(Ranker):
    def __init__(self, first: Network, second: Network, config: PathConfig) -> None:
        super().__init__()
        for name, module in first.named_modules():
            if isinstance(module, Table | SharedTable):
                second.set_submodule(name, SharedTable(module))
        self.first, self.second, self.action = first, second, first.action
        self.serve = config.serve
        """Which path scores, or `mean` for the mean of their logits. It may change at any time."""
        self._mutual_weight, self._is_mutual = config.mutual_weight, False

    def forward(self, batch: Batch[Tensor]) -> Predictions:
        if self.serve != "mean":
            alone: Predictions = self.get_submodule(self.serve)(batch)
            return alone
        pairs = zip(self.first(batch), self.second(batch), strict=True)
        return Predictions(*((first + second) / 2 for first, second in pairs))

    def losses(self, batch: Batch[Tensor]) -> dict[str, LossTerm]:
        """Both paths' losses. A total is their mean, like one path's, so its weight doubles."""
        (first, ours), (second, theirs) = self.first.supervise(batch), self.second.supervise(batch)
        losses = {
            task: LossTerm((term.total + theirs[task].total) / 2, 2 * term.weight)
            for task, term in ours.items()
        }
        p, q = (path.click_at(batch.labels.positions).sigmoid() for path in (first, second))
        gaps = ((p - q.detach()).square() + (q - p.detach()).square()) / 2
        total = torch.where(self.judged(batch.labels), gaps, 0).sum()
        return losses | {"mutual": LossTerm(total, 2 * self._mutual_weight * self._is_mutual)}

    def loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        rows = self.first.loss_rows(batch)
        return rows | {"mutual": rows["click"]}

    def judged(self, labels: Labels[Tensor]) -> Tensor:
        return self.first.judged(labels)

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
