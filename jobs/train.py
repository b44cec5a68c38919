"""Training jobs: on a config's lake, once or again and again as its days mature."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ctxunits.model import training
from ctxunits.model.networks.catalog import network_config
from ctxunits.model.training.checkpoints import Checkpoint, write_json
from ctxunits.model.training.reports import HEADINGS
from ctxunits.model.training.splits import DayRange, SplitRule, after, split_lake
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError


def train(
    config: Config,
    out: str | os.PathLike[str],
    *,
    days: DayRange = (None, None),
    start_from: str | os.PathLike[str] | None = None,
    **changes: Any,
) -> dict[str, Any]:
    """Trains by the config's `training` section, with `changes` to it. Returns `metrics.json`."""
    options = replace(config.training, **changes)
    network_config(options.model, options.size)
    try:
        network_config(options.model, options.size, options.options)
    except ConfigError as error:
        raise ConfigError(f"{config.file}: training.options.{error}") from None
    return training.train(
        config.output,
        out,
        options,
        days=days,
        split=split_rule(config),
        start_from=start_from,
        pipeline=config.model_dump(mode="json"),
    )


def retrain(config: Config, runs: str | os.PathLike[str], **changes: Any) -> dict[str, Any] | None:
    """Continues the newest run under `runs` on the days that have matured since, into `runs/DAY`.

    DAY is the newest mature day. Neither run has trained or validated on it, so both are measured
    there. Returns what it writes to `comparison.json`, or None if there is nothing new to learn.
    """
    actions = replace(config.training, **changes).actions
    split = split_lake(config.output, split_rule(config), actions=actions)
    day = split.test.days[-1]
    finished = sorted(file.parent for file in Path(runs).glob("*/comparison.json"))
    earlier = finished[-1] if finished else None
    if earlier and not (
        earlier.name < day
        and after(config.output, split.train, Checkpoint.best(earlier).run.split.train)
    ):
        return None

    out = Path(runs, day)
    metrics = train(config, out, days=(None, day), start_from=earlier, **changes)
    comparison = {
        "run": str(out),
        "started_from": earlier and str(earlier),
        "data": metrics["data"],
        "new": {name: metrics["test"][name] for name in HEADINGS},
        "old": None,
    }
    if earlier:
        run = Checkpoint.best(out).run
        device, kernels = run.training.device, run.training.kernels
        old = training.evaluate(
            config.output, earlier, run.split.test, device=device, kernels=kernels
        )
        comparison["old"] = {name: old[name] for name in HEADINGS}
    write_json(out / "comparison.json", comparison)
    return comparison


def split_rule(config: Config) -> SplitRule:
    return SplitRule(**config.splits.model_dump())
