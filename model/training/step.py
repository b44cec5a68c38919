"""One optimiser step over the batches of all ranks. The host never waits for the GPU here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ctxunits.model.networks.noise import drawing_from
from ctxunits.model.networks.ranker import LossTerm, Ranker
from ctxunits.model.training.acceleration import Uploader, mixed_precision, trains_faster_in_bf16
from ctxunits.model.training.id_tables import PlacedTable
from ctxunits.model.training.optimizers import Optimizers
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.seeds import derive_seed, seed_device
from ctxunits.model.training.threads import BatchThreads
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError


class _Losses(nn.Module):
    """Computes a network's losses in `forward`, since DDP sees only what runs there."""

    def __init__(self, network: Ranker) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch[Tensor]) -> dict[str, LossTerm]:
        return self.network.losses(batch)


class _Share(NamedTuple):
    """What one batch adds to a step's loss, and to the mean of each term."""

    loss: Tensor
    means: Tensor


_Seeds = list[tuple[int, int]]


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
        self._upload, self._bf16_on_cpu = uploader, trains_faster_in_bf16(network)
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

    def __call__(
        self, batches: dict[int, Batch[Tensor]], seed: int, threads: BatchThreads | None = None
    ) -> dict[str, Tensor]:
        """Trains on this rank's batches, keyed by their numbers in the epoch.

        Each term of the loss is a mean over the rows of all these batches on all ranks. Returns,
        on the device and alike on every rank: each term, the `gradient_norm`, and under `batches`
        each batch's share of the loss, in order of number.
        """
        ranks = self._ranks
        if row_weights := self._network.row_weights:
            for batch in filter(len, batches.values()):
                row_weights.check(batch)
        uploaded = [self._upload(batch) for batch in batches.values()]
        weights = [float(len(batch) > 0) for batch in batches.values()]
        counts = [self._network.loss_rows(batch) for batch in uploaded]
        names = list(counts[0])
        rows = torch.zeros(len(names), device=ranks.device)
        for weight, count in zip(weights, counts, strict=True):
            rows += weight * torch.stack([count[name] for name in names])
        rows = ranks.sum(rows)
        rows = torch.where(rows > 0, rows, 1)

        def share_of_loss(index: int) -> _Share:
            with mixed_precision(ranks.device, self._bf16_on_cpu):
                losses = self._losses(uploaded[index])
            _require_counted(losses, names)
            means = weights[index] * torch.stack([losses[n].total for n in names]) / rows
            loss = torch.stack([losses[n].weight * means[i] for i, n in enumerate(names)]).sum()
            return _Share(loss, means.detach())

        seeds = [(seed, number) for number in batches]
        if threads and threads.count > 1 and len(batches) > 1:
            found = self._side_by_side(share_of_loss, seeds, threads)
        else:
            found = self._in_turn(share_of_loss, seeds)
        terms = torch.zeros_like(rows)
        shares = rows.new_zeros(len(batches), ranks.count)
        for index, share in enumerate(found):
            terms += share.means
            shares[index, ranks.rank] = share.loss.detach()
        norm = self._optimizers.step()
        return {
            **dict(zip(names, ranks.sum(terms), strict=True)),
            "gradient_norm": norm,
            "batches": ranks.sum(shares).flatten(),
        }

    def _in_turn(self, share_of_loss: Callable[[int], _Share], seeds: _Seeds) -> Iterator[_Share]:
        """Adds each batch's gradients to the weights', and yields its share."""
        ranks = self._ranks
        for index, seed in enumerate(seeds):
            seed_device(ranks.device, *seed)
            is_last = index == len(seeds) - 1
            with nullcontext() if is_last or ranks.count == 1 else self._losses.no_sync():  # type: ignore[operator]
                share = share_of_loss(index)
                # Gradients are averaged over ranks, and this loss is already a share of the whole.
                (ranks.count * share.loss).backward()
            yield share

    def _side_by_side(
        self, share_of_loss: Callable[[int], _Share], seeds: _Seeds, threads: BatchThreads
    ) -> Iterator[_Share]:
        """Gives what `_in_turn` does, bit for bit, as it adds gradients in the same order."""
        weights = [weight for weight in self._network.parameters() if weight.requires_grad]

        def differentiate(index: int) -> tuple[_Share, Sequence[Tensor | None]]:
            with drawing_from(derive_seed(*seeds[index])):
                share = share_of_loss(index)
            return share, torch.autograd.grad(share.loss, weights, allow_unused=True)

        for share, gradients in threads.map(differentiate, range(len(seeds))):
            used = [pair for pair in zip(weights, gradients, strict=True) if pair[1] is not None]
            torch.autograd.backward(*zip(*used, strict=True))  # type: ignore[arg-type]
            yield share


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
