"""A trained model together with the config and the rules that made its examples."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from ctxunits.jobs.config import load_config, stored_config
from ctxunits.model.checksums import read_json
from ctxunits.model.export import load_bundle
from ctxunits.model.kernels.startup import check_kernels
from ctxunits.model.networks.ranker import Predictions
from ctxunits.model.training.acceleration import mixed_precision
from ctxunits.model.training.checkpoints import Checkpoint
from ctxunits.model.training.evaluation import TrainedNetwork, load_network
from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.pipelines.stages.interleaving import example_rules
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.features import FeatureSchema

Where = str | os.PathLike[str]


class Probabilities(NamedTuple):
    """For C candidates, with P positions."""

    actions: dict[str, NDArray[Any]]
    """Each predicted action's, [C, 1 + P], by name and in the model's order."""
    exposure: NDArray[Any]

    @property
    def click(self) -> NDArray[Any]:
        return next(iter(self.actions.values()))

    def take(self, rows: NDArray[Any]) -> "Probabilities":
        actions = {name: own[rows] for name, own in self.actions.items()}
        return Probabilities(actions, self.exposure[rows])


@dataclass(frozen=True)
class Predictor:
    """A trained network, compiled or not, which scores packed batches."""

    predict: Callable[[Batch[torch.Tensor]], Predictions]
    schema: FeatureSchema
    actions: tuple[str, ...]
    device: torch.device

    def probabilities(self, batch: Batch[NDArray[Any]]) -> Probabilities:
        with torch.inference_mode(), mixed_precision(self.device):
            logits = self.predict(batch.map(lambda array: torch.from_numpy(array).to(self.device)))
            exposure, *actions = (
                own.sigmoid().cpu().numpy() for own in (logits.exposure, *logits.actions)
            )
        return Probabilities(dict(zip(self.actions, actions, strict=True)), exposure)


@dataclass(frozen=True)
class Model(Predictor):
    """A predictor with what it takes to make batches of raw requests."""

    config: Config
    rules: ExampleRules
    untrained: tuple[str, ...] = ()
    """The actions that had too few mature labels to be trained. Their scores mean nothing."""


def load_for_shards(
    path: Where, device: str, stored: ExampleRules
) -> tuple[Predictor, ExampleRules]:
    """Loads a model and its examples' rules, which are the `stored` ones if it kept no config."""
    if Path(path).is_dir():
        checkpoint = Checkpoint.best(path)
        if not (checkpoint.run.pipeline_checksum or checkpoint.pipeline_file.exists()):
            trained = _load_network(path, device)
            return _predictor(trained, device), _as_trained(stored, trained)
    model = load_model(path, device)
    return model, model.rules


def load_model(path: Where, device: str = "cpu") -> Model:
    """Loads a bundle, or a run's folder, whose network then runs uncompiled on `device`."""
    if Path(path).is_dir():
        trained, config = load_run(path, device)
        rules = rules_of(config, trained)
        known = vars(_predictor(trained, device))
        return Model(**known, config=config, rules=rules, untrained=untrained_in(trained))
    bundle = load_bundle(path)
    if "pipeline" not in bundle.metadata:
        raise InputError(
            f"{path}: it holds no mapping of raw fields; make it with `ctxunits export`"
        )
    config = stored_config(bundle.metadata["pipeline"], path)
    rules = ExampleRules(**bundle.metadata["rules"])
    untrained = tuple(bundle.metadata.get("untrained", ()))
    return Model(bundle, bundle.schema, bundle.actions, bundle.device, config, rules, untrained)


def load_run(run: Where, device: str, config: Where | None = None) -> tuple[TrainedNetwork, Config]:
    """A run's best network, and the config that it was trained with unless another is named."""
    trained = _load_network(run, device)
    file = trained.checkpoint.pipeline_file
    if config is not None:
        pipeline = load_config(config)
    elif file.exists():
        pipeline = stored_config(read_json(file, trained.checkpoint.run.pipeline_checksum), file)
    else:
        raise InputError(f"{file}: missing; export the run with --config")
    wanted = pipeline.features.to_schema(pipeline.action_names)
    unknown = [
        feature.name for feature in trained.schema.features if feature not in wanted.features
    ]
    if unknown or wanted.actions != trained.schema.actions:
        changed = f"the feature {unknown[0]}" if unknown else "the actions"
        raise ConfigError(f"{pipeline.file}: it does not give {changed} that {run} was trained on")
    return trained, pipeline


def rules_of(config: Config, trained: TrainedNetwork) -> ExampleRules:
    """The rules that made the run's examples, whose history may be shorter than the stored one."""
    return _as_trained(example_rules(config), trained)


def untrained_in(trained: TrainedNetwork) -> tuple[str, ...]:
    """The actions that neither this run nor one that it continues has trained."""
    run = trained.checkpoint.run
    learned = {name for name, own in run.learned.items() if own.last_day}
    return tuple(name for name in run.split.untrained if name not in learned)


def _as_trained(rules: ExampleRules, trained: TrainedNetwork) -> ExampleRules:
    max_units = trained.checkpoint.run.training.max_units
    return rules if max_units is None else replace(rules, max_units=max_units)


def _load_network(run: Where, device: str) -> TrainedNetwork:
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise ConfigError(
            f"device: {device} is not here; choose cpu, or cuda on a machine with a GPU"
        )
    check_kernels(torch.device(device))
    return load_network(run, device)


def _predictor(trained: TrainedNetwork, device: str) -> Predictor:
    actions = tuple(task.name for task in trained.network.tasks)
    return Predictor(trained.network, trained.schema, actions, torch.device(device))
