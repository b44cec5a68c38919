"""One layer of the two buses: pooling, Wukong blocks, retrieval, FuseFFN and the FM Highway.

Shapes: M mixing tokens, R retrieval tokens, T any tokens, S sequences, K channels, C candidates,
P pairs of a candidate and a member, d width, w trunk width. An axis of tokens comes first.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels import segment_attention
from ctxunits.model.kernels.segments import segment_sum
from ctxunits.model.networks.layout import Runs
from ctxunits.model.networks.parts import mlp, side_by_side, token_axis_first, tokenwise_mlp
from ctxunits.model.networks.unidot.config import UniDotConfig
from ctxunits.model.networks.unidot.tokenizer import TokenMap, lcb, ncb


class TokenCounts(NamedTuple):
    """The numbers of tokens and sequences, which depend on the schema as well as the config."""

    user_tokens: int
    mixing_tokens: int
    sequences: int


def gram(left: Tensor, right: Tensor) -> Tensor:
    """Every token of one set against every token of the other: [C, T * T']."""
    dots = torch.bmm(left.transpose(0, 1), right.permute(1, 2, 0))
    return dots.flatten(1) / math.sqrt(left.shape[2])


class Pooling(nn.Module):
    """K sums of each sequence. Their weights are sigmoids, so channels do not compete."""

    def __init__(self, config: UniDotConfig, sequences: int) -> None:
        super().__init__()
        width, self.sequences = config.width, sequences
        self.of_view = nn.Linear(width, width, bias=False)
        self.of_summary = nn.Linear(width, sequences * width)
        self.score = nn.Sequential(nn.GELU(), nn.Linear(width, config.channels), nn.Sigmoid())
        self.norm = nn.LayerNorm(width)

    def forward(self, mixing: Tensor, views: Tensor, pairs: Runs) -> Tensor:
        """Pools each sequence into K tokens for each candidate: [S * K, C, d]."""
        summaries = token_axis_first(self.of_summary(mixing.mean(0)), self.sequences)
        sums = self.sum(summaries.flatten(0, 1), views, pairs)
        tokens = (
            sums.view(self.sequences, mixing.shape[1], *sums.shape[1:])
            .transpose(1, 2)
            .flatten(0, 1)
        )
        pooled: Tensor = self.norm(F.normalize(tokens, dim=2, eps=1e-6))
        return pooled

    def sum(self, summaries: Tensor, views: Tensor, pairs: Runs) -> Tensor:
        """The K weighted sums of each candidate's view of each sequence: [S * C, K, d]."""
        weights = self.score(self.of_view(views) + summaries.index_select(0, pairs.run_ids))
        return segment_sum(weights[:, :, None] * views[:, None], pairs.run_ids, summaries.shape[0])


class WukongBlock(nn.Module):
    """A linear mix of the tokens, plus an MLP of their dot products at a low rank."""

    def __init__(self, config: UniDotConfig, tokens: int) -> None:
        super().__init__()
        width = config.width
        self.linear, self.low_rank = lcb(tokens, tokens, config), TokenMap(tokens, config.rank)
        self.dots_norm = nn.LayerNorm(tokens * config.rank)
        self.mlp = mlp(tokens * config.rank, 4 * width, tokens * width)
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        crossed = self.mlp(self.dots_norm(gram(tokens, self.low_rank(tokens))))
        mixed: Tensor = self.norm(
            tokens + self.linear(tokens) + token_axis_first(crossed, tokens.shape[0])
        )
        return mixed


class CrossAttention(nn.Module):
    """What each retrieval token finds in each sequence, and the highway's dots between the two."""

    def __init__(self, config: UniDotConfig, sequences: int) -> None:
        super().__init__()
        width, tokens = config.width, config.retrieval_tokens
        self.heads, self.sequences = config.attention_heads, sequences
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.fused = ncb(sequences, 1, config) if config.highway else None
        self.aggregate = lcb(sequences * tokens, tokens, config) if config.highway else None

    def forward(self, tokens: Tensor, views: Tensor, pairs: Runs) -> Tensor:
        """What each of the R retrieval tokens finds in each sequence: [S, R, C, d]."""
        count, candidates, width = tokens.shape
        queries = self.query(tokens).transpose(0, 1).expand(self.sequences, -1, -1, -1)
        found = self.attend(queries.flatten(0, 1), views, pairs)
        return found.view(self.sequences, candidates, count, width).transpose(1, 2).contiguous()

    def attend(self, queries: Tensor, views: Tensor, pairs: Runs) -> Tensor:
        """Lets the queries [S * C, R, d] attend to their sequences, giving a vector for each."""
        segments, count, width = queries.shape
        heads = self.heads, width // self.heads
        return segment_attention(
            queries.flatten(0, 1).unflatten(1, heads).contiguous(),
            self.key_value(views).unflatten(1, (2, *heads)),
            count * torch.arange(segments + 1, dtype=torch.int32, device=views.device),
            pairs.offsets,
        )

    def dots(self, tokens: Tensor, found: Tensor) -> list[Tensor]:
        if self.fused is None or self.aggregate is None:
            return []
        each = (torch.cat([found, self.fused(found)]) * tokens).sum(3) * tokens.shape[2] ** -0.5
        return [each.flatten(0, 1).T, gram(tokens, self.aggregate(found.flatten(0, 1)))]


class FuseFFN(nn.Module):
    """Mixes the buses and the pooled tokens into a change for each bus, which starts at zero."""

    def __init__(self, config: UniDotConfig, inputs: int, mixing_tokens: int) -> None:
        super().__init__()
        width, self.sizes = config.width, [mixing_tokens, config.retrieval_tokens]
        self.mix = ncb(inputs, sum(self.sizes), config)
        self.gate_up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.projections = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in self.sizes)
        self.gates = nn.Parameter(torch.zeros(2))
        for weight in self.projections.parameters():
            nn.init.zeros_(weight)

    def forward(self, tokens: Tensor) -> list[Tensor]:
        gates, ups = self.gate_up(self.mix(tokens)).chunk(2, dim=2)
        parts = self.down(F.silu(gates) * ups).split(self.sizes)
        buses = zip(parts, self.projections, self.gates.sigmoid().unbind(), strict=True)
        return [gate * project(part) for part, project, gate in buses]


