"""`export`: a run's best checkpoint as a bundle that can read raw requests."""

import logging
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from ctxunits.jobs.outputs import output_file
from ctxunits.jobs.serving.models import Where, load_run, rules_of, untrained_in
from ctxunits.model.export import export_bundle
from ctxunits.model.loader import ShardLoader
from ctxunits.model.networks.paths import MutualPaths
from ctxunits.model.training.evaluation import MAX_TOKENS
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.shards.timelines import ExampleRules
from ctxunits.schemas.config import Config
from ctxunits.schemas.errors import ConfigError

_NOT_SERVED = {"output", "training", "quality", "airflow", "splits"}
_SAMPLE_BATCHES = 3

_log = logging.getLogger(__name__)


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
    bundle = output_file(Path(run, "bundle.pt2") if out is None else out)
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
    metadata = describe(pipeline, rules_of(pipeline, trained))
    metadata["untrained"] = untrained = untrained_in(trained)
    for action in untrained:
        _log.warning("%s was left untrained, so its scores mean nothing yet", action)
    export_bundle(trained.network, trained.schema, samples, bundle, metadata)
    return bundle


def describe(config: Config, rules: ExampleRules) -> dict[str, Any]:
    """What a bundle holds beside its network, so that it can read raw requests."""
    written = config.model_dump(mode="json", exclude=_NOT_SERVED)
    for name, source in written["sources"].items():
        # A bundle travels, and a path or URL may be private.
        source |= {"path": name, "marker": None}
    return {"pipeline": written, "rules": asdict(rules)}
