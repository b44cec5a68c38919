"""A model of your own: ctxunits train pipeline.yaml --out run --model examples.gated:Gated"""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from ctxunits.model.networks.baselines.pooled import PooledFields
from ctxunits.model.networks.heads import Heads
from ctxunits.model.networks.network import Network, NetworkConfig
from ctxunits.model.networks.ranker import LossTerm
from ctxunits.model.networks.sequences import StreamConfig


@dataclass(frozen=True)
class GatedConfig(NetworkConfig):
    width: int = 64
    sparsity_weight: float = 0.01


class Gated(Network):
    """One gated layer over a candidate's fields, with a loss that keeps its outputs sparse."""

    sizes: ClassVar = {"tiny": GatedConfig(), "large": GatedConfig(width=1024)}

    def __init__(self, config, schema):
        super().__init__()
        self.config = config
        self.fields = PooledFields(schema, config.embeddings, StreamConfig())
        self.layer = nn.Linear(self.fields.count * config.embeddings.size, 2 * config.width)
        self.add_heads(Heads(config.width, config.heads, schema))

    def represent(self, batch):
        return nn.functional.glu(self.layer(self.fields(batch).flatten(1)))

    def own_losses(self, batch, candidates, predictions):
        total = (candidates.abs().mean(1) * batch.labels.exposed).sum()
        return {"sparsity": LossTerm(total, self.config.sparsity_weight)}

    def own_loss_rows(self, batch):
        return {"sparsity": batch.labels.exposed.sum()}
