"""Base: DIN over history, SENET weights on the fields, and DCN-V2 cross layers beside an MLP.

Shapes: F fields, C candidates, e embedding size.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ctxunits.model.networks.baselines.backbone import Backbone, BackboneConfig
from ctxunits.model.networks.baselines.pooled import PooledFields
from ctxunits.model.networks.embeddings import EmbeddingConfig
from ctxunits.model.networks.heads import HeadConfig, Heads
from ctxunits.model.networks.network import matrix_flops
from ctxunits.model.networks.options import require_positive
from ctxunits.model.networks.sequences import Inputs, StreamConfig
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema


@dataclass(frozen=True)
class BaseConfig(BackboneConfig):
    sequences: StreamConfig = field(default_factory=StreamConfig)
    cross_layers: int = 2
    rank: int = 32
    """Of each cross layer's matrix."""
    hidden: tuple[int, ...] = (128, 64)

    def __post_init__(self) -> None:
        require_positive(self, "rank")
        if not all(self.hidden) or not self.hidden:
            raise ValueError("hidden must be one or more sizes above 0")


SIZES = {
    "tiny": BaseConfig(),
    "large": BaseConfig(
        embeddings=EmbeddingConfig(size=32, item_rows=2**22, rows=2**18),
        heads=HeadConfig(hidden=128),
        sequences=StreamConfig(length=512),
        cross_layers=3,
        rank=256,
        hidden=(2048, 1024, 512),
    ),
}


class Interaction(nn.Module):
    def __init__(self, config: BaseConfig, fields: int) -> None:
        super().__init__()
        width, squeezed = fields * config.embeddings.size, max(fields // 2, 1)
        self.excite = nn.Sequential(
            nn.Linear(fields, squeezed), nn.ReLU(), nn.Linear(squeezed, fields)
        )
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, config.rank, bias=False), nn.Linear(config.rank, width))
            for _ in range(config.cross_layers)
        )
        self.deep = nn.Sequential()
        for inputs, outputs in zip((width, *config.hidden), config.hidden, strict=False):
            self.deep.extend([nn.Linear(inputs, outputs), nn.ReLU()])
        self.joined = nn.Linear(width + config.hidden[-1], config.hidden[-1])

    def forward(self, fields: Tensor) -> Tensor:
        weights = 2 * self.excite(fields.mean(2)).sigmoid()
        crossed = first = (fields * weights[:, :, None]).flatten(1)
        for cross in self.crosses:
            crossed = crossed + first * cross(crossed)
        joined: Tensor = self.joined(torch.cat([crossed, self.deep(first)], dim=1))
        return joined


class Base(Backbone):
    def __init__(self, config: BaseConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.fields = PooledFields(schema, config.embeddings, config.sequences)
        fields = self.fields.count + self.attach(self.fields.reader, config.dsin, config.cim)
        self.interaction = Interaction(config, fields)
        self.add_heads(Heads(config.hidden[-1], config.heads, schema))

    def interact(self, inputs: Inputs, added: list[Tensor]) -> Tensor:
        represented: Tensor = self.interaction(self.fields.of_inputs(inputs, *added))
        return represented

    def regions(self) -> list[nn.Module]:
        return [self.fields.pooling, self.interaction, self.heads]

    def backbone_flops(self, batch: Batch[Tensor]) -> float:
        per_candidate = matrix_flops(self.interaction, self.heads)
        return self.fields.flops(batch) + per_candidate * len(batch.labels.exposed)
