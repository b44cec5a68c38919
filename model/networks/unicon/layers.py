"""Equations 7 to 11 and 15 to 18: the Transformer layers of a block, and compression between them.

Shapes: T tokens, d width; the rest as in `schemas.batch`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels import compress, dense_moe, segment_attention, unit_means
from ctxunits.model.kernels.segments import (
    lengths_of,
    ranges,
    segment_ids,
    segment_sum,
)
from ctxunits.model.networks.layout import target_units
from ctxunits.model.networks.noise import uniform
from ctxunits.model.networks.unicon.config import UniConConfig


class TargetPrefix(NamedTuple):
    """The first tokens of each example's target: its candidates, or all of them."""

    offsets: Tensor  # [E + 1]
    total: int


class CandidateWeights(NamedTuple):
    """How much each candidate counts as a key, where any other token counts once."""

    candidates: TargetPrefix
    weights: Tensor  # [C]

    def key_bias(self, target_starts: Tensor, tokens: int) -> Tensor:
        """What to add to each token's key logits, given each target's first token: [T]."""
        rows = ranges(target_starts, *self.candidates)
        return self.weights.new_zeros(tokens).index_copy(0, rows, self.weights.log())


class Stream(NamedTuple):
    """The units that are still in play."""

    tokens: Tensor  # [T, d]
    unit_offsets: Tensor  # [U + 1]
    example_offsets: Tensor  # [E + 1]
    log_gates: Tensor | None = None
    """Each unit's log gate [U], in training. It is zero, but its gradient is the unit's worth."""
    weights: CandidateWeights | None = None

    @property
    def instance_offsets(self) -> Tensor:
        return self.unit_offsets[self.example_offsets]

    @property
    def target_starts(self) -> Tensor:
        return self.unit_offsets[target_units(self.example_offsets)]

    @property
    def candidate_bias(self) -> Tensor | None:
        """Each token's log weight as a key: [T]."""
        if self.weights is None:
            return None
        return self.weights.key_bias(self.target_starts, self.tokens.shape[0])

    @property
    def key_bias(self) -> Tensor | None:
        """Each token's log weight and log gate: [T]. RMSNorm would cancel a gated token."""
        bias = self.candidate_bias
        if self.log_gates is None:
            return bias
        gates = self.log_gates.index_select(0, segment_ids(self.unit_offsets, self.tokens.shape[0]))
        return gates if bias is None else gates + bias

    def with_tokens(self, tokens: Tensor) -> "Stream":
        return Stream(tokens, self.unit_offsets, self.example_offsets, self.log_gates, self.weights)

    def target_rows(self, leading: TargetPrefix) -> Tensor:
        return ranges(self.target_starts, *leading)

    def target_means(self, normed: Tensor, means: Tensor) -> Tensor:
        """Each target's mean token, from the units' plain means, with its candidates weighted."""
        targets = target_units(self.example_offsets)
        plain = means.index_select(0, targets)
        if self.weights is None:
            return plain
        candidates, excess = self.weights.candidates, self.weights.weights[:, None] - 1
        examples, count = segment_ids(*candidates), targets.shape[0]
        own = normed.index_select(0, self.target_rows(candidates))
        sizes = lengths_of(self.unit_offsets)[targets, None]
        sums = sizes * plain + segment_sum(excess * own, examples, count)
        return sums / (sizes + segment_sum(excess, examples, count))


