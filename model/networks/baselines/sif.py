"""SIF (arXiv 2604.15650): each past sample is a few quantised slots, and so a row of a grid.

A block attends over a sample's slots, and then over the samples within each slot. It follows two
reviews' equations. Codes are found in each pass (ours), where the paper stores them beforehand.
Shapes: V events, C candidates, N samples, T slots, Q of them quantised, M stages of K codes,
F fields, e embedding size, d width.
"""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.networks.baselines.groups import OBSERVED, FieldGroups
from ctxunits.model.networks.heads import Heads
from ctxunits.model.networks.layout import Runs, candidate_examples, even_offsets, extend_runs
from ctxunits.model.networks.network import Network, NetworkConfig, matrix_flops
from ctxunits.model.networks.options import require_heads, require_positive
from ctxunits.model.networks.parts import Attention, attend, mlp, side_by_side
from ctxunits.model.networks.ranker import LossTerm
from ctxunits.model.networks.sequences import Inputs, SequenceReader, StreamConfig
from ctxunits.model.networks.tasks import binary_losses
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema

COMMITMENT, ALIGNMENT_WEIGHT = 0.25, 0.25
RESTART_PULL = 0.01
"""Every code is drawn this weakly to all that its stage sees, so an unused one comes back."""


@dataclass(frozen=True)
class SifConfig(NetworkConfig):
    sequences: StreamConfig = field(default_factory=StreamConfig)
    width: int = 32
    layers: int = 2
    attention_heads: int = 1
    slot_fields: int = 32
    """The most fields of a group that one slot reads."""
    stages: int = 3
    codes: int = 64
    history_sees_target: bool = False
    """True follows the paper, and takes the history through the blocks for each candidate."""

    def __post_init__(self) -> None:
        require_positive(
            self, "width", "layers", "attention_heads", "slot_fields", "stages", "codes"
        )
        require_heads(self.width, self.attention_heads)


class Slots(nn.Module):
    """Gives each slot a linear map of its own fields: [F, N, e] becomes [N, slots, d].

    The results are normalised (ours), or the losses on them could be met by shrinking them.
    """

    def __init__(self, config: SifConfig, groups: list[int]) -> None:
        super().__init__()
        most, size = config.slot_fields, config.embeddings.size
        self.counts = [min(left, most) for fields in groups for left in range(fields, 0, -most)]
        self.maps = nn.ModuleList(nn.Linear(count * size, config.width) for count in self.counts)

    def forward(self, fields: Tensor) -> Tensor:
        pairs = zip(self.maps, fields.split(self.counts), strict=True)
        slots = torch.stack([embed(side_by_side(own)) for embed, own in pairs], 1)
        return F.layer_norm(slots.to(fields.dtype), slots.shape[2:])


