"""HubMixer (arXiv 2608.27991): tokens meet only through a few hubs, which gather and write back.

It follows a review's equations. Its widths, its heads and all that is marked are our choice.
Shapes: T tokens, H hubs, C candidates, d width.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn

from ctxunits.model.networks.baselines.backbone import Backbone, BackboneConfig
from ctxunits.model.networks.baselines.groups import FieldGroups
from ctxunits.model.networks.baselines.pooled import HISTORY_FIELDS, PooledFields
from ctxunits.model.networks.heads import Heads
from ctxunits.model.networks.network import matrix_flops
from ctxunits.model.networks.options import require_heads, require_positive
from ctxunits.model.networks.parts import Attention, mlp, side_by_side
from ctxunits.model.networks.sequences import Inputs, StreamConfig
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema

FIRST_SCALE = 0.1
"""LayerScale's first value (ours)."""


@dataclass(frozen=True)
class HubMixerConfig(BackboneConfig):
    sequences: StreamConfig = field(default_factory=StreamConfig)
    width: int = 32
    hubs: int = 2
    layers: int = 2
    attention_heads: int = 2

    def __post_init__(self) -> None:
        require_positive(self, "width", "hubs", "layers", "attention_heads")
        require_heads(self.width, self.attention_heads)


class Block(nn.Module):
    def __init__(self, config: HubMixerConfig) -> None:
        super().__init__()
        width = config.width
        # The last bias is P, the learned hubs. The output is cut into H of them (ours).
        self.hubs = nn.Sequential(
            nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, config.hubs * width)
        )
        self.gather, self.mix, self.write = (
            Attention(width, config.attention_heads) for _ in range(3)
        )
        self.token_norm, self.gather_norm, self.mix_norm = (
            nn.RMSNorm(width, eps=1e-6) for _ in range(3)
        )
        self.scale = nn.Parameter(torch.full((width,), FIRST_SCALE))

    def forward(self, tokens: Tensor) -> Tensor:
        """Takes the tokens [C, T, d] through this block."""
        # Attention reads normalised tokens (ours), where the review says only "transformed".
        normed = self.token_norm(tokens)
        hubs = torch.unflatten(self.hubs(tokens.mean(1)), 1, (-1, tokens.shape[2])).to(tokens.dtype)
        hubs = self.gather_norm(hubs + self.gather.within_rows(hubs, normed))
        hubs = self.mix_norm(hubs + self.mix.within_rows(hubs, hubs))
        return tokens + self.scale * self.write.within_rows(normed, hubs)


class HubMixer(Backbone):
    sizes: ClassVar = {"tiny": HubMixerConfig()}

    def __init__(self, config: HubMixerConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config, size, width = config, config.embeddings.size, config.width
        self.fields = PooledFields(schema, config.embeddings, config.sequences)
        self.groups = groups = FieldGroups.of(self.fields.reader)
        added = self.attach(self.fields.reader, config.dsin, config.cim)
        # An MLP makes each group's token. Behaviour's group is DIN's result and the add-ons (ours).
        self.of_request, self.of_candidate = (
            nn.ModuleList(mlp(count * size, 2 * width, width) for count in counts if count)
            for counts in [
                (groups.context, groups.user),
                (groups.item, groups.cross, HISTORY_FIELDS + added),
            ]
        )
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.tokens = len(self.of_request) + len(self.of_candidate)
        self.add_heads(Heads(self.tokens * width, config.heads, schema))

    def interact(self, inputs: Inputs, added: list[Tensor]) -> Tensor:
        groups, request, own = self.groups, inputs.request, inputs.candidate
        of_request = map(side_by_side, (request[: groups.context], request[groups.context :]))
        behaviour = torch.cat([self.fields.history(inputs), *map(side_by_side, added)], 1)
        of_candidate = *map(side_by_side, (own[: groups.item], own[-groups.cross :])), behaviour
        tokens = [
            embed(fields).index_select(0, inputs.examples)
            for embed, fields in zip(self.of_request, of_request, strict=False)
        ] + [embed(fields) for embed, fields in zip(self.of_candidate, of_candidate, strict=True)]
        # The residual stream stays in float32.
        mixed: Tensor = self.blocks(torch.stack(tokens, 1).to(self.fields.query.weight.dtype))
        return mixed.flatten(1)

    def regions(self) -> list[nn.Module]:
        return [self.fields.pooling, *self.blocks, self.heads]

    def backbone_flops(self, batch: Batch[Tensor]) -> float:
        width, hubs, tokens = self.config.width, self.config.hubs, self.tokens
        maps = 4 * width**2 * (2 * tokens + 4 * hubs + 1 + hubs)
        block = maps + 4 * width * hubs * (2 * tokens + hubs)
        per_candidate = matrix_flops(self.of_candidate, self.heads) + self.config.layers * block
        own = matrix_flops(self.of_request) * len(batch) + per_candidate * len(batch.labels.exposed)
        return self.fields.flops(batch) + own
