"""A trained model together with the config and the rules that made its examples."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from ctxunits.jobs.config import load_config, parse_config
from ctxunits.model.checksums import read_json
from ctxunits.model.export import load_bundle
from ctxunits.model.kernels.startup import check_kernels
from ctxunits.model.networks.ranker import Predictions
from ctxunits.model.training.acceleration import mixed_precision
from ctxunits.model.training.evaluation import TrainedNetwork, load_network
from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.pipelines.stages.timelines import example_rules
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.features import FeatureSchema

Where = str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    predict: Callable[[Batch[torch.Tensor]], Predictions]
    schema: FeatureSchema
    config: Config
    rules: ExampleRules
    device: torch.device

    def probabilities(self, batch: Batch[NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Each candidate's probability of a click, [C, 1 + P], and of exposure, [C]."""
        with torch.inference_mode(), mixed_precision(self.device):
            logits = self.predict(batch.map(lambda array: torch.from_numpy(array).to(self.device)))
            return logits.click.sigmoid().cpu().numpy(), logits.exposure.sigmoid().cpu().numpy()


def load_model(path: Where, device: str = "cpu") -> Model:
    """Loads a bundle, or a run's folder, whose network then runs uncompiled on `device`."""
    if Path(path).is_dir():
        trained, config = load_run(path, device)
        rules = rules_of(config, trained)
        return Model(trained.network, trained.schema, config, rules, torch.device(device))
    bundle = load_bundle(path)
    if "pipeline" not in bundle.metadata:
        raise InputError(
            f"{path}: it holds no mapping of raw fields; make it with `ctxunits export`"
        )
    config = parse_config(bundle.metadata["pipeline"], path)
    rules = ExampleRules(**bundle.metadata["rules"])
    return Model(bundle, bundle.schema, config, rules, bundle.device)


def load_run(run: Where, device: str, config: Where | None = None) -> tuple[TrainedNetwork, Config]:
    """A run's best network, and the config that it was trained with unless another is named."""
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise ConfigError(
            f"device: {device} is not here; choose cpu, or cuda on a machine with a GPU"
        )
    check_kernels(torch.device(device))
    trained = load_network(run, device)
    file = trained.checkpoint.pipeline_file
    if config is not None:
        pipeline = load_config(config)
    elif file.exists():
        pipeline = parse_config(read_json(file, trained.checkpoint.run.pipeline_checksum), file)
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
    rules, max_units = example_rules(config), trained.checkpoint.run.training.max_units
    return rules if max_units is None else replace(rules, max_units=max_units)
