"""Tokens, the trunk, a stack of layers over two buses, and the readout."""

import torch
from torch import Tensor, nn

from ctxunits.model.networks.heads import Heads
from ctxunits.model.networks.layout import Runs
from ctxunits.model.networks.network import Network, matrix_flops
from ctxunits.model.networks.parts import side_by_side
from ctxunits.model.networks.unidot.config import UniDotConfig
from ctxunits.model.networks.unidot.layers import Layer, Readout, TokenCounts
from ctxunits.model.networks.unidot.tokenizer import Tokenizer, Tokens, lcb
from ctxunits.model.networks.unidot.trunk import Trunk
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema


class UniDot(Network):
    thread_safe = True

    def __init__(self, config: UniDotConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer = Tokenizer(schema, config)
        counts = TokenCounts(
            tokenizer.user_tokens, tokenizer.mixing_tokens, len(tokenizer.reader.caps)
        )
        tokens = counts.mixing_tokens + config.retrieval_tokens
        self.condition = lcb(tokens, config.event_tokens, config) if config.gate else None
        self.trunk = Trunk(config, counts.sequences)
        layers = [Layer(config, counts) for _ in range(config.layers)]
        self.layers = nn.ModuleList(layers)
        self.readout = Readout(config, counts, sum(layer.dot_count for layer in layers))
        self.add_heads(Heads(config.readout_size, config.heads, schema))
        self._pair_flops, self._candidate_flops = self._flops_by_row(layers[0], tokens)

    def represent(self, batch: Batch[Tensor]) -> Tensor:
        tokens: Tokens = self.tokenizer(batch)
        pairs = tokens.sequences.of_candidates()
        encoded = self.trunk(tokens.events, self.conditions(tokens), tokens.sequences, pairs)
        return self.read(tokens, encoded, pairs)

    def read(self, tokens: Tokens, encoded: Tensor, pairs: Runs) -> Tensor:
        """Takes both buses through the layers, each of which reads the encoded sequences."""
        mixing, retrieval, highway = tokens.mixing, tokens.retrieval, []
        for layer in self.layers:
            mixing, retrieval, dots = layer(mixing, retrieval, encoded, pairs)
            highway += dots
        represented: Tensor = self.readout(mixing, retrieval, highway, tokens.hashed)
        return represented

    def conditions(self, tokens: Tokens) -> Tensor | None:
        """What the trunk's gate knows of each candidate and its user: [C, w]."""
        if self.condition is None:
            return None
        return side_by_side(self.condition(torch.cat([tokens.mixing, tokens.retrieval])))

    def regions(self) -> list[nn.Module]:
        return [self.trunk, *self.layers, self.readout, self.heads]

    def flops(self, batch: Batch[Tensor]) -> float:
        config, (distinct, paired) = self.config, self.tokenizer.reader.lengths(batch)
        width, encoded = config.trunk_width, paired if config.gate else distinct
        seen = encoded @ encoded.clamp(max=config.window)
        trunk = encoded.sum() * matrix_flops(self.trunk.causal) + 4 * width * seen
        gate = config.gate * 4 * width**2 * (paired.sum() + distinct.sum())
        layers = self._pair_flops * paired.sum() + self._candidate_flops * len(batch.labels.exposed)
        return self.tokenizer.reader.flops(batch) + float(trunk + gate + layers)

    def _flops_by_row(self, layer: Layer, tokens: int) -> tuple[int, int]:
        """The FLOPs after the trunk for one pair and one candidate, without maps over tokens."""
        config, width = self.config, self.config.width
        pair = matrix_flops(layer.view) + config.pooling * 2 * width**2
        pair += config.cross_attention * 4 * width * (width + config.retrieval_tokens)
        candidate = matrix_flops(layer.ffn, layer.blocks) + config.fusion * tokens * 26 * width**2
        return config.layers * pair, config.layers * candidate + matrix_flops(
            self.readout, self.heads
        )
