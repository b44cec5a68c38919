"""HyFormer (arXiv 2601.12681): each sequence has a query, which mixes with the feature tokens.

A layer encodes each sequence, lets its query attend it, and boosts the queries and feature tokens
together. The sequences never see the candidate, so they run once for each request.
Shapes: S sequences, N members of them, M feature tokens, T = S + M, C candidates, d width.
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels.segments import lengths_of, read_sizes, segment_ids, segment_sum
from ctxunits.model.networks.baselines.backbone import Backbone, BackboneConfig
from ctxunits.model.networks.heads import Heads
from ctxunits.model.networks.layout import candidate_examples
from ctxunits.model.networks.network import matrix_flops
from ctxunits.model.networks.options import require_heads, require_positive
from ctxunits.model.networks.parts import (
    TokenwiseLinear,
    attend,
    mix_tokens,
    side_by_side,
    token_axis_first,
    tokenwise_mlp,
)
from ctxunits.model.networks.sequences import Inputs, SequenceConfig, SequenceReader
from ctxunits.schemas.batch import Batch
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.features import FeatureSchema


@dataclass(frozen=True)
class FewSequences(SequenceConfig):
    most_domains: int = 4
    """With more domains, only those named in `domains` have a sequence beside the merged stream.
    Each sequence has its own weights, so many small ones would swell the network (ours)."""

    def caps(self, domains: tuple[str, ...]) -> dict[str | None, int]:
        are_many = self.merged and len(domains) > self.most_domains
        return SequenceConfig.caps(replace(self, domain_length=0) if are_many else self, domains)


@dataclass(frozen=True)
class HyFormerConfig(BackboneConfig):
    sequences: FewSequences = field(default_factory=FewSequences)
    width: int = 24
    tokens: int = 3
    """The fewest feature tokens. There are more if T would not divide the width (ours)."""
    layers: int = 2
    attention_heads: int = 2
    expansion: int = 2

    def __post_init__(self) -> None:
        require_positive(self, "width", "tokens", "layers", "attention_heads", "expansion")
        require_heads(self.width, self.attention_heads)

    def all_tokens(self, sequences: int) -> int:
        """T, for this many sequences."""
        for count in range(sequences + self.tokens, self.width + 1):
            if self.width % count == 0:
                return count
        raise ConfigError(
            f"width: {self.width} is too small for {sequences} sequences and {self.tokens} tokens; "
            "raise it, or give some domains a length of 0 under sequences.domains"
        )


class Layout(NamedTuple):
    offsets: Tensor  # [S * E + 1]: each segment's members
    readers: Tensor  # [S * E + 1]: each segment's queries
    sizes: list[int]  # the members of each sequence, in all


class SequencewiseLinear(TokenwiseLinear):
    """A linear map of its own for each sequence, whose members lie end to end."""

    def of_members(self, members: Tensor, sizes: list[int]) -> Tensor:
        maps = self.weight.chunk(self.tokens), self.bias.chunk(self.tokens)
        return torch.cat([F.linear(*own) for own in zip(members.split(sizes), *maps, strict=True)])


class Encoder(nn.Module):
    """Full self-attention, the first of the paper's three encoders. The pre-norms are ours."""

    def __init__(self, config: HyFormerConfig, sequences: int) -> None:
        super().__init__()
        width, hidden = config.width, config.expansion * config.width
        self.heads = config.attention_heads
        self.attention_norm, self.ffn_norm, self.norm = (nn.LayerNorm(width) for _ in range(3))
        self.projection = SequencewiseLinear(sequences, width, 3 * width)
        self.output = SequencewiseLinear(sequences, width, width)
        self.up = SequencewiseLinear(sequences, width, hidden)
        self.down = SequencewiseLinear(sequences, hidden, width)
        self.key_value = SequencewiseLinear(sequences, width, 2 * width)

    def forward(self, members: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The encoded members [N, d], and their keys and values for the queries [N, 2 * d]."""
        sizes, width = layout.sizes, members.shape[1]
        projected = self.projection.of_members(self.attention_norm(members), sizes)
        keys_values, queries = projected.split(2 * width, dim=1)
        attended = attend(queries, keys_values, self.heads, layout.offsets, layout.offsets)
        members = members + self.output.of_members(attended, sizes)
        hidden = F.gelu(self.up.of_members(self.ffn_norm(members), sizes))
        members = members + self.down.of_members(hidden, sizes)
        return members, self.key_value.of_members(self.norm(members), sizes)


class Decoder(nn.Module):
    """Query decoding and then query boosting, each with a pre-norm (ours) and a residual."""

    def __init__(self, config: HyFormerConfig, sequences: int, tokens: int) -> None:
        super().__init__()
        width, self.heads = config.width, config.attention_heads
        self.query_norm, self.boosting_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.output = (TokenwiseLinear(sequences, width, width) for _ in range(2))
        self.ffn = tokenwise_mlp(tokens, width, config.expansion * width, width)

    def forward(self, tokens: Tensor, keys_values: Tensor, layout: Layout) -> Tensor:
        """Takes the queries, followed by the feature tokens, through this layer: [T, C, d]."""
        queries, features = tokens[: self.query.tokens], tokens[self.query.tokens :]
        asked = self.query(self.query_norm(queries)).flatten(0, 1)
        attended = attend(asked, keys_values, self.heads, layout.readers, layout.offsets)
        tokens = torch.cat([queries + self.output(attended.view(queries.shape)), features])
        return torch.add(tokens, self.ffn(self.boosting_norm(mix_tokens(tokens))))


class HyFormer(Backbone):
    sizes: ClassVar = {"tiny": HyFormerConfig()}

    def __init__(self, config: HyFormerConfig, schema: FeatureSchema) -> None:
        super().__init__()
        self.config, size, width = config, config.embeddings.size, config.width
        self.reader = reader = SequenceReader(schema, config.embeddings, config.sequences)
        fields = reader.target_fields + self.attach(reader, config.dsin, config.cim)
        sequences, layers = len(reader.caps), range(config.layers)
        tokens = config.all_tokens(sequences)
        self.event = nn.Linear(reader.event_fields * size, width)
        # Every feature token is a map of all fields, so no one has to group them (ours).
        self.features = nn.Linear(fields * size, (tokens - sequences) * width)
        self.query_hidden = nn.Linear(tokens * width, sequences * width)
        self.query = TokenwiseLinear(sequences, width, width)
        self.encoders = nn.ModuleList(Encoder(config, sequences) for _ in layers)
        self.decoders = nn.ModuleList(Decoder(config, sequences, tokens) for _ in layers)
        # The paper's last MLP is this map and the shared heads.
        self.readout = nn.Linear(tokens * width, 2 * width)
        self.add_heads(Heads(2 * width, config.heads, schema))

    def interact(self, inputs: Inputs, added: list[Tensor]) -> Tensor:
        sequences, count, dtype = inputs.sequences, self.query.tokens, self.event.weight.dtype
        offsets, lengths = sequences.offsets, lengths_of(sequences.offsets)
        totals = lengths.view(count, inputs.request.shape[1]).sum(1)
        layout = Layout(offsets, sequences.reader_offsets(), read_sizes(*totals, least=0))
        # The residual streams stay in float32.
        members = (
            self.event(side_by_side(inputs.events)).index_select(0, sequences.members).to(dtype)
        )
        features = self.features(side_by_side(torch.cat([inputs.of_targets(), *added])))

        sums = segment_sum(members, segment_ids(offsets, members.shape[0]), lengths.shape[0])
        means = (sums / lengths.clamp(min=1)[:, None])[sequences.segments.T].flatten(1)
        hidden = F.gelu(self.query_hidden(torch.cat([features, means], 1)))
        queries = self.query(token_axis_first(hidden, count))
        features = token_axis_first(features, features.shape[1] // self.config.width)
        tokens = torch.cat([queries, features]).to(dtype)

        for encoder, decoder in zip(self.encoders, self.decoders, strict=True):
            members, keys_values = encoder(members, layout)
            tokens = decoder(tokens, keys_values, layout)
        represented: Tensor = self.readout(side_by_side(tokens))
        return represented

    def regions(self) -> list[nn.Module]:
        return [*self.encoders, *self.decoders, self.heads]

    def backbone_flops(self, batch: Batch[Tensor]) -> float:
        config, (lengths, paired) = self.config, self.reader.lengths(batch)
        events = len(self.reader.find(batch, candidate_examples(batch))[0])
        maps = self.features, self.query_hidden, self.query, self.decoders, self.readout, self.heads
        total = matrix_flops(*maps) * len(batch.labels.exposed) + matrix_flops(self.event) * events
        encoding = matrix_flops(self.encoders) / self.query.tokens * lengths.sum()
        attention = 4 * config.width * config.layers * (lengths @ lengths + paired.sum())
        return self.reader.flops(batch) + total + float(encoding + attention)
