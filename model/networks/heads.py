"""The MMoE heads for actions, exposure and position, a head for delay, and their losses.

Shapes: C candidates, d width, X experts, h hidden size, P positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels.towers import logits_by_position
from ctxunits.model.networks.options import require_positive
from ctxunits.model.networks.ranker import LossTerm, Predictions, logits_at
from ctxunits.model.networks.tasks import RowWeights, Task, binary_losses, listwise_loss
from ctxunits.schemas.batch import UNKNOWN_POSITION, Batch, Labels
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.features import FeatureSchema


@dataclass(frozen=True)
class HeadConfig:
    experts: int = 4
    hidden: int = 32
    positions: int = 32
    """Later positions share the last one's outputs."""
    exposure_weight: float = 3.0
    """On the simulated shop's validation part, 3 gained 0.003 of AUC over 1, and 10 nothing."""
    position_weight: float = 0.1
    delay_weight: float = 0.0
    """Of the squared error in log(1 + seconds to the user's next action)."""
    position_input: bool = True
    """Whether the towers of actions are told the position that they score."""
    action: str | None = None
    """The one action to predict. By default the first."""
    actions: tuple[str, ...] = ()
    """Several actions to predict, with a tower each. `click` in the outputs is the first."""
    action_weights: dict[str, float] = field(default_factory=dict)
    """The weights of single actions' losses, by name. The others' are 1."""
    given: str | dict[str, str] | None = None
    """Only items that got this action count for the others, as for conversion after a click.
    A mapping gives each action a condition of its own."""
    row_weight: str | None = None
    """A numeric feature that weighs each row in the actions' losses."""
    listwise_weight: float = 0.0
    """Of each action's loss in telling its items from the others of their request."""
    logit_limit: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "experts", "hidden", "positions")
        if self.action and self.actions:
            raise ValueError("actions: give it or action, but not both")
        if len(set(self.actions)) < len(self.actions):
            raise ValueError("actions: one is repeated")

    def tasks(self, logged: Sequence[str]) -> tuple[Task, ...]:
        """What to predict, given the names of the labels' columns."""
        names = self.actions or (self.action or logged[0],)
        columns = [_column("actions" if self.actions else "action", n, logged) for n in names]
        given = self.given or {}
        if isinstance(given, str):
            given = dict.fromkeys([name for name in names if name != given] or names, given)
        for option, named in (("given", set(given)), ("action_weights", set(self.action_weights))):
            if unknown := named - set(names):
                raise ConfigError(
                    f"heads.{option}: {min(unknown)!r} is not predicted; "
                    f"choose from {', '.join(names)}"
                )
        for name, condition in given.items():
            if name == condition:
                raise ConfigError(f"heads.given: {name!r} is the action to be predicted")
        conditions = {name: _column("given", other, logged) for name, other in given.items()}
        return tuple(
            Task(name, column, conditions.get(name), self.action_weights.get(name, 1.0))
            for name, column in zip(names, columns, strict=True)
        )


class _ActionTower(nn.Module):
    """The weights of one action's tower."""

    def add_tower(self, config: HeadConfig) -> None:
        self.click_in = nn.Linear(config.hidden, config.hidden)
        self.position_embedding = nn.Parameter(torch.zeros(1 + config.positions, config.hidden))
        self.click_out = nn.Linear(config.hidden, 1)


