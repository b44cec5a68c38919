"""What the towers of actions are taught: each one's rows, the rows' weights, and the losses.

Shapes are as in `schemas.batch`.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from ctxunits.model.networks.embeddings import column_of
from ctxunits.model.networks.layout import (
    candidate_examples,
    candidate_items,
    follows_its_request,
    request_leaders,
    target_units,
)
from ctxunits.schemas.batch import Batch, Labels
from ctxunits.schemas.errors import ConfigError, InputError
from ctxunits.schemas.features import FeatureSchema


@dataclass(frozen=True)
class Task:
    """An action that a network predicts."""

    name: str
    column: int
    """The action's column in the labels."""
    given: int | None = None
    """The column of an action without which an item does not count."""
    weight: float = 1.0

    def judged(self, labels: Labels[Tensor]) -> Tensor:
        """The candidates on which the action is trained and measured: bool [C]."""
        known = labels.actions_known[:, self.column]
        return known if self.given is None else known & labels.actions[:, self.given]


class RowWeights:
    """Reads each candidate's weight from a logged number. A missing one is 1."""

    def __init__(self, name: str, schema: FeatureSchema) -> None:
        numbers = {f.name: f for f in schema.features if f.kind == "numeric" and f.width == 1}
        if name not in numbers:
            raise ConfigError(
                f"heads.row_weight: no numeric feature is named {name!r}; declare the column "
                f"under features.item as {name}: {{kind: numeric, outcome: true}}"
            )
        self._feature, self._outcomes = numbers[name], schema.numeric_outcomes

    def __call__(self, batch: Batch[Tensor]) -> Tensor:
        feature = self._feature
        values: Tensor = column_of(batch, feature)
        if feature.outcome:
            assert batch.labels.outcomes is not None
            values = batch.labels.outcomes[:, self._outcomes.index(feature)]
        elif feature.scope == "item":
            values = values[candidate_items(batch)]
        else:
            values = values[target_units(batch.example_offsets)[candidate_examples(batch)]]
        return values.nan_to_num(1.0)

    def check(self, batch: Batch[Tensor]) -> None:
        """Refuses a negative weight. The batch is on the host, so no GPU is waited for."""
        weights = self(batch)
        wrong = (weights < 0) & batch.labels.exposed
        if wrong.any():
            example = batch.example_ids[candidate_examples(batch)[wrong][0]]
            raise InputError(
                f"heads.row_weight: {self._feature.name} is {float(weights[wrong][0]):g} in "
                f"example {int(example)}, but a weight must be 0 or more"
            )


def binary_losses(logits: Tensor, truth: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, truth.to(logits.dtype), reduction="none")


def listwise_loss(logits: Tensor, truth: Tensor, weights: Tensor, batch: Batch[Tensor]) -> Tensor:
    """The sum over positives of -log(their share of their request's probabilities).

    The shares are of probabilities, where a softmax would take odds. So the true probabilities
    minimise it, and it does not pull the scores out of calibration. A row of weight 0 is left out.
    """
    requests = request_leaders(follows_its_request(batch.request_keys))[candidate_examples(batch)]
    masses = weights * logits.sigmoid()
    totals = masses.new_zeros(len(batch)).index_add(0, requests, masses)
    log_shares = F.logsigmoid(logits) - totals.clamp(min=1e-20).log()[requests]
    positives = weights * truth
    return -(positives * log_shares + positives.xlogy(weights)).sum()
