"""Training jobs: on a lake, once or again and again as its days mature."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctxunits.model.networks.catalog import network_config
from ctxunits.model.training import Training, evaluate, trainer
from ctxunits.model.training.checkpoints import Checkpoint, write_json
from ctxunits.model.training.lineage import continued
from ctxunits.model.training.reports import HEADINGS
from ctxunits.model.training.splits import DayRange, SplitRule, last_closed_day, split_lake
from ctxunits.schemas.errors import ConfigError

if TYPE_CHECKING:  # Training on a lake's path needs no pydantic.
    from ctxunits.schemas.config import Config

CURRENT = "current"


def train(
    config: "Config | str | os.PathLike[str]",
    out: str | os.PathLike[str],
    training: Training | None = None,
    *,
    days: DayRange = (None, None),
    split: SplitRule | None = None,
    start_from: str | os.PathLike[str] | None = None,
    **changes: Any,
) -> dict[str, Any]:
    """Trains into the folder `out`, or resumes the run there, and returns its `metrics.json`.

    Args:
        config: A config, the path of its YAML file, or else a lake's folder or URL.
        training: By default the config's `training` section. `changes` apply to either.
        split: By default the config's `splits` section.
        start_from: Another run's folder, to continue from on the days that it has not trained on.
    """
    if isinstance(config, str | os.PathLike) and Path(config).suffix in (".yaml", ".yml"):
        from ctxunits.jobs.config import load_config

        config = load_config(config)
    if isinstance(config, str | os.PathLike):
        lake, pipeline, settings = config, None, replace(training or Training(), **changes)
    else:
        lake, pipeline = config.output, config.model_dump(mode="json")
        settings, split = (
            replace(training or config.training, **changes),
            split or split_rule(config),
        )
        network_config(settings.model, settings.size)
        try:
            network_config(settings.model, settings.size, settings.options)
        except ConfigError as error:
            raise ConfigError(f"{config.file}: training.options.{error}") from None
    return trainer.train(
        lake, out, settings, days=days, split=split, start_from=start_from, pipeline=pipeline
    )


def retrain(
    config: "Config", runs: str | os.PathLike[str], **changes: Any
) -> dict[str, Any] | None:
    """Continues the newest run under `runs` on the days that have matured since, into `runs/DAY`.

    DAY is the newest day whose labels have closed. Neither run has trained or validated on it, so
    both are measured there. The link `runs/current` moves to the new run only if it is no worse.
    Returns what it writes to `comparison.json`, or None if there is nothing new to learn.
    """
    training = replace(config.training, **changes)
    heads = network_config(training.model, training.size, training.options).heads
    day = last_closed_day(config.output, heads)
    split = split_lake(config.output, split_rule(config), (None, day), heads)
    finished = sorted(file.parent for file in Path(runs).glob("[0-9]*/comparison.json"))
    earlier = finished[-1] if finished else None
    if earlier:
        lineage = Checkpoint.best(earlier).run.lineage
        if earlier.name >= day or not continued(config.output, split, lineage):
            return None

    out = Path(runs, day)
    metrics = train(config, out, days=(None, day), start_from=earlier, **changes)
    run, link = Checkpoint.best(out).run, Path(runs, CURRENT)
    measure = partial(
        evaluate,
        config.output,
        days=run.split.test,
        device=run.training.device,
        kernels=run.training.kernels,
    )
    incumbent = Path(runs, link.readlink()) if link.is_symlink() and link.exists() else earlier
    if incumbent and incumbent.resolve() == out.resolve():  # A try that died had moved the link.
        incumbent = earlier
    against = measure(out, against=incumbent)["against"] if incumbent else None
    old = against["other"] if against and incumbent == earlier else earlier and measure(earlier)
    current = incumbent if incumbent and against and not against["no_worse"] else out
    comparison = {
        "run": str(out),
        "started_from": earlier and str(earlier),
        "data": metrics["data"],
        "new": {name: metrics["test"][name] for name in HEADINGS},
        "old": {name: old[name] for name in HEADINGS} if old else None,
        "against": against and against | {"other": str(incumbent)},
        "current": str(current),
    }
    _point(link, current)
    write_json(out / "comparison.json", comparison)
    return comparison


def _point(link: Path, run: Path) -> None:
    """Moves the link by one rename, so that a reader finds either run, and never none."""
    draft = link.with_suffix(".partial")
    try:
        draft.unlink(missing_ok=True)
        draft.symlink_to(os.path.relpath(run, link.parent), target_is_directory=True)
        draft.replace(link)
    except OSError as error:
        raise ConfigError(f"{link}: cannot be made a link ({error.strerror})") from error


def split_rule(config: "Config") -> SplitRule:
    return SplitRule(**config.splits.model_dump())