class Heads(_ActionTower):
    """Actions, exposure and position mix the same SwiGLU experts, each through a gate and a tower.

    No head reads another's output, so they meet only in the shared representation. An action's
    tower scores every position, and never learns which one was logged. The first action's tower
    is this module itself, since that is where checkpoints keep its weights.
    """

    log_shares: Tensor  # [1 + P]

    def __init__(self, width: int, config: HeadConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config, self.tasks = config, config.tasks(schema.actions)
        self.row_weights = RowWeights(config.row_weight, schema) if config.row_weight else None
        experts, hidden = config.experts, config.hidden
        self.norm = nn.LayerNorm(width)
        self.experts_in = nn.Linear(width, experts * 2 * hidden)
        self.experts_out = nn.Parameter(torch.randn(experts, hidden, hidden) * hidden**-0.5)
        self.gates = nn.Linear(width, (2 + len(self.tasks)) * experts)

        self.add_tower(config)
        self.register_buffer("log_shares", torch.zeros(1 + config.positions).log_softmax(0))
        self.exposure = _tower(hidden, 1)
        self.position = _tower(hidden, config.positions)
        self.delay = nn.Linear(width, 1) if config.delay_weight else None
        self.further = nn.ModuleList(_ActionTower() for _ in self.tasks[1:])
        for tower in self._towers()[1:]:
            tower.add_tower(config)

    def forward(self, candidates: Tensor) -> Predictions:
        experts = self.config.experts
        normed = self.norm(candidates)
        gates, ups = self.experts_in(normed).unflatten(1, (experts, 2, -1)).unbind(2)
        outputs = torch.bmm((F.silu(gates) * ups).transpose(0, 1), self.experts_out)  # [X, C, h]
        weights = self.gates(normed).unflatten(1, (2 + len(self.tasks), experts)).softmax(2)
        first, exposure, position, *rest = (weights.permute(1, 2, 0)[..., None] * outputs).sum(1)

        pairs = zip(self._towers(), (first, *rest), strict=True)
        click, *further = [self._logits(tower, mixture) for tower, mixture in pairs]
        exposure = self.exposure(exposure).squeeze(1).to(click.dtype)
        return Predictions((click, exposure, self.position(position).to(click.dtype), *further))

    @torch.no_grad()
    def fit(self, sample: Sequence[Batch[Tensor]]) -> None:
        """Finds each position's share of shown items, and starts each action at its base rate."""
        labels = [batch.labels for batch in sample]
        shown = torch.cat([part.positions[part.exposed] for part in labels]).long()
        counts = shown.clamp(max=self.config.positions).bincount(minlength=len(self.log_shares))
        self.log_shares.copy_((counts + 1e-6).log().log_softmax(0))
        for task, tower in zip(self.tasks, self._towers(), strict=True):
            weights = torch.cat([self._weights(task, batch) for batch in sample])
            truth = torch.cat([part.actions[:, task.column] for part in labels])
            tower.click_out.bias.copy_(((weights[truth].sum() + 1) / (weights.sum() + 2)).logit())
        if self.delay is not None:
            delays = torch.cat([part.delays for part in labels])
            self.delay.bias.copy_(delays.log1p().nanmean().nan_to_num())

    def losses(self, predictions: Predictions, batch: Batch[Tensor]) -> dict[str, LossTerm]:
        """Every term but the delay's."""
        config, labels, losses = self.config, batch.labels, {}
        for task, scores in zip(self.tasks, predictions.actions, strict=True):
            logits, truth = logits_at(scores, labels.positions), labels.actions[:, task.column]
            weights, (pointwise, listwise) = self._weights(task, batch), self._terms(task)
            total = (weights * binary_losses(logits, truth)).sum()
            losses[pointwise] = LossTerm(total, task.weight)
            if config.listwise_weight:
                total = listwise_loss(logits, truth, weights, batch)
                losses[listwise] = LossTerm(total, task.weight * config.listwise_weight)

        places = labels.positions.long().clamp(1, config.positions) - 1
        exposure = binary_losses(predictions.exposure, labels.exposed)
        position = F.cross_entropy(predictions.position, places, reduction="none")
        counted = self._auxiliary_rows(labels)
        return losses | {
            "exposure": _term(exposure, counted["exposure"], config.exposure_weight),
            "position": _term(position, counted["position"], config.position_weight),
        }

    def delay_loss(self, candidates: Tensor, labels: Labels[Tensor]) -> LossTerm:
        assert self.delay is not None
        errors = self.delay(self.norm(candidates)).squeeze(1) - labels.delays.nan_to_num().log1p()
        counted = self._auxiliary_rows(labels)["delay"]
        return _term(errors.square(), counted, self.config.delay_weight)

    def loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        rows = {}
        for task in self.tasks:
            weights, (pointwise, listwise) = self._weights(task, batch), self._terms(task)
            rows[pointwise] = weights.sum()
            if self.config.listwise_weight:
                rows[listwise] = (weights * batch.labels.actions[:, task.column]).sum()
        return rows | {term: own.sum() for term, own in self._auxiliary_rows(batch.labels).items()}

    def _towers(self) -> list[_ActionTower]:
        return [self, *self.further]

    def _logits(self, tower: _ActionTower, mixture: Tensor) -> Tensor:
        """An action's logits at no known position, and then at each one: [C, 1 + P]."""
        # A linear map of [mixture; position] is the sum of a map of each.
        positions: Tensor = tower.position_embedding
        positions = positions if self.config.position_input else positions[:1].expand_as(positions)
        logits = logits_by_position(tower.click_in(mixture), positions, tower.click_out.weight)
        logits = logits + tower.click_out.bias
        if limit := self.config.logit_limit:
            logits = logits.clamp(-limit, limit)
        return torch.cat([self._marginal_logit(logits), logits[:, 1:]], dim=1)

    def _marginal_logit(self, logits: Tensor) -> Tensor:
        """The logit of the probability averaged over positions, as training saw them."""
        taken = (self.log_shares + F.logsigmoid(logits)).logsumexp(1, keepdim=True)
        return taken - (self.log_shares + F.logsigmoid(-logits)).logsumexp(1, keepdim=True)

    def _terms(self, task: Task) -> tuple[str, str]:
        """The names of an action's pointwise and listwise losses."""
        if task is self.tasks[0]:
            return "click", "listwise"
        return f"action_{task.name}", f"listwise_{task.name}"

    def _weights(self, task: Task, batch: Batch[Tensor]) -> Tensor:
        """Each candidate's weight in an action's losses, which is 0 where it does not count."""
        judged = task.judged(batch.labels)
        return torch.where(judged, self.row_weights(batch) if self.row_weights else 1.0, 0.0)

    def _auxiliary_rows(self, labels: Labels[Tensor]) -> dict[str, Tensor]:
        """Positions are learned from shown items, and exposure from all logged candidates."""
        rows = {
            "exposure": labels.exposure_known,
            "position": labels.exposed & (labels.positions != UNKNOWN_POSITION),
        }
        return rows if self.delay is None else rows | {"delay": labels.delays.isfinite()}


def _column(option: str, action: str, actions: Sequence[str]) -> int:
    if action not in actions:
        raise ConfigError(
            f"heads.{option}: no action is named {action!r}; choose from {', '.join(actions)}"
        )
    return actions.index(action)


def _term(losses: Tensor, counted: Tensor, weight: float) -> LossTerm:
    return LossTerm(torch.where(counted, losses, 0).sum(), weight)


def _tower(hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, outputs))
