"""The processes of a run: one, or several that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ctxunits.schemas.errors import ConfigError

Value = TypeVar("Value")

TIMEOUT = timedelta(hours=2)
"""The others wait this long while the first rank sorts a large evaluation's scores."""


@dataclass(frozen=True)
class Ranks:
    """This process among the run's. Every rank must call the methods in the same order."""

    device: torch.device
    rank: int = 0
    count: int = 1
    host_group: "dist.ProcessGroup | None" = None
    """Carries what is on the host, where the default group is a caller's and may be only NCCL."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def group_for(self, device: torch.device) -> "dist.ProcessGroup | None":
        """The group that carries this device's tensors. `None` stands for the default one."""
        return self.host_group if device.type == "cpu" else None

    def sum(self, tensor: Tensor) -> Tensor:
        """Adds up the tensor over ranks, in place."""
        if self.count > 1:
            dist.all_reduce(tensor, group=self.group_for(tensor.device))
        return tensor

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value on the first rank, and nothing on the others."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count if self.is_first else []
        dist.gather_object(value, values or None, dst=0, group=self.host_group)
        return values

    def share(self, value: Value | None) -> Value:
        """The first rank's value."""
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, src=0, group=self.host_group)
        return cast(Value, values[0])

    def wait(self) -> None:
        self.sum(torch.zeros(1))

    def counts_to_receive(self, counts_to_send: list[int]) -> list[int]:
        ones = [1] * self.count
        return self.exchange(torch.tensor(counts_to_send), ones, ones).tolist()

    def exchange(self, rows: Tensor, to_send: list[int], to_receive: list[int]) -> Tensor:
        """Sends each rank the next `to_send[rank]` rows, and returns those sent here."""
        received = rows.new_empty(sum(to_receive), *rows.shape[1:])
        group = self.group_for(rows.device)
        dist.all_to_all_single(received, rows.contiguous(), to_receive, to_send, group=group)
        return received


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    """Joins `torchrun`'s other processes, if there are any, for the length of the block."""
    device = choose_device(device_name)
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        host_group = None
        if dist.is_initialized():
            if dist.get_world_size() > 1:
                host_group = cast(
                    "dist.ProcessGroup", dist.new_group(backend="gloo", timeout=TIMEOUT)
                )
                stack.callback(dist.destroy_process_group, host_group)
        elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
            # Gloo carries what is on the host, such as lengths, without stalling the GPU.
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=TIMEOUT)
            stack.callback(dist.destroy_process_group)
        if dist.is_initialized():
            yield Ranks(device, dist.get_rank(), dist.get_world_size(), host_group)
        else:
            yield Ranks(device)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in present:
        raise ConfigError(f"device: there is no {name} here, only {', '.join(['cpu', *present])}")
    return torch.device(name)
