"""A trial is one entry trained with one seed. Trials resume, and can run in several processes."""

import json
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import redirect_stderr, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ctxunits.model.checksums import DamagedError, read_json, with_checksum
from ctxunits.model.comparison.boosting import LIGHTGBM, boosting_config, train_boosted
from ctxunits.model.kernels import backend
from ctxunits.model.networks.catalog import network_config
from ctxunits.model.training import SplitRule, Training, load_network, train
from ctxunits.model.training.checkpoints import Checkpoint, checkpoint_folders, write_json
from ctxunits.model.training.limits import USUAL_EPOCHS
from ctxunits.model.training.reports import HEADINGS
from ctxunits.model.training.splits import DayRange, split_lake
from ctxunits.schemas.errors import ConfigError

LIMITS = ("epochs", "max_steps", "patience")
"""Raising one of these lets a trial go on from where it stopped."""
FLOP_BATCHES = 4
FLOP_BATCH_TOKENS = 4_096


@dataclass(frozen=True)
class Entry:
    name: str
    lake: str
    training: Training
    """Its seed is replaced by each trial's."""
    split: SplitRule = field(default_factory=SplitRule)
    days: DayRange = (None, None)
    pipeline: dict[str, Any] | None = None
    """The lake's config, which each run keeps for `export`."""


class Trial(TypedDict):
    entry: str
    seed: int
    asked: dict[str, Any]
    """The settings and data versions. A stored trial stands only while they are the same."""
    valid: dict[str, Any]
    test: dict[str, Any]
    dense_parameters: int
    flops_per_candidate: float
    tokens_per_second: float | None


def run_trials(
    entries: Sequence[Entry], seeds: Sequence[int], out: Path, workers: int = 1
) -> list[Trial]:
    """Each entry's trials, kept under `out/runs/NAME/seed-N`. Only unfinished ones are run.

    With several workers, each trial has one thread and writes its progress to its `train.log`.
    """
    jobs = [
        (
            replace(entry, training=replace(entry.training, seed=seed)),
            out / "runs" / entry.name / f"seed-{seed}",
        )
        for entry in entries
        for seed in seeds
    ]
    if workers == 1:
        return [_run_trial(*job) for job in jobs]
    pool = ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,))
    try:
        futures = [pool.submit(_run_quietly, *job) for job in jobs]
        for count, future in enumerate(as_completed(futures), start=1):
            trial = future.result()
            print(f"{count}/{len(jobs)}  {trial['entry']}, seed {trial['seed']}", file=sys.stderr)
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def config_of(training: Training) -> Any:
    """The checked options of an entry's model, which is a network or LightGBM."""
    if training.model == LIGHTGBM:
        return boosting_config(training)
    return network_config(training.model, training.size, training.options)


def _run_quietly(entry: Entry, folder: Path) -> Trial:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "train.log").open("a", encoding="utf-8") as log, redirect_stderr(log):
        return _run_trial(entry, folder)


def _run_trial(entry: Entry, folder: Path) -> Trial:
    file = folder / "trial.json"
    split = split_lake(entry.lake, entry.split, entry.days, config_of(entry.training).heads)
    asked = json.loads(json.dumps({"training": asdict(entry.training), "data": asdict(split)}))
    with suppress(DamagedError):  # The run's checkpoints can give a lost result again.
        stored = read_json(file)
        if stored.get("asked") == asked:
            return cast(Trial, stored)

    print(f"{entry.name}, seed {entry.training.seed}:", file=sys.stderr)
    if entry.training.model == LIGHTGBM:
        valid, test = map(dict, train_boosted(entry.lake, entry.training, split))
        folder.mkdir(parents=True, exist_ok=True)
        trial = Trial(
            entry=entry.name,
            seed=entry.training.seed,
            asked=asked,
            valid=valid,
            test=test,
            dense_parameters=0,
            flops_per_candidate=0,
            tokens_per_second=None,
        )
    else:
        trial = _train_network(entry, folder, asked)
    write_json(file, with_checksum(dict(trial)))
    return trial


def _train_network(entry: Entry, folder: Path, asked: dict[str, Any]) -> Trial:
    for path in reversed(checkpoint_folders(folder)):
        with suppress(DamagedError):  # Training goes back to an earlier one, or says why it cannot.
            _refuse_changed_schedule(Checkpoint.open(path), entry.training)
            break
    metrics = train(
        entry.lake,
        folder,
        entry.training,
        days=entry.days,
        split=entry.split,
        pipeline=entry.pipeline,
    )
    if metrics["data"] != asked["data"]:
        raise ConfigError(
            f"{folder}: began on other data than the lake now has; compare into another folder"
        )
    seconds = sum(speed["seconds"] for speed in metrics["speed"])
    tokens = sum(speed["seconds"] * speed["tokens_per_second"] for speed in metrics["speed"])
    valid, test = (
        {name: metrics[part].get(name) for name in (*HEADINGS, "rows", "positives")}
        for part in ("valid", "test")
    )
    return Trial(
        entry=entry.name,
        seed=entry.training.seed,
        asked=asked,
        valid=valid,
        test=test,
        dense_parameters=metrics["dense_parameters"],
        flops_per_candidate=_count_flops(entry.lake, folder),
        tokens_per_second=tokens / seconds if seconds else None,
    )


def _refuse_changed_schedule(stopped: Checkpoint, training: Training) -> None:
    """Refuses changed settings that the trainer would resume with, giving a result of neither."""
    for name in (*LIMITS, "accumulate", "validate_every"):
        old, new = getattr(stopped.run.training, name), getattr(training, name)
        if name == "accumulate" and new is None:  # Then the run keeps its own.
            continue
        if name == "epochs":  # If none is given, a run makes at least the usual number.
            is_raised = (new or USUAL_EPOCHS) >= (old or stopped.run.progress.epoch)
        else:
            is_raised = name in LIMITS and (new or math.inf) > (old or math.inf)
        if new != old and not is_raised:
            raise ConfigError(
                f"{stopped.path}: its {name} is {old}, not {new}; rename the entry to change it"
            )


@torch.no_grad()
def _count_flops(lake: str, folder: Path) -> float:
    """Counts the matrix products in scoring a fixed sample of validation examples.

    It runs on the CPU with plain operators, since the counter cannot see into a fused kernel.
    """
    network, schema, checkpoint = load_network(folder)
    run = checkpoint.run
    loader = run.split.valid.loader(
        lake, schema=schema, max_tokens=FLOP_BATCH_TOKENS, max_units=run.training.max_units
    )
    batches = list(islice(loader, FLOP_BATCHES))
    with (
        backend.chosen("torch"),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        for batch in batches:
            network(batch)
    return float(counter.get_total_flops() / sum(len(batch.labels.exposed) for batch in batches))
