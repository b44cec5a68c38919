"""Using a checkpoint: loading its network, and measuring it on any days."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctxunits.model.kernels import backend
from ctxunits.model.kernels.startup import check_kernels
from ctxunits.model.networks.catalog import build_network, network_config
from ctxunits.model.networks.options import as_trained
from ctxunits.model.networks.ranker import Ranker
from ctxunits.model.training.acceleration import Uploader
from ctxunits.model.training.checkpoints import Checkpoint, Run
from ctxunits.model.training.id_tables import PlacedTable, deferred_tables, place_network
from ctxunits.model.training.importance import SAMPLE_TOKENS, rank_features
from ctxunits.model.training.lineage import Lineage, overlaps
from ctxunits.model.training.metrics import Rows
from ctxunits.model.training.paired import Users, is_no_worse, paired_differences
from ctxunits.model.training.ranks import Ranks, join_ranks
from ctxunits.model.training.reports import report, scored_rows
from ctxunits.model.training.seeds import own_random_state, seed_device
from ctxunits.model.training.splits import DayRange, Part
from ctxunits.model.training.threads import is_large
from ctxunits.pipelines.shards.flat import ColumnNames
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.features import FeatureSchema
from ctxunits.schemas.training import Kernels

MAX_TOKENS = {"cpu": 8_192, "cuda": 131_072}
"""Tokens in a batch that is only scored, and so keeps no activations."""
SMALL_NETWORK_TOKENS = 32_768
"""A small network takes this many on a CPU too, so that more of a user's examples share units."""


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
    against: str | os.PathLike[str] | None = None,
    importance: bool = False,
    column_names: ColumnNames | None = None,
    device: str = "auto",
    kernels: Kernels = "auto",
) -> dict[str, Any]:
    """Measures a run's best checkpoint on a range of days, or else on its test part.

    `overlaps_training` in the result says whether any example counts as trained on.
    With several actions, each has its own under `by_action`, which leaves out skipped examples.

    Args:
        against: Another run. The result's `against` then has each metric's difference from it.
        importance: Whether the result's `importance` ranks the features.
        column_names: The names of derived columns there, from the config's `Features`.
    """
    lake, checkpoint = os.fspath(lake), Checkpoint.best(run)
    other = None if against is None else Checkpoint.best(against)
    part = days or checkpoint.run.split.test
    if not isinstance(part, Part):
        part = Part(Snapshot.open(lake, part).versions)
    with running_on(device, kernels) as ranks:
        ours = _Evaluation(checkpoint, lake, part, ranks)
        if other is None:
            result = ours.report(ours.scored())
        else:
            result = _compare(ours, _Evaluation(other, lake, part, ranks))
        if importance:
            result["importance"] = ranks.share(ours.importance(column_names or {}))
    return result | {"data": asdict(part)}


