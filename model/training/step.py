"""One optimiser step over the batches of all ranks. The host never waits for the GPU here."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ctxunits.model.networks.ranker import LossTerm, Ranker
from ctxunits.model.training.acceleration import Uploader, mixed_precision
from ctxunits.model.training.id_tables import PlacedTable
from ctxunits.model.training.optimizers import Optimizers
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.seeds import seed_device
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError


class _Losses(nn.Module):
    """Computes a network's losses in `forward`, since DDP sees only what runs there."""

    def __init__(self, network: Ranker) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch[Tensor]) -> dict[str, LossTerm]:
        return self.network.losses(batch)


class Step:
    def __init__(
        self,
        network: Ranker,
        tables: list[PlacedTable],
        optimizers: Optimizers,
        ranks: Ranks,
        uploader: Uploader,
    ) -> None:
        self._network, self._optimizers, self._ranks = network, optimizers, ranks
        self._upload = uploader
        self._losses: nn.Module = _Losses(network)
        if ranks.count > 1:
            ignored = [f"network.{table.name}.weight" for table in tables]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
                self._losses, ignored
            )
            # Which weights a batch uses depends on its data, as when it has no history.
            self._losses = DistributedDataParallel(
                self._losses,
                process_group=ranks.group_for(ranks.device),
                broadcast_buffers=False,
                find_unused_parameters=True,
            )

    def __call__(self, batches: dict[int, Batch[Tensor]], seed: int) -> dict[str, Tensor]:
        """Trains on this rank's batches, keyed by their numbers in the epoch.

        Each term of the loss is a mean over the rows of all these batches on all ranks. Returns,
        on the device and alike on every rank: each term, the `gradient_norm`, and under `batches`
        each batch's share of the loss, in order of number.
        """
        ranks = self._ranks
        if row_weights := self._network.row_weights:
            for batch in filter(len, batches.values()):
                row_weights.check(batch)
        uploaded = {number: self._upload(batch) for number, batch in batches.items()}
        weights = [float(len(batch) > 0) for batch in batches.values()]
        counts = [self._network.loss_rows(batch) for batch in uploaded.values()]
        names = list(counts[0])
        rows = torch.zeros(len(names), device=ranks.device)
        for weight, count in zip(weights, counts, strict=True):
            rows += weight * torch.stack([count[name] for name in names])
        rows = ranks.sum(rows)
        rows = torch.where(rows > 0, rows, 1)

        terms = torch.zeros_like(rows)
        shares = rows.new_zeros(len(batches), ranks.count)
        for index, (number, batch) in enumerate(uploaded.items()):
            seed_device(ranks.device, seed, number)
            is_last = index == len(batches) - 1
            with nullcontext() if is_last or ranks.count == 1 else self._losses.no_sync():  # type: ignore[operator]
                with mixed_precision(ranks.device):
                    losses = self._losses(batch)
                _require_counted(losses, names)
                means = weights[index] * torch.stack([losses[n].total for n in names]) / rows
                loss = torch.stack([losses[n].weight * means[i] for i, n in enumerate(names)]).sum()
                # Gradients are averaged over ranks, and this loss is already a share of the whole.
                (ranks.count * loss).backward()
            terms += means.detach()
            shares[index, ranks.rank] = loss.detach()
        norm = self._optimizers.step()
        return {
            **dict(zip(names, ranks.sum(terms), strict=True)),
            "gradient_norm": norm,
            "batches": ranks.sum(shares).flatten(),
        }


def _require_counted(losses: dict[str, LossTerm], counted: list[str]) -> None:
    """Refuses a term of the loss that has no count of rows, since it would be dropped."""
    if dropped := losses.keys() - counted:
        raise ConfigError(
            f"the loss term {min(dropped)!r} would be dropped; give its rows in own_loss_rows"
        )
    if absent := set(counted) - losses.keys():
        raise ConfigError(
            f"the loss term {min(absent)!r} has rows, but own_losses does not return it"
        )
