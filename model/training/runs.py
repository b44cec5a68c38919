"""Where a run begins: from nothing, from an earlier day's weights, or from where it was stopped."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ctxunits.model.networks.catalog import network_config
from ctxunits.model.training.checkpoints import Checkpoint, Run
from ctxunits.model.training.lineage import continued, extended
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.splits import DayRange, Split, SplitRule, split_lake
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.training import Training

FREE_ON_RESUME = (
    "epochs", "max_steps", "patience", "validate_every", "accumulate", "device", "kernels",
    "compile", "recompute", "shard_embeddings", "checkpoint_every", "log_every",
)  # fmt: skip
"""The options that may change when a run resumes, as on other hardware or to train for longer."""
SIZED_FROM_DATA = ("max_tokens", "accumulate", "together")
"""A run that resumes keeps its own value of each of these that is not given."""
KEPT_FROM_EARLIER_DAY = ("model", "size", "options", "optimizer")


def open_run(
    lake: str,
    folder: Path,
    training: Training,
    rule: SplitRule,
    days: DayRange,
    start_from: Path | None,
    ranks: Ranks,
) -> tuple[Run, Checkpoint | None]:
    """The run to carry out in the folder, and the checkpoint that it starts from."""
    asked = _as_json({"days": days, "splits": asdict(rule), "start_from": start_from})
    heads = network_config(training.model, training.size, training.options).heads
    stopped = Checkpoint.to_resume(folder, ranks)
    if stopped is None:
        earlier = Checkpoint.best(start_from) if start_from else None
        split = split_lake(lake, rule, days, heads)
        return _new_run(lake, training, split, asked, earlier), earlier

    run, advice = stopped.run, "train into another folder to change it"
    sizes = {n: getattr(training, n) or getattr(run.training, n) for n in SIZED_FROM_DATA}
    training = replace(training, **sizes)
    fixed = {name: value for name, value in asdict(training).items() if name not in FREE_ON_RESUME}
    _require_same(fixed | asked, stopped, advice)
    # An unfinished run stays on the data that it started on. A finished one must not pass for new.
    if (folder / "metrics.json").exists():
        split = split_lake(lake, rule, days, heads)
        same_held_out = (split.valid, split.test) == (run.split.valid, run.split.test)
        if not (same_held_out and run.split.train.versions.items() <= split.versions.items()):
            raise ConfigError(
                f"{folder}: holds a finished run on other data; train into another folder"
            )
    return replace(run, training=training), stopped


def _new_run(
    lake: str,
    training: Training,
    split: Split,
    asked: dict[str, Any],
    earlier: Checkpoint | None,
) -> Run:
    config = network_config(training.model, training.size, training.options)
    actions, first, since = config.heads.actions, min(split.versions), asked["days"][0]
    if earlier is None:
        schema = Snapshot.open(lake, split.train.days).schema
        learned = extended({}, actions, split.train, first, since)
        return Run(training, _as_json(asdict(config)), schema, split, asked, learned=learned)

    if training.reset_embeddings:
        raise ConfigError(
            f"reset_embeddings: would erase the ids that {earlier.path} has learned; "
            "turn it off to continue from an earlier day"
        )
    kept = {name: getattr(training, name) for name in KEPT_FROM_EARLIER_DAY}
    _require_same(kept, earlier, "train from scratch to change it")
    new = continued(lake, split, earlier.run.lineage)
    if new is None:
        raise InputError(
            f"{lake}: no new day to train on. {earlier.path} has seen {earlier.run.split.train}, "
            f"and {split.valid} and {split.test} are held out"
        )
    run = earlier.run
    learned = extended(run.lineage, actions, new.train, first, since)
    return Run(training, run.network_config, run.schema, new, asked, learned=learned)


def _require_same(settings: dict[str, Any], checkpoint: Checkpoint, advice: str) -> None:
    stored = asdict(checkpoint.run.training) | checkpoint.run.asked
    for name, value in _as_json(settings).items():
        if value != stored[name]:
            raise ConfigError(
                f"{checkpoint.path}: its {name} is {stored[name]}, not {value}; {advice}"
            )


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as they are once stored and read back."""
    return dict(json.loads(json.dumps(settings, default=str)))