class _Evaluation:
    """A checkpoint's network on a part of a lake."""

    def __init__(self, checkpoint: Checkpoint, lake: str, part: Part, ranks: Ranks) -> None:
        self.checkpoint, self.lake, self.part, self.ranks = checkpoint, lake, part, ranks
        self.network, tables = make_network(checkpoint.run, ranks)
        checkpoint.load(self.network, tables, ranks)

    @property
    def targets(self) -> list[tuple[str, str | None]]:
        """Each predicted action with its condition, which together decide the judged rows."""
        actions = self.checkpoint.run.schema.actions
        return [(t.name, None if t.given is None else actions[t.given]) for t in self.network.tasks]

    def scored(self) -> Iterator[list[Rows]]:
        network, ranks = self.network, self.ranks
        batches, upload = _batches(network, self.checkpoint.run, self.lake, self.part, ranks)
        return scored_rows(network, batches, ranks, upload)

    def report(self, scored: Iterable[list[Rows]]) -> dict[str, Any]:
        run, tasks, lake, part = self.checkpoint.run, self.network.tasks, self.lake, self.part
        overlapping = _overlapping(lake, part, run.lineage)
        result = report(tasks, scored, _domains(lake, part), self.ranks, overlapping)
        result["checkpoint"] = str(self.checkpoint.path)
        if not overlapping:
            result["overlaps_training"] = overlaps(lake, part.of(tasks[0].name), run.lineage)
        return result

    def importance(self, names: ColumnNames) -> list[dict[str, Any]]:
        run, ranks = self.checkpoint.run, self.ranks
        first = self.part.of(self.network.tasks[0].name)
        batches, upload = _batches(self.network, run, self.lake, first, ranks, shuffle=True)
        count = max(SAMPLE_TOKENS // _max_tokens(self.network, run, ranks), 1)
        sample = list(islice(batches, count))

        def score(batches: Iterable[Batch[Tensor]]) -> list[Rows]:
            return [rows[0] for rows in scored_rows(self.network, batches, ranks, upload)]

        return rank_features(score, sample, run.schema, names)


def _compare(ours: _Evaluation, theirs: _Evaluation) -> dict[str, Any]:
    """Our report, and under `against` the differences for each action that both predict alike."""
    if ours.targets[0] not in theirs.targets:
        action, given = ours.targets[0]
        raise ConfigError(
            f"against: {theirs.checkpoint.path} does not predict {action}"
            f"{f' given {given}' if given else ' on all shown items'}, so no rows can be paired"
        )
    our_rows, their_rows = list(ours.scored()), list(theirs.scored())
    result, other = ours.report(our_rows), theirs.report(their_rows)
    by_action = {}
    if ours.ranks.is_first:
        users = Users(ours.lake, ours.part)
        for place, target in enumerate(ours.targets):
            if target in theirs.targets and target[0] in result["by_action"]:
                a = np.concatenate([rows[place] for rows in our_rows])
                b = np.concatenate([rows[theirs.targets.index(target)] for rows in their_rows])
                pair = a, users(a["request"]), b, users(b["request"])
                by_action[target[0]] = paired_differences(*pair)
    by_action = ours.ranks.share(by_action)
    against = by_action[ours.targets[0][0]] | {"by_action": by_action, "other": other}
    fair = {
        name: differences
        for name, differences in by_action.items()
        if len(ours.targets) == 1
        or not any(side["by_action"][name].get("overlaps_training") for side in (result, other))
    }
    dropped = [name for name, given in theirs.targets if (name, given) not in ours.targets]
    no_worse = bool(fair) and is_no_worse(next(iter(fair.values())) | {"by_action": fair})
    verdict = {"dropped": dropped, "no_worse": no_worse and not dropped}
    return result | {"against": against | verdict}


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
    config = as_trained(config, run.network_config)
    host = torch.device("cpu")
    with own_random_state(host), deferred_tables():
        seed_device(host, training.seed)
        network = build_network(training.model, config, run.schema)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Embedding) and module.weight.is_meta and not module.sparse:
            raise ConfigError(f"{training.model}: {name} is an id table, so it needs sparse=True")
    return network, place_network(network, ranks, training.shard_embeddings)


def measure(network: Ranker, run: Run, lake: str, part: Part, ranks: Ranks) -> dict[str, Any]:
    batches, upload = _batches(network, run, lake, part, ranks)
    scored = scored_rows(network, batches, ranks, upload)
    overlapping = _overlapping(lake, part, run.learned)
    return report(network.tasks, scored, _domains(lake, part), ranks, overlapping)


def _overlapping(lake: str, part: Part, lineage: Lineage) -> dict[str, bool]:
    """Whether each of several actions would be measured on an example that was trained on."""
    return {name: overlaps(lake, part.of(name), lineage) for name in lineage if name}


def _domains(lake: str, part: Part) -> tuple[str, ...]:
    return Snapshot.open(lake, part.days, versions=part.versions).schema.domains


def _max_tokens(network: Ranker, run: Run, ranks: Ranks) -> int:
    if_small = 0 if is_large(network) else SMALL_NETWORK_TOKENS
    return max(MAX_TOKENS[ranks.device.type], if_small, run.training.max_tokens or 0)


def _batches(
    network: Ranker, run: Run, lake: str, part: Part, ranks: Ranks, shuffle: bool = False
) -> tuple[Iterator[Batch[Tensor]], Uploader]:
    """This rank's batches of a part, as the run's network reads them, and their uploader."""
    options = loader_options(run, ranks) | {
        "shuffle": shuffle,
        "max_tokens": _max_tokens(network, run, ranks),
        "together": 1 if shuffle else 2,  # With no shuffle, this only finds the units that repeat.
    }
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
        "together": run.training.together,
        "seed": run.training.seed,
        "rank": ranks.rank,
        "world_size": ranks.count,
        "pin_memory": ranks.device.type == "cuda",
    }
