"""A network's id tables: their first values, and how ranks share them and their gradients.

An id table is an `nn.Embedding` with sparse gradients. DDP leaves them alone, since NCCL cannot
reduce sparse tensors. Each rank holds either a copy of a table or a slice of it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_parameter_registration_hook

from ctxunits.model.networks.common_ids import CommonRows
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.seeds import derive_seed

ROWS_DRAWN_AT_ONCE = 2**16


class PlacedTable:
    """An id table of which every rank holds a copy."""

    def __init__(self, name: str, module: nn.Embedding, ranks: Ranks) -> None:
        self.name, self.module, self._ranks = name, module, ranks
        self.rows = self._local_rows()
        shape = len(self.rows), module.embedding_dim
        self.weight = module.weight = nn.Parameter(torch.empty(shape, device=ranks.device))

    @torch.no_grad()
    def draw(self, scale: float, seed: int, common: CommonRows | None = None) -> None:
        """Fills the table at random. A row's values do not depend on which rank holds it."""
        first = self.rows.start - self.rows.start % ROWS_DRAWN_AT_ONCE
        for start in range(first, self.rows.stop, ROWS_DRAWN_AT_ONCE):
            generator = torch.Generator().manual_seed(derive_seed(seed, self.name, start))
            count = min(ROWS_DRAWN_AT_ONCE, self.module.num_embeddings - start)
            scales = torch.full((count,), float(scale))
            if common is not None:
                here = (common.rows >= start) & (common.rows < start + count)
                scales.scatter_reduce_(0, common.rows[here] - start, common.scales[here], "amax")
            values = scales[:, None] * torch.randn(count, self.weight.shape[1], generator=generator)
            self.copy_rows(self.weight, values, start)

    def copy_rows(self, target: Tensor, values: Tensor, start: int) -> None:
        """Copies this rank's rows into `target`, out of `values`, whose first is row `start`."""
        low, high = max(start, self.rows.start), min(start + len(values), self.rows.stop)
        if low < high:
            local = target.detach()[low - self.rows.start : high - self.rows.start]
            local.copy_(values[low - start : high - start])

    def take_gradient(self) -> tuple[Tensor, Tensor]:
        """The ranks' mean gradient for the rows held here, as indices with repeats, and values."""
        gradient, self.weight.grad = self.weight.grad, None
        if gradient is None:
            gradient = torch.zeros_like(self.weight[:0]).to_sparse(1)
        ranks = self._ranks
        if ranks.count == 1:
            return gradient._indices()[0], gradient._values()
        gradient = gradient.coalesce()
        indices, values = gradient.indices()[0], gradient.values() / ranks.count
        to_send = [len(indices)] * ranks.count
        to_receive = ranks.counts_to_receive(to_send)
        return (
            ranks.exchange(indices.repeat(ranks.count), to_send, to_receive),
            ranks.exchange(values.repeat(ranks.count, 1), to_send, to_receive),
        )

    def _local_rows(self) -> range:
        return range(self.module.num_embeddings)


class ShardedTable(PlacedTable):
    """An id table cut by rows. A lookup fetches each distinct row from the rank that holds it.

    DTensor's row-wise embedding would give every slice a dense gradient, and wants inputs of one
    shape on all ranks. So rows travel by `all_to_all_single`, and their gradients go back likewise.
    """

    def __init__(self, name: str, module: nn.Embedding, ranks: Ranks) -> None:
        self._edges = [module.num_embeddings * r // ranks.count for r in range(ranks.count + 1)]
        super().__init__(name, module, ranks)
        self._fetched: list[tuple[Tensor, Tensor, list[int], list[int]]] = []
        module.forward = self._look_up  # type: ignore[method-assign]

    def take_gradient(self) -> tuple[Tensor, Tensor]:
        indices = [torch.empty(0, dtype=torch.int64, device=self.weight.device)]
        values = [self.weight.detach()[:0]]
        for rows, incoming, asked_counts, incoming_counts in self._fetched:
            gradient = torch.zeros_like(rows) if rows.grad is None else rows.grad
            indices.append(incoming)
            values.append(self._ranks.exchange(gradient, asked_counts, incoming_counts))
        self._fetched.clear()
        return torch.cat(indices), torch.cat(values) / self._ranks.count

    def _local_rows(self) -> range:
        return range(self._edges[self._ranks.rank], self._edges[self._ranks.rank + 1])

    def _look_up(self, input: Tensor) -> Tensor:
        ranks = self._ranks
        asked, places = input.long().unique(return_inverse=True)
        asked_counts = torch.searchsorted(asked, asked.new_tensor(self._edges)).diff().tolist()
        incoming_counts = ranks.counts_to_receive(asked_counts)
        incoming = ranks.exchange(asked, asked_counts, incoming_counts) - self.rows.start
        rows = ranks.exchange(self.weight.detach()[incoming], incoming_counts, asked_counts)
        if torch.is_grad_enabled():
            self._fetched.append((rows.requires_grad_(), incoming, asked_counts, incoming_counts))
        return F.embedding(places, rows)


@contextmanager
def deferred_tables() -> Iterator[None]:
    """Keeps large embeddings that are built within from taking memory until `place_network`."""
    thread = threading.get_ident()  # The hook also sees the modules that other threads build.

    def defer(module: nn.Module, _: str, weight: nn.Parameter) -> nn.Parameter | None:
        is_large = isinstance(module, nn.Embedding) and len(weight) >= ROWS_DRAWN_AT_ONCE
        if is_large and threading.get_ident() == thread:
            return nn.Parameter(torch.empty_like(weight, device="meta"))
        return None

    with register_module_parameter_registration_hook(defer):  # type: ignore[arg-type]
        yield


def place_network(network: nn.Module, ranks: Ranks, sharded: bool) -> list[PlacedTable]:
    """Moves the network to this rank's device. Its tables are left to be drawn or loaded."""
    kind = ShardedTable if sharded and ranks.count > 1 else PlacedTable
    tables = [
        kind(name, module, ranks)
        for name, module in network.named_modules()
        if isinstance(module, nn.Embedding) and module.sparse
    ]
    network.to(ranks.device)
    return tables
