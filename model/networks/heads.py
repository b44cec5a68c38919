"""The MMoE heads for click, exposure and position, a head for delay, and their losses.

Shapes: C candidates, d width, X experts, h hidden size, P positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.networks.options import require_positive
from ctxunits.model.networks.ranker import LossTerm, Predictions
from ctxunits.schemas.batch import UNKNOWN_POSITION, Labels
from ctxunits.schemas.errors import ConfigError


@dataclass(frozen=True)
class HeadConfig:
    experts: int = 4
    hidden: int = 32
    positions: int = 32
    """Later positions share the last one's outputs."""
    exposure_weight: float = 1.0
    position_weight: float = 0.1
    delay_weight: float = 0.0
    """Of the squared error in log(1 + seconds to the user's next action)."""
    position_input: bool = True
    """Whether the click head is told the position that it scores."""
    action: str | None = None
    """What the click head predicts. By default the first action."""
    given: str | None = None
    """Another action. Only items that got it count, as for conversion after a click."""
    logit_limit: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "experts", "hidden", "positions")


class Heads(nn.Module):
    """Three tasks mix the same SwiGLU experts, each through a gate and a tower of its own.

    No head reads another's output, so they meet only in the shared representation. The click
    head scores every position, and never learns which one was logged.
    """

    log_shares: Tensor  # [1 + P]

    def __init__(self, width: int, config: HeadConfig, actions: Sequence[str]) -> None:
        super().__init__()
        self.config = config
        self.action = _column("action", config.action, actions) or 0
        self.given = _column("given", config.given, actions)
        if self.given == self.action:
            raise ConfigError(f"heads.given: {config.given!r} is the action to be predicted")
        experts, hidden = config.experts, config.hidden
        self.norm = nn.LayerNorm(width)
        self.experts_in = nn.Linear(width, experts * 2 * hidden)
        self.experts_out = nn.Parameter(torch.randn(experts, hidden, hidden) * hidden**-0.5)
        self.gates = nn.Linear(width, 3 * experts)

        self.click_in = nn.Linear(hidden, hidden)
        self.position_embedding = nn.Parameter(torch.zeros(1 + config.positions, hidden))
        self.click_out = nn.Linear(hidden, 1)
        self.register_buffer("log_shares", torch.zeros(1 + config.positions).log_softmax(0))
        self.exposure = _tower(hidden, 1)
        self.position = _tower(hidden, config.positions)
        self.delay = nn.Linear(width, 1) if config.delay_weight else None

    def forward(self, candidates: Tensor) -> Predictions:
        experts = self.config.experts
        normed = self.norm(candidates)
        gates, ups = self.experts_in(normed).unflatten(1, (experts, 2, -1)).unbind(2)
        outputs = torch.bmm((F.silu(gates) * ups).transpose(0, 1), self.experts_out)  # [X, C, h]
        weights = self.gates(normed).unflatten(1, (3, experts)).softmax(2)
        click, exposure, position = (weights.permute(1, 2, 0)[..., None] * outputs).sum(1)

        # A linear map of [mixture; position] is the sum of a map of each. The last product is
        # spelled out so that it stays in float32, since bf16 logits would tie in the AUC.
        positions: Tensor = self.position_embedding
        positions = positions if self.config.position_input else positions[:1].expand_as(positions)
        at_positions = F.silu(self.click_in(click)[:, None] + positions)
        clicks = (at_positions * self.click_out.weight).sum(2) + self.click_out.bias
        if limit := self.config.logit_limit:
            clicks = clicks.clamp(-limit, limit)
        return Predictions(
            click=torch.cat([self._marginal_logit(clicks), clicks[:, 1:]], dim=1),
            exposure=self.exposure(exposure).squeeze(1).to(clicks.dtype),
            position=self.position(position).to(clicks.dtype),
        )

    def _marginal_logit(self, clicks: Tensor) -> Tensor:
        """The logit of the click probability averaged over positions, as training saw them."""
        clicked = (self.log_shares + F.logsigmoid(clicks)).logsumexp(1, keepdim=True)
        return clicked - (self.log_shares + F.logsigmoid(-clicks)).logsumexp(1, keepdim=True)

    @torch.no_grad()
    def fit(self, labels: Sequence[Labels[Tensor]]) -> None:
        """Finds each position's share of shown items, and starts clicks at their base rate."""
        shown = torch.cat([part.positions[part.exposed] for part in labels]).long()
        counts = shown.clamp(max=self.config.positions).bincount(minlength=len(self.log_shares))
        self.log_shares.copy_((counts + 1e-6).log().log_softmax(0))
        clicks = torch.cat([part.actions[self.judged(part), self.action] for part in labels])
        self.click_out.bias.copy_(((clicks.sum() + 1) / (len(clicks) + 2)).logit())
        if self.delay is not None:
            delays = torch.cat([part.delays for part in labels])
            self.delay.bias.copy_(delays.log1p().nanmean().nan_to_num())

    def losses(self, predictions: Predictions, labels: Labels[Tensor]) -> dict[str, LossTerm]:
        places = labels.positions.long().clamp(1, self.config.positions) - 1
        clicks = predictions.click_at(labels.positions)
        losses = {
            "click": _binary_losses(clicks, labels.actions[:, self.action]),
            "exposure": _binary_losses(predictions.exposure, labels.exposed),
            "position": F.cross_entropy(predictions.position, places, reduction="none"),
        }
        weights = {
            "click": 1.0,
            "exposure": self.config.exposure_weight,
            "position": self.config.position_weight,
        }
        counted = self.training_sets(labels)
        return {
            task: LossTerm(torch.where(counted[task], loss, 0).sum(), weights[task])
            for task, loss in losses.items()
        }

    def delay_loss(self, candidates: Tensor, labels: Labels[Tensor]) -> LossTerm:
        assert self.delay is not None
        errors = self.delay(self.norm(candidates)).squeeze(1) - labels.delays.nan_to_num().log1p()
        total = torch.where(self.training_sets(labels)["delay"], errors.square(), 0).sum()
        return LossTerm(total, self.config.delay_weight)

    def judged(self, labels: Labels[Tensor]) -> Tensor:
        known = labels.actions_known[:, self.action]
        return known if self.given is None else known & labels.actions[:, self.given]

    def training_sets(self, labels: Labels[Tensor]) -> dict[str, Tensor]:
        """Clicks and positions are learned from shown items, and exposure from all candidates."""
        sets = {
            "click": self.judged(labels),
            "exposure": labels.exposure_known,
            "position": labels.exposed & (labels.positions != UNKNOWN_POSITION),
        }
        return sets if self.delay is None else sets | {"delay": labels.delays.isfinite()}


def _column(option: str, action: str | None, actions: Sequence[str]) -> int | None:
    if action is not None and action not in actions:
        raise ConfigError(
            f"heads.{option}: no action is named {action!r}; choose from {', '.join(actions)}"
        )
    return None if action is None else actions.index(action)


def _binary_losses(logits: Tensor, truth: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, truth.to(logits.dtype), reduction="none")


def _tower(hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, outputs))