class Layer(nn.Module):
    def __init__(self, config: UniDotConfig, counts: TokenCounts) -> None:
        super().__init__()
        width, tokens, sequences = config.width, config.retrieval_tokens, counts.sequences
        self.view = nn.Sequential(
            nn.Linear(config.trunk_width, width), nn.LayerNorm(width), nn.GELU()
        )
        self.pooling = Pooling(config, sequences) if config.pooling else None
        self.bus_tokens = counts.mixing_tokens + config.pooling * sequences * config.channels
        blocks = config.wukong_blocks * config.mixing_bus
        self.blocks = nn.Sequential(*(WukongBlock(config, self.bus_tokens) for _ in range(blocks)))

        self.attention = CrossAttention(config, sequences) if config.cross_attention else None
        inputs = (1 + config.cross_attention * sequences) * width
        self.ffn, self.norm = tokenwise_mlp(tokens, inputs, 2 * width, width), nn.LayerNorm(width)
        self.fusion = (
            FuseFFN(config, self.bus_tokens + tokens, counts.mixing_tokens)
            if config.fusion
            else None
        )

        self.crossed_tokens = config.highway * config.cross_bus_dots * counts.user_tokens
        retrieved = config.highway * config.cross_attention * (sequences + 1 + tokens)
        self.dot_count = tokens * (retrieved + self.crossed_tokens)

    def forward(
        self, mixing: Tensor, retrieval: Tensor, encoded: Tensor, pairs: Runs
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The buses [M, C, d] and [R, C, d] after this layer, and its dots for the highway."""
        views, bus, inputs, dots = self.view(encoded), mixing, retrieval, []
        if self.pooling is not None:
            bus = torch.cat([mixing, self.pooling(mixing, views, pairs)])
        bus = self.blocks(bus)
        if self.attention is not None:
            found = self.attention(retrieval, views, pairs)
            inputs = torch.cat([retrieval, *found.unbind()], dim=2)
            dots = self.attention.dots(retrieval, found)

        mixing, retrieval = bus[: mixing.shape[0]], self.norm(retrieval + self.ffn(inputs))
        if self.fusion is not None:
            to_mixing, to_retrieval = self.fusion(torch.cat([bus, retrieval]))
            mixing, retrieval = mixing + to_mixing, retrieval + to_retrieval
        if self.crossed_tokens:
            dots.append(gram(mixing[: self.crossed_tokens], retrieval))
        return mixing, retrieval, dots


class Readout(nn.Module):
    """The classifier's first layer. The heads are its second."""

    TOKENS = 4

    def __init__(self, config: UniDotConfig, counts: TokenCounts, dots: int) -> None:
        super().__init__()
        self.compress = ncb(counts.mixing_tokens + config.retrieval_tokens, self.TOKENS, config)
        self.highway_norm = nn.LayerNorm(dots) if dots else None
        self.crossed = config.cross_bus_dots * counts.mixing_tokens * config.retrieval_tokens
        vectors = self.TOKENS + bool(config.embeddings.shared)
        self.hidden = nn.Linear(vectors * config.width + self.crossed + dots, config.readout_size)

    def forward(
        self, mixing: Tensor, retrieval: Tensor, dots: list[Tensor], hashed: Tensor
    ) -> Tensor:
        parts = [side_by_side(self.compress(torch.cat([mixing, retrieval]))), hashed]
        if self.crossed:
            parts.append(gram(mixing, retrieval))
        if self.highway_norm is not None:
            parts.append(self.highway_norm(torch.cat(dots, dim=1)))
        return F.gelu(self.hidden(torch.cat(parts, dim=1)))