class RMSNorm(nn.RMSNorm):
    """An RMSNorm that keeps the tokens' dtype under autocast."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(x.dtype)


class DenseMoE(nn.Module):
    def __init__(self, config: UniConConfig) -> None:
        super().__init__()
        width, hidden = config.width, config.experts * config.expert_size
        self.router = _weight(config.experts, width)
        self.gate_up = _weight(2 * hidden, width)
        self.down = _weight(width, hidden, gain=(2 * config.blocks) ** -0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        return dense_moe(tokens, self.router, self.gate_up.unflatten(0, (2, -1)), self.down)


class Layer(nn.Module):
    """Pre-norm attention and dense MoE, for queries that may be only some of the keys."""

    def __init__(self, config: UniConConfig) -> None:
        super().__init__()
        width, self.config = config.width, config
        self.attention_norm, self.moe_norm = RMSNorm(width), RMSNorm(width)
        self.query = _weight(width, width)
        self.key_value = _weight(2 * width, width)
        self.output = _weight(width, width, gain=0.25 * (2 * config.blocks) ** -0.5)
        self.moe = DenseMoE(config)

    def project(self, normed_queries: Tensor, normed_keys: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.config.attention_heads
        return (
            F.linear(normed_queries, self.query).unflatten(1, (heads, -1)),
            F.linear(normed_keys, self.key_value).unflatten(1, (2, heads, -1)),
        )

    def finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = tokens + F.linear(attended.flatten(1), self.output)
        mixed: Tensor = self.moe(self.moe_norm(tokens))
        return tokens + mixed

    def attend_across(
        self, tokens: Tensor, offsets: Tensor, normed_keys: Tensor, stream: Stream
    ) -> Tensor:
        """The layer's output for some of the stream's tokens, which see their whole examples."""
        projected = self.project(self.attention_norm(tokens), normed_keys)
        attended = segment_attention(
            *projected, offsets, stream.instance_offsets, key_bias=stream.key_bias
        )
        return self.finish(tokens, attended)


class IntraLayer(Layer):
    """Attention within each unit."""

    def forward(self, tokens: Tensor, unit_offsets: Tensor, key_bias: Tensor | None) -> Tensor:
        normed = self.attention_norm(tokens)
        projected = self.project(normed, normed)
        attended = segment_attention(
            *projected, unit_offsets, unit_offsets, key_bias=key_bias, short=True
        )
        return self.finish(tokens, attended)


class InterLayer(Layer):
    """Attention across each example, which then passes on only the units nearest its target.

    The choice needs only the layer's input, so it is made first. Dropped units serve as keys and
    values, but their own outputs, which nothing would read, are never computed.
    """

    def __init__(self, config: UniConConfig, keep_ratio: float) -> None:
        super().__init__(config)
        self.keep_ratio = keep_ratio

    def __call__(self, stream: Stream) -> Stream:
        # Drawn outside `forward`, which may be compiled, or run again for the backward pass.
        passed: Stream = super().__call__(stream, self.noise(stream))
        return passed

    def forward(self, stream: Stream, noise: Tensor | None) -> Stream:
        normed = self.attention_norm(stream.tokens)
        kept = stream if self.keep_ratio == 1 else self.keep(stream, normed, noise)
        return kept.with_tokens(
            self.attend_across(kept.tokens, kept.instance_offsets, normed, stream)
        )

    def keep(self, stream: Stream, normed: Tensor, noise: Tensor | None) -> Stream:
        tokens, unit_offsets, example_offsets, log_gates, weights = stream
        config, means = self.config, unit_means(normed, unit_offsets)
        kept = compress(
            tokens,
            means,
            self.probes(stream.target_means(normed, means)),
            unit_offsets,
            example_offsets,
            self.keep_ratio,
            noise,
            config.temperature,
        )
        if self.training and config.keep_by == "score":
            log_gates = kept.log_gates + (0 if log_gates is None else log_gates[kept.units])
        return Stream(kept.tokens, kept.unit_offsets, kept.example_offsets, log_gates, weights)

    def probes(self, target_means: Tensor) -> Tensor:
        """The target's mean query, taken back through the key weights: [E, d].

        A unit's mean key is linear in its mean token, so this scores units with no keys at hand.
        """
        if self.config.keep_by != "score":
            return torch.zeros_like(target_means)
        width = self.config.width
        return F.linear(target_means * width**-0.5, self.query) @ self.key_value[:width]

    def noise(self, stream: Stream) -> Tensor | None:
        """Gumbel noise for the units' scores, if any. With neither, all tie and the latest win."""
        keep_by, offsets = self.config.keep_by, stream.unit_offsets
        is_noisy = keep_by == "random" or (self.training and keep_by == "score")
        if self.keep_ratio == 1 or not is_noisy:
            return None
        drawn = uniform(offsets.shape[0] - 1, offsets.device).clamp(1e-6, 1 - 1e-6)
        return -(-drawn.log()).log() * (1 if keep_by == "random" else self.config.gumbel_scale)


class LastLayer(Layer):
    """Attention across each example, for the candidates alone: [C, d]."""

    def forward(self, stream: Stream, candidates: TargetPrefix) -> Tensor:
        tokens = stream.tokens.index_select(0, stream.target_rows(candidates))
        normed = self.attention_norm(stream.tokens)
        return self.attend_across(tokens, candidates.offsets, normed, stream)


def _weight(outputs: int, inputs: int, gain: float = 1.0) -> nn.Parameter:
    return nn.Parameter(torch.randn(outputs, inputs) * gain * inputs**-0.5)
