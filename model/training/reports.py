"""Scores examples and reports each action's metrics: overall, by domain and by history."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctxunits.model.networks.noise import drawing_from
from ctxunits.model.networks.ranker import Ranker, logits_at
from ctxunits.model.networks.tasks import Task
from ctxunits.model.training.acceleration import Uploader, mixed_precision
from ctxunits.model.training.metrics import Rows, ScoredRows, log_losses
from ctxunits.model.training.monitor import DivergedError
from ctxunits.model.training.ranks import Ranks
from ctxunits.model.training.seeds import derive_seed
from ctxunits.model.training.threads import threads_for
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.schemas.batch import UNKNOWN_POSITION, Batch
from ctxunits.schemas.errors import InputError
from ctxunits.schemas.features import DOMAIN

HEADINGS = {
    "auc": "AUC",
    "gauc": "GAUC",
    "ndcg": "NDCG",
    "mrr": "MRR",
    "logloss": "log loss",
    "calibration": "calibration",
}
HISTORY_BANDS = {"0": 0, "1-3": 1, "4-15": 4, "16-63": 16, "64-255": 64, "256+": 256}
"""Each band of history lengths, and its fewest units."""

ROW = np.dtype(
    [
        ("request", np.int64),
        ("label", np.bool_),
        ("with_position", np.float32),
        ("without_position", np.float32),
        ("weight", np.float32),
        ("overall", np.int8),
        ("domain", np.int64),
        ("history", np.int8),
    ]
)


def scored_rows(
    network: Ranker, batches: Iterable[Batch[Tensor]], ranks: Ranks, upload: Uploader
) -> Iterator[list[Rows]]:
    """The shown, unmasked items of each batch, for each task. The first rank gets all ranks'."""
    was_training, seed = network.training, torch.initial_seed()

    def score(numbered: tuple[int, Batch[Tensor]]) -> list[Rows]:
        with torch.no_grad(), drawing_from(derive_seed(seed, numbered[0])):
            return _score(network, numbered[1], upload, ranks.device)

    network.eval()
    with threads_for(network, ranks) as threads:
        for rows in threads.map(score, enumerate(batches)):
            yield from ranks.gather(rows)
    network.train(was_training)


def report(
    tasks: Sequence[Task],
    scored: Iterable[Sequence[Rows]],
    domains: Sequence[str],
    ranks: Ranks,
    overlapping: Mapping[str, bool],
) -> dict[str, Any]:
    """Measures what `scored_rows` gives. Every rank gets the same report.

    The first action's metrics stand at the top, and every action's under `by_action`.
    `overlapping` says, of several actions, which are measured on examples that were trained on.
    Those stay out of `weighted_logloss`, which chooses checkpoints, unless there is no other.
    """
    losses, weights, is_weighted = np.zeros(len(tasks)), np.zeros(len(tasks)), len(tasks) > 1
    with ExitStack() as stack:
        kept = {task.name: stack.enter_context(ScoredRows(ROW)) for task in tasks}
        for of_tasks in scored:
            for index, rows in enumerate(of_tasks):
                kept[tasks[index].name].add(rows)
                losses[index] += rows["weight"] @ log_losses(rows["with_position"], rows["label"])
                weights[index] += rows["weight"].sum(dtype=np.float64)
                is_weighted |= bool((rows["weight"] != 1).any())
        by_action = {name: _measure(rows, domains) for name, rows in kept.items() if len(rows)}
    for name in overlapping.keys() & by_action.keys():
        by_action[name]["overlaps_training"] = overlapping[name]
    fair = [name for name in by_action if not overlapping.get(name)] or list(by_action)
    result = None
    if tasks[0].name in by_action:
        result = by_action[tasks[0].name] | {"by_action": by_action}
        if overlapping:
            result["overlaps_training"] = any(overlapping[name] for name in by_action)
        if is_weighted:
            means = losses / np.where(weights > 0, weights, 1)
            result["weighted_logloss"] = float(means @ [t.weight * (t.name in fair) for t in tasks])
    if (result := ranks.share(result)) is None:
        raise InputError("there is nothing to measure: every label of these examples is masked")
    return result


def describe(report: dict[str, Any]) -> str:
    """A report's overall metrics in one line."""
    return "  ".join(f"{heading} {figure(report[name])}" for name, heading in HEADINGS.items())


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _score(
    network: Ranker, batch: Batch[Tensor], upload: Uploader, device: torch.device
) -> list[Rows]:
    uploaded = upload(batch)
    with mixed_precision(device):
        predictions = network(uploaded)
    if not len(batch):
        return [np.empty(0, ROW) for _ in network.tasks]
    arrays = batch.map(Tensor.numpy)
    labels = arrays.labels
    example = np.arange(len(batch)).repeat(np.diff(labels.offsets))
    history = np.diff(arrays.example_offsets) - 1

    rows = np.zeros(len(example), ROW)
    rows["request"] = arrays.request_keys[example]
    rows["weight"] = network.row_weights(batch).numpy() if network.row_weights else 1
    domains = np.asarray(arrays.units.features[DOMAIN.name])
    rows["domain"] = domains[arrays.example_offsets[1:] - 1][example]
    rows["history"] = np.digitize(history, list(HISTORY_BANDS.values()))[example] - 1
    of_tasks = []
    for task, logits in zip(network.tasks, predictions.actions, strict=True):
        rows["label"] = labels.actions[:, task.column]
        rows["with_position"] = logits_at(logits, uploaded.labels.positions).cpu().numpy()
        rows["without_position"] = logits[:, UNKNOWN_POSITION].cpu().numpy()
        is_finite = np.isfinite(rows["with_position"]) & np.isfinite(rows["without_position"])
        if not is_finite.all():
            first = arrays.example_ids[example[~is_finite][0]]
            raise DivergedError(f"the score of example {first} is not finite")
        of_tasks.append(rows[task.judged(batch.labels).numpy()])
    return of_tasks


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
