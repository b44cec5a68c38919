"""OneTrans (arXiv 2510.26104): a causal Transformer over events, followed by feature tokens.

Events come first, so they never see the candidate, and run once for each request. Each layer
passes on a shorter tail of them. Shapes: N events, T feature tokens, C candidates, d width.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels.segments import lengths_of
from ctxunits.model.networks.baselines.backbone import Backbone, CimConfig
from ctxunits.model.networks.embeddings import EmbeddingConfig
from ctxunits.model.networks.heads import HeadConfig, Heads
from ctxunits.model.networks.layout import Runs, even_offsets, extend_runs, take_runs
from ctxunits.model.networks.network import matrix_flops
from ctxunits.model.networks.options import require_heads, require_positive
from ctxunits.model.networks.parts import (
    TokenwiseLinear,
    attend,
    mlp,
    side_by_side,
    token_axis_first,
)
from ctxunits.model.networks.sequences import Inputs, SequenceReader, StreamConfig
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.features import FeatureSchema


@dataclass(frozen=True)
class OneTransConfig(CimConfig):
    sequences: StreamConfig = field(default_factory=StreamConfig)
    width: int = 32
    tokens: int = 3
    layers: int = 2
    attention_heads: int = 2

    def __post_init__(self) -> None:
        require_positive(self, "width", "tokens", "layers", "attention_heads")
        require_heads(self.width, self.attention_heads)

    @property
    def tails(self) -> list[int]:
        """The most events that each layer passes on. The last passes on none."""
        length, layers = self.sequences.length, self.layers
        return [-(-length * left // layers) for left in reversed(range(layers))]


SIZES = {
    "tiny": OneTransConfig(),
    "large": OneTransConfig(
        embeddings=EmbeddingConfig(size=32, item_rows=2**22, rows=2**18),
        heads=HeadConfig(hidden=128),
        sequences=StreamConfig(length=512),
        width=512,
        tokens=16,
        layers=4,
        attention_heads=4,
    ),
}


class Weights(nn.Module):
    """A Transformer layer's weights for each of T tokens, around attention: [T, rows, d]."""

    def __init__(self, config: OneTransConfig, tokens: int, queries: bool = True) -> None:
        super().__init__()
        width = config.width
        self.attention_norm = nn.RMSNorm(width, eps=1e-6)
        self.key_value = TokenwiseLinear(tokens, width, 2 * width)
        if queries:
            self.query, self.output = (TokenwiseLinear(tokens, width, width) for _ in range(2))
            self.ffn_norm = nn.RMSNorm(width, eps=1e-6)
            self.up = TokenwiseLinear(tokens, width, 4 * width)
            self.down = TokenwiseLinear(tokens, 4 * width, width)

    def finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = tokens + self.output(attended)
        return torch.add(tokens, self.down(F.gelu(self.up(self.ffn_norm(tokens)))))


class LayerLayout(NamedTuple):
    """The places of one layer's queries and keys among the packed rows."""

    offsets: Tensor  # [E + 1]: each example's events
    tail: Runs  # the events that are queries
    keys: Tensor  # each candidate's events and then its feature tokens, as rows of [N + C * T]
    key_offsets: Tensor  # [C + 1]


class PyramidLayer(nn.Module):
    def __init__(self, config: OneTransConfig, tail: int) -> None:
        super().__init__()
        self.config, self.tail = config, tail
        self.of_events = Weights(config, 1, queries=tail > 0)
        self.of_features = Weights(config, config.tokens)

    def plan(self, offsets: Tensor, leaders: Tensor, events: int) -> LayerLayout:
        kept = lengths_of(offsets).clamp(max=self.tail)
        keys = extend_runs(offsets, leaders, events, self.config.tokens, first=False)
        return LayerLayout(offsets, take_runs(offsets[1:] - kept, kept), keys.rows, keys.offsets)

    def forward(self, events: Tensor, features: Tensor, plan: LayerLayout) -> tuple[Tensor, Tensor]:
        """Takes the events [1, N, d] and the feature tokens [T, C, d] through this layer."""
        shared, own, (tokens, candidates, width) = self.of_events, self.of_features, features.shape
        normed_events, normed = shared.attention_norm(events), own.attention_norm(features)
        event_keys = shared.key_value(normed_events)[0]
        keys = torch.cat([event_keys, own.key_value(normed).transpose(0, 1).flatten(0, 1)])
        attended = self._attend(
            own.query(normed).transpose(0, 1).flatten(0, 1),
            keys.index_select(0, plan.keys),
            even_offsets(candidates, tokens, keys.device),
            plan.key_offsets,
        )
        features = own.finish(features, attended.view(candidates, tokens, width).transpose(0, 1))
        if self.tail:
            queries = shared.query(normed_events.index_select(1, plan.tail.rows))[0]
            attended = self._attend(queries, event_keys, plan.tail.offsets, plan.offsets)
            events = shared.finish(events.index_select(1, plan.tail.rows), attended[None])
        return events, features

    def _attend(self, queries: Tensor, keys_values: Tensor, *offsets: Tensor) -> Tensor:
        config = self.config
        whole = config.sequences.length + config.tokens
        return attend(queries, keys_values, config.attention_heads, *offsets, window=whole)


class OneTrans(Backbone):
    def __init__(self, config: OneTransConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config, size, width = config, config.embeddings.size, config.width
        self.reader = SequenceReader(schema, config.embeddings, config.sequences)
        fields = self.reader.target_fields + self.attach(self.reader, dsin=False, cim=config.cim)
        self.event = nn.Linear(self.reader.event_fields * size, width)
        self.features = mlp(fields * size, 2 * width, config.tokens * width)
        self.layers = nn.ModuleList(PyramidLayer(config, tail) for tail in config.tails)
        self.add_heads(Heads(config.tokens * width, config.heads, schema))

    def interact(self, inputs: Inputs, added: list[Tensor]) -> Tensor:
        fields = torch.cat([inputs.of_targets(), *added])
        features = token_axis_first(self.features(side_by_side(fields)), self.config.tokens)
        # With one sequence, its members are the events. The residual streams stay in float32.
        events = self.event(side_by_side(inputs.events))[None]
        events, features = (part.to(self.event.weight.dtype) for part in (events, features))
        offsets, leaders = inputs.sequences.offsets, inputs.sequences.segments[0]
        for layer in self.layers:
            assert isinstance(layer, PyramidLayer)
            plan = layer.plan(offsets, leaders, events.shape[1])
            (events, features), offsets = (
                layer(events, features.contiguous(), plan),
                plan.tail.offsets,
            )
        return side_by_side(features)

    def regions(self) -> list[nn.Module]:
        return [*self.layers, self.heads]

    def backbone_flops(self, batch: Batch[Tensor]) -> float:
        config, (events, paired) = self.config, self.reader.lengths(batch)
        width, tokens = config.width, config.tokens
        per_candidate = (
            matrix_flops(self.features, self.heads) + 24 * width**2 * tokens * config.layers
        )
        total = per_candidate * len(paired) + matrix_flops(self.event) * events.sum()
        for tail in config.tails:
            kept = events.clamp(max=tail)
            total += width**2 * (4 * events + 20 * kept).sum()
            total += 4 * width * (kept @ events + tokens * (paired + tokens).sum())
            events, paired = kept, paired.clamp(max=tail)
        return self.reader.flops(batch) + float(total)
