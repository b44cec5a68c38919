"""Sizes a run's batches from its data, where the options leave them open.

docs/training.md has the measurements behind these numbers.
"""

import math
from dataclasses import replace

from ctxunits.model.loader.plan import Totals
from ctxunits.model.training.ranks import Ranks
from ctxunits.schemas.training import Training

MAX_TOKENS = {"cpu": 4_096, "cuda": 32_768}
FEWEST_STEPS = 200
"""Steps grow only while an epoch keeps this many."""
FEW_REQUESTS = 8
"""A CPU's batch grows if it would hold fewer, and a step keeps this many groups of requests."""
LONG_HISTORY, MOST_TOGETHER = 64, 4
"""From this mean number of units, sharing them saves enough to keep a user's requests together."""


def with_batch_sizes(training: Training, data: Totals, ranks: Ranks, is_large: bool) -> Training:
    """Returns the options with `max_tokens`, `accumulate` and `together` all set."""
    max_tokens, batches = training.max_tokens or MAX_TOKENS[ranks.device.type], 1
    if training.max_tokens is None and ranks.device.type == "cpu" and not is_large:
        max_tokens, batches = _for_a_small_network(data)
    accumulate = training.accumulate or math.ceil(batches / ranks.count)
    requests = max_tokens * accumulate * ranks.count * data.requests // max(data.tokens, 1)
    is_long = data.history_units >= LONG_HISTORY * data.requests
    together = min(max(requests // FEW_REQUESTS, 1), MOST_TOGETHER) if is_long else 1
    return replace(
        training,
        max_tokens=max_tokens,
        accumulate=accumulate,
        together=training.together or together,
    )


def _for_a_small_network(data: Totals) -> tuple[int, int]:
    """Returns the tokens of a batch on a CPU, and the batches of a step, which run side by side."""
    max_tokens = MAX_TOKENS["cpu"]
    holds_few = FEW_REQUESTS * data.tokens > max_tokens * data.requests
    if holds_few and data.tokens >= 4 * max_tokens * FEWEST_STEPS:
        max_tokens *= 2
    if data.tokens >= 20 * max_tokens * FEWEST_STEPS:
        return max_tokens, 4
    return max_tokens, 2 if holds_few or data.tokens >= 2 * max_tokens * FEWEST_STEPS else 1
