"""A trained model together with the config and the rules that made its examples."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from numpy.typing import NDArray

from ctxunits.jobs.config import load_config, parse_config
from ctxunits.model.export import export_bundle, load_bundle
from ctxunits.model.kernels import use_kernels
from ctxunits.model.loader import ShardLoader
from ctxunits.model.networks.paths import MutualPaths
from ctxunits.model.networks.ranker import Predictions
from ctxunits.model.training.acceleration import mixed_precision
from ctxunits.model.training.evaluation import MAX_TOKENS, TrainedNetwork, load_network
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.pipelines.stages.timelines import example_rules
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.features import FeatureSchema

Where = str | os.PathLike[str]

_PIPELINE = "pipeline.json"
_NOT_SERVED = {"output", "training", "quality", "airflow", "splits"}
_SAMPLE_BATCHES = 3


@dataclass(frozen=True)
class Model:
    predict: Callable[[Batch[torch.Tensor]], Predictions]
    schema: FeatureSchema
    config: Config
    rules: ExampleRules
    device: torch.device

    def probabilities(self, batch: Batch[NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Of each candidate's click, [C, 1 + P], and of its exposure, [C]."""
        with torch.inference_mode(), mixed_precision(self.device):
            logits = self.predict(batch.map(lambda array: torch.from_numpy(array).to(self.device)))
            return logits.click.sigmoid().cpu().numpy(), logits.exposure.sigmoid().cpu().numpy()


def export(
    run: Where,
    out: Where | None = None,
    *,
    device: str = "cpu",
    path: Literal["mean", "first", "second"] | None = None,
    config: Where | None = None,
) -> Path:
    """Compiles a run's best checkpoint into a bundle, by default `RUN/bundle.pt2`.

    The bundle is written only if it scores batches from the lake's last day as the network does.
    Of a model with two paths, `path` chooses one, or the mean of their logits.
    """
    bundle = Path(run, "bundle.pt2") if out is None else Path(out)
    if bundle.is_dir():
        raise ConfigError(f"{bundle}: it is a folder; name the bundle's file")
    trained, pipeline = load_run(run, device, config)
    if path is not None:
        if not isinstance(trained.network, MutualPaths):
            raise ConfigError(f"path: the model in {run} has only one")
        trained.network.serve = path
    day = max(Snapshot.open(pipeline.output).days)
    loader = ShardLoader(
        pipeline.output,
        days=[day],
        max_tokens=MAX_TOKENS["cpu"],
        max_units=trained.checkpoint.run.training.max_units,
        schema=trained.schema,
    )
    samples = list(islice(loader, _SAMPLE_BATCHES))
    metadata = describe(pipeline, _rules(pipeline, trained))
    export_bundle(trained.network, trained.schema, samples, bundle, metadata)
    return bundle


def describe(config: Config, rules: ExampleRules) -> dict[str, Any]:
    """What a bundle holds beside its network, so that it can read raw requests."""
    written = config.model_dump(mode="json", exclude=_NOT_SERVED)
    for name, source in written["sources"].items():
        source["path"] = name  # A bundle travels, and a path or URL may be private.
    return {"pipeline": written, "rules": asdict(rules)}


def load_model(path: Where, device: str = "cpu") -> Model:
    """From a bundle, or from a run's folder, whose network then runs uncompiled on `device`."""
    if Path(path).is_dir():
        trained, config = load_run(path, device)
        rules = _rules(config, trained)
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
    use_kernels("auto", torch.device(device))
    trained = load_network(run, device)
    file = trained.checkpoint.path.parent.parent / _PIPELINE
    if config is not None:
        pipeline = load_config(config)
    elif file.exists():
        pipeline = parse_config(json.loads(file.read_bytes()), file)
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


def _rules(config: Config, trained: TrainedNetwork) -> ExampleRules:
    """Training may have read a shorter history than was stored."""
    rules, max_units = example_rules(config), trained.checkpoint.run.training.max_units
    return rules if max_units is None else replace(rules, max_units=max_units)