class Quantiser(nn.Module):
    """Residual quantisation, with codebooks that learn by their gradient (ours).

    The paper's moving averages and restarts would be state that each pass changes. Weights are
    stored, accumulated and shared among ranks like any others.
    """

    def __init__(self, config: SifConfig, slots: int) -> None:
        super().__init__()
        self.codebooks = nn.Parameter(
            0.3 * torch.randn(config.stages, slots, config.codes, config.width)
        )

    def forward(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The quantised slots [N, Q, d], which pass their gradient straight on, and the loss."""
        left, losses = slots.transpose(0, 1), []
        for codes in self.codebooks.unbind():
            with torch.no_grad(), torch.autocast(slots.device.type, enabled=False):
                norms = codes.square().sum(2)[:, None]
                nearest = torch.baddbmm(norms, left.contiguous(), codes.mT, alpha=-2).argmin(2)
            chosen = codes.gather(1, nearest[:, :, None].expand(-1, -1, codes.shape[2]))
            fixed, left = left.detach(), left - chosen.detach()
            # The mean squared distance of every code from every row, summed over the rows.
            spread = slots.shape[0] * codes.square().mean(1) + fixed.square().sum(1)
            spread = spread - 2 * codes.mean(1) * fixed.sum(1)
            own = (fixed - chosen).square().sum() + COMMITMENT * left.square().sum()
            losses.append(own + RESTART_PULL * spread.sum())
        quantised = slots - left.detach().transpose(0, 1)
        return quantised, torch.stack(losses).mean() / (slots.shape[1] * slots.shape[2])


class Layout(NamedTuple):
    offsets: Tensor  # each run of history's samples
    keys: Runs  # each candidate's history and then itself, among all N samples


class Block(nn.Module):
    def __init__(self, config: SifConfig, is_last: bool) -> None:
        super().__init__()
        self.config, self.is_last, width = config, is_last, config.width
        self.slot_norm, self.sample_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.over_slots, self.over_samples = (
            Attention(width, config.attention_heads) for _ in range(2)
        )
        self.ffn = nn.Sequential(nn.LayerNorm(width), mlp(width, 4 * width, width))

    def forward(self, grid: Tensor, layout: Layout) -> Tensor:
        """Takes history's samples and then the targets [N, T, d]. The last returns only targets."""
        normed = self.slot_norm(grid)
        grid = grid + self.over_slots.within_rows(normed, normed)

        samples, slots, width = grid.shape
        targets, weights = layout.keys.offsets.shape[0] - 1, self.over_samples
        past, normed = samples - targets, self.sample_norm(grid)
        # Each slot attends by itself, so the slots are further heads.
        heads, singles = slots * weights.heads, even_offsets(targets, 1, grid.device)
        keys = weights.key_value(normed).view(samples, slots, 2, width).transpose(1, 2).flatten(1)
        paired = keys.index_select(0, layout.keys.rows)
        queries = weights.query(normed.narrow(0, past, targets)).flatten(1)
        attended = attend(queries, paired, heads, singles, layout.keys.offsets)
        if self.is_last:
            grid = grid.narrow(0, past, targets)
        else:
            sees = self.config.history_sees_target
            seen, bounds = (paired, layout.keys.offsets) if sees else (keys[:past], layout.offsets)
            queries = weights.query(normed[:past]).flatten(1)
            attended = torch.cat([attend(queries, seen, heads, layout.offsets, bounds), attended])
        grid = grid + weights.output(attended.view(grid.shape))
        return torch.add(grid, self.ffn(grid))


class Sif(Network):
    sizes: ClassVar = {"tiny": SifConfig()}
    thread_safe = True

    def __init__(self, config: SifConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.reader = SequenceReader(schema, config.embeddings, config.sequences)
        self.groups = groups = FieldGroups.of(self.reader)
        logged = [groups.item, groups.context, groups.user]
        self.slots, self.target_slots = Slots(config, logged), Slots(config, logged)
        self.quantiser = Quantiser(config, len(self.slots.counts))
        # History stores no cross features, so its last slot is what became of the sample (ours).
        self.outcome = nn.Linear(OBSERVED * config.embeddings.size, width)
        self.cross = nn.Linear(groups.cross * config.embeddings.size, width)
        self.last_norm = nn.LayerNorm(width)
        self.recency = nn.Embedding(config.sequences.length, width)
        nn.init.normal_(self.recency.weight, std=0.1)
        self.blocks = nn.ModuleList(
            Block(config, is_last=n == config.layers - 1) for n in range(config.layers)
        )
        self.code_head = mlp(len(self.slots.counts) * width, width, 1)
        self.add_heads(Heads(width, config.heads, schema))

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        inputs: Inputs = self.reader(batch)
        past, target = self._samples(inputs, batch)
        return self._mix(inputs, self.quantiser(self.slots(past))[0], self.target_slots(target))

    def represent_with_losses(self, batch: Batch[Tensor]) -> tuple[Tensor, dict[str, LossTerm]]:
        """Also quantises the targets, for the losses alone. Squared errors are means over d."""
        inputs: Inputs = self.reader(batch)
        past, target = self._samples(inputs, batch)
        quantised, quantising = self.quantiser(self.slots(torch.cat([past, target], 1)))
        history, coded = quantised.split([past.shape[1], target.shape[1]])
        slots, labels, task = self.target_slots(target), batch.labels, self.tasks[0]
        logits = self.code_head(coded.flatten(1)).squeeze(1).to(coded.dtype)
        clicks = binary_losses(logits, labels.actions[:, task.column]) * task.judged(labels)
        return self._mix(inputs, history, slots), {
            "quantising": LossTerm(quantising, 1.0),
            "alignment": LossTerm(
                (slots - coded.detach()).square().mean(2).sum(), ALIGNMENT_WEIGHT
            ),
            "code_click": LossTerm(clicks.sum(), 1.0),
        }

    def own_loss_rows(self, batch: Batch[Tensor]) -> dict[str, Tensor]:
        events = self.reader.find(batch, candidate_examples(batch))[2].offsets[-1]
        candidates, judged = batch.labels.offsets[-1], self.tasks[0].judged(batch.labels).sum()
        return {"quantising": events + candidates, "alignment": candidates, "code_click": judged}

    def _samples(self, inputs: Inputs, batch: Batch[Tensor]) -> tuple[Tensor, Tensor]:
        """The item, context and user fields of the events [F, V, e] and candidates [F, C, e]."""
        users = self.reader.embeddings.user.at(batch, inputs.units)
        request = inputs.request.index_select(1, inputs.examples)
        return (
            torch.cat([inputs.events[:-OBSERVED], users]),
            torch.cat([inputs.candidate[: self.groups.item], request]),
        )

    def _mix(self, inputs: Inputs, history: Tensor, targets: Tensor) -> Tensor:
        """Completes the samples [V, Q, d] and [C, Q, d], and returns each target's mean slot."""
        # With one sequence, its members are the events.
        offsets, segments = inputs.sequences.offsets, inputs.sequences.segments[0]
        outcome = self.last_norm(self.outcome(side_by_side(inputs.events[-OBSERVED:])))
        cross = self.last_norm(self.cross(side_by_side(inputs.candidate[-self.groups.cross :])))
        history = torch.cat([history, outcome[:, None]], 1)
        history = history + self.recency(inputs.sequences.newer())[:, None]
        if self.config.history_sees_target:
            copies = inputs.sequences.of_candidates()
            history, offsets = history.index_select(0, copies.rows), copies.offsets
            segments = torch.arange(segments.shape[0], device=segments.device)

        layout = Layout(offsets, extend_runs(offsets, segments, history.shape[0], 1, first=False))
        grid = torch.cat([history, torch.cat([targets, cross[:, None]], 1)])
        for block in self.blocks:
            grid = block(grid, layout)
        return grid.mean(1)

    def regions(self) -> list[nn.Module]:
        return [*self.blocks, self.heads]

    def flops(self, batch: Batch[Tensor]) -> float:
        config, (events, paired) = self.config, self.reader.lengths(batch)
        width, layers, slots = config.width, config.layers, len(self.slots.counts) + 1
        of_event = matrix_flops(self.slots, self.outcome) + 2 * self.quantiser.codebooks.numel()
        total = of_event * events.sum()
        total += matrix_flops(self.target_slots, self.cross, self.heads) * len(paired)
        past, sees = paired if config.history_sees_target else events, config.history_sees_target
        maps = 32 * layers * len(paired) + (32 * layers - 20) * past.sum()
        pairs = layers * (slots * (past.sum() + len(paired)) + (paired + 1).sum())
        pairs += (layers - 1) * past @ (past + sees)
        return self.reader.flops(batch) + float(total + slots * width * (width * maps + 4 * pairs))
