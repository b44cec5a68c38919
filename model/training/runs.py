"""Where a run begins: from nothing, from an earlier day's weights, or from where it was stopped."""

import json
from dataclasses import asdict, fields, replace

import torch

from ctxunits.model.networks.catalog import network_config
from ctxunits.model.training.checkpoints import Checkpoint, Run
from ctxunits.model.training.splits import DayRange, SplitRule, after, split_lake
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.training import Training

MAX_TOKENS = {"cpu": 4_096, "cuda": 32_768}

FREE_ON_RESUME = (
    "epochs", "max_steps", "patience", "validate_every", "accumulate", "device", "kernels",
    "compile", "recompute", "shard_embeddings", "checkpoint_every", "log_every",
)  # fmt: skip
"""The options that may change when a run resumes, as on other hardware or to train for longer."""
KEPT_FROM_EARLIER_DAY = ("model", "size", "options", "optimizer")


def new_run(
    lake: str,
    training: Training,
    rule: SplitRule,
    days: DayRange,
    device: torch.device,
    earlier: Checkpoint | None,
) -> Run:
    training = replace(training, max_tokens=training.max_tokens or MAX_TOKENS[device.type])
    config = asdict(network_config(training.model, training.size, training.options))
    split = split_lake(lake, rule, days)
    if earlier is None:
        schema = Snapshot.open(lake, split.train.days).schema
        return Run(training, json.loads(json.dumps(config)), schema, split)

    if training.reset_embeddings:
        raise ConfigError(
            f"reset_embeddings: would erase the ids that {earlier.path} has learned; "
            "turn it off to continue from an earlier day"
        )
    _require_same(KEPT_FROM_EARLIER_DAY, training, earlier, "train from scratch to change it")
    part = after(lake, split.train, earlier.run.split.train)
    if part is None:
        raise InputError(
            f"{lake}: no new day to train on. {earlier.path} has seen {earlier.run.split.train}, "
            f"and {split.valid} and {split.test} are held out"
        )
    split, origin = replace(split, train=part), str(earlier.path)
    return Run(training, earlier.run.network_config, earlier.run.schema, split, origin)


def resumed_run(stopped: Checkpoint, training: Training) -> Run:
    """The stopped run, on the data versions that it started on, whatever was published since."""
    training = replace(training, max_tokens=training.max_tokens or stopped.run.training.max_tokens)
    fixed = tuple(field.name for field in fields(Training) if field.name not in FREE_ON_RESUME)
    _require_same(fixed, training, stopped, "train into another folder to change it")
    return replace(stopped.run, training=training)


def _require_same(
    names: tuple[str, ...], training: Training, checkpoint: Checkpoint, advice: str
) -> None:
    for name in names:
        asked, stored = getattr(training, name), getattr(checkpoint.run.training, name)
        if json.loads(json.dumps(asked)) != stored:
            raise ConfigError(f"{checkpoint.path}: its {name} is {stored}, not {asked}; {advice}")
