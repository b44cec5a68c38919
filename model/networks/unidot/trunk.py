"""The trunk that encodes every sequence: convolution, conditional SwiGLU and causal attention.

The candidate enters at the gate. All before it runs on a request's N members, once; all after it
on the P pairs of a candidate and a member. Shapes: S sequences, C candidates, w trunk width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctxunits.model.kernels import segment_attention
from ctxunits.model.kernels.segments import segment_ids
from ctxunits.model.networks.layout import Runs
from ctxunits.model.networks.parts import mlp
from ctxunits.model.networks.sequences import Sequences
from ctxunits.model.networks.unidot.config import UniDotConfig

ROPE_BASE = 10_000


class Convolution(nn.Module):
    """A causal, depthwise convolution with a residual. It reads zeros before a sequence starts."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.randn(kernel, 1, width) * 0.3 * kernel**-0.5)

    def forward(self, members: Tensor, places: Tensor) -> Tensor:
        reach, count = self.taps.shape[0] - 1, members.shape[0]
        padded, total = F.pad(members, (0, 0, reach, 0)), members
        for lag, tap in enumerate(self.taps.unbind()):
            earlier = padded.narrow(0, reach - lag, count) * (places >= lag)[:, None]
            total = torch.addcmul(total, earlier, tap)
        return total


class ConditionalSwiGLU(nn.Module):
    """h + down(value(h) * SiLU(W [h; c; h * c])), with W taken apart into its three blocks."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.value = nn.Linear(width, width)
        self.of_member = nn.Linear(width, width)
        self.of_condition = nn.Linear(width, width, bias=False)
        self.of_product = nn.Linear(width, width, bias=False)
        self.down = nn.Linear(width, width)

    def forward(self, members: Tensor, conditions: Tensor, rows: Tensor, readers: Tensor) -> Tensor:
        normed = self.norm(members)
        gates = (
            self.of_member(normed).index_select(0, rows)
            + self.of_condition(conditions).index_select(0, readers)
            + self.of_product(normed.index_select(0, rows) * conditions.index_select(0, readers))
        )
        gated: Tensor = self.down(self.value(normed).index_select(0, rows) * F.silu(gates))
        return members.index_select(0, rows) + gated


class CausalLayer(nn.Module):
    """A pre-norm Transformer layer with rotary positions, over a window of earlier members."""

    def __init__(self, config: UniDotConfig) -> None:
        super().__init__()
        width, self.heads, self.window = config.trunk_width, config.attention_heads, config.window
        self.attention_norm, self.ffn_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.projections = nn.Linear(width, 3 * width, bias=False)
        self.output = nn.Linear(width, width)
        self.ffn = mlp(width, 2 * width, width)

    def forward(self, tokens: Tensor, offsets: Tensor, places: Tensor) -> Tensor:
        queries, keys, values = self.project(tokens, places)
        keys_values = torch.stack([keys, values], dim=1)
        attended = segment_attention(queries, keys_values, offsets, offsets, window=self.window)
        return self.finish(tokens, attended)

    def project(self, tokens: Tensor, places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        projected = self.projections(self.attention_norm(tokens))
        size = tokens.shape[1] // self.heads
        queries, keys, values = projected.unflatten(1, (3, self.heads, size)).unbind(1)
        precise = torch.promote_types(projected.dtype, torch.float32)
        steps = torch.arange(0, size, 2, device=tokens.device, dtype=precise)
        angles = places[:, None, None] * ROPE_BASE ** (-steps / size)
        turn = angles.cos(), angles.sin()
        return _rotate(queries, *turn), _rotate(keys, *turn), values

    def finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = tokens + self.output(attended.flatten(1))
        return torch.add(tokens, self.ffn(self.ffn_norm(tokens)))


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    real, imaginary = heads.chunk(2, dim=2)
    turned = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    return torch.cat(turned, dim=2).to(heads.dtype)


class Trunk(nn.Module):
    """Encodes all sequences with one set of weights. An embedding tells the sequences apart."""

    def __init__(self, config: UniDotConfig, sequences: int) -> None:
        super().__init__()
        width = config.trunk_width
        self.kinds = nn.Embedding(sequences, width)
        nn.init.normal_(self.kinds.weight, std=0.1)
        self.convolution = Convolution(width, config.kernel) if config.convolution else None
        self.gate = ConditionalSwiGLU(width) if config.gate else None
        self.causal = CausalLayer(config)

    def forward(
        self, events: Tensor, conditions: Tensor | None, sequences: Sequences, pairs: Runs
    ) -> Tensor:
        """Encodes each pair as [P, w], from events [V, w] and the candidates' conditions [C, w]."""
        (kinds, candidates), offsets = sequences.segments.shape, sequences.offsets
        segments = segment_ids(offsets, sequences.members.shape[0])
        places = torch.arange(segments.shape[0], device=offsets.device) - offsets[segments]
        examples = (offsets.shape[0] - 1) // kinds
        members = events.index_select(0, sequences.members) + self.kinds(segments // examples)
        if self.convolution is not None:
            members = self.convolution(members, places)
        if self.gate is None:  # Then nothing here depends on the candidate.
            return torch.index_select(self.causal(members, offsets, places), 0, pairs.rows)
        gated = self.gate(members, conditions, pairs.rows, pairs.run_ids % candidates)
        encoded: Tensor = self.causal(gated, pairs.offsets, places[pairs.rows])
        return encoded
