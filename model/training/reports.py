"""Scores examples and reports the main label's metrics: overall, by domain and by history."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctxunits.model.networks.ranker import Ranker
from ctxunits.model.training.acceleration import Uploader, mixed_precision
from ctxunits.model.training.metrics import Rows, ScoredRows
from ctxunits.model.training.monitor import DivergedError
from ctxunits.model.training.ranks import Ranks
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.schemas.batch import UNKNOWN_POSITION, Batch
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.features import DOMAIN

HEADINGS = {"auc": "AUC", "gauc": "GAUC", "logloss": "log loss", "calibration": "calibration"}
HISTORY_BANDS = {"0": 0, "1-3": 1, "4-15": 4, "16-63": 16, "64-255": 64, "256+": 256}
"""Each band of history lengths, and its fewest units."""

ROW = np.dtype(
    [
        ("request", np.int64),
        ("label", np.bool_),
        ("with_position", np.float32),
        ("without_position", np.float32),
        ("overall", np.int8),
        ("domain", np.int64),
        ("history", np.int8),
    ]
)


@torch.no_grad()
def report(
    network: Ranker,
    batches: Iterable[Batch[Tensor]],
    domains: Iterable[str],
    ranks: Ranks,
    upload: Uploader,
) -> dict[str, Any]:
    """Measures the shown, unmasked items of all ranks' batches. Every rank gets the same report."""
    was_training = network.training
    network.eval()
    # Compiling the regions again for a pass with no gradients would take longer than it saves.
    with ScoredRows(ROW) as scored, torch.compiler.set_stance("force_eager"):
        for batch in batches:
            for rows in ranks.gather(_score(network, batch, upload, ranks.device)):
                scored.add(rows)
        result = ranks.share(_measure(scored, domains) if len(scored) else None)
    network.train(was_training)
    if result is None:
        raise InputError("there is nothing to measure: every label of these examples is masked")
    return result


def describe(report: dict[str, Any]) -> str:
    """A report's overall metrics in one line."""
    return "  ".join(f"{heading} {figure(report[name])}" for name, heading in HEADINGS.items())


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _score(network: Ranker, batch: Batch[Tensor], upload: Uploader, device: torch.device) -> Rows:
    uploaded = upload(batch)
    with mixed_precision(device):
        predictions = network(uploaded)
    if not len(batch):
        return np.empty(0, ROW)
    arrays = batch.map(Tensor.numpy)
    labels = arrays.labels
    example = np.arange(len(batch)).repeat(np.diff(labels.offsets))
    history = np.diff(arrays.example_offsets) - 1

    rows = np.zeros(len(example), ROW)
    rows["request"] = arrays.request_keys[example]
    rows["label"] = labels.actions[:, network.action]
    rows["with_position"] = predictions.click_at(uploaded.labels.positions).cpu().numpy()
    rows["without_position"] = predictions.click[:, UNKNOWN_POSITION].cpu().numpy()
    domains = np.asarray(arrays.units.features[DOMAIN.name])
    rows["domain"] = domains[arrays.example_offsets[1:] - 1][example]
    rows["history"] = np.digitize(history, list(HISTORY_BANDS.values()))[example] - 1
    is_finite = np.isfinite(rows["with_position"]) & np.isfinite(rows["without_position"])
    if not is_finite.all():
        first = arrays.example_ids[example[~is_finite][0]]
        raise DivergedError(f"the score of example {first} is not finite")
    return np.asarray(rows[network.judged(batch.labels).numpy()])


def _measure(scored: ScoredRows, domains: Iterable[str]) -> dict[str, Any]:
    groupings = "overall", "domain", "history"
    with_position = scored.measure("with_position", groupings)
    without_position = scored.measure("without_position", groupings)

    def section(grouping: str, names: dict[int, str]) -> dict[str, Any]:
        return {
            name: {**with_position[grouping][key], "without_position": without}
            for key, name in names.items()
            if (without := without_position[grouping].get(key))
        }

    return {
        **section("overall", {0: "all"})["all"],
        "by_domain": section("domain", {hash_id(domain): domain for domain in domains}),
        "by_history": section("history", dict(enumerate(HISTORY_BANDS))),
    }
