"""The scores that evaluation gives: the run's network on the loader's batches."""

import numpy as np
import torch

from ctxunits.jobs.dump import dump
from ctxunits.model.loader import ShardLoader
from ctxunits.model.training.evaluation import load_network


def evaluated_scores(config, run, day):
    """By request and item id: the click's probability at each position, then the exposure's."""
    trained = load_network(run)
    examples = {example["example_id"]: example for example in dump(config, day)}
    max_units = trained.checkpoint.run.training.max_units
    scores = {}
    for batch in ShardLoader(config.output, days=[day], max_tokens=8192, max_units=max_units):
        with torch.no_grad():
            logits = trained.network(batch)
        rows = torch.column_stack([logits.click, logits.exposure]).sigmoid().numpy()
        parts = np.split(rows, batch.labels.offsets[1:-1].numpy())
        for example_id, part in zip(batch.example_ids.tolist(), parts, strict=True):
            example = examples[example_id]
            for item, row in zip(example["target"], part, strict=True):
                scores[example["request_id"], item["item_id"]] = row
    return scores


def gap(scores, expected, request_id):
    """The largest difference between a request's `Scores` and evaluation's."""
    wanted = [expected[str(request_id), item] for item in scores.item_ids]
    return np.abs(np.column_stack([scores.click, scores.exposure]) - wanted).max()
