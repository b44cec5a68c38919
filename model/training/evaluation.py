"""Using a checkpoint: loading its network, and measuring it on any days."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctxunits.model.kernels import backend
from ctxunits.model.kernels.startup import check_kernels
from ctxunits.model.networks.catalog import build_network, network_config
from ctxunits.model.networks.ranker import Ranker
from ctxunits.model.training.acceleration import Uploader
from ctxunits.model.training.checkpoints import Checkpoint, Run
from ctxunits.model.training.id_tables import PlacedTable, deferred_tables, place_network
from ctxunits.model.training.ranks import Ranks, join_ranks
from ctxunits.model.training.reports import report, scored_rows
from ctxunits.model.training.seeds import own_random_state, seed_device
from ctxunits.model.training.splits import DayRange, Part
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.features import FeatureSchema
from ctxunits.schemas.training import Kernels

MAX_TOKENS = {"cpu": 8_192, "cuda": 131_072}
"""Tokens in a batch that is only scored, and so keeps no activations."""


class TrainedNetwork(NamedTuple):
    network: Ranker
    schema: FeatureSchema
    checkpoint: Checkpoint


def load_network(run: str | os.PathLike[str], device: str | torch.device = "cpu") -> TrainedNetwork:
    """The best checkpoint's network, with its averaged weights and whole tables, ready to score."""
    checkpoint, ranks = Checkpoint.best(run), Ranks(torch.device(device))
    network, tables = make_network(checkpoint.run, ranks)
    checkpoint.load(network, tables, ranks)
    return TrainedNetwork(network.eval(), checkpoint.run.schema, checkpoint)


def evaluate(
    lake: str | os.PathLike[str],
    run: str | os.PathLike[str],
    days: DayRange | Part | None = None,
    *,
    device: str = "auto",
    kernels: Kernels = "auto",
) -> dict[str, Any]:
    """Measures a run's best checkpoint on a range of days, or else on its test part.

    `overlaps_training` in the result says whether any example is as old as those it trained on.
    """
    lake, checkpoint = os.fspath(lake), Checkpoint.best(run)
    part = days or checkpoint.run.split.test
    if not isinstance(part, Part):
        part = Part(Snapshot.open(lake, part).versions)
    with running_on(device, kernels) as ranks:
        network, tables = make_network(checkpoint.run, ranks)
        checkpoint.load(network, tables, ranks)
        measured = measure(network, checkpoint.run, lake, part, ranks)
    return measured | {
        "checkpoint": str(checkpoint.path),
        "data": asdict(part),
        "overlaps_training": not part.follows(checkpoint.run.split.train),
    }


@contextmanager
def running_on(device: str, kernels: Kernels) -> Iterator[Ranks]:
    """Joins the ranks with these kernels. The caller gets its own kernels and random state back."""
    with join_ranks(device) as ranks, backend.chosen(kernels), own_random_state(ranks.device):
        check_kernels(ranks.device)
        yield ranks


def make_network(run: Run, ranks: Ranks) -> tuple[Ranker, list[PlacedTable]]:
    """The run's network on this rank's device, with its tables yet to be drawn or loaded."""
    training = run.training
    config = network_config(training.model, training.size, run.network_config)
    host = torch.device("cpu")
    with own_random_state(host), deferred_tables():
        seed_device(host, training.seed)
        network = build_network(training.model, config, run.schema)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Embedding) and module.weight.is_meta and not module.sparse:
            raise ConfigError(f"{training.model}: {name} is an id table, so it needs sparse=True")
    return network, place_network(network, ranks, training.shard_embeddings)


def measure(network: Ranker, run: Run, lake: str, part: Part, ranks: Ranks) -> dict[str, Any]:
    domains = Snapshot.open(lake, part.days, versions=part.versions).schema.domains
    batches, upload = batches_to_score(run, lake, part, ranks)
    return report(network.tasks, scored_rows(network, batches, ranks, upload), domains, ranks)


def batches_to_score(
    run: Run, lake: str, part: Part, ranks: Ranks, shuffle: bool = False
) -> tuple[Iterator[Batch[Tensor]], Uploader]:
    """This rank's batches of a part, as the run's network reads them, and their uploader."""
    options = loader_options(run, ranks) | {"shuffle": shuffle}
    options["max_tokens"] = max(MAX_TOKENS[ranks.device.type], run.training.max_tokens or 0)
    stand_in = next(iter(part.loader(lake, **options | {"rank": 0, "world_size": 1})), None)
    if stand_in is None:
        raise InputError(f"{lake}: {part} has no examples")
    seed_device(ranks.device, run.training.seed, ranks.rank)  # For a network that prunes at random.
    batches = map(part.masker(lake, run.schema.actions), part.loader(lake, **options))
    return batches, Uploader(ranks.device, stand_in)


def loader_options(run: Run, ranks: Ranks) -> dict[str, Any]:
    return {
        "schema": run.schema,
        "max_tokens": run.training.max_tokens,
        "max_units": run.training.max_units,
        "seed": run.training.seed,
        "rank": ranks.rank,
        "world_size": ranks.count,
        "pin_memory": ranks.device.type == "cuda",
    }
