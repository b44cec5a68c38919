"""`ShardLoader`: shuffled, padding-free batches under a token budget, with exact resume."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from datetime import datetime
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from ctxunits.model.loader.passes import MOST_WORKERS, Passes, Start
from ctxunits.model.loader.plan import EpochPlan, Order, Totals
from ctxunits.model.loader.stream import stream_batches
from ctxunits.model.loader.transfer import BufferedBatch
from ctxunits.pipelines.shards.archive import checksum
from ctxunits.pipelines.shards.runs import Array
from ctxunits.pipelines.shards.snapshot import Days, Snapshot, choose_days
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.features import FeatureSchema

Time = int | datetime | None

_ORDER_OF_FORMAT_1: dict[str, Any] = {"gaps": [], "together": 1}
"""What a stored state means by the keys that it lacks."""


class ShardLoader(IterableDataset[Batch[Tensor]]):
    """Each pass over it gives this rank's batches of a new epoch.

    Each example comes once an epoch, and every rank takes the same number of steps, so a rank's
    last batch may be empty. It reads the data versions that were published when it was made.

    Args:
        lake: The `output` of a pipeline: a folder, or a URL such as `s3://bucket/lake`.
        days: One day, a tuple of the first and the last, or a list. By default, all.
        times: Keeps the examples from the first time up to the second, which is left out. Each
            is a datetime with a zone, milliseconds in UTC, or None.
        gaps: Leaves out the examples in each `(start, stop)`, in milliseconds.
        domains: Keeps the examples whose target is in one of these. Histories keep all domains.
        max_tokens: The most tokens in a batch. A larger example gets a batch of its own.
        max_units: A shorter history than was stored.
        together: How many requests of a user stay side by side in the shuffle. Above 1, batches
            have `units.originals`, by which a network computes their common history once.
        by_day: Finishes each day before the next, shuffling only within it.
        lanes: How many windows take turns. Best a multiple of ranks times workers.
        window_blocks: How many blocks are shuffled together.
        rank, world_size: By default, those of `torch.distributed` when the loader is used.
        threads: How many gather batches ahead of their use.
        pin_memory: Puts each batch in one page-locked buffer.
        device: Where batches are delivered. For CUDA they are pinned and copied without waiting.
        versions: The `versions` of an earlier loader, to read the same data.
        schema: The features to deliver, such as a trained model's. By default, all that are stored.
        storage_options: For fsspec.
    """

    def __init__(
        self,
        lake: str | os.PathLike[str],
        *,
        days: Days | None = None,
        times: tuple[Time, Time] = (None, None),
        gaps: Iterable[tuple[int, int]] = (),
        domains: Iterable[str] | None = None,
        max_tokens: int = 262_144,
        max_units: int | None = None,
        shuffle: bool = True,
        together: int = 1,
        by_day: bool = False,
        seed: int = 0,
        lanes: int = 8,
        window_blocks: int = 2,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int = 1,
        pin_memory: bool = False,
        device: torch.device | str | None = None,
        versions: Mapping[str, str] | None = None,
        schema: FeatureSchema | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._days, self._schema = days, schema
        self.snapshot = Snapshot.open(
            lake, days, versions=versions, schema=schema, storage_options=storage_options
        )
        stored_units = self.snapshot.rules.max_units
        self._order = Order(
            max_tokens=_within("max_tokens", max_tokens, 1, 2**30),
            max_units=_within("max_units", _or(max_units, stored_units), 0, stored_units),
            times=(_milliseconds(times[0]), _milliseconds(times[1])),
            gaps=tuple(gaps),
            domains=None if domains is None else self._known_domains(domains),
            shuffle=shuffle,
            by_day=by_day,
            seed=_within("seed", seed, -(2**63), 2**63 - 1),
            lanes=_within("lanes", lanes, 1, 2**20),
            window_blocks=_within("window_blocks", window_blocks, 1, 2**20),
            together=_within("together", together, 1, 2**20),
        )
        self._rank, self._world_size = rank, world_size
        self._threads = _within("threads", threads, 0, 256)
        self._device = None if device is None else torch.device(device)
        self._pin = pin_memory or (self._device is not None and self._device.type == "cuda")
        if self._pin and not torch.accelerator.is_available():
            raise ConfigError(f"{'pin_memory' if pin_memory else 'device'}: there is no GPU here")

        self._plan: EpochPlan | None = None
        self._passes = Passes(Start(0, 0, self._data_hash()))
        self._position = 0
        """How many of the epoch's batches all ranks together have been given."""
        self._own_pass = 0
        """The last pass that this process ran. Any later one is its workers'."""

    @property
    def epoch(self) -> int:
        return self._passes.current.epoch

    @property
    def schema(self) -> FeatureSchema:
        return self.snapshot.schema

    @property
    def versions(self) -> dict[str, str]:
        """The shard set that serves each day."""
        return self.snapshot.versions

    @property
    def totals(self) -> Totals:
        """This epoch's batches, requests, tokens and history units, over all ranks."""
        return self._plan_of(self.epoch).totals

    def __len__(self) -> int:
        """The steps of this epoch, on every rank. It differs a little from epoch to epoch."""
        return -(-len(self._plan_of(self.epoch)) // self._ranks()[1])

    def __iter__(self) -> Iterator[Batch[Tensor]]:
        info = get_worker_info()
        if info is None:
            return self._pass_in_process()
        # Begun at once: a worker must count even a pass that is given up before its turn.
        workers = _within("num_workers", info.num_workers, 1, MOST_WORKERS)
        start = self._begin(info.id, workers, team=info.seed - info.id)
        return self._batches(start, info.id, workers)

    def _pass_in_process(self) -> Iterator[Batch[Tensor]]:
        start = self._begin(0, 1, team=-1 - self._passes.count)
        yield from self._batches(start, 0, 1)
        self.set_epoch(start.epoch + 1)

    def _begin(self, worker: int, workers: int, team: int) -> Start:
        start = self._passes.begin(worker, workers, team)
        self._position, self._own_pass = start.position, self._passes.count
        return start

    def _batches(self, start: Start, worker: int, workers: int) -> Iterator[Batch[Tensor]]:
        if start.data != self._data_hash():
            raise ConfigError(
                "load_state_dict: persistent workers still hold other versions of the data than "
                "the state's, so load it before the DataLoader's first pass"
            )
        rank, ranks = self._ranks()
        plan = self._plan_of(start.epoch)
        # A DataLoader asks its workers in turn, so worker w makes steps w, w + W, and so on.
        steps = range(start.position + worker * ranks, len(plan), workers * ranks)
        positions = (step + rank for step in steps)
        for batch in stream_batches(self.snapshot, plan, positions, self._stage, self._threads):
            self._position = min(self._position + workers * ranks, len(plan))
            yield batch.to(self._device) if isinstance(batch, BufferedBatch) else batch

    def set_epoch(self, epoch: int) -> None:
        """The next pass is that epoch. Naming a loaded state's own epoch keeps its place."""
        if epoch != self.epoch or self._passes.under_way:
            self._aim(epoch, 0)

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """The place after the last batch given, as plain JSON. It is the same on every rank.

        Behind a DataLoader with workers this object sees no batch, so pass the `steps` that the
        loop has taken in the current pass.
        """
        start, position = self._passes.current, self._position
        if not self._passes.under_way:
            position = start.position
        elif steps is not None:
            taken = steps * self._ranks()[1]
            position = min(start.position + taken, len(self._plan_of(start.epoch)))
        elif self._passes.count > self._own_pass and get_worker_info() is None:
            raise ConfigError(
                "state_dict: DataLoader workers iterate copies of the loader, so pass `steps`, "
                "the number of batches that the loop has taken in this pass"
            )
        return {
            "epoch": start.epoch,
            "position": position,
            "versions": dict(self.versions),
            "order": self._described_order(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from there, on the data versions of the state and with any number of ranks."""
        snapshot = self.snapshot
        if state["versions"] != self.versions:
            days = choose_days(snapshot.store.lake, sorted(state["versions"]), self._days)
            if days != sorted(state["versions"]):
                raise ConfigError("days: the state was saved over days that this loader leaves out")
            snapshot = Snapshot(snapshot.store, state["versions"], self._schema)
        saved = _ORDER_OF_FORMAT_1 | state["order"]
        for key, value in self._described_order().items():
            if saved[key] != value:
                raise ConfigError(
                    f"{key}: the state was saved with {saved[key]}, but this loader has "
                    f"{value}, which would repeat some examples and drop others"
                )
        if snapshot is not self.snapshot:
            self.snapshot, self._plan = snapshot, None
        if get_worker_info():
            # Each worker is being given a state of its own, which the others must not see.
            self._passes = Passes(self._passes.current)
        self._aim(state["epoch"], state["position"])

    def _aim(self, epoch: int, position: int) -> None:
        self._passes.aim(Start(epoch, position, self._data_hash()))
        self._position = position

    def _data_hash(self) -> int:
        return int(checksum(json.dumps(self.versions).encode()), 16) >> 1

    def _stage(self, batch: Batch[Array]) -> BufferedBatch | Batch[Tensor]:
        # A worker's batch goes through shared memory, which costs a file for each buffer.
        if self._pin or self._device is not None or get_worker_info():
            return BufferedBatch(batch, pin=self._pin)
        return batch.map(torch.from_numpy)

    def _plan_of(self, epoch: int) -> EpochPlan:
        if self._plan is None or self._plan.epoch != epoch:
            self._plan = EpochPlan(self.snapshot, self._order, epoch)
        return self._plan

    def _described_order(self) -> dict[str, Any]:
        described: dict[str, Any] = json.loads(json.dumps(asdict(self._order)))
        return described | {"extra_tokens": self.schema.extra_tokens}

    def _ranks(self) -> tuple[int, int]:
        grouped = distributed.is_available() and distributed.is_initialized()
        ranks = _or(self._world_size, distributed.get_world_size() if grouped else 1)
        rank = _or(self._rank, distributed.get_rank() if grouped and ranks > 1 else 0)
        return _within("rank", rank, 0, _within("world_size", ranks, 1, 2**20) - 1), ranks

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        rank, ranks = self._ranks()
        return vars(self) | {"_rank": rank, "_world_size": ranks}

    def _known_domains(self, domains: Iterable[str]) -> tuple[str, ...]:
        named = tuple(sorted([domains] if isinstance(domains, str) else set(domains)))
        if unknown := [name for name in named if name not in self.snapshot.domains]:
            known = ", ".join(self.snapshot.domains)
            raise ConfigError(f"domains: these days have no `{unknown[0]}`, only {known}")
        return named


def _or(value: int | None, default: int) -> int:
    return default if value is None else value


def _within(name: str, value: int, least: int, most: int) -> int:
    if not least <= value <= most:
        raise ConfigError(f"{name}: must be from {least:,} to {most:,}, not {value:,}")
    return int(value)


def _milliseconds(time: Time) -> int | None:
    if not isinstance(time, datetime):
        return None if time is None else int(time)
    if time.utcoffset() is None:
        raise ConfigError(f"times: {time} needs a time zone")
    return round(time.timestamp() * 1000)
