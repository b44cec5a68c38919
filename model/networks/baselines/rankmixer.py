"""RankMixer: tokens trade slices, with no weights, and then each has an FFN of its own.

Shapes: T tokens, C candidates, d width.
"""

from dataclasses import dataclass, field

from torch import Tensor, nn

from ctxunits.model.networks.baselines.backbone import Backbone, BackboneConfig
from ctxunits.model.networks.baselines.pooled import PooledFields
from ctxunits.model.networks.embeddings import EmbeddingConfig
from ctxunits.model.networks.heads import HeadConfig, Heads
from ctxunits.model.networks.network import matrix_flops
from ctxunits.model.networks.options import require_positive
from ctxunits.model.networks.parts import mix_tokens, token_axis_first, tokenwise_mlp
from ctxunits.model.networks.sequences import Inputs, StreamConfig
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema


@dataclass(frozen=True)
class RankMixerConfig(BackboneConfig):
    sequences: StreamConfig = field(default_factory=StreamConfig)
    width: int = 32
    tokens: int = 4
    layers: int = 2
    expansion: int = 4

    def __post_init__(self) -> None:
        require_positive(self, "width", "tokens", "layers", "expansion")
        if self.width % self.tokens:
            raise ValueError("width must be a multiple of tokens")


SIZES = {
    "tiny": RankMixerConfig(),
    "large": RankMixerConfig(
        embeddings=EmbeddingConfig(size=32, item_rows=2**22, rows=2**18),
        heads=HeadConfig(hidden=128),
        sequences=StreamConfig(length=512),
        width=1024,
        tokens=16,
        layers=3,
    ),
}


class MixerLayer(nn.Module):
    def __init__(self, config: RankMixerConfig) -> None:
        super().__init__()
        width = config.width
        self.ffn = tokenwise_mlp(config.tokens, width, config.expansion * width, width)
        self.mixing_norm, self.ffn_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Mixes token i from slice i of every token, then applies its FFN: [T, C, d]."""
        tokens = self.mixing_norm(tokens + mix_tokens(tokens))
        outputs: Tensor = self.ffn_norm(tokens + self.ffn(tokens))
        return outputs


class RankMixer(Backbone):
    def __init__(self, config: RankMixerConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config = config
        self.fields = PooledFields(schema, config.embeddings, config.sequences)
        fields = self.fields.count + self.attach(self.fields.reader, config.dsin, config.cim)
        self.tokenizer = nn.Linear(fields * config.embeddings.size, config.tokens * config.width)
        self.layers = nn.Sequential(*(MixerLayer(config) for _ in range(config.layers)))
        self.add_heads(Heads(config.width, config.heads, schema))

    def interact(self, inputs: Inputs, added: list[Tensor]) -> Tensor:
        fields = self.fields.of_inputs(inputs, *added).flatten(1)
        tokens = token_axis_first(self.tokenizer(fields), self.config.tokens)
        mixed: Tensor = self.layers(tokens.contiguous())
        return mixed.mean(0)

    def regions(self) -> list[nn.Module]:
        return [self.fields.pooling, *self.layers, self.heads]

    def backbone_flops(self, batch: Batch[Tensor]) -> float:
        per_candidate = matrix_flops(self.tokenizer, self.layers, self.heads)
        return self.fields.flops(batch) + per_candidate * len(batch.labels.exposed)
