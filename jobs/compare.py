"""Trains the entries of a comparison file over several seeds, on equal terms."""

import os
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from ctxunits.jobs.config import first_problem, load_config, read_yaml
from ctxunits.jobs.train import split_rule
from ctxunits.model.comparison import Entry, Row, run_trials, summarize, write_tables
from ctxunits.model.comparison.boosting import LIGHTGBM
from ctxunits.model.comparison.summary import HeldOut
from ctxunits.model.comparison.trials import config_of
from ctxunits.model.networks.catalog import build_network
from ctxunits.model.networks.heads import HeadConfig, Heads
from ctxunits.model.training import Training
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.config.comparison import Comparison, Contender
from ctxunits.schemas.errors import ConfigError

SUPERVISION = (
    "action",
    "given",
    "position_input",
    "exposure_weight",
    "position_weight",
    "delay_weight",
)
"""What a model is told and taught. Entries differ in these only where the file says so."""


def compare(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    workers: int = 1,
    part: HeldOut = "test",
) -> list[Row]:
    """Trains what `out` still lacks, writes the table and plot there, and returns their rows."""
    entries, seeds = load_comparison(file)
    try:
        Path(out).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"{out}: cannot write there ({error.strerror})") from None
    rows = summarize(run_trials(entries, seeds, Path(out), workers), part)
    write_tables(rows, Path(out))
    return rows


def load_comparison(file: str | os.PathLike[str]) -> tuple[list[Entry], tuple[int, ...]]:
    """The entries and the seeds. A wrong option is found now, not after hours of training."""
    file = Path(file)
    try:
        comparison = Comparison.model_validate(read_yaml(file))
    except ValidationError as error:
        raise ConfigError(f"{file}: {first_problem(error)}") from None
    entries = [_entry(file, comparison, *named) for named in comparison.entries.items()]
    return entries, comparison.seeds


def _entry(file: Path, comparison: Comparison, name: str, contender: Contender) -> Entry:
    config = load_config(file.parent / (contender.config or comparison.config))
    changes = _merged(comparison.training, contender.training)
    if "seed" in changes:
        raise ConfigError(f"{file}: training.seed: list the seeds under the key seeds")
    inherited = asdict(config.training)
    if changes.get("model", inherited["model"]) != inherited["model"]:
        # The pipeline's size and options are another model's, but for those of the shared parts.
        shared = {k: v for k, v in inherited["options"].items() if k in ("embeddings", "heads")}
        inherited |= {"size": Training.size, "options": shared}
    equal = {"options": {"heads": {key: getattr(HeadConfig, key) for key in SUPERVISION}}}

    where = f"{file}: entries.{name}.training"
    try:
        training = TypeAdapter(Training).validate_python(
            reduce(_merged, [equal, inherited, changes])
        )
        options, schema = config_of(training), Snapshot.open(config.output).schema
        with torch.device("meta"):
            if training.model == LIGHTGBM:
                Heads(1, options.heads, schema)
            else:
                build_network(training.model, options, schema)
    except ValidationError as error:
        raise ConfigError(f"{where}.{first_problem(error)}") from None
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None
    first, last = (day.isoformat() if day else None for day in (contender.first, contender.last))
    return Entry(
        name,
        config.output,
        training,
        split_rule(config),
        (first, last),
        config.model_dump(mode="json"),
    )


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }
